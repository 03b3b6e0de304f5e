"""An epilogue function's stored steps, run on torch tensors, with a bound on what the kernel may make of each value.

The bound starts from that of `x`. Each step adds its own rounding to the most that its operands' errors can move it.
So a function that is steep or that jumps, as `where` does, is allowed what it needs and no more.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from cubinery_aot.epilogue import values
from cubinery_aot.epilogue.program import COLUMN, PRODUCT, Program
from cubinery_aot.epilogue.values import Value

_STEP, _SMALLEST, _LARGEST = 2.0**-23, 2.0**-126, 2.0**128
#: A step's own error, in fp32 steps of its result. The others are exact.
_STEPS = {
    **dict.fromkeys(("add", "sub", "mul", "to_float", "constant"), 1),
    **dict.fromkeys(("div", "sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "erf"), 3),
    "sigmoid": 4,
}
#: Of a sine or a cosine.
_ANGLE_ERROR = 2.0**-20


class Bounded(NamedTuple):
    value: torch.Tensor
    #: `None` if it is exact.
    error: Any = None


def run(program: Program, x: Bounded, inputs: Mapping[str, Any]) -> dict[str, Bounded]:
    """The outputs, before any reduction, in `x`'s precision. The inputs broadcast against it, and one is `ROW`.

    Bounds are only found if `x` has one.
    """
    like = x.value
    given = {COLUMN: torch.arange(like.shape[-1], device=like.device), **inputs}
    last_use = {operand: step for step in program.steps for operand in step.operands}
    known: dict[Value, Bounded] = {}
    for step in program.steps:
        if step.name == PRODUCT:
            known[step] = x
        elif step.operands:
            known[step] = _step(step, [known[it] for it in step.operands], like.dtype, x.error is not None)
        else:
            dtype = {"float": like.dtype, "int": torch.int32, "bool": torch.bool}[step.kind]
            value = torch.as_tensor(given[step.name] if step.op == "input" else step.number, dtype=dtype).to(
                like.device
            )
            inexact = step.op == "constant" and step.kind == "float" and x.error is not None
            known[step] = Bounded(value, _distance(value.float().to(dtype), value) if inexact else None)
        for operand in step.operands:
            if last_use[operand] is step and operand not in set(program.outputs.values()):
                known.pop(operand, None)

    def filled(value: torch.Tensor, error: torch.Tensor | None) -> Bounded:
        value = value.expand(*like.shape[:-1], -1)
        return Bounded(value, (value.new_zeros(()) if error is None else error).expand_as(value))

    return {name: filled(*known[value]) for name, value in program.outputs.items()}


def _step(step: Value, operands: list[Bounded], dtype: torch.dtype, bounds: bool) -> Bounded:
    def compute(*tensors: torch.Tensor) -> torch.Tensor:
        if step.op in ("even", "odd"):
            return tensors[0][..., int(step.op == "odd") :: 2]
        if step.op == "join":
            return torch.stack(torch.broadcast_tensors(*tensors), -1).flatten(-2)
        if step.op.startswith("to_"):
            return tensors[0].to(dtype if step.kind == "float" else torch.int32)
        return values.apply(step.op, *tensors)

    exact = [it.value for it in operands]
    result = compute(*exact)
    if not bounds:
        return Bounded(result)
    errors = []
    for at, (value, error) in enumerate(operands):
        if step.op in ("exp", "sigmoid"):
            # The argument is scaled first.
            error = value.abs().nan_to_num(0, 0) * _STEP + (0 if error is None else error)
        if error is not None:
            ends = [value ^ (error > 0)] if value.dtype == torch.bool else [value - error, value + error]
            moved = [_distance(compute(*exact[:at], it.to(value.dtype), *exact[at + 1 :]), result) for it in ends]
            errors.append(torch.maximum(moved[0], moved[-1]))
    if step.op in ("sin", "cos"):
        errors.append(torch.full_like(result, _ANGLE_ERROR))
    elif step.kind == "float" and step.op in _STEPS:
        size = result.abs().nan_to_num(0, 0)
        errors.append(torch.where(size < _LARGEST, size * (_STEPS[step.op] * _STEP) + _SMALLEST, math.inf))
    return Bounded(result, sum(errors[1:], errors[0]) if errors else None)


def _distance(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    difference = (a.double() - b.double()).abs().nan_to_num(math.inf, math.inf)
    return torch.where((a == b) | (a.isnan() & b.isnan()), 0.0, difference)


def reduced(kind: str, value: torch.Tensor, error: torch.Tensor) -> Bounded:
    """Along the last dimension."""
    result = {"sum": torch.sum, "max": torch.amax, "logsumexp": torch.logsumexp}[kind](value, -1)
    moved = error.sum(-1) if kind == "sum" else error.amax(-1)
    size = value.abs().sum(-1) if kind == "sum" else (result.abs() + 1) * (kind == "logsumexp")
    return Bounded(result, moved + 4 * _STEP * size.nan_to_num(0, 0))
