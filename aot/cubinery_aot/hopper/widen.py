"""Block-scaled operands become bf16, which holds every product of a value and its scale that is in range.

Hopper has no block-scaled MMA. A large operand is widened once, by a launch of its own; where memory traffic decides,
B is widened between shared memory and the MMA instead.
"""

from __future__ import annotations

from typing import Any

from cutlass import Int32, Int64, cute

from cubinery._spec.formats import BITS
from cubinery._spec.variant import Variant
from cubinery_aot.hopper import formats, ptx
from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import ceil_div, clamp, divide, max_, when
from cubinery_aot.hopper.tensor_map import View

#: One block of the widening launch covers this many lines, and this many elements of each.
BLOCK_LINES, BLOCK_ELEMENTS = 32, 256
THREADS = 256


def _scale_offset(row: Any) -> Any:
    """Of a row's four scales, in the 512 bytes that 128 rows share."""
    return (row & 31) * 16 + (row >> 5 & 3) * 4


def widen_matrix(variant: Variant, dtype: str, k_major: bool, source: View, scales: Int64, target: View) -> None:
    """The body of the widening launch. A thread converts eight elements in each of four lines."""
    assert variant.sf_dtype and variant.sf_vec_size
    shift = variant.sf_vec_size.bit_length() - 1
    thread, block = Int32(cute.arch.thread_idx()[0]), Int32(cute.arch.block_idx()[0])
    across, down = ceil_div(target.inner, BLOCK_ELEMENTS), ceil_div(target.outer, BLOCK_LINES)
    block, block_across = divide(block, across)
    block, block_down = divide(block, down)
    batch = Int64(block)
    first = block_across * BLOCK_ELEMENTS + (thread & 31) * 8
    first_line = block_down * BLOCK_LINES + (thread >> 5) * 4
    rows, k = (target.outer, target.inner) if k_major else (target.inner, target.outer)
    atoms_across = Int64(ceil_div(k, 4 << shift))
    scales += batch * Int64(ceil_div(rows, 128)) * atoms_across * 512

    def load_scale(row: Int32, at_k: Int32, exists: Any) -> Int32:
        atom = Int64(row >> 7) * atoms_across + Int64(at_k >> shift + 2)
        return ptx.load_global(scales + atom * 512 + Int64(_scale_offset(row) + (at_k >> shift & 3)), 8, exists, 0)

    ptx.griddepcontrol_wait()
    ptx.griddepcontrol_launch_dependents()
    loaded = []
    for line in (first_line + i for i in range(4)):
        exists = (line < target.outer) & (first < target.inner)
        address = source.address + batch * source.batch_stride + Int64(line) * source.line_stride
        # Lines are padded to 16 bytes. What is read past the end is converted too, but the GEMM never loads it.
        address += Int64(first >> 3) * BITS[dtype]
        words = [ptx.load_global(address + i, 32, exists, 0) for i in range(0, BITS[dtype], 4)]
        found = (
            [load_scale(line, first, exists)] * 8
            if k_major
            else [load_scale(first + i, line, exists) for i in range(8)]
        )
        loaded.append((line, exists, words, found))
    for line, exists, words, found in loaded:
        pair_bits = 2 * BITS[dtype]
        pairs = [word >> at & (1 << pair_bits) - 1 for word in words for at in range(0, 32, pair_bits)]
        widened = [
            formats.multiply_bf16(
                formats.to_bf16_pair(dtype, pair), formats.scale_pair(variant.sf_dtype, *found[2 * i : 2 * i + 2])
            )
            for i, pair in enumerate(pairs)
        ]
        address = target.address + batch * target.batch_stride + Int64(line) * target.line_stride + Int64(first) * 2
        with when(exists):
            ptx.store("global", address, *widened)


class StageWidener:
    """Turns a warpgroup's 64 rows of one stage into the register operands of its MMAs."""

    def __init__(self, ctx: Context, stage: Int32, k_start: Int32) -> None:
        self.ctx, self.stage = ctx, stage
        self.operand = ctx.g.operand_a
        self.quad = ctx.lane & 3
        self.row = ctx.first_row + ctx.warp * 16 + (ctx.lane >> 2)
        self.k_start = k_start

    def fragments(self, tile_row: Int32) -> list[list[Int32]]:
        """For every 16 of k, pairs at (row, k), (row + 8, k), (row, k + 8) and (row + 8, k + 8)."""
        vec_size = self.ctx.g.variant.sf_vec_size
        assert vec_size
        rows = []
        for below in (0, 8):
            scales = self._scales(tile_row + self.row + below, vec_size)
            pairs = (formats.to_bf16_pair(self.operand.dtype, pair) for pair in self._pairs(below))
            rows.append([formats.multiply_bf16(pair, scales[8 * i // vec_size]) for i, pair in enumerate(pairs)])
        return [[rows[0][i], rows[1][i], rows[0][i + 1], rows[1][i + 1]] for i in range(0, len(rows[0]), 2)]

    def _scales(self, row: Int32, vec_size: int) -> list[Int32]:
        g = self.ctx.g
        assert g.scales and g.variant.sf_dtype
        blocks_left = ceil_div(max_(self.ctx.p.k - self.k_start, 0), vec_size)
        offset = g.scales.offset(_scale_offset(row) >> 7, _scale_offset(row) & 127)
        scales = []
        for first in range(0, g.scales.outer, 4):
            word = ptx.load_shared(self.stage + g.scales_offset + g.scales.moved(offset, first, 0))
            # Padding may hold a NaN, which would survive being multiplied by the zeros beyond k.
            beyond = ptx.compute("shl.b32 $0, 0xffffffff, $1;", Int32, 8 * clamp(blocks_left - first, 0, 4))
            word &= ~beyond
            for i in (0, 16):
                two = formats.scale_pair(g.variant.sf_dtype, word >> i & 255, word >> i + 8 & 255)
                scales += [ptx.permute_bytes(two, 0, 0x1010), ptx.permute_bytes(two, 0, 0x3232)]
        return scales

    def _pairs(self, below: int) -> list[Int32]:
        """This thread's two elements of every eight along k."""
        layout = self.operand.layout
        if not self.operand.k_major:
            offset = layout.offset(2 * self.quad, self.row)
            found = [
                [ptx.load_shared(self.stage + layout.moved(offset, k + i, below), 8) for i in range(2)]
                for k in range(0, layout.outer, 8)
            ]
            return [first | second << 8 for first, second in found]
        offset = layout.offset(self.row, 0)
        words = [
            word
            for byte in range(0, layout.line_bytes, 16)
            for word in ptx.load_shared_vector(self.stage + layout.moved(offset, below, byte), 4)
        ]
        if layout.bits == 4:
            return [ptx.permute_bytes(word, 0, 0x4440 + self.quad) for word in words]
        return [ptx.permute_bytes(words[i], words[i + 1], 0x10 + self.quad * 0x22) for i in range(0, len(words), 2)]
