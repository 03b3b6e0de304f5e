"""The three ways to multiply a tile. Each gives the accumulators of this warpgroup's 64-row blocks, in one list."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from cutlass import Float32, Int32

from cubinery_aot.hopper import ptx, wgmma
from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import fold
from cubinery_aot.hopper.geometry import PROMOTION_K
from cubinery_aot.hopper.pipeline import Pipeline
from cubinery_aot.hopper.widen import StageWidener
from cubinery_aot.hopper.work_tile import WorkTile


class MainLoop:
    def __init__(self, ctx: Context, pipeline: Pipeline, during_mma: Callable[[Int32], None]) -> None:
        """`during_mma` is called with the index of each k-tile while its MMAs run."""
        self.ctx, self.pipeline, self.during_mma = ctx, pipeline, during_mma
        g = ctx.g
        self.a = None if g.widens else wgmma.SmemDescriptor(g.operand_a, ctx.smem, ctx.first_row, g.stage_bytes)
        self.b = wgmma.SmemDescriptor(g.operand_b, ctx.smem + g.b_offset, 0, g.stage_bytes)
        self.mma_k = wgmma.mma_k(g.operand_b)

    def run(self, work: WorkTile, issued: Callable[[], None]) -> list[Float32]:
        """Calls `issued` once the last MMA is on its way."""
        g = self.ctx.g
        if not (g.promotes or g.widens):
            return self._overlapped(work, issued)
        body = self._promote_stage if g.promotes else partial(self._widen_stage, work)
        acc = fold(0, work.k_tiles, [Float32(0)] * (len(g.mma_rows) * g.tile_n // 2), body)
        issued()
        return acc

    def _wait(self) -> Int32:
        stage = self.pipeline.consumer_wait()
        if self.ctx.g.variant.gathers:
            # The gather's copies are ordinary writes, and the MMAs read through the async proxy.
            ptx.fence_proxy_async()
        return stage

    def _mma(self, acc: list | None, stage: Int32, block: int, col: int, cols: int, k: int) -> list:
        assert self.a
        return wgmma.mma(
            acc, cols, self.a, self.a.at(stage, self.ctx.g.mma_rows[block], k), self.b, self.b.at(stage, col, k)
        )

    def _overlapped(self, work: WorkTile, issued: Callable[[], None]) -> list[Float32]:
        """A stage is issued before the one before it has finished, so the tensor cores never drain."""
        g = self.ctx.g
        cols = [(sum(g.mma_widths[:i]), width) for i, width in enumerate(g.mma_widths)]
        mmas = [(block, col, width) for block in range(len(g.mma_rows)) for col, width in cols]

        def issue(acc: list) -> list:
            stage = self._wait()
            parts = [acc[(block * g.tile_n + col) // 2 :][: width // 2] for block, col, width in mmas]
            wgmma.fence()
            for k in range(0, g.tile_k, self.mma_k):
                parts = [self._mma(part or None, stage, *mma, k) for part, mma in zip(parts, mmas, strict=True)]
            wgmma.commit()
            return [stage, *(value for part in parts for value in part)]

        def next_stage(k_tile: Int32, carried: list) -> list:
            following = issue(carried[1:])
            wgmma.wait(1)
            self.pipeline.consumer_release(carried[0])
            self.during_mma(k_tile)
            return following

        stage, *acc = fold(1, work.k_tiles, issue([]), next_stage)
        issued()
        wgmma.wait(0)
        self.pipeline.consumer_release(stage)
        return wgmma.fence_operands(acc)

    def _promote_stage(self, _: Int32, acc: list) -> list:
        """Short FP8 sums are added up in fp32. While one warpgroup adds, the other has the tensor cores."""
        g, stage = self.ctx.g, self._wait()
        cols = g.promotion_n
        sums = [
            (k_start, block, col)
            for k_start in range(0, g.tile_k, PROMOTION_K)
            for block in range(len(g.mma_rows))
            for col in range(0, g.tile_n, cols)
        ]
        for k_start, block, col in sums:
            short = None
            wgmma.fence()
            for k in range(k_start, min(k_start + PROMOTION_K, g.tile_k), self.mma_k):
                short = self._mma(short, stage, block, col, cols, k)
            wgmma.commit()
            wgmma.wait(0)
            if (k_start, block, col) == sums[-1]:
                self.pipeline.consumer_release(stage)
            assert short
            at = slice((block * g.tile_n + col) // 2, (block * g.tile_n + col + cols) // 2)
            acc[at] = wgmma.fence_operands(
                [old + new for old, new in zip(acc[at], wgmma.fence_operands(short), strict=True)]
            )
        return acc

    def _widen_stage(self, work: WorkTile, k_tile: Int32, acc: list) -> list:
        """Block-scaled rows are scaled to bf16 in registers, from where the MMA takes them."""
        g, stage = self.ctx.g, self._wait()
        fragments = StageWidener(self.ctx, self.pipeline.address(stage), work.k_start + k_tile * g.tile_k).fragments(
            work.row
        )
        fragments, acc = [wgmma.fence_operands(fragment) for fragment in fragments], wgmma.fence_operands(acc)
        ptx.fence_proxy_async()
        wgmma.fence()
        for step, fragment in enumerate(fragments):
            acc = wgmma.mma(acc, g.tile_n, None, fragment, self.b, self.b.at(stage, 0, 16 * step))
        wgmma.commit()
        wgmma.wait(0)
        self.pipeline.consumer_release(stage)
        return wgmma.fence_operands(acc)
