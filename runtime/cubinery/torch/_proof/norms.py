"""Finds whether a module is an RMSNorm, by following its `forward` on a few rows of sample numbers."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

from cubinery.torch._proof.interpreter import Guard, Interpreter, Unproven, real

#: The first row is so small that epsilon decides its result, and the last so large that it hardly counts.
_ROWS = tuple(tuple(size * it for it in (0.3, -1.1, 0.7, 2.3, -0.2)) for size in (1e-9, 1e-3, 1.0, 1e4))
_WEIGHTS = (1.3, 0.4, -0.8, 2.1, 0.9)
#: The type of the input and the weight.
_HALF = object()


class NormFormula(NamedTuple):
    """`weight * x / sqrt(mean(x²) + eps)` along the last dimension, while `guard(module, constants)` holds."""

    eps: float
    guard: Guard
    constants: tuple

    def __deepcopy__(self, memo: dict) -> NormFormula:
        """A parametrized module is copied without its `__getstate__`, and the constants include Python modules."""
        return self


class _Rows:
    """Stands for a tensor. Each row has a value for each column, or one for them all."""

    def __init__(self, rows: Any, dtype: Any) -> None:
        self._rows, self.dtype = tuple(map(tuple, rows)), dtype

    def __getattr__(self, name: str) -> Any:
        if name not in _METHODS:
            raise Unproven(f"uses a tensor's {name}")
        return partial(_METHODS[name], self)

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise Unproven("depends on a tensor's values, or changes one in place")

    __bool__ = __eq__ = __ne__ = __hash__ = __iadd__ = __imul__ = __itruediv__ = __ipow__ = _refuse


def _map(function: Callable[..., float], *operands: Any) -> _Rows:
    if not all(isinstance(it, _Rows) or type(it) in (int, float) for it in operands):
        raise Unproven("computes with something that is neither a number, its input nor its weight")
    tables = [it._rows if isinstance(it, _Rows) else [(it,)] * len(_ROWS) for it in operands]
    width = max(len(table[0]) for table in tables)
    rows = (map(function, *(row * (width // len(row)) for row in alike)) for alike in zip(*tables, strict=True))
    is_wide = any(isinstance(it, _Rows) and it.dtype is not _HALF for it in operands)
    return _Rows(rows, torch.float32 if is_wide else _HALF)


def _mean(input: _Rows, dim: int, keepdim: bool = False) -> _Rows:
    if (dim, keepdim) != (-1, True):
        raise Unproven("takes a mean other than that of each row")
    return _Rows(([sum(row) / len(row)] for row in input._rows), input.dtype)


def _to(input: _Rows, dtype: Any) -> _Rows:
    if real(dtype) is not _HALF and real(dtype) is not torch.float32:
        raise Unproven("converts a tensor to something other than fp32 or the input's type")
    return _Rows(input._rows, real(dtype))


_METHODS: dict[str, Callable] = {
    "mean": _mean,
    "to": _to,
    "float": lambda input: _to(input, torch.float32),
    "type_as": lambda input, other: _to(input, other.dtype),
    "pow": partial(_map, math.pow),
    "square": partial(_map, lambda x: x * x),
    "sqrt": partial(_map, math.sqrt),
    "rsqrt": partial(_map, lambda x: 1 / math.sqrt(x)),
}
_FUNCTIONS = {getattr(torch, name): it for name, it in _METHODS.items() if callable(getattr(torch, name, None))}
for _name in ("add", "mul", "truediv", "pow"):
    _operator = getattr(math if _name == "pow" else operator, _name)
    setattr(_Rows, f"__{_name}__", lambda a, b, function=_operator: _map(function, a, b))
    setattr(_Rows, f"__r{_name}__", lambda a, b, function=_operator: _map(function, b, a))


def prove_norm(cls: type, module: nn.Module) -> tuple[NormFormula, ...]:
    """The formula of `cls.forward(module, x)`; it does not hold in training if the code reads the mode."""
    interpreter = Interpreter(_FUNCTIONS, lambda *call: None, False, {"weight": _Rows([_WEIGHTS] * len(_ROWS), _HALF)})
    result = interpreter.run(cls, "forward", module, _Rows(_ROWS, _HALF))
    if isinstance(result, _Rows) and result.dtype is _HALF and result._rows[0][0]:
        squares = [sum(it * it for it in row) / len(row) for row in _ROWS]
        divisor = _WEIGHTS[0] * _ROWS[0][0] / result._rows[0][0]
        eps = divisor * divisor - squares[0]
        found = [it for row in result._rows for it in row]
        expected = [
            weight * x / math.sqrt(square + abs(eps))
            for row, square in zip(_ROWS, squares, strict=True)
            for weight, x in zip(_WEIGHTS, row, strict=True)
        ]
        if eps > 0 and len(found) == len(expected) and all(map(math.isclose, found, expected)):
            return (NormFormula(eps, *interpreter.guard()),)
    raise Unproven("is no RMSNorm with a result of its input's type")
