"""The three ways to multiply a tile. Each gives the accumulators of this warpgroup's 64-row blocks, in one list."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from cutlass import Float32, Int32

from cubinery_aot.hopper import ptx, wgmma
from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import fold
from cubinery_aot.hopper.geometry import PROMOTION_DEPTH
from cubinery_aot.hopper.ring import Ring
from cubinery_aot.hopper.scheduler import Work
from cubinery_aot.hopper.widen import StageWidener


class MainLoop:
    def __init__(self, ctx: Context, ring: Ring, meanwhile: Callable[[Int32], None]) -> None:
        """`meanwhile` gets the number of a stage whose MMAs are running."""
        self.ctx, self.ring, self.meanwhile = ctx, ring, meanwhile
        g = ctx.g
        self.left = None if g.widens else wgmma.Reader(g.row_operand, ctx.shared, ctx.first_row, g.stage_bytes)
        self.right = wgmma.Reader(g.col_operand, ctx.shared + g.col_offset, 0, g.stage_bytes)
        self.mma_depth = wgmma.mma_depth(g.col_operand)

    def run(self, work: Work, issued: Callable[[], None]) -> list[Float32]:
        """Calls `issued` once the last MMA is on its way."""
        g = self.ctx.g
        if not (g.promotes or g.widens):
            return self._overlapped(work, issued)
        stage = self._promote_stage if g.promotes else partial(self._widen_stage, work)
        acc = fold(0, work.k_tiles, [Float32(0)] * (g.blocks * g.cols // 2), stage)
        issued()
        return acc

    def _wait(self) -> Int32:
        slot = self.ring.wait()
        if self.ctx.g.variant.gathers:
            # The gather's copies are ordinary writes, and the MMAs read through the async proxy.
            ptx.fence_async()
        return slot

    def _mma(self, acc: list | None, slot: Int32, block: int, col: int, cols: int, k: int) -> list:
        assert self.left
        return wgmma.mma(
            acc, cols, self.left, self.left.at(slot, 64 * block, k), self.right, self.right.at(slot, col, k)
        )

    def _blocks(self, acc: list) -> list:
        count = self.ctx.g.cols // 2
        return [acc[i : i + count] for i in range(0, len(acc), count)]

    def _overlapped(self, work: Work, issued: Callable[[], None]) -> list[Float32]:
        """A stage is issued before the one before it has finished, so the tensor cores never drain."""
        g = self.ctx.g

        def issue(blocks: list) -> list:
            slot = self._wait()
            wgmma.begin()
            for k in range(0, g.depth, self.mma_depth):
                blocks = [self._mma(acc, slot, block, 0, g.cols, k) for block, acc in enumerate(blocks)]
            wgmma.commit()
            return [slot, *(value for acc in blocks for value in acc)]

        def next_stage(k_tile: Int32, carried: list) -> list:
            following = issue(self._blocks(carried[1:]))
            wgmma.wait(1)
            self.ring.release(carried[0])
            self.meanwhile(k_tile)
            return following

        slot, *acc = fold(1, work.k_tiles, issue([None] * g.blocks), next_stage)
        issued()
        wgmma.wait(0)
        self.ring.release(slot)
        return wgmma.pinned(acc)

    def _promote_stage(self, _: Int32, acc: list) -> list:
        """Short FP8 sums are added up in fp32. While one warpgroup adds, the other has the tensor cores."""
        g, slot = self.ctx.g, self._wait()
        cols = g.promotion_cols
        sums = [
            (first_k, block, col)
            for first_k in range(0, g.depth, PROMOTION_DEPTH)
            for block in range(g.blocks)
            for col in range(0, g.cols, cols)
        ]
        for first_k, block, col in sums:
            short = None
            wgmma.begin()
            for k in range(first_k, min(first_k + PROMOTION_DEPTH, g.depth), self.mma_depth):
                short = self._mma(short, slot, block, col, cols, k)
            wgmma.commit()
            wgmma.wait(0)
            if (first_k, block, col) == sums[-1]:
                self.ring.release(slot)
            assert short
            at = slice((block * g.cols + col) // 2, (block * g.cols + col + cols) // 2)
            acc[at] = wgmma.pinned([old + new for old, new in zip(acc[at], wgmma.pinned(short), strict=True)])
        return acc

    def _widen_stage(self, work: Work, k_tile: Int32, acc: list) -> list:
        """Block-scaled rows are scaled to bf16 in registers, from where the MMA takes them."""
        g, slot = self.ctx.g, self._wait()
        fragments = StageWidener(self.ctx, self.ring.address(slot), work.first_k + k_tile * g.depth).fragments(work.row)
        fragments, acc = [wgmma.pinned(fragment) for fragment in fragments], wgmma.pinned(acc)
        ptx.fence_async()
        wgmma.begin()
        for step, fragment in enumerate(fragments):
            acc = wgmma.mma(acc, g.cols, None, fragment, self.right, self.right.at(slot, 0, 16 * step))
        wgmma.commit()
        wgmma.wait(0)
        self.ring.release(slot)
        return wgmma.pinned(acc)
