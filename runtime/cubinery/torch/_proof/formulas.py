"""Finds what a module computes by following its `forward`. Names and classes prove nothing.

The calls to children that hold weights are noted. Between them only elementwise functions are allowed, and those are
applied to sample numbers, so that any spelling of a formula is recognised.
"""

from __future__ import annotations

import math
import operator
import random
from collections.abc import Callable, Iterable
from functools import partial
from itertools import permutations
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
import torch.nn.functional as F
from torch import nn

from cubinery.torch._gates import Gate
from cubinery.torch._proof.interpreter import Guard, Interpreter, Unproven

#: Close together where activations bend, and then out to the end of fp16's range.
_SIZES = (*(step / 4 + 0.01 for step in range(24)), *(2.0**power for power in range(-8, 17)))
_SAMPLES = (*_SIZES, *(-size for size in _SIZES))
#: The two forms of GELU differ by 5e-4.
_TOLERANCE = 1e-8
#: Of a projection, for each layout: the parts that are the gate's and the up's.
_COLUMNS: dict[str, tuple] = {"concat": (0, 1), "interleaved": ("even", "odd")}


def _sigmoid(x: float) -> float:
    return (1 + math.tanh(x / 2)) / 2


def _gelu(x: float) -> float:
    return x * (1 + math.erf(x / math.sqrt(2))) / 2


_GATES: dict[str, Callable[[float], float]] = {
    "swiglu": lambda x: x * _sigmoid(x),
    "geglu": lambda x: x * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "reglu": lambda x: max(x, 0.0),
    "glu": _sigmoid,
}


_ACTIVATIONS: dict[str, Callable[[float], float]] = {
    "relu": _GATES["reglu"],
    "relu_sq": lambda x: max(x, 0.0) ** 2,
    "silu": _GATES["swiglu"],
    "gelu_tanh_approx": _GATES["geglu"],
    "gelu_erf": _gelu,
    "quick_gelu": lambda x: x * _sigmoid(1.702 * x),
}


class Formula(NamedTuple):
    """`down(activation(gate(x)) * up(x))`, by the children's names. It holds while `guard(module, constants)` does.

    An MLP with a plain activation has no `up`, and may have no `down`.
    """

    gate: str
    up: Any
    down: Any
    activation: str
    #: Where one child computes both: the half of its output that is the gate's.
    gate_half: int | None
    guard: Guard
    constants: tuple


class GateFormula(NamedTuple):
    """What an experts module does between its projections, while `guard(module, constants)` holds."""

    activation: Gate
    guard: Guard
    constants: tuple


_Found = TypeVar("_Found", Formula, GateFormula)


class _Tensor:
    """Stands for a tensor: what a few of its elements would be."""

    def __init__(self, samples: Iterable[float], call: _Call | None = None, bounds: frozenset = frozenset()) -> None:
        self._samples = tuple(samples)
        #: The magnitudes at which it, or what it was made from, was clamped.
        self._bounds = bounds
        #: Set for as long as this is the very output of that call.
        self._call = call

    def __getattr__(self, name: str) -> Any:
        if name not in _METHODS:
            raise Unproven(f"uses a tensor's {name}")
        return partial(_METHODS[name], self)

    def __getitem__(self, key: Any) -> _Tensor:
        for column, starts in enumerate(((None, 0), (1,))):
            if self._call and any(key == (..., slice(start, None, 2)) for start in starts):
                return _Tensor(self._call.outputs[_COLUMNS["interleaved"][column]])
        raise Unproven("indexes a tensor, other than a projection by its even and odd columns")

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise Unproven("depends on a tensor's values")

    __bool__ = __eq__ = __ne__ = __hash__ = __str__ = __format__ = _refuse


class _Call:
    def __init__(self, name: Any, given: tuple[float, ...], number: int) -> None:
        self.name, self.given = name, given
        #: The samples of its whole output, of its halves, and of its even and odd columns.
        self.outputs = {part: _shuffled(f"{number} {part}") for part in (None, 0, 1, "even", "odd")}


def _shuffled(seed: str) -> tuple[float, ...]:
    return tuple(random.Random(seed).sample(_SAMPLES, len(_SAMPLES)))


def _map(function: Callable[..., float], *operands: Any, inplace: bool = False) -> _Tensor:
    for operand in operands:
        if not isinstance(operand, _Tensor) and type(operand) not in (int, float):
            raise Unproven("computes with something that is neither a number nor made from its input")
    columns = [it._samples if isinstance(it, _Tensor) else (it,) * len(_SAMPLES) for it in operands]
    bounds = frozenset().union(*(it._bounds for it in operands if isinstance(it, _Tensor)))
    result = _Tensor(map(function, *columns), bounds=bounds)
    if not inplace:
        return result
    vars(operands[0]).update(vars(result))
    return operands[0]


def _unary(function: Callable[[float], float]) -> Callable[..., _Tensor]:
    return lambda input, inplace=False: _map(function, input, inplace=inplace)


def _binary(function: Callable[[float, float], float], inplace: bool = False) -> Callable[..., _Tensor]:
    return lambda input, other: _map(function, input, other, inplace=inplace)


def _chunk(input: _Tensor, chunks: int, dim: int = 0) -> tuple[_Tensor, _Tensor]:
    if input._call is None or (chunks, dim) != (2, -1):
        raise Unproven("splits a tensor, other than a projection into the halves of its last dimension")
    return _Tensor(input._call.outputs[0]), _Tensor(input._call.outputs[1])


def _clamp(input: _Tensor, min: Any = None, max: Any = None) -> _Tensor:
    low, high = -math.inf if min is None else min, math.inf if max is None else max
    result = _map(lambda *three: sorted(three)[1], input, low, high)
    result._bounds |= {abs(low), abs(high)} - {math.inf}
    return result


def _dropout(input: _Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> _Tensor:
    if training and p:
        raise Unproven("applies dropout")
    return input


_METHODS: dict[str, Callable] = {
    **{"sigmoid": _unary(_sigmoid), "relu": _unary(_GATES["reglu"]), "tanh": _unary(math.tanh)},
    **{"erf": _unary(math.erf), "square": _unary(lambda x: x * x), "chunk": _chunk, "contiguous": lambda input: input},
    **{name: _binary(getattr(operator, name)) for name in ("add", "sub", "mul", "pow")},
}
_METHODS["clamp"] = _clamp
_FUNCTIONS: dict[Any, Callable] = {
    **{getattr(home, name): it for name, it in _METHODS.items() for home in (torch, F) if hasattr(home, name)},
    F.silu: _unary(_GATES["swiglu"]),
    F.gelu: lambda input, approximate="none": _map({"none": _gelu, "tanh": _GATES["geglu"]}[approximate], input),
    F.dropout: _dropout,
    math.sqrt: math.sqrt,
}
for _name in ("add", "sub", "mul", "truediv", "pow"):
    _operator = getattr(operator, _name)
    setattr(_Tensor, f"__{_name}__", _binary(_operator))
    setattr(_Tensor, f"__i{_name}__", _binary(_operator, inplace=True))
    setattr(_Tensor, f"__r{_name}__", _binary(lambda a, b, function=_operator: function(b, a)))  # type: ignore[misc]


def prove(cls: type, module: nn.Module, gated: bool = True) -> tuple[Formula, ...]:
    """The formulas of `cls.forward(module, x)`. Unless it must be `gated`, a plain activation will do."""
    return _in_both_modes(partial(_follow, cls, module, gated))


def prove_gate(module: nn.Module, method: str) -> tuple[GateFormula, ...]:
    """Those of a method that takes the output of a projection with the gate's columns and the up's."""

    def follow(training: bool) -> GateFormula:
        interpreter, both = Interpreter(_FUNCTIONS, lambda *call: None, training), _Call("", (), 0)
        result = interpreter.run(None, method, module, _Tensor(both.outputs[None], both))
        # The samples show a clamp only within their range.
        if isinstance(result, _Tensor) and len(result._bounds) < 2 and all(0 < it < 2**15 for it in result._bounds):
            limit = min(result._bounds, default=math.inf)
            for layout, (gates, ups) in _COLUMNS.items():
                g = tuple(min(it, limit) for it in both.outputs[gates])
                u = tuple(max(-limit, min(it, limit)) for it in both.outputs[ups])
                oai = {"swiglu_oai": _ACTIVATIONS["quick_gelu"]}, result._samples, g, tuple(it + 1 for it in u)
                if name := _recognise(_GATES, result._samples, g, u) or _recognise(*oai):
                    gate = Gate(name, layout, float(limit) if result._bounds else None)
                    return GateFormula(gate, *interpreter.guard())
        raise Unproven("computes none of the kernels' gates")

    return _in_both_modes(follow)


def _in_both_modes(follow: Callable[[bool], _Found]) -> tuple[_Found, ...]:
    """In evaluation and in training. Raises `Unproven` if neither has a formula."""
    found, failure = [], None
    for training in (False, True):
        try:
            found.append(follow(training))
        except Unproven as error:
            failure = failure or error
    if not found and failure:
        raise failure
    # The kernels that a module has were looked for by its first formula.
    return tuple(it for it in found if it.activation == found[0].activation)


def _recognise(
    functions: dict[str, Callable[[float], float]], results: tuple, gates: tuple, ups: tuple = ()
) -> str | None:
    """Of the function that gives these results."""
    rows = list(zip(results, gates, ups or (1.0,) * len(gates), strict=True))
    for name, function in functions.items():
        if all(abs(got - function(g) * u) <= _TOLERANCE * abs(u) * max(abs(g), 1) for got, g, u in rows):
            return name
    return None


def _expect_no_clamp(value: Any) -> None:
    if isinstance(value, _Tensor) and value._bounds:
        raise Unproven("uses a tensor's clamp")


def _follow(cls: type, module: nn.Module, gated: bool, training: bool) -> Formula:
    calls: list[_Call] = []

    def call_child(name: str, arguments: tuple, keywords: dict) -> _Tensor | None:
        if next((child := module._modules[name]).parameters(), None) is None and not hasattr(child, "_weight"):
            return None
        if keywords or len(arguments) != 1 or not isinstance(arguments[0], _Tensor):
            raise Unproven(f"passes {name} something other than one tensor")
        _expect_no_clamp(arguments[0])
        calls.append(_Call(name, arguments[0]._samples, len(calls)))
        return _Tensor(calls[-1].outputs[None], calls[-1])

    interpreter, x = Interpreter(_FUNCTIONS, call_child, training), _Tensor(_SAMPLES)
    _expect_no_clamp(result := interpreter.run(cls, "forward", module, x))
    if not gated and len(calls) == 1 and isinstance(result, _Tensor):
        # As BERT has it: the second projection is in another module.
        calls.append(_Call(None, result._samples, 1))
        result = _Tensor(calls[-1].outputs[None])
    if len(calls) not in (2, 3) or x._samples != _SAMPLES or any(it.given != _SAMPLES for it in calls[:-1]):
        raise Unproven("does not pass its input to one or two projections, and their product to another")
    *first, down = calls
    if not isinstance(result, _Tensor) or result._samples != down.outputs[None]:
        raise Unproven(f"does not return the output of {down.name} as it is")
    parts = [(it, None) for it in first] if len(first) == 2 else [(first[0], 0), (first[0], 1)]
    for (gate, gate_half), (up, up_half) in permutations(parts):
        if activation := _recognise(_GATES, down.given, gate.outputs[gate_half], up.outputs[up_half]):
            return Formula(gate.name, up.name, down.name, activation, gate_half, *interpreter.guard())
    if not gated and len(first) == 1 and (activation := _recognise(_ACTIVATIONS, down.given, first[0].outputs[None])):
        return Formula(first[0].name, None, down.name, activation, None, *interpreter.guard())
    raise Unproven(f"passes {down.name} something other than one of {', '.join(_GATES)} of its projections")
