"""A matrix in global memory, and its TMA descriptor."""

from __future__ import annotations

from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from cubinery_aot.hopper import ptx
from cubinery_aot.hopper.control import max_
from cubinery_aot.hopper.smem import SmemLayout
from cubinery_aot.hopper.work_tile import WorkTile

#: The length in lines of a ragged descriptor's window, and so the limit of a group's.
WINDOW = 2**30
_UNITS = {8: cutlass.Uint8, 16: cutlass.Uint16, 32: cutlass.Uint32}


def unit_bytes(layout: SmemLayout) -> int:
    """Descriptors count whole bytes at least, so two e2m1 values make one unit."""
    return max(1, layout.bits // 8)


def in_units(layout: SmemLayout, elements: Any) -> Any:
    return elements >> 1 if layout.bits == 4 else elements


def backward_stride(line_stride: Any) -> Any:
    return -line_stride & 2**64 // WINDOW - 1


class View(NamedTuple):
    """Batches of `outer` lines of `inner` contiguous units. Strides are in bytes."""

    address: Int64
    inner: Int32
    outer: Int32
    batches: Int32
    line_stride: Int64
    batch_stride: Int64

    def line_address(self, work: WorkTile, line: Int32, ragged: bool) -> Int64:
        if ragged:
            return self.address + Int64(work.start + line) * self.line_stride
        return self.address + Int64(work.batch) * self.batch_stride + Int64(line) * self.line_stride

    def lines(self, work: WorkTile, ragged: bool) -> Int32:
        return work.end - work.start if ragged else self.outer


class TensorMap(NamedTuple):
    """A descriptor of units, lines and batches. Loads beyond its extents give zeros, and stores there are dropped.

    A ragged matrix has a window of lines in place of batches: the third coordinate, whose stride is one line too,
    slides the window until it ends where the group ends. So TMA itself keeps a group from its neighbour. A fourth
    coordinate takes the window's length off the address again, by wrapping around 2^64. Moving the base address back
    would be simpler, but a load needs that address to be mapped.
    """

    atom: cute.CopyAtom
    window: Int32 | None
    #: With masked rows, each batch has a window of its own, and a fifth coordinate picks it.
    first_batch: Int32 | None

    @classmethod
    def build(
        cls, view: View, layout: SmemLayout, box_lines: int, ragged: bool = False, batched: bool = False
    ) -> TensorMap:
        """On the host. One copy moves `box_lines` lines of one panel."""
        unit = unit_bytes(layout)
        # An extent cannot be 0. Whoever uses such a map stays outside its one element.
        shape: tuple = (max_(view.inner, 1), max_(view.outer, 1), view.batches)
        strides: tuple = (view.line_stride, view.batch_stride)
        if ragged:
            # A stride cannot be negative. This one, times the fourth coordinate, is -WINDOW lines modulo 2^64, so it
            # relies on TMA's address wrapping around, which NVIDIA does not document. Every access to a ragged matrix
            # wraps, so on a GPU or driver that disagrees, every ragged artifact fails `cubinery verify`.
            shape = (shape[0], Int32(WINDOW), view.outer + 1, Int32(WINDOW + 1))
            strides = (view.line_stride, view.line_stride, backward_stride(view.line_stride))
        if batched:
            shape, strides = (*shape, view.batches), (*strides, view.batch_stride)
        pointer = cute.make_ptr(_UNITS[8 * unit], view.address, cutlass.AddressSpace.gmem, assumed_align=16)
        steps = (cute.assume(stride >> unit.bit_length() - 1, divby=16 // unit) for stride in strides)
        tensor = cute.make_tensor(pointer, cute.make_layout(shape, stride=(1, *steps)))
        box = (layout.swizzle_bytes // unit, box_lines)
        swizzle = cute.make_swizzle(layout.swizzle_bytes.bit_length() - 5, 4, 3)
        layout = cute.make_composed_layout(swizzle, 0, cute.make_layout(box))
        # Loads, multicast loads and stores all take the same descriptor.
        atom, _ = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), tensor, layout, box)
        return cls(atom, Int32(WINDOW) if ragged else None, Int32(0) if batched else None)

    @property
    def descriptor(self) -> Int64:
        return ptx.descriptor_address(self.atom)

    def coords(self, work: WorkTile, inner: Any, line: Any) -> tuple:
        if self.window is None:
            return inner, line, work.batch
        batch = () if self.first_batch is None else (work.batch,)
        return inner, self.window - (work.end - work.start) + line, work.end, self.window, *batch
