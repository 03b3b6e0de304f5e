"""The epilogue's loads and stores: C arrives through the pipeline, and results leave through staging buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cutlass import Float32, Int32, Int64, cute

from cubinery_aot.hopper import fragments, loads, ptx
from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import Var, divide, max_, min_, repeat, select, when, while_
from cubinery_aot.hopper.geometry import Subtile, footprint, subtile_offset
from cubinery_aot.hopper.pipeline import Pipeline
from cubinery_aot.hopper.tensor_map import in_units, unit_bytes
from cubinery_aot.hopper.terms import Step, Term, first_row, rows_end, scalar_bits
from cubinery_aot.hopper.work_tile import WorkTile


def sync_warpgroup(ctx: Context) -> None:
    ptx.barrier_sync(ctx.consumer + 1, 128)


def _origin(ctx: Context, subtile: Subtile, step: Step) -> tuple[Int32, Int32]:
    col = step.work.col + step.col
    return loads.subtile_origin(subtile, first_row(ctx, step), col if subtile.width == ctx.g.subtile_n else col >> 1)


def _copy_edge(
    ctx: Context, subtile: Subtile, step: Step, tile: Int32, move: Callable[[Int64, Int32, int], None]
) -> None:
    """Calls `move(global address, shared address, bits)` for every unit of the subtile that TMA does not cover."""
    (view, first), layout = ctx.p.edges[subtile.name], subtile.layout
    ragged, size = ctx.g.variant.ragged_axis == "m", unit_bytes(layout)
    first_unit, first_line = _origin(ctx, subtile, step)
    begin, end = max_(first - first_unit, 0), min_(view.inner - first_unit, in_units(layout, layout.inner))

    def copy(index: Int32) -> None:
        unit, line = divide(index + ctx.thread, layout.outer)
        with when((unit < end) & (first_line + line < rows_end(ctx, step.work, view.lines(step.work, ragged)))):
            address = view.line_address(step.work, first_line + line, ragged) + Int64(first_unit + unit) * size
            move(address, tile + layout.offset(line, unit * size), 8 * size)

    # All threads run the same iterations. A divergent loop here would cost the main loop its uniform registers.
    with when(begin < end):
        repeat(begin * layout.outer, end * layout.outer, copy, step=128)


class AddSources(Term):
    """`x + beta · C + old output`."""

    def __init__(self, ctx: Context, pipeline: Pipeline) -> None:
        super().__init__(ctx)
        self.pipeline, self.stage = pipeline, Var(0)
        if "beta" in ctx.p.scalars:
            self.beta = select(ctx.p.has_c != 0, ptx.as_float(scalar_bits(ctx, "beta")), Float32(0))

    def apply(self, step: Step) -> None:
        ctx, g = self.ctx, self.ctx.g
        place = step.index % g.steps_per_stage
        if place == 0:
            with when(loads.takes_sources(ctx)):
                self.stage.set(self.pipeline.consumer_wait())
        for subtile in g.sources:
            tile = self.pipeline.address(self.stage.get()) + loads.source_offset(ctx, place, ctx.warpgroup_m, subtile)
            if subtile.name in ctx.p.edges:
                self._refill(subtile, step, tile)
            part = int(subtile.name == "c_up")
            pairs = zip(step.parts[part], fragments.read(ctx, subtile, tile, loads.is_given(ctx, subtile)), strict=True)
            step.parts[part] = [x + y if subtile.name == "old_out" else ptx.fma(self.beta, y, x) for x, y in pairs]

    def _refill(self, subtile: Subtile, step: Step, tile: Int32) -> None:
        """The up half of a concatenated C may not be aligned to 16 bytes, as TMA needs. Then threads load it."""

        def move(source: Int64, target: Int32, bits: int) -> None:
            ptx.store("shared", target, ptx.load_global(source, bits, True, 0), bits=bits)

        edge = self.ctx.p.edges[subtile.name]
        with when(edge.first < edge.view.inner):
            _copy_edge(self.ctx, subtile, step, tile, move)
            ptx.fence_proxy_async()
            sync_warpgroup(self.ctx)

    def after_step(self, step: Step) -> None:
        g = self.ctx.g
        if (step.index + 1) % g.steps_per_stage == 0 or step.index + 1 == len(g.steps):
            with when(loads.takes_sources(self.ctx)):
                # A deferred step has no fence of its own, and the arrival could overtake its loads.
                ptx.fence_proxy_async()
                self.pipeline.consumer_release(self.stage.get())


def _assign(cells: list[Var], values: Sequence[Any]) -> None:
    for cell, value in zip(cells, values, strict=True):
        cell.set(value)


class Staging:
    """A warpgroup's buffers, used in turn. One thread issues all their TMA stores, and so can wait for them.

    Stores are slow when every CTA makes them at once. So a tile's last `deferred_steps` steps stay in registers, and
    are stored one by one while the next tile is multiplied.
    """

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self._bytes = footprint(ctx.g.results)
        self._base = ctx.smem + ctx.g.staging_offset + ctx.consumer * (ctx.g.buffers * self._bytes)
        self._current = Var(0)
        self._first_deferred = len(ctx.g.steps) - ctx.g.deferred_steps
        self._deferred = [
            {subtile: [Var(0) for _ in range(subtile.registers)] for subtile in ctx.g.results}
            for _ in range(ctx.g.deferred_steps)
        ]
        self._deferred_work = [Var(0) for _ in WorkTile._fields]
        self._next_deferred = Var(len(ctx.g.steps))

    def _tile(self, subtile: Subtile) -> Int32:
        return self._base + self._current.get() * self._bytes + subtile_offset(self.ctx.g.results, subtile)

    def put(self, step: Step, subtile: Subtile, values: list[Float32]) -> None:
        words = fragments.encode(subtile, values)
        if step.index < self._first_deferred:
            fragments.write(self.ctx, subtile, self._tile(subtile), words)
        else:
            _assign(self._deferred[step.index - self._first_deferred][subtile], words)

    def store(self, step: Step) -> None:
        if step.index < self._first_deferred:
            self._store_buffer(step)
        elif step.index == self._first_deferred:
            _assign(self._deferred_work, step.work)
            self._next_deferred.set(step.index)

    def store_deferred(self, k_tile: Int32) -> None:
        """At every other stage, which gives the store before it time to finish."""
        if self._deferred:
            with when(self._has_deferred() & (k_tile & 1 == 0)):
                self._store_first_deferred()

    def store_all_deferred(self) -> None:
        if self._deferred:
            with while_(self._has_deferred):
                self._store_first_deferred()

    def _has_deferred(self) -> Any:
        return self._next_deferred.get() < len(self.ctx.g.steps)

    def _store_first_deferred(self) -> None:
        """Stores the oldest deferred subtile. Registers cannot be indexed at run time, so the rest shift down."""
        g, index = self.ctx.g, self._next_deferred.get()
        for subtile in g.results:
            words = [[cell.get() for cell in deferred[subtile]] for deferred in self._deferred]
            fragments.write(self.ctx, subtile, self._tile(subtile), words[0])
            for deferred, following in zip(self._deferred, words[1:], strict=False):
                _assign(deferred[subtile], following)
        block, across = divide(index, g.part_n // g.subtile_n)
        self._store_buffer(
            Step(WorkTile(*(cell.get() for cell in self._deferred_work)), 0, block, across * g.subtile_n, [])
        )
        self._next_deferred.set(index + 1)

    @contextmanager
    def _as_issuer(self) -> Iterator[None]:
        with when(self.ctx.warp == 0), cute.arch.elect_one():
            yield

    def _wait(self, pending: int) -> None:
        with self._as_issuer():
            ptx.run(f"cp.async.bulk.wait_group.read {pending};")

    def _store_buffer(self, step: Step) -> None:
        """Issues the TMA store. One barrier covers both that this buffer is written and that the next is free."""
        ctx, g = self.ctx, self.ctx.g
        ptx.fence_proxy_async()
        self._wait(g.buffers - 2)
        sync_warpgroup(ctx)
        with self._as_issuer():
            for subtile in g.results:
                with when(ctx.p.edges[subtile.name].first > 0):
                    self._tma_store(subtile, step)
            ptx.run("cp.async.bulk.commit_group;")

        def move(target: Int64, source: Int32, bits: int) -> None:
            ptx.store("global", target, ptx.load_shared(source, bits), bits=bits)

        for subtile in g.results:
            edge = ctx.p.edges[subtile.name]
            with when(edge.first < edge.view.inner):
                _copy_edge(ctx, subtile, step, self._tile(subtile), move)
        current = self._current.get()
        self._current.set(select(current == g.buffers - 1, 0, current + 1))

    def _tma_store(self, subtile: Subtile, step: Step) -> None:
        tensor_map = self.ctx.p.maps[subtile.name]
        for coords, offset in loads.subtile_boxes(tensor_map, subtile, step.work, *_origin(self.ctx, subtile, step)):
            ptx.tma_store(tensor_map.descriptor, coords, self._tile(subtile) + offset)

    def drain(self) -> None:
        self.store_all_deferred()
        self._wait(0)


class Write(Term):
    """Stores the values, as they are at this point of the epilogue, to a result."""

    def __init__(self, ctx: Context, staging: Staging, name: str) -> None:
        super().__init__(ctx)
        self.staging = staging
        self.subtiles = [subtile for subtile in ctx.g.results if subtile.name.startswith(name)]

    def apply(self, step: Step) -> None:
        for subtile, values in zip(self.subtiles, step.parts, strict=True):
            self.staging.put(step, subtile, values)
