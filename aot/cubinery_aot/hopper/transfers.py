"""The epilogue's traffic: C and the old output come in through the ring, and results leave through staging buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cutlass import Float32, Int32, Int64, cute

from cubinery_aot.hopper import fragments, loads, ptx
from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import Var, divide, least, most, repeat, select, when
from cubinery_aot.hopper.geometry import Piece, footprint, piece_offset
from cubinery_aot.hopper.matrix import in_units, unit_bytes
from cubinery_aot.hopper.ring import Ring
from cubinery_aot.hopper.terms import Step, Term, first_row, scalar_bits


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
        with when((unit < end) & (first_line + line < view.lines(step.work, ragged))):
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
            sync_warpgroup(self.ctx)

    def after_step(self, step: Step) -> None:
        g = self.ctx.g
        if (step.index + 1) % g.steps_per_slot == 0 or step.index + 1 == len(g.steps):
            with when(loads.takes_sources(self.ctx)):
                self.ring.release(self.slot.get())


class Staging:
    """A warpgroup's buffers, used in turn. One thread issues all their TMA stores, and so can wait for them."""

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self._bytes = footprint(ctx.g.results)
        self._base = ctx.shared + ctx.g.staging_offset + ctx.consumer * (ctx.g.buffers * self._bytes)
        self._current = Var(0)

    def tile(self, piece: Piece) -> Int32:
        return self._base + self._current.get() * self._bytes + piece_offset(self.ctx.g.results, piece)

    @contextmanager
    def _as_issuer(self) -> Iterator[None]:
        with when(self.ctx.warp == 0), cute.arch.elect_one():
            yield

    def _wait(self, pending: int) -> None:
        with self._as_issuer():
            ptx.run(f"cp.async.bulk.wait_group.read {pending};")

    def send(self, step: Step) -> None:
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
                _copy_edge(ctx, piece, step, self.tile(piece), move)
        current = self._current.get()
        self._current.set(select(current == g.buffers - 1, 0, current + 1))

    def _store(self, piece: Piece, step: Step) -> None:
        tensor_map = self.ctx.p.maps[piece.name]
        for coords, offset in loads.piece_boxes(tensor_map, piece, step.work, *_origin(self.ctx, piece, step)):
            ptx.tma_store(tensor_map.descriptor, coords, self.tile(piece) + offset)

    def drain(self) -> None:
        self._wait(0)


class Write(Term):
    """Puts the values, as they are at this point, in the staging buffer."""

    def __init__(self, ctx: Context, staging: Staging, name: str) -> None:
        super().__init__(ctx)
        self.staging = staging
        self.pieces = [piece for piece in ctx.g.results if piece.name.startswith(name)]

    def apply(self, step: Step) -> None:
        for piece, values in zip(self.pieces, step.parts, strict=True):
            fragments.write(self.ctx, piece, self.staging.tile(piece), values)
