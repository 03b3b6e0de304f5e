"""Symbolic sizes, with which one run of the checks serves calls of every size.

A `Size` computes like the integer that it has in the call at hand, and keeps the expression for it. Each comparison
gives that call's answer, and leaves a guard. Another call whose sizes pass the guards would have taken the same way
through the checks, so the expressions give its results. `torch.compile` treats dynamic shapes likewise.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from cubinery._plan.source import Scope


class GuardFailed(Exception):
    pass


class Sizes:
    """The symbols of one call, and the guards on them since the last `function`."""

    def __init__(self) -> None:
        #: What a call gives for them, as the targets of an assignment.
        self.targets: list[str] = []
        self._count = 0
        self._bounds: dict[str, tuple[Any, Any]] = {}
        self._relations: dict[str, None] = {}

    def symbol(self, value: Any) -> Any:
        self._count += 1
        return Size(self, f"s{self._count}", value)

    def is_below(self, size: Size, other: Any) -> bool:
        below = size.value < value_of(other)
        if not isinstance(other, Size):
            low, high = self._bounds.get(size.text, (-math.inf, math.inf))
            self._bounds[size.text] = (low, min(high, other - 1)) if below else (max(low, other), high)
        elif size.text != other.text:
            self._relations[f"{size.text} {'<' if below else '>='} {other.text}"] = None
        return below

    def is_equal(self, size: Size, other: Any) -> bool:
        if not isinstance(other, Size):
            return other <= size <= other
        if size.text != other.text:
            self._relations[f"{size.text} {'==' if size.value == other.value else '!='} {other.text}"] = None
        return size.value == other.value

    def function(self, result: Any) -> Callable[[tuple], Any]:
        """From a call's sizes to its `result`, a nest of tuples. It raises `GuardFailed` for sizes that do not pass."""
        scope = Scope(GuardFailed=GuardFailed)

        def text(value: Any) -> str:
            if _has_size(value):
                return value.text if isinstance(value, Size) else f"({''.join(f'{text(it)}, ' for it in value)})"
            return scope.name(value)

        guards = list(self._relations)
        for size, (low, high) in self._bounds.items():
            sides = [*[text(low)] * (low > -math.inf), size, *[text(high)] * (high < math.inf)]
            guards.append(f"{size} == {sides[0]}" if low == high else " <= ".join(sides))
        self.forget()
        lines = [f"[{', '.join(self.targets)}] = sizes", f"if {' and '.join(guards) or True}: return {text(result)}"]
        return scope.define(["(sizes):", *lines, "raise GuardFailed"])

    def forget(self) -> None:
        self._bounds, self._relations = {}, {}


def value_of(value: Any) -> Any:
    return value.value if isinstance(value, Size) else value


def _has_size(value: Any) -> bool:
    return isinstance(value, Size) or (type(value) is tuple and any(map(_has_size, value)))


def _arithmetic(sign: str, function: Callable[[int, int], int], neutral: int | None, reflected: bool = False) -> Any:
    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, Size) and (other == neutral or (other, sign) == (0, "*")):
            return self if other == neutral else 0
        sides = (other, self) if reflected else (self, other)
        left, right = (side.text if isinstance(side, Size) else f"{side:d}" for side in sides)
        return Size(self.sizes, f"({left} {sign} {right})", function(*map(value_of, sides)))

    return method


class Size:
    """It has neither a hash nor an index, so code that would use its value without a guard fails."""

    __slots__ = ("sizes", "text", "value")

    def __init__(self, sizes: Sizes, text: str, value: Any) -> None:
        self.sizes, self.text, self.value = sizes, text, value

    __add__, __radd__ = _arithmetic("+", operator.add, 0), _arithmetic("+", operator.add, 0, True)
    __sub__, __rsub__ = _arithmetic("-", operator.sub, 0), _arithmetic("-", operator.sub, None, True)
    __mul__, __rmul__ = _arithmetic("*", operator.mul, 1), _arithmetic("*", operator.mul, 1, True)
    __floordiv__ = _arithmetic("//", operator.floordiv, 1)

    def __mod__(self, other: int) -> Any:
        return 0 if other == 1 else Size(self.sizes, f"({self.text} % {other:d})", self.value % other)

    def __neg__(self) -> Size:
        return Size(self.sizes, f"(-{self.text})", -self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, (int, Size)) and self.sizes.is_equal(self, other)

    def __bool__(self) -> bool:
        return self != 0

    def __lt__(self, other: Any) -> bool:
        return self.sizes.is_below(self, other)

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __gt__(self, other: Any) -> bool:
        return self.sizes.is_below(other, self) if isinstance(other, Size) else self >= other + 1

    def __ge__(self, other: Any) -> bool:
        return not self.sizes.is_below(self, other)

    def __repr__(self) -> str:
        return repr(self.value)
