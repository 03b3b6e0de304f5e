"""The instructions for each step of an epilogue function.

A product is fused with the sum that it feeds here, and never by the assembler, so the bits are the same in every
tiling.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from typing import Any

from cutlass import Boolean, Float32, Int32, cute

from cubinery_aot.epilogue.program import Program
from cubinery_aot.epilogue.values import Value
from cubinery_aot.hopper import ptx
from cubinery_aot.hopper.control import max_, min_, select

#: A value for the even column of a pair and one for the odd, or one for both.
Sides = Sequence[Any]

_TYPES = {"float": Float32, "int": Int32, "bool": Boolean}
LOG2_E = math.log2(math.e)
#: Adding this rounds a smaller fp32 to a whole number.
_ROUNDER = 1.5 * 2**23
_KEEP_RELATIVE_ERROR = ("mul", "div", "neg", "abs", "minimum", "maximum", "where", "even", "odd", "join")
_TAU_HIGH = 6.2831854820251465


def _instruction(name: str) -> Callable[..., Float32]:
    return lambda *operands: ptx.compute(
        f"{name}.f32 {', '.join(f'${i}' for i in range(len(operands) + 1))};", Float32, *operands
    )


exp2, maximum, _reciprocal = map(_instruction, ("ex2.approx.ftz", "max.NaN", "rcp.approx.ftz"))


def _within_a_turn(x: Float32) -> Float32:
    """The special function unit loses an angle's low bits, and the library's sine needs local memory."""
    turns = _instruction("sub.rn")(ptx.fma(x, Float32(1 / math.tau), Float32(_ROUNDER)), Float32(_ROUNDER))
    return ptx.fma(turns, Float32(_TAU_HIGH - math.tau), ptx.fma(turns, Float32(-_TAU_HIGH), x))


def _from_library(name: str) -> Callable[[Float32], Float32]:
    return lambda x: Float32(getattr(cute.math, name)(x))


_ANY: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "xor", "floordiv", "lshift", "rshift")},
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    "and": operator.and_,
    "or": operator.or_,
    "ne": lambda a, b: (a == b) ^ Boolean(True),
    "invert": lambda x: x ^ type(x)(True if isinstance(x, Boolean) else -1),
    "abs": lambda x: max_(x, -x),
    "minimum": min_,
    "maximum": max_,
    "where": select,
    "to_int": lambda x: select(x, 1, 0),
}
_OF_FLOATS: dict[str, Callable[..., Any]] = {
    **{name: _from_library(name) for name in ("tanh", "erf", "log", "log2", "log1p", "expm1")},
    **{name: _instruction(f"{name}.rn") for name in ("add", "sub", "mul")},
    **{name: _instruction(name) for name in ("neg", "abs")},
    **{name: _instruction(f"{name}.approx.ftz") for name in ("sqrt", "rsqrt")},
    **{name: _instruction(f"cvt.r{mode}i.f32") for name, mode in (("floor", "m"), ("ceil", "p"), ("round", "n"))},
    "exp2": exp2,
    "minimum": _instruction("min.NaN"),
    "maximum": maximum,
    # The reciprocal of what is the same for many elements is computed once.
    "div": lambda a, b: ptx.multiply(a, _reciprocal(b)),
    "sin": lambda x: _instruction("sin.approx.ftz")(_within_a_turn(x)),
    "cos": lambda x: _instruction("cos.approx.ftz")(_within_a_turn(x)),
    "to_float": lambda x: select(x, Float32(1), Float32(0)) if isinstance(x, Boolean) else Float32(x),
}


def _exponential(step: Value) -> tuple[Callable[..., Any], tuple[Value, ...]]:
    (argument,), factor = step.operands, LOG2_E if step.op == "exp" else -LOG2_E
    constant = next((it for it in argument.operands if it.op == "constant"), None)
    if argument.op == "mul" and constant is not None:
        argument, factor = argument.operands[argument.operands[0] is constant], factor * constant.number

    def power(x: Float32) -> Float32:
        return exp2(ptx.multiply(x, Float32(factor)))

    # Two approximate instructions are good to fp32's last bits; the single tanh.approx is not good to fp16's.
    return power if step.op == "exp" else lambda x: _reciprocal(power(x) + 1.0), (argument,)


def _lowered(step: Value) -> tuple[Callable[..., Any], tuple[Value, ...]]:
    """A function of one element, and the steps that it takes. What this leaves unused is never compiled."""
    if step.op in ("exp", "sigmoid"):
        return _exponential(step)
    if step.kind != "float" or step.op not in _OF_FLOATS:
        return _ANY[step.op], step.operands
    first, second = step.operands[0], step.operands[-1]
    if step.op == "mul" and second.op == "constant" and second.number == 1:
        return lambda x: x, (first,)
    if step.op in ("floor", "ceil", "round") and first.op == "div":
        # With the reciprocal, 6 // 3 could be 1.
        return lambda a, b: _OF_FLOATS[step.op](_instruction("div.rn")(a, b)), first.operands
    negated = _OF_FLOATS["neg"] if step.op == "sub" else lambda x: x
    if step.op in ("add", "sub") and first.op == "mul":
        return lambda a, b, c: ptx.fma(a, b, negated(c)), (*first.operands, second)
    if step.op in ("add", "sub") and second.op == "mul":
        return lambda a, b, c: ptx.fma(negated(a), b, c), (*second.operands, first)
    return _OF_FLOATS[step.op], step.operands


def coarse_steps(program: Program, coarse_outputs: Collection[str]) -> set[Value]:
    """Those whose relative error does not grow on its way, and reaches only outputs that are rounded to 8 bits."""
    fine = {value for name, value in program.outputs.items() if name not in coarse_outputs}
    for step in reversed(program.steps):
        if step in fine or step.op not in _KEEP_RELATIVE_ERROR:
            fine.update(step.operands)
    return set(program.steps) - fine


def evaluate(program: Program, inputs: Mapping[str, Sides], coarse: Set[Value] = frozenset()) -> dict[str, Sides]:
    """The outputs for one element, or for one pair. A `coarse` tanh is one instruction, in place of fifteen."""
    known: dict[Value, Sides] = {}
    for step in program.steps:
        operands = [known[it] for it in step.operands]
        if step.op == "input":
            known[step] = inputs[step.name]
        elif step.op == "constant":
            known[step] = [_TYPES[step.kind](step.number)]
        elif step.op in ("even", "odd"):
            known[step] = [operands[0][-(step.op == "odd")]]
        elif step.op == "join":
            known[step] = [it[0] for it in operands]
        else:
            is_rough = step.op == "tanh" and step in coarse
            function, taken = (_instruction("tanh.approx"), step.operands) if is_rough else _lowered(step)
            sides = range(max(len(it) for it in operands))
            known[step] = [function(*(known[it][-side] for it in taken)) for side in sides]
    return {name: known[value] for name, value in program.outputs.items()}
