"""The `out_scale` term. Its steps are each one block of the output wide, so four lanes hold a row's whole block."""

from __future__ import annotations

from cutlass import Float32, Int64

from cubinery._spec.block_scales import SCALE_BLOCK
from cubinery_aot.hopper import fragments, ptx
from cubinery_aot.hopper.control import Var, either, select, when
from cubinery_aot.hopper.quantize import BlockScale, largest_magnitude
from cubinery_aot.hopper.scheduler import row_count
from cubinery_aot.hopper.terms import Step, Term, first_row, rows_end


class OutScale(Term):
    def apply(self, step: Step) -> None:
        ctx, work, (values,) = self.ctx, step.work, step.parts
        scales, merges = ctx.p.scales["out_scale"], ctx.g.subtile_n // SCALE_BLOCK
        first_col = work.col + step.col
        cols_left = ctx.p.n - first_col >> merges - 1
        largest = [Var(Float32(0)), Var(Float32(0))]

        def reduce(real: list[Float32]) -> None:
            for half, cell in enumerate(largest):
                cell.set(largest_magnitude(it for i, it in enumerate(real) if fragments.position(i)[0] == 8 * half))

        def reduce_edge() -> None:
            own_left = cols_left - fragments.own_col(ctx)
            reduce([select(fragments.position(i)[1] < own_left, it, Float32(0)) for i, it in enumerate(values)])

        either(cols_left >= SCALE_BLOCK, lambda: reduce(values), reduce_edge)
        blocks = []
        for half, cell in enumerate(largest):
            size = cell.get()
            for distance in (1, 2):
                size = largest_magnitude([size, ptx.shuffle(size, distance, "bfly")])
            blocks.append(BlockScale(size))
            row = first_row(ctx, step) + fragments.own_row(ctx) + 8 * half
            place = (0, work.start + row) if ctx.g.variant.ragged_axis else (work.batch, row)
            offsets = zip((*place, first_col >> 6 + merges), scales.strides, strict=True)
            exists = (row < rows_end(ctx, work, row_count(ctx, work))) & (cols_left > 0) & (step.col < ctx.g.part_n)
            with when(exists & (ctx.lane & 3 == 0)):
                ptx.store("global", sum((Int64(at) * it for at, it in offsets), scales.address), blocks[-1].scale)
        step.parts = [[blocks[fragments.position(i)[0] // 8].divide(it) for i, it in enumerate(values)]]
