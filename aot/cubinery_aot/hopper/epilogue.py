"""The epilogue: applies the terms to the accumulators and stores them, one subtile at a time."""

from __future__ import annotations

from collections.abc import Iterator

from cutlass import Float32

from cubinery_aot.epilogue.builtin import FUNCTIONS
from cubinery_aot.hopper import loads, reducers, terms
from cubinery_aot.hopper.column_partials import partials_term
from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import when
from cubinery_aot.hopper.epilogue_io import AddSources, Sources, Staging, Write, sync_warpgroup
from cubinery_aot.hopper.function import Function
from cubinery_aot.hopper.out_scale import OutScale
from cubinery_aot.hopper.pipeline import Pipeline
from cubinery_aot.hopper.split_k import step_origin
from cubinery_aot.hopper.work_tile import WorkTile


def _formula(ctx: Context, pipeline: Pipeline, staging: Staging) -> Iterator[terms.Term]:
    """The operation's terms, in its order. C and the old output are added in one step."""
    v, sources = ctx.g.variant, Sources(ctx, pipeline)
    own = [term for term in v.terms if not term.of_function]
    added = [term for term in own if term.reads_out or (term.axes, term.role) == ("mn", "input")]
    for term in own:
        if term in added:
            yield from [sources, AddSources(ctx, sources)] if term is added[0] else []
        elif term.name in ("function", *FUNCTIONS):
            yield from [sources] * bool(ctx.g.sources and not added)
            yield Function(ctx, sources, staging)
        elif (term.axes, term.role) == ("mn", "output"):
            yield Write(ctx, staging, term.name)
        elif term.role == "scales":
            yield OutScale(ctx)
        elif term.name in ctx.g.vectors:
            yield terms.VectorTerm(ctx, term)
        elif term.name == "sum_sq":
            yield partials_term(ctx, term, reducers.Squares())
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

    def steps(self, acc: list[Float32]) -> list[list[Float32]]:
        """The accumulators of each step, part after part. The last part of a block's last step can be short."""
        g = self.ctx.g

        def values(block: int, part: int, col: int) -> list[Float32]:
            first, width = (block * g.parts + part) * g.part_n + col, min(g.subtile_n, g.part_n - col)
            padding = 0 if part == g.parts - 1 else g.subtile_n - width
            return acc[first // 2 : (first + width) // 2] + [Float32(0)] * (padding // 2)

        return [[it for part in range(g.parts) for it in values(block, part, col)] for block, col in g.steps]

    def run(self, work: WorkTile, steps: list[list[Float32]]) -> None:
        """`steps` are those that this CTA owns."""
        ctx, g = self.ctx, self.ctx.g
        self.staging.begin()
        if g.vectors and not g.results:
            # No store's barrier has shown that the last tile's vectors are read.
            sync_warpgroup(ctx)
        for term in self.terms:
            term.after_mainloop()
        if g.vectors or g.stores_at_once:
            sync_warpgroup(ctx)
        count = g.subtile_n // 2
        for index, values in enumerate(steps):
            padded = values + [Float32(0)] * (g.parts * count - len(values))
            parts = [padded[first : first + count] for first in range(0, len(padded), count)]
            step = terms.Step(work, index, *step_origin(ctx, ctx.warpgroup_m, index), parts)
            for term in self.terms:
                term.apply(step)
            self.staging.store(step)
            for term in self.terms:
                term.after_step(step)

    def skip(self) -> None:
        """In place of `run`, for a warpgroup that has nothing to store."""
        if self.ctx.g.sources:
            with when(loads.takes_sources(self.ctx)):
                self.pipeline.consumer_discard(self.ctx.g.source_stages)

    def finish(self) -> None:
        for term in self.terms:
            term.finish()
        self.staging.drain()
