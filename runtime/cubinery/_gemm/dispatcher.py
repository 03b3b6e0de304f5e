"""The kernels of some folders, and the way from a GEMM call to one of them."""

from __future__ import annotations

import gc
import json
import math
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

from cubinery import tracing
from cubinery._device import driver, views
from cubinery._device.frameworks import is_dynamo_tracing
from cubinery._gemm import selection
from cubinery._gemm.problem import Problem, describe
from cubinery._gemm.selection import Candidate, Explanation
from cubinery._launch import guards, kernel
from cubinery._launch.binding import SCRATCH_ALIGNMENT, WORKSPACE, Binding
from cubinery._launch.call import Call
from cubinery._launch.kernel_call import KernelCall
from cubinery._launch.launcher import Launcher
from cubinery._spec.operations import Operation
from cubinery._spec.packing import unpacked
from cubinery._spec.signature import Signature
from cubinery._spec.variant import Variant
from cubinery._store import discovery, tuning
from cubinery._store.artifact import Index
from cubinery.errors import ArgumentError, NoKernelError

#: Sizes of B that have prepared calls. Beyond this, all are forgotten.
_MOST_WEIGHTS = 4096
_Self = TypeVar("_Self", bound="Dispatcher")
#: A torch operator's arguments are plain values, so it is given its library by name.
_named: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
#: Those that `named` had to open, which nothing else keeps alive.
_opened_by_name: list[Dispatcher] = []


def entry_point(operation: Operation) -> Callable[..., Any]:
    """The method that runs an operation. Each signature is checked once, and then recognised by its prepared call."""
    any_size = operation, None

    def call(self: Dispatcher, /, *arguments: Any, **keywords: Any) -> Any:
        if is_dynamo_tracing():
            return self._trace(operation, arguments, keywords)
        try:
            b = arguments[1]
            key = operation, (b[0] if type(b) is tuple else b).nbytes
            alike = self._prepared.get(key) or self._prepared.get(any_size, ())
        except (AttributeError, IndexError, TypeError, RuntimeError):
            key, alike = None, ()
        for prepared in alike:
            if (results := prepared(arguments, keywords)) is not None:
                return results
        if plain := unpacked(arguments, keywords):
            return call(self, *plain[0], **plain[1])
        return self._first_call(operation, arguments, keywords, key)

    return call


@contextmanager
def _without_collections() -> Iterator[None]:
    """A first call makes many objects that all stay. Collecting them costs 9 ms, or 90 if torch's are searched too."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


class Dispatcher:
    def __init__(self, folders: Sequence[str] | None, only: str | None = None, *, named: bool = True) -> None:
        """Without `folders`, it looks for kernels when it first needs them. `only` names its one artifact."""
        self._folders, self._only = folders, only
        self._name = "" if folders is None else json.dumps([list(folders), only])
        #: By the operation and the size of B in bytes, or `None` where that can change.
        self._prepared: dict[tuple, tuple[guards.PreparedCall, ...]] = {}
        self._fitting = lru_cache(maxsize=1024)(partial(_fitting, weakref.proxy(self)))
        self._tables: dict[str, tuning.Times] = {}
        if named:
            _named[self._name] = self

    @classmethod
    def named(cls: type[_Self], name: str) -> _Self:
        """The one that a graph or a pickle names: the latest of that name in this process, or else a new one."""
        if not isinstance(found := _named.get(name), cls):
            _opened_by_name.append(found := cls(*json.loads(name or "[null]")))
        return found

    @cached_property
    @_without_collections()
    def _opened(self) -> list[Index]:
        found = [Index.open(Path(it)) for it in (discovery.folders() if self._folders is None else self._folders)]
        return found if self._only is None else [only_artifact([it.parsed() for it in found], self._only)]

    @cached_property
    def indexes(self) -> list[Index]:
        """The folders' indexes, in order of precedence. Each has a `package`, a `version` and a `folder`."""
        return self._indexes_with(None)

    def _indexes_with(self, wanted: Callable[[dict[str, Any]], bool] | None) -> list[Index]:
        """They have at least the kernels whose stored keys are `wanted`. To check all would slow a first call."""
        return vars(self).get("indexes") or [it.parsed(wanted) if it.unparsed else it for it in self._opened]

    def _indexes_for(self, requests: Sequence[Variant]) -> list[Index]:
        """They have at least the kernels that serve these requests."""
        op, dtype, ragged = requests[0].op, requests[0].dtype, requests[0].ragged
        layouts = [it.layout for it in requests]

        def may_serve(keys: dict[str, Any]) -> bool:
            alike = keys.get("op") == op and keys.get("dtype") == dtype and keys.get("ragged", ragged) == ragged
            return alike and "function" not in keys and keys.get("layout", layouts[0]) in layouts

        return self._indexes_with(may_serve)

    def _trace(self, operation: Operation, arguments: tuple, keywords: dict[str, Any]) -> Any:
        """For a call on tensors that have no memory."""
        raise ArgumentError("a torch operator of cubinery was run on tensors that have no memory")

    def _first_call(self, operation: Operation, arguments: tuple, keywords: dict[str, Any], tried: Any) -> Any:
        """Or one that is not found at once: its B is passed by keyword, or changes in size."""
        b = arguments[1] if len(arguments) > 1 else keywords.get("b")
        key = operation, _size_of(b[0] if isinstance(b, (tuple, list)) and b else b)
        for other in {key: None, (operation, None): None}:
            for prepared in self._prepared.get(other, ()) if other != tried else ():
                if (results := prepared(arguments, keywords)) is not None:
                    return results

        named = operation.name_arguments(arguments, keywords)
        if tracing.has_no_memory(named):
            return self._trace(operation, arguments, keywords)
        if tracing.cpu_twin and tracing.runs_on_cpu(named["a"]):
            return tracing.cpu_twin(operation, named)
        call = describe(operation, named)
        key = (operation, None) if _generalise(operation, call) else key
        problem = Problem(operation, call)
        prepared = guards.prepare(
            call,
            self._launcher(problem, call),
            operation.positional[: len(arguments)],
            list(keywords),
            pairs={it: (type(keywords.get(it, b)), up) for it, up in operation.pairs.items() if up in named},
            watched={it.scalar.name: (0, it.scalar.default or 0) for it in operation.terms if it.scalar and it.array},
            results=operation.results,
            hooks=[partial(warn, message) for message in problem.warnings],
        )
        results = prepared(arguments, keywords)
        assert results is not None
        if len(self._prepared) >= _MOST_WEIGHTS:
            self._prepared.clear()
        self._prepared[key] = guards.with_newest(prepared, self._prepared.get(key, ()))
        return results

    def _bound(self, operation: Operation, arguments: tuple, keywords: dict[str, Any]) -> Callable[[], Any]:
        named = operation.name_arguments(arguments, keywords)
        if tracing.diverts(named["a"]):
            results = self._trace(operation, arguments, keywords)
            return lambda: results
        # A weight with activation order needs a new copy of A for each launch.
        if tracing.runs_on_cpu(named["a"]) or named["a"] is not (arguments[0] if arguments else keywords["a"]):
            return partial(entry_point(operation), self, *arguments, **keywords)
        return self._bind(operation, named)

    def _bind(self, operation: Operation, named: dict[str, Any]) -> Callable[[], Any]:
        call = describe(operation, named)
        problem = Problem(operation, call)
        for message in problem.warnings:
            warn(message)
        if problem.allocations:
            named = {**named, **call.allocate(problem.allocations)}
            problem = Problem(operation, call := describe(operation, named))
        results = tuple(named[name] for name in operation.results)
        return call.waiting(self._launcher(problem, call).bind(call, results if len(results) > 1 else results[0]))

    def _unchecked(self, operation: Operation, a: Any, b: Any) -> guards.Unchecked | None:
        """For operands that are just like these. None unless such a call has been made."""
        alike = (it for size in (b.nbytes, None) for it in self._prepared.get((operation, size), ()))
        return next(filter(None, (guards.unchecked(it, (a, b)) for it in alike)), None)

    def _explain(self, operation: Operation, named: dict[str, Any]) -> Explanation:
        problem = Problem(operation, describe(operation, named))
        device = driver.device(problem.device)
        return selection.explain(self.indexes, problem, device, self._table(device))

    @_without_collections()
    def _launcher(self, problem: Problem, call: Call) -> Launcher:
        device, shape = driver.device(problem.device), selection.shape_of(problem)
        fits: list[Candidate] = []
        if not problem.empty:
            fits = self._fitting(problem.requests, problem.config, device.capability)
            if not (fits := selection.serving(fits, problem, device, self._table(device))):
                raise selection.miss(self.indexes, problem, device)
        fastest = selection.chooser(fits, shape, device, self._table(device)) if fits else None
        used = {view.source for view in problem.views.values()}
        if problem.operation.scales or any(term.partials for term in problem.operation.terms):
            used.add(WORKSPACE)
        launcher = Launcher(call, problem.allocations, (problem.l, problem.selected_m, problem.k), used)
        connected, numbers = dict[Any, KernelCall](), list(call.numbers)

        @lru_cache(maxsize=1024)
        def choose(l: int, m: int, k: int) -> KernelCall:
            best = fastest(l, m, k) if fastest else None
            name = best and (best.folder.folder, best.entry.stem)
            if name not in connected:
                loaded = best and kernel.loaded(best.folder, best.entry, device)
                connected[name] = launcher.connect(loaded, partial(_binding, problem, loaded, numbers))
            return connected[name]

        if tuning.token_axis(shape.request) == "k":
            launcher.select = lambda l, m, k: choose(l, m, tuning.rounded_tokens(k))
        else:
            launcher.select = lambda l, m, k: choose(l, tuning.rounded_tokens(m), k)
        launcher.select(shape.l, shape.m, shape.k)
        return launcher

    def _table(self, device: driver.Device) -> tuning.Times:
        if device.name not in self._tables:
            self._tables[device.name] = tuning.read(self._opened, device.name)
        return self._tables[device.name]


def only_artifact(indexes: Sequence[Index], name: str) -> Index:
    for index in indexes:
        for entry in index.kernels:
            if entry.name == name:
                return replace(index, kernels=(entry,), tuning={}, unknown=())
    raise NoKernelError(f"no artifact is named {name!r}; `cubinery list` shows the names")


def warn(message: str) -> None:
    """At the caller's line."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith((os.path.dirname(tracing.__file__), "<cubinery>")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def _fitting(dispatcher: Dispatcher, requests: Sequence[Variant], *wanted: Any) -> list[Candidate]:
    return selection.fitting(selection.candidates_of(dispatcher._indexes_for(requests)), requests, *wanted)


def _size_of(b: Any) -> int | None:
    try:
        return b.nbytes if type(b.nbytes) is int else None
    except (AttributeError, RuntimeError):
        return None


def _generalise(operation: Operation, call: Call) -> bool:
    """Frees the extents that count tokens, and tells whether one is B's: so it is in a weight's gradient."""
    a = call.arrays["a"]
    along_k = len(a.shape) > 1 and a.strides[-2] == 1 and a.strides[-1] != 1
    # Each array's last axes. Those before an m count as m too.
    axes = {
        "a": "mk",
        "b": "nk",
        "b_up": "nk",
        "out": "mn",
        "a_scale": "m.",
        "a_idx": "m",
        "m_indices": "m",
        WORKSPACE: "m",
    }
    axes.update({term.array: term.axes for term in operation.terms if term.array})
    axes.update(dict.fromkeys(operation.scales[:1], "m...."))
    if sums_tokens := "a" in operation.transposed:
        axes.update(dict.fromkeys(operation.transposed, "m."))
    for name, array in list(call.arrays.items()):
        letters, every = axes.get(name, ""), range(len(array.shape))
        free = [*every[: len(every) - len(letters) + 1]] if letters.startswith("m") else []
        free += every[-1:] if along_k and letters.endswith("k") else []
        call.generalise(name, set(free), SCRATCH_ALIGNMENT if name == WORKSPACE else views.ALIGNMENT)
    return along_k or sums_tokens


def _binding(problem: Problem, loaded: kernel.Kernel | None, varying: Sequence[str]) -> Binding:
    """Without a kernel there is nothing to compute, and sums and maxima are 0."""
    signature = loaded.artifact.signature if loaded else Signature(arguments=(), symbols=())
    scalars = {**problem.numbers, "max_swizzle_size": problem.config.max_swizzle_size}
    binding = Binding(loaded.name if loaded else "", signature, problem.views, scalars, varying)
    if loaded and problem.config.max_sms and isinstance(v := loaded.artifact.variant, Variant):
        clusters = max(1, problem.config.max_sms // math.prod((*(v.cluster or ()), v.split_k or 1)))
        binding.fixed.update(dict.fromkeys(binding.cluster_counts, min(clusters, loaded.resident_clusters)))
        binding.cluster_counts = []
    for term in problem.operation.terms:
        if term.role == "running":
            binding.zeroed = [it for it in binding.zeroed if it[0] != term.name]
        elif term.reduced and not loaded and (view := problem.views.get(term.name)) and not view.empty:
            binding.addresses[term.name] = view.source, 0, 4
            binding.zeroed.append((term.name, 4 * math.prod(view.shape)))
    return binding
