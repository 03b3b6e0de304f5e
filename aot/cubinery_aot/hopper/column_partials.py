"""A reduction along the problem's rows with `swap_ab`, where those are the MMA's columns."""

from __future__ import annotations

from functools import reduce
from typing import Any

from cutlass import Float32, Int64

from cubinery._spec import operations
from cubinery_aot.hopper import fragments, ptx, reducers
from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import ceil_div, select, when
from cubinery_aot.hopper.epilogue_io import sync_warpgroup
from cubinery_aot.hopper.geometry import COLUMN_TOTALS_BYTES
from cubinery_aot.hopper.scheduler import col_count
from cubinery_aot.hopper.terms import RowPartials, Step, Term, first_row

_WARP_BYTES = COLUMN_TOTALS_BYTES // 4


class ColumnPartials(Term):
    """Writes a result for each column of a step's 64 rows. Lanes meet by shuffles, and warps in shared memory."""

    def __init__(self, ctx: Context, term: operations.Term, reducer: reducers.Reducer) -> None:
        super().__init__(ctx)
        self.partials, self.reducer = str(term.partials), reducer
        self._totals = ctx.smem + (ctx.consumer + 1) * ctx.g.vector_bytes + (ctx.g.vectors_offset - COLUMN_TOTALS_BYTES)

    def apply(self, step: Step) -> None:
        self.take(step, step.parts)

    def take(self, step: Step, sides: list[list[Float32]], stride: int = 1) -> None:
        ctx, g, p, reducer = self.ctx, self.ctx.g, self.ctx.p, self.reducer
        [values], row = sides, first_row(ctx, step)
        inside = [row + fragments.own_row(ctx) + down < p.m for down in (0, 8)]
        own = self._totals + ctx.warp * _WARP_BYTES + 4 * fragments.own_col(ctx)
        for at in (first + across for first in range(0, len(values), 4) for across in (0, 1)):
            real = [select(exists, values[at + 2 * i], Float32(reducer.neutral)) for i, exists in enumerate(inside)]
            total = reducer.total(reducer.fold(reducer.start(), real))
            for distance in (4, 8, 16):
                total = reducer.combine(total, ptx.shuffle(total, distance, "bfly"))
            with when(ctx.lane < 4):
                ptx.store("shared", own + 4 * fragments.position(at)[1], total)
        sync_warpgroup(ctx)
        col, token = step.col + ctx.thread, step.work.col + step.col + ctx.thread
        with when((ctx.thread < g.subtile_n) & (col < g.part_n) & (token < col_count(ctx, step.work)) & (row < p.m)):
            found = (ptx.load_shared(self._totals + 4 * ctx.thread + i * _WARP_BYTES, kind=Float32) for i in range(4))
            earlier = Int64(step.work.start) if g.variant.ragged_axis == "m" else Int64(step.work.batch) * Int64(p.n)
            index = (earlier + Int64(token)) * Int64(ceil_div(p.m, 64)) + Int64(row >> 6)
            ptx.store("global", p.pointers[self.partials] + 4 * index, reduce(reducer.combine, found))
        # The next step writes the same places.
        sync_warpgroup(ctx)


def partials_term(ctx: Context, term: operations.Term, reducer: reducers.Reducer) -> Any:
    return (ColumnPartials if ctx.g.swap else RowPartials)(ctx, term, reducer)
