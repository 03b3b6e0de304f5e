"""The gather warps, which fill A's part of each stage from the rows that `a_idx` names."""

from __future__ import annotations

from functools import partial
from typing import Any

from cutlass import Boolean, Int32, Int64, Uint32

from cubinery_aot.hopper import loads, ptx
from cubinery_aot.hopper.block_scales import copy_scales, token_copies, weight_copies
from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import clamp, either, fold, repeat, select
from cubinery_aot.hopper.geometry import GATHER_WARPS
from cubinery_aot.hopper.pipeline import Pipeline
from cubinery_aot.hopper.scheduler import WorkQueue
from cubinery_aot.hopper.split_k import ClusterReduction
from cubinery_aot.hopper.tensor_map import unit_bytes
from cubinery_aot.hopper.work_tile import WorkTile

_COPY = "cp.async.cg.shared.global.L2::128B [$0], [$1], 16"


class Gatherer:
    """Each warp copies half of A's lines, four lines of 128 bytes to an instruction."""

    def __init__(self, ctx: Context, warp: Int32) -> None:
        assert ctx.p.gathered is not None
        self.ctx, self.view = ctx, ctx.p.gathered
        self.layout, self.by_rows = ctx.g.tokens.layout, ctx.g.tokens.k_major
        self.lines = self.layout.outer // GATHER_WARPS
        self.first_line = warp * self.lines
        self.own_byte = (ctx.lane & 7) * 16
        # Lines are counted from this warp's first. If that is in the middle of a swizzle atom, their halves swap.
        self.stored_byte = self.own_byte ^ (self.first_line & 4) << 4 if self.lines % 8 else self.own_byte
        self.own_offset = self.layout.offset(ctx.lane >> 3, self.stored_byte)

    def run(self, queue: WorkQueue, pipeline: Pipeline) -> None:
        ctx, g = self.ctx, self.ctx.g
        reduction = ClusterReduction(ctx)
        ptx.griddepcontrol_wait()
        with queue.work_tiles() as (work, turn):
            first = self._indices(work, self._row(work) if self.by_rows else work.k_start)
            scales = []
            if g.scale_slot:
                scales = token_copies(ctx, 0, self._clamped(first), self.first_line, self.lines)
                scales += weight_copies(ctx, work, self.first_line == 0)

            def gather_stage(k_tile: Int32, held: list[Int32]) -> list[Int32]:
                k = work.k_start + k_tile * g.tile_k
                following = held if self.by_rows else self._indices(work, k + g.tile_k)
                stage, full = pipeline.producer_acquire(turn.get())
                self._copy(work, k, self._clamped(held), pipeline.address(stage))
                if scales:
                    copy_scales(ctx, [it.moved(Int64(k >> 7)) for it in scales], ctx.p.k - k, stage)
                ptx.run("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", full)
                return following

            fold(0, work.k_tiles, first, gather_stage)
            reduction.wait_until_read()
            loads.pass_sources(ctx, pipeline, turn.get())
        ptx.run("cp.async.wait_all;")

    def _clamped(self, indices: list[Int32]) -> list[Int32]:
        return [clamp(index, 0, self.view.outer - 1) for index in indices]

    def _row(self, work: WorkTile) -> Int32:
        """The tile's first row of A."""
        return work.col if self.ctx.g.swap else work.row

    def _indices(self, work: WorkTile, first: Any) -> list[Int32]:
        """One for each lane and 32 lines. They are clamped only when used, so that the load can stay in flight."""
        a_idx = self.ctx.p.pointers["a_idx"]
        positions = (first + self.first_line + self.ctx.lane + i for i in range(0, self.lines, 32))
        return [
            ptx.load_global(a_idx + Int64(work.start + at) * 4, 32, at < work.end - work.start, 0) for at in positions
        ]

    def _copy(self, work: WorkTile, k: Int32, indices: list[Int32], stage: Int32) -> None:
        """A stage must take fewer cycles to issue than to multiply, so whole ones have a path without bounds."""
        lane, view, layout = self.ctx.lane, self.view, self.layout
        first_unit = k if self.by_rows else self._row(work)
        start = view.address + Int64(first_unit) * unit_bytes(layout) + Int64(self.own_byte)
        tile = (stage + self.ctx.g.b_offset if self.ctx.g.swap else stage) + self.first_line * 128
        # Rows beyond a group's end are never stored, so they may hold anything. Depths beyond it must be zero.
        lines_left = work.end - work.start - (self._row(work) if self.by_rows else k) - self.first_line

        def whole() -> None:
            own_lines_left = lines_left - (lane >> 3)
            for first in range(0, self.lines, 32):
                lines = range(first, min(first + 32, self.lines), 4)
                picked = [ptx.shuffle(indices[first // 32], (lane >> 3) + line % 32) for line in lines]
                for line, index in zip(lines, picked, strict=True):
                    source = ptx.compute("mad.wide.u32 $0, $1, $2, $3;", Int64, index, Int32(view.line_stride), start)
                    for byte in range(0, layout.line_bytes, 128):
                        target = tile + layout.moved(self.own_offset, line, byte)
                        ptx.run(
                            f"@$2 {_COPY};", target, source + byte, Boolean(not self.by_rows or line < own_lines_left)
                        )

        def bounded() -> None:
            bytes_left = clamp(view.inner - first_unit, 0, layout.inner) * unit_bytes(layout) - self.own_byte

            def copy_four(first: int, line: Int32) -> None:
                line += lane >> 3
                source = start + Int64(Uint32(ptx.shuffle(indices[first // 32], line))) * view.line_stride
                for byte in range(0, layout.line_bytes, 128):
                    size = select(line < lines_left, clamp(bytes_left - byte, 0, 16), 0)
                    # A copy of no bytes reads nothing, but is still given an address inside the matrix.
                    address = select(size > 0, source + byte, view.address)
                    ptx.run(f"{_COPY}, $2;", tile + layout.offset(line, self.stored_byte + byte), address, size)

            for first in range(0, self.lines, 32):
                repeat(first, min(first + 32, self.lines), partial(copy_four, first), step=4)

        is_whole = (view.inner - first_unit >= layout.inner) & (view.line_stride < 2**32)
        either(is_whole if self.by_rows else is_whole & (lines_left >= self.lines), whole, bounded)
