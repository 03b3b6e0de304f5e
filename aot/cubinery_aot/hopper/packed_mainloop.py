"""The main loop for a packed 4-bit weight, which is the MMA's A and reaches it through registers.

A stage is cut into batches of 32 along k, and one is dequantised while the MMAs of the one before it run. So two are in
registers at once, and a stage has at least two: with one, the next turn of the loop would overwrite it in flight.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from cutlass import Float32, Int32

from cubinery._spec.packing import CHUNK_K, PANEL_K
from cubinery_aot.hopper import dequantize, packed_scales, ptx, wgmma
from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import Var, either, fold
from cubinery_aot.hopper.pipeline import Pipeline
from cubinery_aot.hopper.work_tile import WorkTile

#: What one `ldmatrix` covers along k.
_LOAD_K = 2 * CHUNK_K


class PackedMainLoop:
    def __init__(self, ctx: Context, pipeline: Pipeline, during_mma: Callable[[Int32], None]) -> None:
        self.ctx, self.pipeline, self.during_mma = ctx, pipeline, during_mma
        g = ctx.g
        self.tokens = wgmma.SmemDescriptor(g.operand_b, ctx.smem + g.b_offset, 0, g.stage_bytes)
        self._own = g.operand_a.layout.offset(ctx.first_row + ctx.warp * 16 + (ctx.lane & 15), ctx.lane & 16)

    def run(self, work: WorkTile, issued: Callable[[], None]) -> list[Float32]:
        """Each size of group has a loop of its own, which loads no more scales than it needs."""
        ctx, g = self.ctx, self.ctx.g
        assert g.packed and ctx.p.packed
        factors = packed_scales.factors(ctx, work) if g.packed.factor else None
        sums, size = [Var(Float32(0)) for _ in range(len(g.mma_rows) * g.tile_n // 2)], ctx.p.packed.group

        def multiply(group: int, *others: int) -> None:
            if others:
                return either(size == group, partial(multiply, group), partial(multiply, *others))
            for cell, value in zip(sums, self._multiply(work, issued, group), strict=True):
                cell.set(value)

        multiply(*g.packed.groups)
        acc = [cell.get() for cell in sums]
        if factors:
            factors = [it * dequantize.E4M3_SHORTFALL for it in factors]
            acc = [ptx.multiply(value, factors[2 * i // g.tile_n]) for i, value in enumerate(acc)]
        return acc

    def _multiply(self, work: WorkTile, issued: Callable[[], None], group: int) -> list[Float32]:
        ctx, g, pipeline, count = self.ctx, self.ctx.g, self.pipeline, self.ctx.g.tile_n // 2
        mmas = range(len(g.mma_rows))
        rows = [packed_scales.RowScales(ctx, mma, below, group) for mma in mmas for below in (0, 8)]

        def next_stage(k_tile: Int32, carried: list) -> list:
            previous, *acc = carried
            parts, stage = [acc[mma * count :][:count] for mma in mmas], pipeline.consumer_wait()
            if g.variant.gathers:
                # The gather's copies are ordinary writes, and the MMAs read through the async proxy.
                ptx.fence_proxy_async()
            operands = self._operands(pipeline.address(stage), work.k_start + k_tile * g.tile_k, rows, group)
            for first in range(0, g.tile_k, CHUNK_K):
                batch = [(k, mma) for k in range(first, first + CHUNK_K, 16) for mma in mmas]
                ready = [wgmma.fence_operands(operands(k, mma)) for k, mma in batch]
                wgmma.fence()
                for (k, mma), a in zip(batch, ready, strict=True):
                    parts[mma] = wgmma.mma(parts[mma], g.tile_n, None, a, self.tokens, self.tokens.at(stage, 0, k))
                wgmma.commit()
                wgmma.wait(1)
                if first == 0:
                    # After a branch here, the assembler would run the MMAs one at a time.
                    pipeline.consumer_release(previous, k_tile > 0)
            self.during_mma(k_tile)
            return [stage, *(value for part in parts for value in part)]

        zeros = wgmma.fence_operands([Float32(0)] * (len(mmas) * count))
        stage, *acc = fold(0, work.k_tiles, [Int32(0), *zeros], next_stage)
        issued()
        wgmma.wait(0)
        pipeline.consumer_release(stage)
        return wgmma.fence_operands(acc)

    def _operands(
        self, stage: Int32, k_start: Int32, rows: list[packed_scales.RowScales], group: int
    ) -> Callable[[int, int], list[Int32]]:
        """Loads a stage. The function gives an MMA's four registers for 16 values along k."""
        g, scales = self.ctx.g, self.ctx.p.packed
        assert scales
        layout, kind = g.operand_a.layout, dequantize.BY_FORMAT[g.variant.b_dtype]

        def load(row: int, k: int) -> list[Int32]:
            text = f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {ptx.registers(0, 4)}, [$4];"
            return ptx.asm(text, [Int32] * 4, [stage + layout.moved(self._own, row, k // 2)])

        words, decoders = {}, {}
        for k in range(0, g.tile_k, _LOAD_K):
            for mma, row in enumerate(g.mma_rows):
                words[k // _LOAD_K, mma] = load(row, k)
            for at, row_scales in enumerate(rows if k % PANEL_K == 0 else ()):
                found = row_scales.read(stage, k_start, k // PANEL_K)
                decoders[k // PANEL_K, at] = kind(g.variant.dtype, *found, scales.converts != 0)

        def operands(k: int, mma: int) -> list[Int32]:
            chunk, first = k // CHUNK_K % 2, k % PANEL_K // CHUNK_K * CHUNK_K
            upper, lower = (
                decoders[k // PANEL_K, 2 * mma + i].pairs(words[k // _LOAD_K, mma][2 * chunk + i], first, group)
                for i in range(2)
            )
            at = k % CHUNK_K // 8
            return [upper[at], lower[at], upper[at + 1], lower[at + 1]]

        return operands
