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
    """The operation's terms, in its order. Those that read whole matrices are added in one step."""
    sources = [term for term in ctx.g.variant.terms if term.reads_out or (term.axes, term.role) == ("mn", "input")]
    for term in ctx.g.variant.terms:
        if term in sources:
            yield from [AddSources(ctx, pipeline)] if term is sources[0] else []
        elif term.role == "output":
            yield Write(ctx, staging, term.name)
        else:
            yield terms.BY_NAME[term.name](ctx)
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
