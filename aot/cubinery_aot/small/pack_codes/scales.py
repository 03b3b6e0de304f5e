"""The part of `pack_codes` that writes all that follows a matrix's codes. A thread makes one word of a panel."""

from __future__ import annotations

from functools import reduce
from operator import or_
from typing import NamedTuple

from cutlass import Int32, Int64, cute

from cubinery._spec.code_layouts import AWQ_ZERO_WORDS, GPTQ_OFFSET, GPTQ_ZERO_WORDS, ZERO_BYTES
from cubinery._spec.packing import PANEL_K, RECORD_ROWS
from cubinery_aot.hopper import ptx
from cubinery_aot.hopper.control import ceil_div, divide, either, select, when

#: So many neighbouring threads write a sector of one panel, and the next ones that of the next panel. They then read
#: whole sectors too, whether the source is contiguous along its rows or along its groups.
_SECTOR_WORDS = 8


class _Values(NamedTuple):
    """Scales or zero points. Strides are in bytes."""

    address: Int64
    matrix_stride: Int64
    line_stride: Int64
    group_stride: Int64

    def at(self, matrix: Int64, line: Int32, group: Int32) -> Int64:
        return (
            self.address
            + matrix * self.matrix_stride
            + Int64(line) * self.line_stride
            + Int64(group) * self.group_stride
        )


class Parameters(NamedTuple):
    scales: _Values
    zeros: _Values
    #: Where the first matrix's codes end, and the bytes from there to the matrix's end and to its first panel.
    target: Int64
    target_stride: Int64
    size: Int64
    gap: Int32
    n: Int32
    groups: Int32
    #: The logarithms of a scale's bytes, and of the groups in a panel.
    scale_shift: Int32
    group_shift: Int32
    zero_layout: Int32
    panels: Int32
    panel_words: Int32
    record_words: Int32


def parameters(
    scales: cute.Tensor,
    zeros: cute.Tensor,
    data: cute.Tensor,
    code_bytes: Int64,
    zero_layout: Int32,
    group: Int32,
    gap: Int32,
    panels: Int32,
    record_bytes: Int32,
) -> Parameters:
    """From the host function's arguments."""
    (n, groups, width), record_words = map(Int32, scales.shape[1:]), record_bytes >> 2
    of_scales, of_zeros = (_Values(it.iterator.toint(), *map(Int64, it.stride[:3])) for it in (scales, zeros))
    target = data.iterator.toint() + code_bytes, Int64(data.stride[0]), Int64(data.shape[1]) - code_bytes
    group_shift = reduce(or_, (select(group == PANEL_K >> shift, shift, 0) for shift in (1, 2, 3)))
    words = ceil_div(n, RECORD_ROWS) * record_words, record_words
    return Parameters(of_scales, of_zeros, *target, gap, n, groups, width - 1, group_shift, zero_layout, panels, *words)


def threads(p: Parameters) -> Int32:
    """For one matrix. Its padding needs fewer than any CTA has."""
    return ceil_div(p.panel_words, _SECTOR_WORDS) * _SECTOR_WORDS * p.panels


def pack(p: Parameters, matrix: Int64, thread: Int32) -> None:
    target, panel_bytes = p.target + matrix * p.target_stride, Int64(p.panel_words) * 4
    with when(4 * thread < p.gap):
        ptx.store("global", target + Int64(4 * thread), Int32(0))
    with when((tail := Int64(p.gap) + Int64(p.panels) * panel_bytes + Int64(thread) * 4) < p.size):
        ptx.store("global", target + tail, Int32(0))

    sector, within = divide(thread, _SECTOR_WORDS)
    sector, panel = divide(sector, p.panels)
    word = sector * _SECTOR_WORDS + within
    record, at = divide(word, p.record_words)
    scale_words = Int32(RECORD_ROWS // 4) << p.group_shift + p.scale_shift

    def place(index: Int32) -> tuple[Int32, Int32, Int32]:
        """The row and the group of a record's scale, and whether the matrix has it."""
        row = record * RECORD_ROWS + (index >> p.group_shift)
        group = (panel << p.group_shift) + (index & (Int32(1) << p.group_shift) - 1)
        return row, group, (row < p.n) & (group < p.groups)

    def scale_byte(byte: Int32) -> Int32:
        row, group, exists = place(byte >> p.scale_shift)
        return ptx.load_global(p.scales.at(matrix, row, group) + Int64(byte & p.scale_shift), 8, exists, 0)

    def zero_byte(index: Int32) -> Int32:
        row, group, exists = place(index)
        return ptx.load_global(p.zeros.at(matrix, row, group), 8, exists, 0)

    def zero_nibble(index: Int32) -> Int32:
        row, group, exists = place(index)
        stored = ptx.load_global(p.zeros.at(matrix, row >> 3, group), 32, exists, 0)
        stored += select(exists & (p.zero_layout == GPTQ_ZERO_WORDS), GPTQ_OFFSET, 0)
        return stored >> 4 * select(p.zero_layout == AWQ_ZERO_WORDS, (row >> 1 & 3) + 4 * (row & 1), row & 7) & 15

    def write(fields: list[Int32]) -> None:
        value = reduce(or_, (it << 32 // len(fields) * i for i, it in enumerate(fields)))
        ptx.store("global", target + Int64(p.gap) + Int64(panel) * panel_bytes + Int64(word) * 4, value)

    def write_zeros() -> None:
        indices = [8 * (at - scale_words) + i for i in range(8)]
        either(
            p.zero_layout == ZERO_BYTES,
            lambda: write(list(map(zero_byte, indices))),
            lambda: write(list(map(zero_nibble, indices))),
        )

    with when(word < p.panel_words):
        either(at < scale_words, lambda: write([scale_byte(4 * at + i) for i in range(4)]), write_zeros)
