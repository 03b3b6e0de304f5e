"""Compile-only mode, in which calls are checked and listed, and nothing is launched."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import field
from typing import Any

from cubinery._device import torch_private
from cubinery._device.frameworks import is_torch
from cubinery._spec.record import Record
from cubinery._spec.variant import Variant
from cubinery.config import Config


class RecordedCall(Record):
    """One call under `compile_only`.

    Attributes:
        op: The GEMM's name. It is "user" for a kernel of your own, which has its name in `kernel` and sizes of 0.
        l, m, n, k: The sizes. In a grouped GEMM, `l` counts the groups, and `m` or `k` is their total.
        config: The call's `Config`.
    """

    op: str
    l: int
    m: int
    n: int
    k: int
    config: Config
    _problem: Any = field(repr=False, compare=False)

    @property
    def entry(self) -> dict[str, str]:
        """The keys of a manifest entry that serves the call."""
        return Variant.create(**{**self._problem.requests[0].keys(), **self.config.tiling()}).entry()


#: The list of each `compile_only` that is open, by its identity.
recordings: dict[int, list[RecordedCall]] = {}
#: `cubinery trace` sets it. From an operation and its named arguments, it lists the call and computes it with torch.
cpu_twin: Callable[[Any, dict[str, Any]], Any] | None = None
#: Likewise for a kernel that is no GEMM, from its name, its params and its arguments. The caller lists it.
small_twin: Callable[[str, Mapping[str, Any], tuple], None] | None = None
#: And the record of an epilogue function that no artifact has yet, from its `module:name`.
function_named: Callable[[str], Any] | None = None
#: The index of `trace --check`. A layer does without the optional GEMMs that it lacks, as it would once deployed.
checked: Any = None


@contextmanager
def compile_only() -> Iterator[list[RecordedCall]]:
    """A context in which calls on meta or fake tensors are checked, listed and given results of the right shape.

    Nothing is launched for them, so it needs torch and no GPU or artifacts: `load` reads nothing until it must, and
    `preload` does nothing. Calls on real tensors run as usual, and are listed only while torch compiles them. It holds
    for every thread, since autograd has threads of its own.

    Yields:
        The list of the calls, each a `RecordedCall`.

    Example:
        with cubinery.compile_only() as calls:
            model(torch.empty(8, 4096, dtype=torch.bfloat16, device="meta"))
        print(calls[0].entry, calls[0].m)
    """
    calls: list[RecordedCall] = []
    recordings[id(calls)] = calls
    try:
        yield calls
    finally:
        del recordings[id(calls)]


def diverts(value: Any) -> bool:
    """Whether a call with this argument is only to be recorded."""
    return bool(recordings) and is_torch(value) and (value.is_meta or value.untyped_storage().device.type == "meta")


def runs_on_cpu(value: Any) -> bool:
    """Whether a call with this argument is one for `cpu_twin`."""
    return cpu_twin is not None and is_torch(value) and value.is_cpu


def has_no_memory(named: Mapping[str, Any]) -> bool:
    """Whether a GEMM with these values is one that only torch's dispatcher can take."""
    return diverts(named["a"]) or any(is_torch(value) and torch_private.is_fake(value) for value in named.values())


def record(problem: Any) -> None:
    if not problem.empty:
        sizes = {name: getattr(problem, name) for name in "lmnk"}
        append(RecordedCall(op=problem.operation.name, **sizes, config=problem.config, _problem=problem))


def append(call: RecordedCall) -> None:
    for calls in list(recordings.values()):
        calls.append(call)
