"""The functions that an epilogue can call. Each takes traced values, torch tensors or Python's numbers."""

from __future__ import annotations

import math as _python
from collections.abc import Callable
from typing import Any

from cubinery._device.frameworks import is_torch
from cubinery._spec.formats import WIDE
from cubinery_aot.epilogue import values as _values
from cubinery_aot.epilogue.values import EpilogueError, Output, apply, as_value

e, inf, nan, pi = _python.e, _python.inf, _python.nan, _python.pi


def _unary(name: str) -> Callable[[Any], Any]:
    def function(x: Any) -> Any:
        return apply(name, x)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"As `torch.{name}`."
    return function


abs, floor, ceil, round, sqrt, rsqrt = map(_unary, ("abs", "floor", "ceil", "round", "sqrt", "rsqrt"))
exp, exp2, expm1, log, log2, log1p = map(_unary, ("exp", "exp2", "expm1", "log", "log2", "log1p"))
sin, cos, tanh, erf, sigmoid = map(_unary, ("sin", "cos", "tanh", "erf", "sigmoid"))


def where(condition: Any, a: Any, b: Any) -> Any:
    """`a` where the comparison holds, and `b` elsewhere. Both are computed."""
    return apply("where", condition, a, b)


def minimum(a: Any, b: Any) -> Any:
    """NaN if either is."""
    return apply("minimum", a, b)


def maximum(a: Any, b: Any) -> Any:
    """NaN if either is."""
    return apply("maximum", a, b)


def clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    """Either bound may be left out."""
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def pow(x: Any, exponent: Any) -> Any:
    """`x ** exponent`. Unless the exponent is a whole Python number, `x` must be positive."""
    return x**exponent


def reciprocal(x: Any) -> Any:
    return 1 / x


def sign(x: Any) -> Any:
    return where(x > 0, 1.0, where(x < 0, -1.0, 0.0))


def isnan(x: Any) -> Any:
    return x != x


def relu(x: Any) -> Any:
    return maximum(x, 0.0)


def silu(x: Any) -> Any:
    return x * sigmoid(x)


def gelu(x: Any, approximate: str = "none") -> Any:
    """As torch's: `approximate` is "none" or "tanh"."""
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is the sigmoid of 2u.
        return x * sigmoid(x * (x * x * 0.044715 + 1) * (2 * sqrt(2 / pi)))
    if approximate != "none":
        raise EpilogueError(f"approximate is {approximate!r}; it must be 'none' or 'tanh'.")
    half = x * 0.5
    return half * erf(x * sqrt(0.5)) + half


def softplus(x: Any) -> Any:
    return relu(x) + log1p(exp(-abs(x)))


def split_pairs(x: Any) -> tuple[Any, Any]:
    """The even columns and the odd ones: `x[..., 0::2]` and `x[..., 1::2]`."""
    if is_torch(x):
        return x[..., 0::2], x[..., 1::2]
    return _values.pick("even", as_value(x)), _values.pick("odd", as_value(x))


def join_pairs(even: Any, odd: Any) -> Any:
    """The inverse of `split_pairs`."""
    if not (is_torch(even) or is_torch(odd)):
        return _values.join(as_value(even), as_value(odd))
    import torch

    like = even if is_torch(even) else odd
    sides = torch.broadcast_tensors(*(it if is_torch(it) else torch.full_like(like, it) for it in (even, odd)))
    return torch.stack(sides, -1).flatten(-2)


def row_sum(x: Any) -> Any:
    """A result with one fp32 for each row. It can only be returned, like `row_max` and `row_logsumexp`."""
    return x.sum(-1) if is_torch(x) else Output(as_value(x), "sum")


def row_max(x: Any) -> Any:
    """Each row's largest value, or NaN if it has one."""
    return x.amax(-1) if is_torch(x) else Output(as_value(x), "max")


def row_logsumexp(x: Any) -> Any:
    """Each row's `log(sum(exp(x)))`, without overflow."""
    return x.logsumexp(-1) if is_torch(x) else Output(as_value(x), "logsumexp")


def stored_as(x: Any, dtype: str) -> Any:
    """A further matrix to return, as "bf16", "fp16" or "fp32" in place of `out`'s type. A tensor stays as it is."""
    if dtype not in WIDE:
        raise EpilogueError(f"stored_as has the type {dtype!r}; it must be one of {', '.join(WIDE)}.")
    return x if is_torch(x) else Output(as_value(x), dtype=dtype)
