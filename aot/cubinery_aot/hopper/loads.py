"""The TMA warp, which fills the ring: for each tile its operands, then the pieces of C."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from cutlass import Int32, Int64, cute

from cubinery_aot.hopper import ptx
from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import Var, ceil_div, divide, least, repeat, select, when
from cubinery_aot.hopper.geometry import Operand, Piece, footprint, piece_offset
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
    g = ctx.g
    loaded = [g.col_operand] if g.variant.gathers else [g.row_operand, g.col_operand]
    stage_bytes = sum(operand.panels.bytes for operand in loaded) + (g.scales.bytes if g.scales else 0)
    # When K is 0 the descriptors still have one element, which the one stage must miss.
    first_k = select(ctx.p.k == 0, g.depth, 0)
    row_mask = Int32(sum(1 << i * g.cluster_rows for i in range(g.cluster_cols))) << ctx.first_sharer + ctx.cluster_row
    col_mask = Int32((1 << g.cluster_rows) - 1) << ctx.first_sharer + ctx.cluster_col * g.cluster_rows
    waited = Var(0)
    with queue.each_tile() as (work, turn):
        with when(waited.get() == 0):
            _prefetch_weights(ctx, work)
            ptx.wait_for_earlier_kernels()
            waited.set(1)

        def load_stage(k_tile: Int32) -> None:
            stage, full = ring.acquire(turn.get())
            k = first_k + work.first_k + k_tile * g.depth
            with cute.arch.elect_one():
                ptx.mbarrier_expect(full, stage_bytes)
                for operand in loaded:
                    tile, mask = (stage, row_mask) if operand is g.row_operand else (stage + g.col_offset, col_mask)
                    for descriptor, coords, offset in _boxes(ctx, operand, work, k):
                        ptx.tma_load(descriptor, coords, tile + offset, full, mask if operand.sharers > 1 else None)
                if g.scales:
                    block = work.batch * ceil_div(ctx.p.rows, 128) + (work.row >> 7)
                    coords = (0, divide(k, g.variant.sf_vec_size)[0], block)
                    ptx.tma_load(ctx.p.maps["sfb"].descriptor, coords, stage + g.scales_offset, full)

        repeat(0, work.k_tiles, load_stage)
        if g.sources:
            with when(takes_sources(ctx)):
                _load_sources(ctx, ring, work, turn.get())
    ring.close()


def _prefetch_weights(ctx: Context, work: Work) -> None:
    """Keeps memory busy while the kernel before this one ends, which seldom writes B."""
    g = ctx.g

    def prefetch(k_tile: Int32) -> None:
        with cute.arch.elect_one():
            operand = g.row_operand if g.swap else g.col_operand
            for descriptor, coords, _ in _boxes(ctx, operand, work, work.first_k + k_tile * g.depth):
                ptx.tma_prefetch(descriptor, coords)

    repeat(0, least(work.k_tiles, ctx.p.swizzle >> 8 & 255), prefetch)  # EXPERIMENT


def _boxes(ctx: Context, operand: Operand, work: Work, k: Int32) -> Iterator[tuple[Int64, tuple, Any]]:
    """This block's share of the lines of every panel: descriptors, coordinates, and offsets in the operand's tile."""
    panels, parts = operand.panels, len(operand.names)
    first, share = (work.row, ctx.cluster_col) if operand is ctx.g.row_operand else (work.col, ctx.cluster_row)
    inner, line = (k, first) if operand.k_major else (first, k)
    own = share * operand.box_lines if operand.sharers > 1 else 0
    count = panels.count // panels.inner_parts
    for part, name in enumerate(operand.names):
        tensor_map = ctx.p.maps[name]
        part_offset = part * (panels.panel_bytes if operand.k_major else panels.bytes) // parts
        for panel in range(count):
            unit = in_units(panels, inner) + panel * panels.span // unit_bytes(panels)
            offset = own * panels.span + (part_offset + panel * panels.panel_bytes)
            yield tensor_map.descriptor, tensor_map.coords(work, unit, line + own), offset


def _load_sources(ctx: Context, ring: Ring, work: Work, team: Int32) -> None:
    """In run-time loops: unrolled, the coordinates would not fit in a producer's registers."""
    g = ctx.g
    step_bytes = g.team_size * sum(
        select(is_given(ctx, piece), piece.box_lines * piece.panels.line_bytes, 0) for piece in g.sources
    )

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
