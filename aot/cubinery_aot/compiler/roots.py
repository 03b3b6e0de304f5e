"""A correctly rounded square root, in terms of a plan's operations. So every runtime and the exported C have it."""

from __future__ import annotations

from cubinery._plan.ops import HELPERS
from cubinery_aot.compiler.graph import Graph

_FRACTION, _BIAS = 52, 1023
_INFINITY, _NAN = 0x7FF << _FRACTION, 0xFFF8 << 48
#: From a guess that is 6% off, these come within one unit in the last place.
_NEWTON_STEPS = 4


def square_root(graph: Graph, x: int) -> int:
    if graph.bits(x) == 32:
        # Rounding twice does no harm, since a double has more than twice the bits.
        return graph.apply("fcast", square_root(graph, graph.apply("fcast", x, bits=64)), bits=32)
    do, apply = graph.with_const, graph.apply

    def number(value: float) -> int:
        return graph.const(64, HELPERS["bits64"](value))

    def below(left: int, right: int, op: str = "ult") -> int:
        return apply(op, left, right, bits=1)

    is_subnormal = below(x, graph.const(64, 1 << _FRACTION))
    normal = apply("select", is_subnormal, apply("fmul", do("and", x, (1 << _FRACTION) - 1), number(2.0**108)), x)
    exponent = do("lshr", normal, _FRACTION)
    # What is left, from 1 to 4, when an even power of two is taken out.
    small_exponent = do("add", do("and", do("xor", exponent, 1), 1), _BIAS)
    rest = apply("or", do("and", normal, (1 << _FRACTION) - 1), do("shl", small_exponent, _FRACTION))
    root = do("add", do("lshr", rest, 1), _BIAS << _FRACTION - 1)
    for _ in range(_NEWTON_STEPS):
        root = apply("fmul", apply("fadd", root, apply("fdiv", rest, root)), number(0.5))

    # As integers, r is the nearest root of n if -r < n - r² <= r. That difference is small, so 64 bits hold it.
    r, n = (apply("fptoi", apply("fmul", it, number(2.0**_FRACTION)), bits=64) for it in (root, rest))
    excess = apply("sub", do("shl", n, _FRACTION), apply("mul", r, r))
    too_low, fits = below(r, excess, "slt"), below(apply("sub", graph.const(64, 0), r), excess, "slt")
    r = apply("add", do("sub", r, 1), apply("add", graph.resize(too_low, 64), graph.resize(fits, 64)))
    # The leading bit of r adds one to the exponent.
    result = apply("add", do("shl", do("lshr", do("add", exponent, _BIAS - 2), 1), _FRACTION), r)

    is_own_root = apply("or", do("eq", do("shl", x, 1), 0), do("eq", x, _INFINITY))
    result = apply("select", below(x, graph.const(64, _INFINITY)), result, graph.const(64, _NAN))
    result = apply("fmul", result, apply("select", is_subnormal, number(2.0**-54), number(1.0)))
    return apply("select", is_own_root, x, result)
