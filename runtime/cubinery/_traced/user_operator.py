"""Users' kernels as one `torch.library` operator, `cubinery::user_kernel`, which calls become when torch traces them.

Its first argument is JSON: the kernel, and the call's arguments with a `[list, index]` in place of each tensor or
number. So an exported program needs no definition of any one kernel.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import torch

from cubinery import tracing
from cubinery._device import torch_private
from cubinery._gemm.api import Operations
from cubinery._gemm.functions import FunctionCall
from cubinery._spec.packing import unpacked
from cubinery._traced import operators
from cubinery._user.arguments import members
from cubinery._user.kernels import find_any
from cubinery.config import Config
from cubinery.errors import ArgumentError, gradient_refusal

_SCHEMA = "user_kernel(str call, Tensor[] read, Tensor(a!)[] written, SymInt[] integers, float[] floats) -> ()"
_kernels: WeakKeyDictionary[Operations, dict[str, Any]] = WeakKeyDictionary()


class TracedKernel:
    """Dynamo traces this in place of a `UserKernel`. It holds only names, so it reads no file."""

    def __init__(self, library: str, name: str, selected: tuple = ()) -> None:
        self._library, self._name, self._selected = library, name, selected

    def select(self, **params: Any) -> TracedKernel:
        return TracedKernel(self._library, self._name, (*self._selected, *params.items()))

    def bind(self, /, *arguments: Any, **keywords: Any) -> Callable[[], Any]:
        return lambda: self(*arguments, **keywords)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        forms, defaults = _results_of(self._library, self._name)
        if not forms:
            return self._launch(arguments, keywords)
        # The operator only writes, so an epilogue function's results are made here.
        arguments, keywords = unpacked(arguments, keywords) or (arguments, keywords)
        named = {**dict(defaults), **dict(zip("ab", arguments, strict=False)), **keywords}
        if len(arguments) > 2 or "a" not in named or "b" not in named:
            raise TypeError(f"{self._name}() takes a, b by position, and all else by keyword")
        halves = dict(zip(("b", "b_up"), named["b"], strict=False)) if isinstance(named["b"], (tuple, list)) else {}
        named.update(operators.allocate(forms, {**named, **halves}))
        if named.get("out_dtype") is not None:
            named["out_dtype"] = operators.dtype_word(named["out_dtype"])
        self._launch((), named)
        return named[forms[0][0]] if len(forms) == 1 else tuple([named[form[0]] for form in forms])

    def _launch(self, arguments: tuple, keywords: dict[str, Any]) -> None:
        if keywords.pop("stream", None) is not None and (torch.compiler.is_compiling() or not tracing.recordings):
            raise ArgumentError("a traced call runs on torch's current stream, so it takes no stream=")
        lists: dict[str, list] = {"tensors": [], "integers": [], "floats": []}
        shape = _taken_apart((arguments, keywords), lists)
        call, names, writes = _describe(self._library, self._name, self._selected, shape)
        read: list[torch.Tensor] = []
        written: list[torch.Tensor] = []
        for tensor, name, is_written in zip(lists["tensors"], names, writes, strict=True):
            if torch.is_grad_enabled() and tensor.requires_grad:
                raise gradient_refusal(name)
            (written if is_written else read).append(tensor)
        torch.ops.cubinery.user_kernel(call, read, written, lists["integers"], lists["floats"])


def _taken_apart(value: Any, lists: dict[str, list]) -> tuple:
    """A constant that `_put_together` turns into the value again."""
    if value is None or isinstance(value, (bool, str)):
        return "constant", value
    if type(value) in (tuple, list):
        return "tuple", tuple([_taken_apart(item, lists) for item in value])
    if isinstance(value, torch.Tensor):
        kind = "tensors"
    elif isinstance(value, (int, torch.SymInt)):
        kind = "integers"
    elif isinstance(value, (float, torch.SymFloat)):
        kind = "floats"
    elif (inner := members(value)) is not None:
        return "mapping", tuple([(name, _taken_apart(item, lists)) for name, item in inner.items()])
    else:
        raise ArgumentError(f"a traced call takes torch tensors and Python's numbers, and not {type(value).__name__}")
    lists[kind].append(value)
    return kind, len(lists[kind]) - 1


def _put_together(shape: Sequence, leaf: Callable[[str, int], Any]) -> Any:
    kind, content = shape
    if kind == "tuple":
        return tuple([_put_together(item, leaf) for item in content])
    if kind == "mapping":
        return {name: _put_together(item, leaf) for name, item in content}
    return content if kind == "constant" else leaf(kind, content)


def _kernel(library: str, name: str, selected: Sequence) -> Any:
    owner = Operations.named(library)
    found = _kernels.setdefault(owner, {})
    if name not in found:
        found[name] = find_any(owner, name)
    return found[name].select(**dict(selected)) if selected else found[name]


@torch_private.constant_for_dynamo
def _results_of(library: str, name: str) -> tuple[tuple, tuple]:
    """Of an epilogue function: its operation's `forms`, and the entry's defaults."""
    kernel = _kernel(library, name, ())
    return (kernel._operation.forms, tuple(kernel._defaults.items())) if isinstance(kernel, FunctionCall) else ((), ())


@torch_private.constant_for_dynamo
def _describe(library: str, name: str, selected: tuple, shape: tuple) -> tuple[str, tuple, tuple]:
    """The operator's first argument; and for each tensor, its name and whether the kernel writes it."""
    kernel = _kernel(library, name, selected)
    arguments, keywords = _put_together(shape, lambda kind, index: range(index) if kind == "tensors" else 0)
    places = {len(it): leaf for leaf, it in kernel._named(arguments, keywords).items() if isinstance(it, range)}
    names = tuple(places[index] for index in sorted(places))
    writes = tuple(map(kernel._may_write, names))
    if not any(writes):
        raise ArgumentError(f"this call of {name} writes no tensor, so torch would drop it. Pass its result as one.")
    return json.dumps([library, name, selected, shape, writes]), names, writes


@lru_cache(maxsize=1024)
def _parse(call: str) -> tuple[str, str, list, list, list[tuple[bool, int]]]:
    library, name, selected, shape, writes = json.loads(call)
    return library, name, selected, shape, [(it, writes[:at].count(it)) for at, it in enumerate(writes)]


def _unpack(call: str, read: list, written: list, integers: Sequence = (), floats: Sequence = ()) -> tuple:
    library, name, selected, shape, places = _parse(call)
    tensors = [(written if is_written else read)[at] for is_written, at in places]
    lists = {"tensors": tensors, "integers": integers, "floats": floats}
    arguments, keywords = _put_together(shape, lambda kind, index: lists[kind][index])
    if isinstance(kernel := _kernel(library, name, selected), FunctionCall) and type(keywords.get("config")) is dict:
        keywords["config"] = Config(**keywords["config"])
    return kernel, arguments, keywords


def _run(*given: Any) -> None:
    kernel, arguments, keywords = _unpack(*given)
    kernel(*arguments, **keywords)


def _fake(call: str, *lists: list) -> None:
    # Symbolic sizes are checked when the call runs.
    if all(operators.is_concrete(value) for values in lists for value in values):
        kernel, arguments, keywords = _unpack(call, *lists)
        if isinstance(kernel, FunctionCall):
            operators.record(kernel._operation, *arguments, **keywords)
        else:
            kernel._record(arguments, keywords, operators.describe)


operators.define(_SCHEMA, _run, _fake)
