"""The producer warps, which fill the ring: for each tile its operands, then the pieces of C."""

from __future__ import annotations

from typing import Any

from cutlass import Int32, Int64, Uint32, cute

from cubinery_aot.hopper import ptx
from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import ceil_div, clamp, divide, fold, least, repeat, select, when
from cubinery_aot.hopper.geometry import GATHER_WARPS, Operand, Piece, footprint, piece_offset
from cubinery_aot.hopper.matrix import TensorMap, in_units, unit_bytes
from cubinery_aot.hopper.ring import Ring
from cubinery_aot.hopper.scheduler import Queue, Work


def is_given(ctx: Context, piece: Piece) -> Any:
    return True if piece.name == "old_out" else ctx.p.has_c != 0


def takes_sources(ctx: Context) -> Any:
    """Whether each tile's operands are followed by `source_slots` slots."""
    return is_given(ctx, ctx.g.sources[-1])


def source_offset(ctx: Context, place: Any, member: Any, piece: Piece) -> Any:
    """Where a piece is in its slot, for the step that is number `place` there."""
    g = ctx.g
    return (place * g.team_size + member) * footprint(g.sources) + piece_offset(g.sources, piece)


def piece_origin(piece: Piece, row: Any, col: Any) -> tuple[Any, Any]:
    """The unit and the line of the element at (row, col)."""
    inner, line = (col, row) if piece.cols_contiguous else (row, col)
    return in_units(piece.panels, inner), line


def piece_boxes(tensor_map: TensorMap, piece: Piece, work: Work, unit: Any, line: Any) -> list[tuple[tuple, int]]:
    """For each of a piece's panels, its coordinates and its offset in shared memory."""
    panels = piece.panels
    step = panels.span // unit_bytes(panels)
    return [(tensor_map.coords(work, unit + i * step, line), i * panels.panel_bytes) for i in range(panels.count)]


def load_tiles(ctx: Context, queue: Queue, ring: Ring) -> None:
    """The TMA warp."""
    g = ctx.g
    loaded = [g.col_operand] if g.variant.gathers else [g.row_operand, g.col_operand]
    stage_bytes = sum(operand.panels.bytes for operand in loaded) + (g.scales.bytes if g.scales else 0)
    # When K is 0 the descriptors still have one element, which the one stage must miss.
    first_k = select(ctx.p.k == 0, g.depth, 0)
    row_mask = Int32(sum(1 << i * g.cluster_rows for i in range(g.cluster_cols))) << ctx.cluster_row
    col_mask = Int32((1 << g.cluster_rows) - 1) << ctx.cluster_col * g.cluster_rows
    ptx.wait_for_earlier_kernels()
    with queue.each_tile() as (work, turn):

        def load_stage(k_tile: Int32) -> None:
            stage, full = ring.acquire(turn.get())
            k = first_k + k_tile * g.depth
            with cute.arch.elect_one():
                ptx.mbarrier_expect(full, stage_bytes)
                if not g.variant.gathers:
                    _load_operand(ctx, g.row_operand, work, work.row, k, stage, full, ctx.cluster_col, row_mask)
                target = stage + g.col_offset
                _load_operand(ctx, g.col_operand, work, work.col, k, target, full, ctx.cluster_row, col_mask)
                if g.scales:
                    block = work.batch * ceil_div(ctx.p.rows, 128) + (work.row >> 7)
                    coords = (0, divide(k, g.variant.sf_vec_size)[0], block)
                    ptx.tma_load(ctx.p.maps["sfb"].descriptor, coords, stage + g.scales_offset, full)

        repeat(0, work.k_tiles, load_stage)
        if g.sources:
            with when(takes_sources(ctx)):
                _load_sources(ctx, ring, work, turn.get())


def _load_operand(
    ctx: Context,
    operand: Operand,
    work: Work,
    first: Int32,
    k: Int32,
    tile: Int32,
    full: Int32,
    share: Int32,
    mask: Int32,
) -> None:
    """This block's `share` of the lines of every panel."""
    panels, parts = operand.panels, len(operand.names)
    inner, line = (k, first) if operand.k_major else (first, k)
    own = share * operand.box_lines if operand.sharers > 1 else 0
    count = panels.count // panels.inner_parts
    for part, name in enumerate(operand.names):
        tensor_map = ctx.p.maps[name]
        part_offset = part * (panels.panel_bytes if operand.k_major else panels.bytes) // parts
        for panel in range(count):
            unit = in_units(panels, inner) + panel * panels.span // unit_bytes(panels)
            target = tile + own * panels.span + (part_offset + panel * panels.panel_bytes)
            coords = tensor_map.coords(work, unit, line + own)
            ptx.tma_load(tensor_map.descriptor, coords, target, full, mask if operand.sharers > 1 else None)


def _load_sources(ctx: Context, ring: Ring, work: Work, team: Int32) -> None:
    """In run-time loops: unrolled, the coordinates would not fit in a producer's registers."""
    g = ctx.g
    step_bytes = g.team_size * sum(select(is_given(ctx, piece), piece.panels.bytes, 0) for piece in g.sources)

    def load_slot(first: Int32) -> None:
        steps = least(len(g.steps) - first, g.steps_per_slot)
        slot, full = ring.acquire(team)
        with cute.arch.elect_one():
            ptx.mbarrier_expect(full, steps * step_bytes)

        def load_step(index: Int32) -> None:
            place, member = divide(index, g.team_size)
            block, across = divide(first + place, g.part_cols // g.step_cols)
            row, col = work.row + 64 * (member * g.blocks + block), work.col + across * g.step_cols
            for piece in g.sources:
                tensor_map, tile = ctx.p.maps[piece.name], slot + source_offset(ctx, place, member, piece)
                with when(is_given(ctx, piece)), cute.arch.elect_one():
                    for coords, offset in piece_boxes(tensor_map, piece, work, *piece_origin(piece, row, col)):
                        ptx.tma_load(tensor_map.descriptor, coords, tile + offset, full)

        repeat(0, steps * g.team_size, load_step)

    repeat(0, len(g.steps), load_slot, step=g.steps_per_slot)


def gather_tiles(ctx: Context, queue: Queue, ring: Ring, warp: Int32) -> None:
    """The gather warps. Each copies half of A's lines, four lines of 128 bytes to an instruction."""
    g, view = ctx.g, ctx.p.gathered
    assert view is not None
    panels, by_rows = g.row_operand.panels, g.row_operand.k_major
    lines, unit = panels.outer // GATHER_WARPS, unit_bytes(panels)
    own_byte = (ctx.lane & 7) * 16
    own_offset = panels.offset(ctx.lane >> 3, own_byte)
    ptx.wait_for_earlier_kernels()
    with queue.each_tile() as (work, turn):

        def indices(first: Any) -> list[Int32]:
            """One for each lane and 32 lines. They are clamped only when used, so that the load can stay in flight."""
            positions = (first + warp * lines + ctx.lane + i for i in range(0, lines, 32))
            return [
                ptx.load_global(ctx.p.pointers["a_idx"] + Int64(work.start + at) * 4, 32, at < work.end - work.start, 0)
                for at in positions
            ]

        def gather_stage(k_tile: Int32, held: list[Int32]) -> list[Int32]:
            k = k_tile * g.depth
            following = held if by_rows else indices(k + g.depth)
            first_line, first_unit = (work.row, k) if by_rows else (k, work.row)
            held = [clamp(index, 0, view.outer - 1) for index in held]
            lines_left = work.end - work.start - first_line - warp * lines - (ctx.lane >> 3)
            bytes_left = clamp(view.inner - first_unit, 0, panels.inner) * unit - own_byte
            sizes = [clamp(bytes_left - 128 * panel, 0, 16) for panel in range(panels.count)]
            # A copy of no bytes reads nothing, but is still given an address inside the line.
            starts = [
                view.address + select(size > 0, Int64(first_unit) * unit + Int64(own_byte + 128 * panel), 0)
                for panel, size in enumerate(sizes)
            ]
            stage, full = ring.acquire(turn.get())
            for line in range(0, lines, 4):
                index = ptx.shuffle(held[line // 32], (ctx.lane >> 3) + line % 32)
                for panel, (start, size) in enumerate(zip(starts, sizes, strict=True)):
                    target = stage + warp * (lines * 128) + panels.moved(own_offset, line, 128 * panel)
                    source = start + Int64(Uint32(index)) * view.line_stride
                    copy = "cp.async.cg.shared.global.L2::128B [$0], [$1], 16, $2;"
                    ptx.run(copy, target, source, select(lines_left > line, size, 0))
            ptx.run("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", full)
            return following

        fold(0, work.k_tiles, indices(work.row if by_rows else 0), gather_stage)
        if g.sources:
            with when(takes_sources(ctx)):
                repeat(0, g.source_slots, lambda _: ptx.mbarrier_arrive(ring.acquire(turn.get())[1]))
    ptx.run("cp.async.wait_all;")
