"""From accumulators to results, a few columns at a time."""

from __future__ import annotations

from collections.abc import Iterator

from cutlass import Float32

from cubinery_aot.hopper import loads, terms
from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import repeat, when
from cubinery_aot.hopper.ring import Ring
from cubinery_aot.hopper.scheduler import Work
from cubinery_aot.hopper.transfers import AddSources, Staging, Write, sync_warpgroup


def _formula(ctx: Context, ring: Ring, staging: Staging) -> Iterator[terms.Term]:
    v = ctx.g.variant

    def vectors(*names: str) -> Iterator[terms.Term]:
        return (terms.VectorTerm(ctx, name) for name in names if name in v.epilogue)

    yield terms.Amax(ctx) if v.op == "gemm_amax" else terms.Alpha(ctx)
    if v.op != "gemm_sq_reduce":
        yield from vectors("colvec_scale", "rowvec_scale")
    if ctx.g.sources:
        yield AddSources(ctx, ring)
    yield from vectors("rowvec_bias", "colvec_bias")
    if v.op == "gemm_sq_reduce":
        yield terms.SquareSum(ctx)
        yield from vectors("rowvec_scale")
    if "preact" in v.epilogue:
        yield Write(ctx, staging, "preact")
    if v.activation:
        yield terms.Gate(ctx) if v.gate_layout else terms.Activation(ctx)
    if "stochastic" in v.epilogue:
        yield terms.StochasticRounding(ctx)
    yield Write(ctx, staging, "out")


class Epilogue:
    def __init__(self, ctx: Context, ring: Ring) -> None:
        self.ctx, self.ring = ctx, ring
        self.staging = Staging(ctx)
        self.terms = list(_formula(ctx, ring, self.staging))

    def before_tile(self, work: Work) -> None:
        for term in self.terms:
            term.before_tile(work)

    def run(self, work: Work, acc: list[Float32]) -> None:
        g = self.ctx.g
        self.staging.send_all_held()
        for term in self.terms:
            term.after_multiplying()
        if g.vectors:
            sync_warpgroup(self.ctx)
        for index, (block, col) in enumerate(g.steps):
            firsts = ((block * g.cols + part * g.part_cols + col) // 2 for part in range(g.parts))
            step = terms.Step(work, index, block, col, [acc[first : first + g.step_cols // 2] for first in firsts])
            for term in self.terms:
                term.apply(step)
            self.staging.send(step)
            for term in self.terms:
                term.after_step(step)

    def leave_out(self) -> None:
        """In place of `run`, for rows that another block finishes."""
        if self.ctx.g.sources:
            with when(loads.takes_sources(self.ctx)):
                repeat(0, self.ctx.g.source_slots, lambda _: self.ring.release(self.ring.wait()))

    def finish(self) -> None:
        for term in self.terms:
            term.finish()
        self.staging.drain()
