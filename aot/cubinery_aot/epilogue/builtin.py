"""The activations, the gates and their derivatives, written as a user writes an epilogue. All pass a NaN on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cubinery._spec.functions import Slot
from cubinery._spec.variant import Variant
from cubinery_aot.epilogue import math
from cubinery_aot.epilogue.program import PRODUCT, Program, leaf
from cubinery_aot.epilogue.values import Value, as_value

#: From x: the value, and the function from its gradient to that of x. What no output needs is not compiled.
Curve = Callable[[Any], tuple[Any, Callable[[Any], Any]]]
#: The polynomial in u ≥ 0, from its highest power down, that stands for log2 of the normal tail beyond u. It is the
#: minimax fit of the tail times max(1, u), to 2e-8. It falls without end, so the tail of a large u is 0.
_LOG2_TAIL = (
    *(-2.2866484e-6, 3.3212986e-5, -1.5905796e-4, -1.9646208e-4, 7.132197e-3),
    *(-0.052536644, -0.45919752, -1.1511061, -1.0),
)


def _relu(x: Any) -> Any:
    return math.relu(x), lambda dy: math.where(x <= 0, 0.0, dy)


def _relu_sq(x: Any) -> Any:
    positive = math.relu(x)
    return positive * positive, lambda dy: math.where(x <= 0, 0.0, 2 * x * dy)


def _sigmoid(x: Any) -> Any:
    value = math.sigmoid(x)
    return value, lambda dy: (value - value * value) * dy


def _swish(x: Any, argument: Any, its_slope: Any) -> Any:
    """`x · sigmoid(argument)`."""
    share = math.sigmoid(argument)
    value = x * share
    return value, lambda dy: ((value - value * share) * its_slope + share) * dy


def _gelu_tanh_approx(x: Any) -> Any:
    # (1 + tanh(u)) / 2 is the sigmoid of 2u.
    square, cubic, factor = x * x, 0.044715, 2 * math.sqrt(2 / math.pi)
    return _swish(x, x * (square * cubic + 1) * factor, square * (3 * cubic * factor) + factor)


def _normal_cdf(x: Any) -> Any:
    """Half the instructions of `erf`, and no cancellation where x is negative."""
    size, power = math.abs(x), _LOG2_TAIL[0]
    for coefficient in _LOG2_TAIL[1:]:
        power = size * power + coefficient
    tail = math.exp2(power)
    return math.where(x < 0, tail, 1 - tail)


def _gelu_erf(x: Any) -> Any:
    share, density = _normal_cdf(x), math.exp(x * x * -0.5) * math.rsqrt(2 * math.pi)
    return x * share, lambda dy: (x * density + share) * dy


def _tanh(x: Any) -> Any:
    value = math.tanh(x)
    return value, lambda dy: (1 - value * value) * dy


ACTIVATIONS: dict[str, Curve] = {
    "none": lambda x: (x, lambda dy: dy),
    "relu": _relu,
    "relu_sq": _relu_sq,
    "silu": lambda x: _swish(x, x, 1.0),
    "gelu_tanh_approx": _gelu_tanh_approx,
    "gelu_erf": _gelu_erf,
    "quick_gelu": lambda x: _swish(x, x * 1.702, 1.702),
    "tanh": _tanh,
}
#: The gate's curve, and what is added to the up.
GATES: dict[str, tuple[Curve, float]] = {
    "swiglu": (ACTIVATIONS["silu"], 0),
    "swiglu_oai": (ACTIVATIONS["quick_gelu"], 1),
    "reglu": (_relu, 0),
    "geglu": (_gelu_tanh_approx, 0),
    "glu": (_sigmoid, 0),
}


def _gate(name: str, x: Any, limit: Any, dy: Any = 1.0) -> tuple[Any, Any]:
    """The value, and the gradient of x."""
    (curve, offset), (gate, up) = GATES[name], math.split_pairs(x)
    value, backward = curve(gate if limit is None else math.minimum(gate, limit))
    factor = up if limit is None else math.clamp(up, -limit, limit)
    factor = factor + offset if offset else factor
    of_gate, of_up = backward(factor * dy), value * dy
    if limit is not None:
        of_gate, of_up = math.where(gate > limit, 0.0, of_gate), math.where(math.abs(up) > limit, 0.0, of_up)
    return value * factor, math.join_pairs(of_gate, of_up)


def activation(name: str, x: Any) -> dict[str, Any]:
    return {"out": ACTIVATIONS[name](x)[0]}


def gate(name: str, x: Any, limit: Any = None) -> dict[str, Any]:
    return {"out": _gate(name, x, limit)[0]}


def dact(name: str, dy: Any, preact: Any, colvec_scale: Any = 1.0) -> dict[str, Any]:
    value, backward = ACTIVATIONS[name](preact)
    return {"out": backward(dy * colvec_scale), "postact_out": value * colvec_scale, "colvec_reduce_out": value * dy}


def dgate(name: str, dy: Any, preact: Any, colvec_scale: Any = 1.0, limit: Any = None) -> dict[str, Any]:
    value, out = _gate(name, preact, limit, dy * colvec_scale)
    return {"out": out, "postact_out": value * colvec_scale, "colvec_reduce_out": value * dy}


#: By the names of their terms.
FUNCTIONS: dict[str, Callable[..., dict[str, Any]]] = {it.__name__: it for it in (activation, gate, dact, dgate)}


def program_of(variant: Variant) -> Program:
    """Of a variant with a term that is a function, ours or a user's. Its outputs have the names of their keywords."""
    if variant.function:
        return Program.of(variant.function)
    (function,) = (FUNCTIONS[term.name] for term in variant.terms if term.name in FUNCTIONS)
    own = [term for term in variant.terms if term.of_function]
    inputs: dict[str, Value] = {
        term.keyword: leaf(Slot(term.keyword, "matrix" if "n" in term.axes else "scalar", "fp32"))
        for term in own
        if term.role == "input"
    }
    x = leaf(Slot(PRODUCT, "matrix", "fp32", per_pair=variant.operation.columns == 2))
    outputs = function(variant.activation, x, **inputs)
    return Program({name: as_value(outputs[name]) for name in ("out", *(it.keyword for it in own)) if name in outputs})
