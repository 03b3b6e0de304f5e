"""The call of a manifest entry that has an epilogue function."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from cubinery import tracing
from cubinery._device.frameworks import is_dynamo_tracing
from cubinery._gemm.dispatcher import Dispatcher, entry_point
from cubinery._gemm.selection import Explanation
from cubinery._spec.functions import Function
from cubinery._spec.operations import Operation
from cubinery._spec.variant import Variant
from cubinery._store.artifact import Index, IndexEntry
from cubinery.errors import ArgumentError


def built(indexes: Sequence[Index]) -> Iterator[tuple[Index, IndexEntry, Function]]:
    for index in indexes:
        for entry in index.kernels:
            if isinstance(entry.variant, Variant) and entry.variant.function:
                yield index, entry, entry.variant.function


def find(indexes: Sequence[Index], name: str, traced: Any = None) -> FunctionCall | None:
    """By an entry's name, by `package:entry`, or by the function's `module:name`. `traced` gives what torch traces."""
    found: dict[tuple, list[IndexEntry]] = {}
    for index, entry, function in built(indexes):
        if name == function.name or any(name in (it, f"{index.package}:{it}") for it in entry.entries):
            found.setdefault((index.package, function), []).append(entry)
    if not found:
        unbuilt = tracing.function_named(name) if tracing.function_named else None
        return unbuilt and FunctionCall(unbuilt, [], traced)
    # A user's entry keeps its name when the default manifest has one like it.
    found = {key: it for key, it in found.items() if not key[1].name.startswith("cubinery_aot.")} or found
    function = next(iter(found))[1]
    if any(other != function for _, other in found) and name != function.name:
        listed = ", ".join(f"{other.name} in {package}" for package, other in found)
        raise ArgumentError(f"{name!r} stands for several functions: {listed}. Use package:entry, or module:function.")
    own = [replace(it, kernels=tuple(found.get((it.package, function), ())), unknown=()) for it in indexes]
    return FunctionCall(function, own, traced)


class FunctionCall(Dispatcher):
    """What `library[name]` gives for an entry with a `function:`. It chooses among that entry's kernels alone.

    Call it as `gemm`, with the function's inputs as keywords. `out_dtype`, `accumulate` and `gate_layout` default to
    the entry's, where it has only one. It returns what the function does: a tensor, or a tuple in the same order. Each
    output is allocated unless it is passed, under its key in the function's dict or, at place i of its tuple, as
    `out{i}`.
    """

    def __init__(self, function: Function, indexes: list[Index], traced: Any) -> None:
        super().__init__(None, named=False)
        self._opened = indexes
        self._operation, self._traced = function.operation(), traced
        self._call = entry_point(self._operation)
        variants = [it.variant for index in indexes for it in index.kernels if isinstance(it.variant, Variant)]
        self._defaults = {}
        for key in {"out_dtype", "accumulate", "gate_layout"} & self._operation.keywords:
            if len({getattr(it, key) for it in variants}) == 1 and key in variants[0].entry():
                self._defaults[key] = getattr(variants[0], key)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if is_dynamo_tracing():
            return self._traced()(*arguments, **keywords)
        return self._call(self, *arguments, **({**self._defaults, **keywords} if self._defaults else keywords))

    def bind(self, /, *arguments: Any, **keywords: Any) -> Callable[[], Any]:
        """Check a call with these `arguments` and `keywords` once, as `Library.bind` does."""
        return self._bound(self._operation, arguments, {**self._defaults, **keywords})

    def explain(self, /, *arguments: Any, **keywords: Any) -> Explanation:
        """Which of the entry's kernels a call with these `arguments` and `keywords` would use, and why no other."""
        return self._explain(self._operation, self._named(arguments, keywords))

    def _named(self, arguments: tuple, keywords: dict[str, Any]) -> dict[str, Any]:
        return self._operation.name_arguments(arguments, {**self._defaults, **keywords})

    def _may_write(self, name: str) -> bool:
        return name in self._operation.written

    def _trace(self, operation: Operation, arguments: tuple, keywords: dict[str, Any]) -> Any:
        return self._traced()(*arguments, **keywords)
