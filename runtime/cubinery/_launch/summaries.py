"""What identifies a call's shape. This runs on every call, so it is code generated for each pattern of types."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

from cubinery._device import arrays
from cubinery.errors import ArgumentError

#: From values, options and the stream: a key that is equal for calls which need the same checks and kernel, and the
#: addresses and numbers.
Summariser = Callable[[tuple, Any, "int | None"], tuple[tuple, list[Any]]]

#: The key has these bits of an address, so that a call which finds its key is aligned as the checked one was.
ADDRESS_BITS = 127
#: It has all of a lower address, which may be null or only a view's offset into storage that was freed.
LOWEST_ADDRESS = 2**32
_ADDRESS = f"p{{0}} & {ADDRESS_BITS} if p{{0}} >= {LOWEST_ADDRESS} else ~p{{0}}"
#: For each kind of value, what is read first, what the key holds and what is passed on.
_KINDS = {
    "torch": (
        "p{0} = v{0}.data_ptr()",
        "v{0}.shape, v{0}.stride(), v{0}.dtype, v{0}.get_device(), v{0}.requires_grad, v{0}.is_neg(), " + _ADDRESS,
        "p{0}",
    ),
    "array": (
        "d{0} = describe(names[{0}], v{0}, default_stream(values) if stream is None else stream); p{0} = d{0}.address",
        "d{0}[:-1], " + _ADDRESS,
        "p{0}",
    ),
    "number": ("", "v{0} == 0", "v{0}"),
    "other number": ("", "number(v{0}) == 0", "number(v{0})"),
}
_WITH_ROWS = ("a", "out", "c", "preact_out", "colvec_bias", "colvec_scale")


class Traced(Exception):
    """The call has a tensor with no memory, which only torch's dispatcher can take."""


class _Pattern:
    """Stands first in a key, for the types of the call's values."""

    def __init__(self, names: Sequence[str], kinds: Sequence[str | None]) -> None:
        #: Places in the key; none if an array is not torch's.
        self.shapes_with_rows: list[int] = []
        at = 2
        for name, kind in zip(names, kinds, strict=True) if "array" not in kinds else ():
            self.shapes_with_rows += [at] * (kind == "torch" and name in _WITH_ROWS)
            at += _KINDS[kind][1].count(",") + 1 if kind else 0


def number(value: Any) -> int | float | None:
    """Also from NumPy's scalars."""
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else None


def is_array(value: Any) -> bool:
    return value is not None and not isinstance(value, numbers.Real)


def default_stream(values: tuple) -> int:
    """The current stream of the library that made the first array."""
    return arrays.owner_stream(next(filter(is_array, values), None))


class Summaries:
    """For calls with one list of names. `summarise` is that of the latest call's types, which are seldom new."""

    __slots__ = ("_for_types", "_names", "summarise")

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._for_types = lru_cache(maxsize=256)(self._generate)
        self.summarise: Summariser = self._switch

    def _switch(self, values: tuple, options: Any, stream: int | None) -> tuple[tuple, list[Any]]:
        self.summarise = summarise = self._for_types(tuple(map(type, values)))
        return summarise(values, options, stream)

    def _generate(self, types: tuple[type, ...]) -> Summariser:
        kinds = tuple(map(_kind, types))
        names = {f"t{i}": kind for i, kind in enumerate(types)}
        scope: dict[str, Any] = {**names, "names": self._names, "switch": self._switch}
        scope["pattern"] = _Pattern(self._names, kinds)
        scope.update(describe=arrays.describe, number=number, default_stream=default_stream)
        scope.update(forward_ad=sys.modules.get("torch.autograd.forward_ad"), expect_no_tangent=_expect_no_tangent)
        exec(_code(kinds), scope)
        return scope["summarise"]


def _expect_no_tangent(names: Sequence[str], values: tuple) -> None:
    unpack = sys.modules["torch.autograd.forward_ad"].unpack_dual
    for name, value in zip(names, values, strict=True):
        if arrays.is_torch(value) and unpack(value).tangent is not None:
            raise ArgumentError(f"{name} has a forward-mode tangent, which this call would drop. Detach it.")


def _kind(kind: type) -> str | None:
    torch = sys.modules.get("torch")
    if kind is type(None):
        return None
    if torch is not None and issubclass(kind, torch.Tensor):
        subclasses = torch._subclasses
        if issubclass(kind, (subclasses.FakeTensor, subclasses.functional_tensor.FunctionalTensor)):
            raise Traced
        return "torch"
    return "number" if kind in (int, float) else "other number" if issubclass(kind, numbers.Real) else "array"


@cache
def _code(kinds: tuple[str | None, ...]) -> Any:
    guards = (f"type(v{i}) is not t{i}" if kind else f"v{i} is not None" for i, kind in enumerate(kinds))
    reads, keys, passed = ([_KINDS[kind][part].format(i) for i, kind in enumerate(kinds) if kind] for part in range(3))
    lines = [
        "def summarise(values, options, stream):",
        f"[{', '.join(f'v{i}' for i in range(len(kinds)))}] = values",
        f"if {' or '.join(guards) or 'False'}: return switch(values, options, stream)",
        *["if forward_ad._current_level >= 0: expect_no_tangent(names, values)"] * ("torch" in kinds),
        *filter(None, reads),
        f"return (pattern, options, {', '.join(keys)}), [{', '.join(passed)}]",
    ]
    return compile("\n    ".join(lines), "<summary>", "exec")


def without_rows(key: tuple) -> tuple[tuple | None, int]:
    """The key without the first extent of the tensors that have a call's rows, and that extent, if they share it."""
    rest, rows = list(key), set()
    for at in key[0].shapes_with_rows:
        first, *others = key[at] or (0,)
        rest[at] = tuple(others)
        rows.add(first)
    return (tuple(rest), rows.pop()) if len(rows) == 1 else (None, 0)
