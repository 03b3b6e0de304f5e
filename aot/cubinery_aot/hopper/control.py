"""Run-time control flow for plain Python.

The kernel is traced: Python's own `if` and `for` run at build time, and only these forms reach the GPU. Values that
change inside them live in a `Var`. So the parts of the kernel are ordinary objects, which the DSL need not flatten.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import scf


class Var:
    """A register that can be assigned under run-time control flow."""

    def __init__(self, value: Any) -> None:
        value = Int32(value) if isinstance(value, int) else value
        self._type = type(value)
        self._cell = cute.make_rmem_tensor((1,), self._type)
        self.set(value)

    def get(self) -> Any:
        return self._cell[0]

    def set(self, value: Any) -> None:
        self._cell[0] = self._type(value)


@contextmanager
def when(condition: Any) -> Iterator[None]:
    if condition is True:
        yield
        return
    with ir.InsertionPoint(scf.IfOp(Boolean(condition).ir_value(), []).then_block):
        yield
        scf.YieldOp([])


def either(condition: Any, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
    cutlass.if_generate(condition, then, otherwise)


def choose(condition: Any, count: int, *branches: Callable[[], list[Float32]]) -> list[Float32]:
    """So many values, from the first branch or else the second. Unlike `select`, it does not compute the other's."""
    choice = scf.IfOp(Boolean(condition).ir_value(), [Float32.mlir_type] * count, has_else=True)
    for block, branch in zip((choice.then_block, choice.else_block), branches, strict=True):
        with ir.InsertionPoint(block):
            scf.YieldOp([value.ir_value() for value in branch()])
    return list(map(Float32, choice.results))


@contextmanager
def while_(condition: Callable[[], Any]) -> Iterator[None]:
    loop = scf.WhileOp([], [])
    with ir.InsertionPoint(loop.before.blocks.append()):
        scf.ConditionOp(Boolean(condition()).ir_value(), [])
    with ir.InsertionPoint(loop.after.blocks.append()):
        yield
        scf.YieldOp([])


def fold(
    start: Any, stop: Any, carried: Sequence[Any], body: Callable[[Any, list], Sequence[Any]], step: int = 1
) -> list:
    """`for i in range(start, stop, step): carried = body(i, carried)`, not unrolled."""
    bounds = (Int32(bound).ir_value() for bound in (start, stop, step))
    loop = scf.ForOp(*bounds, [value.ir_value() for value in carried])
    loop.attributes["loop_annotation"] = cutlass.LoopUnroll(count=1)

    def typed(values: Sequence[Any]) -> list:
        return [type(old)(new) for old, new in zip(carried, values, strict=True)]

    with ir.InsertionPoint(loop.body):
        results = body(Int32(loop.induction_variable), typed(list(loop.inner_iter_args)))
        scf.YieldOp([value.ir_value() for value in results])
    return typed(list(loop.results))


def repeat(start: Any, stop: Any, body: Callable[[Any], object], step: int = 1) -> None:
    def nothing_carried(index: Any, carried: list) -> list:
        body(index)
        return carried

    fold(start, stop, [], nothing_carried, step)


def select(condition: Any, if_true: Any, if_false: Any) -> Any:
    if isinstance(condition, bool):
        return if_true if condition else if_false
    kind = next((type(value) for value in (if_true, if_false) if not isinstance(value, int)), Int32)
    return kind(cutlass.select_(condition, kind(if_true), kind(if_false)))


def min_(a: Any, b: Any) -> Any:
    return select(a < b, a, b)


def max_(a: Any, b: Any) -> Any:
    return select(a > b, a, b)


def clamp(value: Any, low: Any, high: Any) -> Any:
    return max_(min_(value, high), low)


def divide(value: Any, divisor: Any) -> tuple[Int32, Int32]:
    """The quotient and remainder of numbers that are not negative, which unsigned division finds more cheaply."""
    quotient = Int32(cutlass.Uint32(value) // cutlass.Uint32(divisor))
    return quotient, value - quotient * divisor


def divide_small(value: Any, divisor: Any) -> tuple[Int32, Int32]:
    """`divide` in half the time, for a value below 2^20: the reciprocal's error then stays under the half added."""
    quotient = Int32((cutlass.Float32(value) + 0.5) * cute.arch.rcp_approx(cutlass.Float32(divisor)))
    return quotient, value - quotient * divisor


def ceil_div(value: Any, divisor: int) -> Int32:
    return divide(cutlass.Uint32(value) + cutlass.Uint32(divisor - 1), divisor)[0]
