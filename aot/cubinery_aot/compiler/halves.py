"""Conversions between 32-bit and 16-bit floats, in terms of a plan's operations. Ties round to even."""

from __future__ import annotations

from cubinery_aot.compiler.graph import Graph

#: As LLVM names them.
HALVES = ("f16", "bf16")
_INFINITY = 0x7F800000


def narrow(graph: Graph, single: int, kind: str) -> int:
    do = graph.with_const
    size = do("and", single, 0x7FFFFFFF)

    def below(limit: int, yes: int, no: int) -> int:
        return graph.apply("select", graph.apply("ult", size, graph.const(32, limit), bits=1), yes, no)

    def rounded(value: int, dropped: int) -> int:
        odd = do("and", do("lshr", value, dropped), 1)
        return do("lshr", graph.apply("add", do("add", value, (1 << dropped - 1) - 1), odd), dropped)

    if kind == "bf16":
        number, nan = rounded(size, 16), 0x7FC0
    else:
        # Beside 0.5, the last bit of a 32-bit float is worth the smallest subnormal, so adding it does the rounding.
        subnormal = do("sub", do("fadd", size, 0x3F000000), 0x3F000000)
        normal = do("umin", rounded(do("sub", size, 112 << 23), 13), 0x7C00)
        number, nan = below(113 << 23, subnormal, normal), 0x7E00
    sign = do("and", do("lshr", single, 16), 0x8000)
    return graph.resize(graph.apply("or", sign, below(_INFINITY + 1, number, graph.const(32, nan))), 16)


def widen(graph: Graph, half: int, kind: str) -> int:
    do, bits = graph.with_const, graph.resize(half, 32)
    if kind == "bf16":
        return do("shl", bits, 16)
    size = do("shl", do("and", bits, 0x7FFF), 13)
    finite = graph.apply("ult", size, graph.const(32, 0x7C00 << 13), bits=1)
    # Multiplying by 2**112 corrects the exponent's bias, for subnormals too.
    number = graph.apply("select", finite, do("fmul", size, (127 + 112) << 23), do("or", size, _INFINITY))
    return graph.apply("or", number, do("shl", do("and", bits, 0x8000), 16))
