"""The epilogue's loads and stores: C arrives through the pipeline, and results leave through staging buffers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import Any

from cutlass import Float32, Int32, Int64, cute

from cubinery_aot.hopper import formats, fragments, loads, ptx
from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import Var, divide, max_, min_, repeat, select, when, while_
from cubinery_aot.hopper.geometry import Subtile, footprint, subtile_offset
from cubinery_aot.hopper.pipeline import Pipeline
from cubinery_aot.hopper.split_k import step_origin
from cubinery_aot.hopper.tensor_map import in_units, unit_bytes
from cubinery_aot.hopper.terms import Step, Term, first_row, rows_end, scalar_bits
from cubinery_aot.hopper.work_tile import WorkTile

_CONSUMER_BARRIER = 7


def sync_warpgroup(ctx: Context) -> None:
    ptx.barrier_sync(ctx.consumer + 1, 128)


def _origin(ctx: Context, subtile: Subtile, step: Step) -> tuple[Int32, Int32]:
    col = step.work.col + step.col
    return loads.subtile_origin(ctx.g, subtile, first_row(ctx, step), col)


def _is_inside(ctx: Context, step: Step, col: int = 0) -> Any:
    """Whether this column of the step is the tile's. Short steps and short runs reach past its end."""
    g = ctx.g
    return len(g.steps) % g.run_steps == g.part_n % g.subtile_n == 0 or step.col + col < g.part_n


def _copy_edge(
    ctx: Context, subtile: Subtile, step: Step, tile: Int32, move: Callable[[Int64, Int32, int], None]
) -> None:
    """Calls `move(global address, shared address, bits)` for every unit of the subtile that TMA does not cover."""
    (view, first), layout = ctx.p.edges[subtile.name], subtile.layout
    ragged, size = ctx.g.variant.ragged_axis == "m", unit_bytes(layout)
    first_unit, first_line = _origin(ctx, subtile, step)
    begin, end = max_(first - first_unit, 0), min_(view.inner - first_unit, in_units(layout, layout.inner))

    lines_end = rows_end(ctx, step.work, view.lines(step.work, ctx.g.variant.ragged_rows))
    if not subtile.cols_contiguous:
        lines_end = min_(lines_end, step.work.col + ctx.g.part_n)

    def copy(index: Int32) -> None:
        unit, line = divide(index + ctx.thread, layout.outer)
        with when((unit < end) & (first_line + line < lines_end)):
            address = view.line_address(step.work, first_line + line, ragged) + Int64(first_unit + unit) * size
            move(address, tile + layout.offset(line, unit * size), 8 * size)

    # All threads run the same iterations. A divergent loop here would cost the main loop its uniform registers.
    with when((begin < end) & _is_inside(ctx, step)):
        repeat(begin * layout.outer, end * layout.outer, copy, step=128)


class Sources(Term):
    """Waits for the stage that holds a step's share of the input matrices, and releases it after the step."""

    def __init__(self, ctx: Context, pipeline: Pipeline) -> None:
        super().__init__(ctx)
        self.pipeline, self.stage = pipeline, Var(0)

    def apply(self, step: Step) -> None:
        if step.index % self.ctx.g.steps_per_stage == 0:
            with when(loads.takes_sources(self.ctx)):
                self.stage.set(self.pipeline.consumer_wait())

    def tile(self, step: Step, subtile: Subtile) -> Int32:
        """Where it is in shared memory."""
        ctx, place = self.ctx, step.index % self.ctx.g.steps_per_stage
        tile = self.pipeline.address(self.stage.get()) + loads.source_offset(ctx, place, ctx.warpgroup_m, subtile)
        if subtile.name in ctx.p.edges:
            self._refill(subtile, step, tile)
        return tile

    def _refill(self, subtile: Subtile, step: Step, tile: Int32) -> None:
        """The up half of a concatenated input may not be aligned to 16 bytes, as TMA needs. Then threads load it."""

        def move(source: Int64, target: Int32, bits: int) -> None:
            ptx.store("shared", target, ptx.load_global(source, bits, True, 0), bits=bits)

        edge = self.ctx.p.edges[subtile.name]
        with when(edge.first < edge.view.inner):
            _copy_edge(self.ctx, subtile, step, tile, move)
            ptx.fence_proxy_async()
            sync_warpgroup(self.ctx)

    def after_step(self, step: Step) -> None:
        g = self.ctx.g
        if (step.index + 1) % g.steps_per_stage == 0 or step.index + 1 == g.run_steps:
            with when(loads.takes_sources(self.ctx)):
                # A deferred step has no fence of its own, and the arrival could overtake its loads.
                ptx.fence_proxy_async()
                self.pipeline.consumer_release(self.stage.get())


class AddSources(Term):
    """`x + beta · C + old output`."""

    def __init__(self, ctx: Context, sources: Sources) -> None:
        super().__init__(ctx)
        self.sources = sources
        if ctx.g.variant.has("c"):
            self.beta = select(ctx.p.has_c != 0, ptx.as_float(scalar_bits(ctx, "beta")), Float32(0))

    def apply(self, step: Step) -> None:
        ctx = self.ctx
        for subtile in (it for it in ctx.g.sources if it.tensor in ("c", "old_out")):
            found = fragments.read(ctx, subtile, self.sources.tile(step, subtile), loads.is_given(ctx, subtile))
            parts: Any = [found]
            if subtile.packs:
                parts = zip(*(formats.unpack(subtile.packs, ptx.as_bits(it)) for it in found), strict=True)
            for part, values in enumerate(parts, subtile.half or 0):
                pairs = zip(step.parts[part], values, strict=True)
                step.parts[part] = [x + y if subtile.name == "old_out" else ptx.fma(self.beta, y, x) for x, y in pairs]


def _assign(cells: list[Var], values: Sequence[Any]) -> None:
    for cell, value in zip(cells, values, strict=True):
        cell.set(value)


class Staging:
    """A warpgroup's buffers, used in turn. One thread issues all their TMA stores, and so can wait for them.

    Stores are slow when every CTA makes them at once. So a tile's last `deferred_steps` steps stay in registers, and
    are stored one by one while the next tile is multiplied.

    A fence, a barrier and a store take some 400 cycles, however small the subtile. So steps share them where each has a
    buffer: if the whole tile fits, and for the last tile's deferred steps, which take the idle pipeline's stages.
    """

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self._bytes = footprint(ctx.g.results)
        self._base = ctx.smem + ctx.g.staging_offset + ctx.consumer * (ctx.g.buffers * self._bytes)
        self._current = Var(0)
        edges = [ctx.p.edges[subtile.name] for subtile in ctx.g.results]
        paths = [reduce(or_, [it.first < it.view.inner for it in edges] or [False]), *(it.first > 0 for it in edges)]
        #: Bit 0: threads store an edge. Then for each result: TMA stores some of it. Read now, while the first loads
        #: are in flight, as these parameters would miss the constant cache in the epilogue.
        self._paths = Int32(cute.arch.make_warp_uniform(sum(select(it, 1 << i, 0) for i, it in enumerate(paths))))
        self._first_deferred = len(ctx.g.steps) - ctx.g.deferred_steps
        self._deferred = [
            {subtile: [Var(0) for _ in range(subtile.registers)] for subtile in ctx.g.results}
            for _ in range(ctx.g.deferred_steps)
        ]
        self._deferred_work = [Var(0) for _ in WorkTile._fields]
        self._next_deferred = Var(len(ctx.g.steps))

    def _buffer(self, step: Step) -> Int32:
        return self._base + (step.index if self.ctx.g.stores_at_once else self._current.get()) * self._bytes

    def _write(self, buffer: Int32, subtile: Subtile, words: list[Int32]) -> None:
        fragments.write(self.ctx, subtile, buffer + subtile_offset(self.ctx.g.results, subtile), words)

    def begin(self) -> None:
        """Before a tile's first step. If the stores go at once, a barrier of the warpgroup must follow."""
        self._store_all_deferred()
        if self.ctx.g.stores_at_once:
            self._wait_in_every_warp()

    def put(self, step: Step, subtile: Subtile, values: list[Float32]) -> None:
        words = fragments.encode(subtile, values)
        if step.index < self._first_deferred:
            self._write(self._buffer(step), subtile, words)
        else:
            _assign(self._deferred[step.index - self._first_deferred][subtile], words)

    def store(self, step: Step) -> None:
        if not self.ctx.g.results:
            return
        if self.ctx.g.stores_at_once:
            if step.index == self.ctx.g.run_steps - 1:
                self._store_many(step.work, 0, self._base)
        elif step.index < self._first_deferred:
            self._store_buffer(step)
        elif step.index == self._first_deferred:
            _assign(self._deferred_work, step.work)
            self._next_deferred.set(step.index)

    def store_deferred(self, k_tile: Int32) -> None:
        """At every other stage, which gives the store before it time to finish."""
        if self._deferred:
            with when(self._has_deferred() & (k_tile & 1 == 0)):
                self._store_first_deferred()

    def _store_all_deferred(self) -> None:
        if self._deferred:
            with while_(self._has_deferred):
                self._store_first_deferred()

    def _has_deferred(self) -> Any:
        return self._next_deferred.get() < len(self.ctx.g.steps)

    def _store_first_deferred(self) -> None:
        """Stores the oldest deferred subtile. Registers cannot be indexed at run time, so the rest shift down."""
        g, index = self.ctx.g, self._next_deferred.get()
        step = self._step(WorkTile(*(cell.get() for cell in self._deferred_work)), index)
        for subtile in g.results:
            words = [[cell.get() for cell in deferred[subtile]] for deferred in self._deferred]
            self._write(self._buffer(step), subtile, words[0])
            for deferred, following in zip(self._deferred, words[1:], strict=False):
                _assign(deferred[subtile], following)
        self._store_buffer(step)
        self._next_deferred.set(index + 1)

    def _step(self, work: WorkTile, index: Int32) -> Step:
        return Step(work, 0, *step_origin(self.ctx, self.ctx.warpgroup_m, index), [])

    def _wait_in_every_warp(self) -> None:
        with cute.arch.elect_one():
            ptx.run("cp.async.bulk.wait_group.read 0;")

    def _store_buffer(self, step: Step) -> None:
        """One barrier covers both that this buffer is written and that the next is free."""
        ctx, g = self.ctx, self.ctx.g
        ptx.fence_proxy_async()
        with when(ctx.warp == 0), cute.arch.elect_one():
            ptx.run(f"cp.async.bulk.wait_group.read {g.buffers - 2};")
        sync_warpgroup(ctx)
        with when(ctx.warp == 0), cute.arch.elect_one():
            self._tma_store(step, self._buffer(step))
            ptx.run("cp.async.bulk.commit_group;")
        with when(self._paths & 1 != 0):
            self._store_edges(step, self._buffer(step))
        current = self._current.get()
        self._current.set(select(current == g.buffers - 1, 0, current + 1))

    def _store_many(self, work: WorkTile, first: int, buffers: Int32) -> None:
        """The steps from `first` on, which lie in consecutive buffers. The four warps issue them in turn."""
        ctx, end = self.ctx, self.ctx.g.run_steps

        def each(start: Any, stride: int, store: Callable[[Step, Int32], None]) -> None:
            repeat(start, end, lambda at: store(self._step(work, at), buffers + (at - first) * self._bytes), stride)

        def issue(step: Step, buffer: Int32) -> None:
            with cute.arch.elect_one():
                self._tma_store(step, buffer)
                ptx.run("cp.async.bulk.commit_group;")

        ptx.fence_proxy_async()
        sync_warpgroup(ctx)
        each(ctx.warp + first, 4, issue)
        with when(self._paths & 1 != 0):
            each(first, 1, self._store_edges)

    def _tma_store(self, step: Step, buffer: Int32) -> None:
        ctx = self.ctx
        for index, subtile in enumerate(ctx.g.results):
            tensor_map, (unit, line) = ctx.p.maps[subtile.name], _origin(ctx, subtile, step)
            with when(self._paths & 2 << index != 0):
                for col in (0,) if subtile.cols_contiguous else range(0, subtile.width, subtile.box_lines):
                    tile = buffer + subtile_offset(ctx.g.results, subtile) + col * subtile.layout.swizzle_bytes
                    with when(_is_inside(ctx, step, col)):
                        for coords, offset in loads.subtile_boxes(tensor_map, subtile, step.work, unit, line + col):
                            ptx.tma_store(tensor_map.descriptor, coords, tile + offset)

    def _store_edges(self, step: Step, buffer: Int32) -> None:
        def move(target: Int64, source: Int32, bits: int) -> None:
            ptx.store("global", target, ptx.load_shared(source, bits), bits=bits)

        for subtile in self.ctx.g.results:
            _copy_edge(self.ctx, subtile, step, buffer + subtile_offset(self.ctx.g.results, subtile), move)

    def drain(self) -> None:
        """After the last tile."""
        ctx, g = self.ctx, self.ctx.g
        if self._deferred:
            # The other warpgroups may still be reading the stages.
            ptx.barrier_sync(_CONSUMER_BARRIER, 128 * g.consumers)
            with when(self._has_deferred()):
                buffers = ctx.smem + ctx.consumer * (g.deferred_steps * self._bytes)
                for place, deferred in enumerate(self._deferred):
                    for subtile, cells in deferred.items():
                        self._write(buffers + place * self._bytes, subtile, [cell.get() for cell in cells])
                self._store_many(WorkTile(*(cell.get() for cell in self._deferred_work)), self._first_deferred, buffers)
        self._wait_in_every_warp()


class Write(Term):
    """Stores the values, as they are at this point of the epilogue, to a result."""

    def __init__(self, ctx: Context, staging: Staging, name: str) -> None:
        super().__init__(ctx)
        self.staging = staging
        self.subtiles = ctx.g.stored(name)

    def apply(self, step: Step) -> None:
        parts = step.parts
        if len(parts) == 2 and (packs := self.subtiles[0].packs):
            parts = [[ptx.as_float(formats.pack(packs, *pair)) for pair in zip(*parts, strict=True)]]
        for subtile, values in zip(self.subtiles, parts, strict=True):
            self.staging.put(step, subtile, values)
