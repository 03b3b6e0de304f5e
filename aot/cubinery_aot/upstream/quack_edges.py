"""Ends of output lines that TMA must not store.

A TMA store writes whole pieces of 16 bytes, even past a line's end, and needs an aligned start. So its descriptor
covers only such pieces, and the warp that issues it copies the rest from the staging buffer.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import AddressSpace, Float32, Int32, Int64, cute
from quack.cute_dsl_utils import ParamsBase

from cubinery_aot.hopper.control import max_, repeat, select, when


@dataclass
class Edge(ParamsBase):
    #: The whole output, `(l, m, n)`.
    tensor: cute.Tensor
    #: Along a line: where TMA's part ends, and where the line does. Both are 0 for an absent output.
    covered: Int32
    end: Int32
    #: Which of `m` (0) and `n` (1) is contiguous.
    axis: int


class Staging(NamedTuple):
    """Where a block's tile waits, one subtile at a time, for its TMA store."""

    buffers: cute.Tensor
    tile: tuple[int, int]
    subtile: Any


def split(tensor: cute.Tensor, given: Any = True) -> tuple[cute.Tensor, Edge]:
    """The part of an output for TMA, and the rest."""
    axis = int(isinstance(tensor.stride[2], int))
    address, end = tensor.iterator.toint(), select(given, Int32(tensor.shape[1 + axis]), Int32(0))
    covered = end & -(128 // tensor.element_type.width)
    if tensor.iterator.alignment < 16:
        covered = select(address & 15 == 0, covered, Int32(0))
    shape = list(tensor.shape)
    shape[1 + axis] = max_(covered, Int32(1))
    start = cute.make_ptr(tensor.element_type, address & -16, AddressSpace.gmem, assumed_align=16)
    mapped = cute.make_tensor(start, cute.make_layout(tuple(shape), stride=tensor.stride))
    return mapped, Edge(tensor, covered, end, axis)


def completed(store: Any, edge: Edge, tile_index: Any, groups: Any, adds: bool = False) -> Callable[..., None]:
    """quack's function that stores a subtile, with the edge. One whole warp calls it, once the buffer is written."""
    staging: Staging = store.staging
    axis, batch = edge.axis, tile_index[3]
    corner = [tile_index[i] * staging.tile[i] for i in (0, 1)]

    def copy_edge(buffer: Int32, subtile: Any) -> None:
        places = cute.zipped_divide(cute.make_identity_tensor(staging.tile), staging.subtile)
        extents = [cute.size(places, mode=[0, i]) for i in (0, 1)]
        matrix, first_row, lines = batch, Int32(0), Int32(edge.tensor.shape[2 - axis])
        if groups.varlen_m:
            matrix, first_row, lines = 0, groups.params.cu_seqlens_m[batch], groups.len_m(batch)

        def place(along: Int32, line: Any) -> tuple[tuple, list[Int32]]:
            local = (line, along) if axis else (along, line)
            return local, [corner[i] + offset for i, offset in enumerate(places[local, subtile])]

        def copy_element(along: Int32, line: Int32) -> None:
            local, (row, col) = place(along, line)
            with when((row if axis else col) < lines):
                target = (Int64(matrix), Int64(first_row + row), Int64(col))
                value = staging.buffers[(*local, buffer)]
                if adds:
                    value = (value.to(Float32) + edge.tensor[target].to(Float32)).to(edge.tensor.element_type)
                edge.tensor[target] = value

        def copy_across_lines(along: Int32) -> None:
            position = place(along, 0)[1][axis]
            with when((position >= edge.covered) & (position < edge.end)):
                repeat(cute.arch.lane_idx(), extents[1 - axis], lambda line: copy_element(along, line), step=32)
            cute.arch.sync_warp()

        repeat(0, extents[axis], copy_across_lines)

    def store_subtile(src_idx: Int32, dst_idx: Any) -> None:
        with when(edge.covered > 0):
            store(src_idx=src_idx, dst_idx=dst_idx)
        with when((edge.covered < edge.end) & (edge.covered < corner[axis] + staging.tile[axis])):
            copy_edge(src_idx, dst_idx)

    return store_subtile
