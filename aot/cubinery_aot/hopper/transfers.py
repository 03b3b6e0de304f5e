"""The epilogue's traffic: C and the old output come in through the ring, and results leave through staging buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cutlass import Float32, Int32, Int64, cute

from cubinery_aot.hopper import fragments, loads, ptx
from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import Var, divide, least, most, repeat, select, when, while_
from cubinery_aot.hopper.geometry import Piece, footprint, piece_offset
from cubinery_aot.hopper.matrix import in_units, unit_bytes
from cubinery_aot.hopper.ring import Ring
from cubinery_aot.hopper.scheduler import Work
from cubinery_aot.hopper.terms import Step, Term, first_row, rows_end, scalar_bits


def sync_warpgroup(ctx: Context) -> None:
    ptx.barrier_sync(ctx.consumer + 1, 128)


def _origin(ctx: Context, piece: Piece, step: Step) -> tuple[Int32, Int32]:
    col = step.work.col + step.col
    return loads.piece_origin(piece, first_row(ctx, step), col if piece.cols == ctx.g.step_cols else col >> 1)


def _copy_edge(ctx: Context, piece: Piece, step: Step, tile: Int32, move: Callable[[Int64, Int32, int], None]) -> None:
    """Calls `move(global address, shared address, bits)` for every unit of the piece that TMA does not cover."""
    (view, first), panels = ctx.p.edges[piece.name], piece.panels
    ragged, size = ctx.g.variant.ragged_axis == "m", unit_bytes(panels)
    first_unit, first_line = _origin(ctx, piece, step)
    begin, end = most(first - first_unit, 0), least(view.inner - first_unit, in_units(panels, panels.inner))

    def copy(index: Int32) -> None:
        unit, line = divide(index + ctx.thread, panels.outer)
        with when((unit < end) & (first_line + line < rows_end(ctx, step.work, view.lines(step.work, ragged)))):
            address = view.line_address(step.work, first_line + line, ragged) + Int64(first_unit + unit) * size
            move(address, tile + panels.offset(line, unit * size), 8 * size)

    # Every thread makes the same turns. A divergent loop here would cost the main loop its uniform registers.
    with when(begin < end):
        repeat(begin * panels.outer, end * panels.outer, copy, step=128)


class AddSources(Term):
    """`x + beta · C + old output`."""

    def __init__(self, ctx: Context, ring: Ring) -> None:
        super().__init__(ctx)
        self.ring, self.slot = ring, Var(0)
        if "beta" in ctx.p.scalars:
            self.beta = select(ctx.p.has_c != 0, ptx.as_float(scalar_bits(ctx, "beta")), Float32(0))

    def apply(self, step: Step) -> None:
        ctx, g = self.ctx, self.ctx.g
        place = step.index % g.steps_per_slot
        if place == 0:
            with when(loads.takes_sources(ctx)):
                self.slot.set(self.ring.wait())
        for piece in g.sources:
            tile = self.ring.address(self.slot.get()) + loads.source_offset(ctx, place, ctx.member, piece)
            if piece.name in ctx.p.edges:
                self._refill(piece, step, tile)
            part = int(piece.name == "c_up")
            pairs = zip(step.parts[part], fragments.read(ctx, piece, tile, loads.is_given(ctx, piece)), strict=True)
            step.parts[part] = [x + y if piece.name == "old_out" else ptx.fma(self.beta, y, x) for x, y in pairs]

    def _refill(self, piece: Piece, step: Step, tile: Int32) -> None:
        """The up half of a concatenated C can start off TMA's 16-byte grid."""

        def move(source: Int64, target: Int32, bits: int) -> None:
            ptx.store("shared", target, ptx.load_global(source, bits, True, 0), bits=bits)

        edge = self.ctx.p.edges[piece.name]
        with when(edge.first < edge.view.inner):
            _copy_edge(self.ctx, piece, step, tile, move)
            ptx.fence_async()
            sync_warpgroup(self.ctx)

    def after_step(self, step: Step) -> None:
        g = self.ctx.g
        if (step.index + 1) % g.steps_per_slot == 0 or step.index + 1 == len(g.steps):
            with when(loads.takes_sources(self.ctx)):
                # A held step has no fence of its own, and the arrival could overtake its loads.
                ptx.fence_async()
                self.ring.release(self.slot.get())


def _assign(cells: list[Var], values: Sequence[Any]) -> None:
    for cell, value in zip(cells, values, strict=True):
        cell.set(value)


class Staging:
    """A warpgroup's buffers, used in turn. One thread issues all their TMA stores, and so can wait for them.

    Stores are slow when every block makes them at once. So a tile's last `held_steps` steps stay in registers, and
    are sent one by one while the next tile is multiplied.
    """

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self._bytes = footprint(ctx.g.results)
        self._base = ctx.shared + ctx.g.staging_offset + ctx.consumer * (ctx.g.buffers * self._bytes)
        self._current = Var(0)
        self._first_held = len(ctx.g.steps) - ctx.g.held_steps
        self._held = [
            {piece: [Var(0) for _ in range(piece.registers)] for piece in ctx.g.results}
            for _ in range(ctx.g.held_steps)
        ]
        self._held_work = [Var(0) for _ in Work._fields]
        self._next_held = Var(len(ctx.g.steps))

    def _tile(self, piece: Piece) -> Int32:
        return self._base + self._current.get() * self._bytes + piece_offset(self.ctx.g.results, piece)

    def put(self, step: Step, piece: Piece, values: list[Float32]) -> None:
        words = fragments.encode(piece, values)
        if step.index < self._first_held:
            fragments.write(self.ctx, piece, self._tile(piece), words)
        else:
            _assign(self._held[step.index - self._first_held][piece], words)

    def send(self, step: Step) -> None:
        if step.index < self._first_held:
            self._send_buffer(step)
        elif step.index == self._first_held:
            _assign(self._held_work, step.work)
            self._next_held.set(step.index)

    def send_held(self, k_tile: Int32) -> None:
        """At every other stage, which gives the store before it time to finish."""
        if self._held:
            with when(self._holds() & (k_tile & 1 == 0)):
                self._send_first_held()

    def send_all_held(self) -> None:
        if self._held:
            with while_(self._holds):
                self._send_first_held()

    def _holds(self) -> Any:
        return self._next_held.get() < len(self.ctx.g.steps)

    def _send_first_held(self) -> None:
        """Registers cannot be indexed at run time, so the others move up."""
        g, index = self.ctx.g, self._next_held.get()
        for piece in g.results:
            words = [[cell.get() for cell in held[piece]] for held in self._held]
            fragments.write(self.ctx, piece, self._tile(piece), words[0])
            for held, following in zip(self._held, words[1:], strict=False):
                _assign(held[piece], following)
        block, across = divide(index, g.part_cols // g.step_cols)
        self._send_buffer(Step(Work(*(cell.get() for cell in self._held_work)), 0, block, across * g.step_cols, []))
        self._next_held.set(index + 1)

    @contextmanager
    def _as_issuer(self) -> Iterator[None]:
        with when(self.ctx.warp == 0), cute.arch.elect_one():
            yield

    def _wait(self, pending: int) -> None:
        with self._as_issuer():
            ptx.run(f"cp.async.bulk.wait_group.read {pending};")

    def _send_buffer(self, step: Step) -> None:
        """One barrier says both that this buffer is written and that the next one is free."""
        ctx, g = self.ctx, self.ctx.g
        ptx.fence_async()
        self._wait(g.buffers - 2)
        sync_warpgroup(ctx)
        with self._as_issuer():
            for piece in g.results:
                with when(ctx.p.edges[piece.name].first > 0):
                    self._store(piece, step)
            ptx.run("cp.async.bulk.commit_group;")

        def move(target: Int64, source: Int32, bits: int) -> None:
            ptx.store("global", target, ptx.load_shared(source, bits), bits=bits)

        for piece in g.results:
            edge = ctx.p.edges[piece.name]
            with when(edge.first < edge.view.inner):
                _copy_edge(ctx, piece, step, self._tile(piece), move)
        current = self._current.get()
        self._current.set(select(current == g.buffers - 1, 0, current + 1))

    def _store(self, piece: Piece, step: Step) -> None:
        tensor_map = self.ctx.p.maps[piece.name]
        for coords, offset in loads.piece_boxes(tensor_map, piece, step.work, *_origin(self.ctx, piece, step)):
            ptx.tma_store(tensor_map.descriptor, coords, self._tile(piece) + offset)

    def drain(self) -> None:
        self.send_all_held()
        self._wait(0)


class Write(Term):
    """Makes the values, as they are at this point, a result."""

    def __init__(self, ctx: Context, staging: Staging, name: str) -> None:
        super().__init__(ctx)
        self.staging = staging
        self.pieces = [piece for piece in ctx.g.results if piece.name.startswith(name)]

    def apply(self, step: Step) -> None:
        for piece, values in zip(self.pieces, step.parts, strict=True):
            self.staging.put(step, piece, values)
