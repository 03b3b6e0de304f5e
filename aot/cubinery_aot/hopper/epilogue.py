"""The epilogue: applies the terms to the accumulators and stores them, one subtile at a time."""

from __future__ import annotations

from collections.abc import Iterator

from cutlass import Float32

from cubinery_aot.hopper import loads, terms
from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import repeat, when
from cubinery_aot.hopper.epilogue_io import AddSources, Staging, Write, sync_warpgroup
from cubinery_aot.hopper.pipeline import Pipeline
from cubinery_aot.hopper.work_tile import WorkTile


def _formula(ctx: Context, pipeline: Pipeline, staging: Staging) -> Iterator[terms.Term]:
    v = ctx.g.variant

    def vectors(*names: str) -> Iterator[terms.Term]:
        return (terms.VectorTerm(ctx, name) for name in names if name in v.epilogue)

    yield terms.Amax(ctx) if v.op == "gemm_amax" else terms.Alpha(ctx)
    if v.op != "gemm_sq_reduce":
        yield from vectors("colvec_scale", "rowvec_scale")
    if ctx.g.sources:
        yield AddSources(ctx, pipeline)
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
    def __init__(self, ctx: Context, pipeline: Pipeline) -> None:
        self.ctx, self.pipeline = ctx, pipeline
        self.staging = Staging(ctx)
        self.terms = list(_formula(ctx, pipeline, self.staging))

    def before_mainloop(self, work: WorkTile) -> None:
        for term in self.terms:
            term.before_mainloop(work)

    def run(self, work: WorkTile, acc: list[Float32]) -> None:
        g = self.ctx.g
        self.staging.store_all_deferred()
        for term in self.terms:
            term.after_mainloop()
        if g.vectors:
            sync_warpgroup(self.ctx)
        for index, (block, col) in enumerate(g.steps):
            firsts = ((block * g.tile_n + part * g.part_n + col) // 2 for part in range(g.parts))
            step = terms.Step(work, index, block, col, [acc[first : first + g.subtile_n // 2] for first in firsts])
            for term in self.terms:
                term.apply(step)
            self.staging.store(step)
            for term in self.terms:
                term.after_step(step)

    def skip(self) -> None:
        """In place of `run`, for rows that another CTA finishes."""
        if self.ctx.g.sources:
            with when(loads.takes_sources(self.ctx)):
                repeat(
                    0, self.ctx.g.source_stages, lambda _: self.pipeline.consumer_release(self.pipeline.consumer_wait())
                )

    def finish(self) -> None:
        for term in self.terms:
            term.finish()
        self.staging.drain()
