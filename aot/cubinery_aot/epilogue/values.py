"""The primitives, and the values that record them while an epilogue function is traced."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from cubinery._device.frameworks import is_torch
from cubinery_aot.errors import BuildError

#: A value has one element for each column, one for each pair of columns, or is the same along a row.
COLUMNS, PAIRS, UNIFORM = "columns", "pairs", "uniform"
_KINDS = ("bool", "int", "float")


class EpilogueError(BuildError):
    """An epilogue function does something that a kernel cannot."""


class Primitive(NamedTuple):
    #: Its name in torch, and its meaning for Python's numbers.
    torch: str
    python: Callable[..., Any]
    #: The kinds that it computes in. Its operands become the first of these that holds them all.
    takes: tuple[str, ...] = ("float",)
    compares: bool = False


_NUMBERS, _BITS = ("int", "float"), ("bool", "int")
PRIMITIVES = {
    **{name: Primitive(name, getattr(operator, name), _NUMBERS) for name in ("add", "sub", "mul", "neg", "abs")},
    **{name: Primitive(name, getattr(operator, name), _NUMBERS, True) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    **{name: Primitive(name, getattr(math, name)) for name in ("exp", "expm1", "log", "log2", "log1p", "sqrt")},
    **{name: Primitive(name, getattr(math, name)) for name in ("sin", "cos", "tanh", "erf", "floor", "ceil")},
    "round": Primitive("round", round),
    "exp2": Primitive("exp2", lambda x: 2.0**x),
    "rsqrt": Primitive("rsqrt", lambda x: x**-0.5),
    "sigmoid": Primitive("sigmoid", lambda x: (1 + math.tanh(x / 2)) / 2),
    "div": Primitive("div", operator.truediv),
    "minimum": Primitive("minimum", min, _NUMBERS),
    "maximum": Primitive("maximum", max, _NUMBERS),
    "where": Primitive("where", lambda condition, a, b: a if condition else b, _KINDS),
    "floordiv": Primitive("floor_divide", operator.floordiv, ("int",)),
    "lshift": Primitive("bitwise_left_shift", operator.lshift, ("int",)),
    "rshift": Primitive("bitwise_right_shift", operator.rshift, ("int",)),
    "and": Primitive("bitwise_and", operator.and_, _BITS),
    "or": Primitive("bitwise_or", operator.or_, _BITS),
    "xor": Primitive("bitwise_xor", operator.xor, _BITS),
    "invert": Primitive("bitwise_not", lambda x: not x if isinstance(x, bool) else ~x, _BITS),
}


class Value:
    """A step of a traced function: a primitive, a conversion, a move within pairs, or a leaf.

    A leaf is an `input` or a `constant`, and has a `name` in place of operands.
    """

    #: NumPy's scalars then leave the operation to this class.
    __array_ufunc__ = None

    def __init__(self, op: str, operands: tuple[Value, ...], kind: str, width: str, name: str = "") -> None:
        self.op, self.operands, self.kind, self.width, self.name = op, operands, kind, width, name

    @property
    def number(self) -> Any:
        """Of a constant."""
        return float(self.name) if self.kind == "float" else int(self.name) if self.kind == "int" else self.name == "1"

    def __repr__(self) -> str:
        return f"<a traced {self.kind}>"

    def __bool__(self) -> NoReturn:
        raise EpilogueError(
            "if, and, or, not, min and max need one answer for all elements. "
            "Use math.where, & | ~, math.minimum and math.maximum."
        )

    def _refuse_number(self) -> NoReturn:
        raise EpilogueError(
            "a value has no number until the kernel runs. Use cubinery_aot.epilogue.math, not Python's or torch's."
        )

    __float__ = __int__ = __index__ = _refuse_number

    def __getitem__(self, index: Any) -> NoReturn:
        raise EpilogueError(
            "a function sees one element, so it cannot index or unpack. For pairs, use math.split_pairs."
        )

    def __pos__(self) -> Value:
        return self

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __floordiv__(self, other: Any) -> Any:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _floor_divide(other, self)

    def __pow__(self, exponent: Any) -> Any:
        if not (isinstance(exponent, numbers.Real) and float(exponent).is_integer()):
            return apply("exp2", exponent * apply("log2", self))
        if (count := int(float(exponent))) < 0:
            return 1 / convert(self, "float") ** -count
        if count < 2:
            return self if count else apply("where", self == self, 1.0, 1.0)
        root = self ** (count // 2)
        return root * root * self if count % 2 else root * root

    def __rpow__(self, base: Any) -> Any:
        return apply("exp2", self * apply("log2", base))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"a traced value has no {name}. Use operators, and the functions of math.")

    __hash__ = object.__hash__


def _floor_divide(a: Any, b: Any) -> Any:
    return apply("floor", a / b) if "float" in (as_value(a).kind, as_value(b).kind) else apply("floordiv", a, b)


def _operator(op: str, order: int) -> Callable[..., Any]:
    return lambda *operands: apply(op, *operands[::order])


class Output:
    """What only a `return` can take: a matrix with a type of its own, or a reduction along each row."""

    def __init__(self, value: Value, kind: str = "matrix", dtype: str = "out") -> None:
        self.value, self.kind, self.dtype = value, kind, dtype if kind == "matrix" else "fp32"


# `Output` has them only to say why it cannot be computed with.
for _class in (Value, Output):
    for _op in ("add", "sub", "mul", "div", "lshift", "rshift", "and", "or", "xor"):
        setattr(_class, f"__{_op.replace('div', 'truediv')}__", _operator(_op, 1))
        setattr(_class, f"__r{_op.replace('div', 'truediv')}__", _operator(_op, -1))
    for _op in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert"):
        setattr(_class, f"__{_op}__", _operator(_op, 1))


def as_value(operand: Any) -> Value:
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, Output):
        raise EpilogueError("what row_sum, row_max, row_logsumexp and stored_as give can only be returned.")
    if not isinstance(operand, numbers.Real):
        raise EpilogueError(
            f"an operand is of type {type(operand).__name__}; it must be a number or come from the function's "
            "arguments. Declare an array as an input."
        )
    if not isinstance(operand, numbers.Integral):
        return Value("constant", (), "float", UNIFORM, repr(float(operand)))
    return Value("constant", (), "bool" if isinstance(operand, bool) else "int", UNIFORM, str(int(operand)))


def convert(value: Value, kind: str) -> Value:
    """To a kind that holds it."""
    if value.op == "constant":
        if kind == "int" and not -(2**31) <= value.number < 2**31:
            raise EpilogueError(f"{value.number} does not fit an int32.")
        return as_value({"float": float, "int": int, "bool": bool}[kind](value.number))
    return value if value.kind == kind else Value(f"to_{kind}", (value,), kind, value.width)


def apply(op: str, *operands: Any) -> Any:
    """A primitive: on tensors by torch, on numbers by Python, and otherwise recorded."""
    primitive = PRIMITIVES[op]
    if not any(isinstance(it, (Value, Output)) for it in operands):
        return _on_tensors(primitive, operands) if any(map(is_torch, operands)) else primitive.python(*operands)
    values = list(map(as_value, operands))
    conditions, data = values[: op == "where"], values[op == "where" :]
    if conditions and conditions[0].kind != "bool":
        raise EpilogueError(f"the condition of where is of type {conditions[0].kind}; it must be a comparison.")
    widest = max(_KINDS.index(it.kind) for it in data)
    kind = next((it for it in primitive.takes if _KINDS.index(it) >= widest), None)
    if kind is None:
        raise EpilogueError(f"{op} takes {' or '.join(primitive.takes)}, and not float.")
    widths = {it.width for it in values} - {UNIFORM}
    if len(widths) > 1:
        raise EpilogueError(
            "one operand has a value for each column, and another for each pair. Use math.split_pairs on the first."
        )
    converted = (*conditions, *(convert(it, kind) for it in data))
    return Value(op, converted, "bool" if primitive.compares else kind, next(iter(widths), UNIFORM))


def _on_tensors(primitive: Primitive, operands: tuple) -> Any:
    import torch

    device = next(it.device for it in operands if is_torch(it))
    # A tensor of no dimensions leaves the others' precision as it is.
    tensors = [
        it if is_torch(it) else torch.full((), it, device=device, dtype=torch.float64 if type(it) is float else None)
        for it in operands
    ]
    return getattr(torch, primitive.torch)(*tensors)


def pick(side: str, value: Value) -> Value:
    """The `even` or the `odd` column of each pair."""
    if value.width != COLUMNS:
        raise EpilogueError("split_pairs needs a value for each column.")
    return Value(side, (value,), value.kind, PAIRS)


def join(even: Value, odd: Value) -> Value:
    if COLUMNS in (even.width, odd.width) or PAIRS not in (even.width, odd.width):
        raise EpilogueError("join_pairs needs values for each pair, such as split_pairs gives.")
    kind = max(even.kind, odd.kind, key=_KINDS.index)
    return Value("join", (convert(even, kind), convert(odd, kind)), kind, COLUMNS)
