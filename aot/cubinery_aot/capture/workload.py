"""The two runs of a workload: one that lists its kernels, and one for each kernel, which stops to compile it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

import cubinery
from cubinery._replay.key import Key
from cubinery._replay.request import Request, intercepted
from cubinery._spec.signature import Signature
from cubinery._spec.user_variant import CapturedVariant
from cubinery_aot.capture import machine
from cubinery_aot.errors import BuildError
from cubinery_aot.interface.base import KernelSource
from cubinery_aot.providers import user


class _Idle:
    """In place of a compiled kernel."""

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def to(self, device: Any = None) -> _Idle:
        return self


class _Stop(BaseException):
    """Ends a workload. A library that catches every `Exception`, to try another kernel, lets this one through."""


def kernels(workload: CapturedVariant) -> list[CapturedVariant]:
    """One for each distinct `cute.compile`."""
    found: dict[CapturedVariant, None] = {}
    _run(workload, lambda variant, request, key: found.setdefault(variant))
    if not found:
        raise BuildError(
            f"{workload.function} reached no cute.compile. Have it call the library on the device it is given."
        )
    return list(found)


def compiled(wanted: CapturedVariant, compile_source: Callable[[KernelSource], Any]) -> Any:
    """It compiles in the middle of the workload, where the library's state is as the key has it."""
    results = []

    def visit(variant: CapturedVariant, request: Request, key: Key) -> None:
        if variant == wanted:
            source = KernelSource(request.function, request.arguments, passed=request.dynamic, options=request.options)
            results.append(compile_source(source))
            _check_scalars(request, key, results[0].signature)
            raise _Stop(None)

    _run(wanted, visit)
    if not results:
        raise BuildError(f"a second run of {wanted.function} did not compile this kernel. Make its calls repeatable.")
    return results[0]


def _check_scalars(request: Request, key: Key, signature: Signature) -> None:
    """The key leaves out the values of run-time numbers, so the DSL must agree on which those are."""
    scalars = {it.name for it in signature.arguments if it.kind == "scalar"}
    if compiled_in := [name for name in key.scalars if name not in scalars]:
        raise request.refusal(f"{compiled_in[0]} looks like a run-time number, but the DSL compiles it in")


def _run(workload: CapturedVariant, visit: Callable[[CapturedVariant, Request, Key], None]) -> None:
    def answer(read: Callable[[], Request], compile_it: Any) -> _Idle:
        try:
            request = read()
            key = Key(request, lambda: workload.multiprocessors)
            visit(replace(workload, kernel=request.name, key_json=workload.spell(key.facts)), request, key)
        except Exception as error:
            raise _Stop(error) from None
        return _Idle()

    try:
        with machine.pretend(workload.arch, workload.multiprocessors), intercepted(answer), cubinery.compile_only():
            user.call(workload, torch.device("meta"))
    except _Stop as stop:
        failure = stop.args[0]
    else:
        failure = None
    if failure:
        raise failure
