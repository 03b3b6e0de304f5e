"""`cuTensorMapEncodeTiled`, in terms of a plan's operations.

NVIDIA does not document a TMA descriptor's bytes. These are the ones that the DSL writes itself for a TMA atom.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from cubinery_aot.compiler.graph import Graph
from cubinery_aot.compiler.mlir import UnliftableError

_WORDS = 16
_ROUNDS_TO_TF32 = 1 << 9
#: For each `CUtensorMapDataType`, an element's bytes and the descriptor's code for it.
_TYPES = [(1, 0), (2, 1), (4, 2), (4, 3), (8, 4), (8, 5), (2, 6), (4, 7), (8, 9), (2, 10), (4, 8)]
_TYPES += [(4, 7 | _ROUNDS_TO_TF32), (4, 8 | _ROUNDS_TO_TF32)]
#: A tensor that spans so many bytes has bit 21 of the flags set.
_LARGE = 1 << 17


class TiledMap(NamedTuple):
    """The call's arguments. The address and the lists are 64-bit nodes."""

    dtype: int
    address: int
    extents: Sequence[int]
    #: In bytes, of every dimension but the first.
    strides: Sequence[int]
    box: Sequence[int]
    element_strides: Sequence[int]
    interleave: int
    swizzle: int
    l2_promotion: int
    fills_with_nan: int


def encode(graph: Graph, it: TiledMap) -> tuple[list[int], int]:
    """The descriptor as 64-bit nodes, and the condition under which the driver would refuse these arguments."""
    if it.dtype >= len(_TYPES) or it.interleave or it.swizzle > 3:
        raise UnliftableError("makes a tensor map with packed elements, interleaving or a swizzle of wider atoms")
    (size, code), do, apply = _TYPES[it.dtype], graph.with_const, graph.apply
    words = [graph.const(64, 0)] * _WORDS
    faults = []

    def put(at: int, bits: int, value: int) -> None:
        words[at // 64] = apply("or", words[at // 64], do("shl", do("and", value, (1 << bits) - 1), at % 64))

    def above(value: int, most: int) -> int:
        return apply("ult", graph.const(64, most), value, bits=1)

    def put_less_one(at: int, bits: int, value: int) -> None:
        put(at, bits, do("sub", value, 1))
        faults.append(above(do("sub", value, 1), (1 << bits) - 1))

    flags = 2 | len(it.extents) - 1 << 4 | code << 7 | it.swizzle << 13 | it.fills_with_nan << 15
    put(0, 64, it.address)
    put(64, 32, graph.const(64, flags | it.l2_promotion << 17))
    span = do("mul", it.extents[0], size)
    for axis, (extent, stride) in enumerate(zip(it.extents[1:], it.strides, strict=True)):
        put(96 + 32 * axis, 32, do("lshr", stride, 4))
        put(224 + 4 * axis, 4, do("lshr", stride, 36))
        faults.append(above(do("and", stride, ~((1 << 40) - 16)), 0))
        # Held small, so that no product wraps.
        span = apply("add", span, apply("mul", do("umin", do("sub", extent, 1), _LARGE), stride))
    put(85, 1, graph.resize(above(span, _LARGE - 1), 64))
    for axis, (extent, box, step) in enumerate(zip(it.extents, it.box, it.element_strides, strict=True)):
        put_less_one(256 + 32 * axis, 32, extent)
        put_less_one(416 + 3 * axis, 3, step)
        put_less_one(440 + 8 * axis, 8, box)
    row = do("mul", it.box[0], size)
    faults += [above(do("and", value, 15), 0) for value in (it.address, row)]
    faults += [above(row, 16 << it.swizzle)] if it.swizzle else []
    return words, reduce(lambda left, right: apply("or", left, right), faults)
