"""The operations of a launch plan.

Every value is a pattern of 1 to 64 bits; an operation decides whether it is signed, unsigned or a float. Every
operation is total, so that a branch which is not taken can be evaluated too. A plan's guards report the failures.
"""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

FLOAT_BITS = (32, 64)


class Op(NamedTuple):
    #: How each operand is read: `u` unsigned, `s` signed, `w` as any integer with the right low bits.
    reads: str
    #: Whether these widths are allowed, given the result's and then the operands'.
    accepts: Callable[..., bool]
    #: An expression whose low `bits` bits are the result. `source` is the first operand's width.
    python: str
    #: The same in C, where it differs: over `int64_t` for `s` and else `uint64_t`, with export-c's own helpers.
    c: str | None = None

    def render(self, bits: int, source: int, operands: Sequence[str]) -> str:
        return self.python.format(*operands, bits=bits, source=source)


def _same(bits: int, *operands: int) -> bool:
    return all(operand == bits for operand in operands)


def _compare(bits: int, left: int, right: int) -> bool:
    return bits == 1 and left == right


def _floats(bits: int, *operands: int) -> bool:
    return bits in FLOAT_BITS and _same(bits, *operands)


def _compare_floats(bits: int, left: int, right: int) -> bool:
    return bits == 1 and _floats(left, right)


OPS = {
    "add": Op("ww", _same, "{0} + {1}"),
    "sub": Op("ww", _same, "{0} - {1}"),
    "mul": Op("ww", _same, "{0} * {1}"),
    "udiv": Op("uu", _same, "{0} // {1} if {1} else 0", "{1} ? {0} / {1} : 0"),
    "urem": Op("uu", _same, "{0} % {1} if {1} else {0}", "{1} ? {0} % {1} : {0}"),
    "sdiv": Op("ss", _same, "{0} // {1} if {0} >= 0 and {1} > 0 else divide({0}, {1})", "divide({0}, {1})"),
    "srem": Op(
        "ss", _same, "{0} % {1} if {0} >= 0 and {1} > 0 else {0} - divide({0}, {1}) * {1}", "remainder_of({0}, {1})"
    ),
    "and": Op("ww", _same, "{0} & {1}"),
    "or": Op("ww", _same, "{0} | {1}"),
    "xor": Op("ww", _same, "{0} ^ {1}"),
    "shl": Op("wu", _same, "{0} << ({1} % {bits})"),
    "lshr": Op("uu", _same, "{0} >> ({1} % {bits})"),
    "ashr": Op("su", _same, "{0} >> ({1} % {bits})"),
    "umin": Op("uu", _same, "{0} if {0} < {1} else {1}", "{0} < {1} ? {0} : {1}"),
    "umax": Op("uu", _same, "{0} if {0} > {1} else {1}", "{0} > {1} ? {0} : {1}"),
    "smin": Op("ss", _same, "{0} if {0} < {1} else {1}", "{0} < {1} ? {0} : {1}"),
    "smax": Op("ss", _same, "{0} if {0} > {1} else {1}", "{0} > {1} ? {0} : {1}"),
    "ctlz": Op("u", _same, "{bits} - ({0}).bit_length()", "{bits} - bit_length({0})"),
    "ceil_log2": Op("u", _same, "({0} - 1).bit_length() if {0} else 0", "{0} ? bit_length({0} - 1) : 0"),
    "eq": Op("uu", _compare, "{0} == {1}"),
    "ult": Op("uu", _compare, "{0} < {1}"),
    "slt": Op("ss", _compare, "{0} < {1}"),
    "select": Op(
        "uww", lambda bits, test, *sides: test == 1 and _same(bits, *sides), "{1} if {0} else {2}", "{0} ? {1} : {2}"
    ),
    "zext": Op("u", lambda bits, source: bits > source, "{0}"),
    "sext": Op("s", lambda bits, source: bits > source, "{0}"),
    "trunc": Op("w", lambda bits, source: bits < source, "{0}"),
    "fadd": Op("uu", _floats, "bits{bits}(float{bits}({0}) + float{bits}({1}))"),
    "fsub": Op("uu", _floats, "bits{bits}(float{bits}({0}) - float{bits}({1}))"),
    "fmul": Op("uu", _floats, "bits{bits}(float{bits}({0}) * float{bits}({1}))"),
    "fdiv": Op("uu", _floats, "bits{bits}(divide_floats(float{bits}({0}), float{bits}({1})))"),
    "feq": Op("uu", _compare_floats, "float{source}({0}) == float{source}({1})"),
    "flt": Op("uu", _compare_floats, "float{source}({0}) < float{source}({1})"),
    "fcast": Op("u", lambda bits, source: {bits, source} == {32, 64}, "bits{bits}(float{source}({0}))"),
    "sitofp": Op("s", lambda bits, source: bits in FLOAT_BITS, "bits{bits}(to_float({0}, {bits}))"),
    "uitofp": Op("u", lambda bits, source: bits in FLOAT_BITS, "bits{bits}(to_float({0}, {bits}))"),
    "fptoi": Op("u", lambda bits, source: source in FLOAT_BITS, "to_integer(float{source}({0}))"),
}


def signed(value: int, bits: int) -> int:
    half = 1 << bits - 1
    return (value + half) % (2 * half) - half


def _divide(left: int, right: int) -> int:
    quotient = abs(left) // abs(right) if right else 0
    return quotient if (left < 0) == (right < 0) else -quotient


def _divide_floats(left: float, right: float) -> float:
    return left / right if right else left * math.copysign(math.inf, right)


def _to_float(value: int, bits: int) -> float:
    excess = abs(value).bit_length() - 53
    if bits == 32 and excess > 0 and value % (1 << excess):
        # Rounding to odd here keeps the second rounding, to 32 bits, correct.
        value = (value >> excess | 1) << excess
    return float(value)


def _double(value: float) -> float:
    """An integer can be too large even for this."""
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def _bits32(value: float) -> int:
    try:
        return int.from_bytes(struct.pack("<f", _double(value)), "little")
    except OverflowError:
        return 0x7F800000 if value > 0 else 0xFF800000


#: The names that the expressions use.
HELPERS: dict[str, Any] = {
    "signed": signed,
    "divide": _divide,
    "divide_floats": _divide_floats,
    "to_float": _to_float,
    "to_integer": lambda value: int(value) if math.isfinite(value) else 0,
    "bits32": _bits32,
    "bits64": lambda value: int.from_bytes(struct.pack("<d", _double(value)), "little"),
    "float32": lambda bits: struct.unpack("<f", bits.to_bytes(4, "little"))[0],
    "float64": lambda bits: struct.unpack("<d", bits.to_bytes(8, "little"))[0],
}
