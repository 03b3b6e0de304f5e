"""The TMA warp, which fills the ring: for each tile its operands, then the pieces of C."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from cutlass import Int32, cute

from cubinery_aot.hopper import ptx
from cubinery_aot.hopper.boxes import Box, Boxes
from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import Var, ceil_div, divide, either, least, repeat, select, when
from cubinery_aot.hopper.geometry import Piece, footprint, piece_offset
from cubinery_aot.hopper.matrix import TensorMap, in_units, unit_bytes
from cubinery_aot.hopper.ring import Ring
from cubinery_aot.hopper.scheduler import Queue, Work

#: For each block. More than this delays the loads that the earlier kernel still waits for.
_PREFETCH_STAGES, _PREFETCH_BYTES = 4, 64 * 1024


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
    waited = Var(0)
    with queue.each_tile() as (work, turn):
        with when(waited.get() == 0):
            _prefetch_weights(ctx, work)
            ptx.wait_for_earlier_kernels()
            waited.set(1)
        _load_operands(ctx, ring, work, turn.get())
        if g.sources:
            with when(takes_sources(ctx)):
                _load_sources(ctx, ring, work, turn.get())
    ring.close()


def _load_operands(ctx: Context, ring: Ring, work: Work, team: Int32) -> None:
    g = ctx.g
    tiles = [Boxes(ctx, operand, work) for operand in (g.row_operand, g.col_operand)[g.variant.gathers :]]
    scale_bytes = g.scales.bytes if g.scales else 0
    whole_bytes = scale_bytes + sum(tile.operand.panels.bytes for tile in tiles)
    stage_bytes = Int32(scale_bytes) + sum(tile.bytes for tile in tiles)
    # When K is 0 the descriptors still have one element, which the one stage must miss.
    first_k = work.first_k + select(ctx.p.k == 0, g.depth, 0)
    row_mask = Int32(sum(1 << i * g.cluster_rows for i in range(g.cluster_cols))) << ctx.first_sharer + ctx.cluster_row
    col_mask = Int32((1 << g.cluster_rows) - 1) << ctx.first_sharer + ctx.cluster_col * g.cluster_rows

    def load(tile: Boxes, stage: Int32, full: Int32, boxes: Iterator[Box]) -> None:
        start, mask = (stage, row_mask) if tile.operand is g.row_operand else (stage + g.col_offset, col_mask)
        for box in boxes:
            ptx.tma_load(
                box.descriptor, box.coords, start + box.offset, full, mask if tile.operand.sharers > 1 else None
            )

    def load_elected(*arguments: Any) -> None:
        with cute.arch.elect_one():
            load(*arguments)

    def load_stage(is_whole: bool, k_tile: Int32) -> None:
        (stage, full), k = ring.acquire(team), first_k + k_tile * g.depth
        with cute.arch.elect_one():
            ptx.mbarrier_expect(full, whole_bytes if is_whole else stage_bytes)
            for tile in tiles if is_whole else ():
                load(tile, stage, full, tile.whole(k))
            if g.scales:
                block = work.batch * ceil_div(ctx.p.rows, 128) + (work.row >> 7)
                coords = (0, divide(k, g.variant.sf_vec_size)[0], block)
                ptx.tma_load(ctx.p.maps["sfb"].descriptor, coords, stage + g.scales_offset, full)
        for tile in () if is_whole else tiles:
            tile.each_inside(k, partial(load_elected, tile, stage, full))

    loops = (partial(repeat, 0, work.k_tiles, partial(load_stage, is_whole)) for is_whole in (True, False))
    either(tiles[0].is_whole & tiles[-1].is_whole, *loops)


def _prefetch_weights(ctx: Context, work: Work) -> None:
    """Keeps memory busy while the kernel before this one ends, which seldom writes B."""
    g = ctx.g
    tile = Boxes(ctx, g.row_operand if g.swap else g.col_operand, work)

    def prefetch(k_tile: Int32) -> None:
        with cute.arch.elect_one():
            for box in tile.whole(work.first_k + k_tile * g.depth):
                ptx.tma_prefetch(box.descriptor, box.coords)

    with when(tile.is_whole):
        repeat(0, least(work.k_tiles, min(_PREFETCH_STAGES, _PREFETCH_BYTES // tile.operand.panels.bytes)), prefetch)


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
