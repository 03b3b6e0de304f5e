"""The TMA warps, which fill the pipeline: for each tile its operands, then the subtiles of C.

One loads B and C, and one A. A single warp could not issue a small tile's boxes as fast as they are multiplied.
"""

from __future__ import annotations

from typing import Any

from cutlass import Int32, cute

from cubinery_aot.hopper import ptx
from cubinery_aot.hopper.boxes import Boxes, EachBox
from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import ceil_div, divide, min_, repeat, select, when
from cubinery_aot.hopper.geometry import Geometry, Operand, Subtile, footprint, subtile_offset
from cubinery_aot.hopper.packed_scales import ScaleLoads
from cubinery_aot.hopper.pipeline import Pipeline
from cubinery_aot.hopper.scheduler import WorkQueue
from cubinery_aot.hopper.split_k import ClusterReduction, step_origin
from cubinery_aot.hopper.tensor_map import TensorMap, in_units, unit_bytes
from cubinery_aot.hopper.work_tile import WorkTile


def is_given(ctx: Context, subtile: Subtile) -> Any:
    return ctx.p.has_c != 0 if subtile.tensor == "c" else True


def takes_sources(ctx: Context) -> Any:
    """Whether each tile's operands are followed by `source_stages` stages."""
    return is_given(ctx, ctx.g.sources[-1])


def source_offset(ctx: Context, place: Any, warpgroup_m: Any, subtile: Subtile) -> Any:
    """Where a subtile is in its stage, for the stage's `place`-th step."""
    g = ctx.g
    return (place * g.tile_warpgroups + warpgroup_m) * footprint(g.sources) + subtile_offset(g.sources, subtile)


def subtile_origin(g: Geometry, subtile: Subtile, row: Any, col: Any) -> tuple[Any, Any]:
    """The unit and the line of the element that belongs to the product's (row, col)."""
    col = col if subtile.width == g.subtile_n else col >> 1
    inner, line = (col, row) if subtile.cols_contiguous else (row, col)
    return in_units(subtile.layout, inner), line


def subtile_boxes(
    tensor_map: TensorMap, subtile: Subtile, work: WorkTile, unit: Any, line: Any
) -> list[tuple[tuple, int]]:
    """For each of a subtile's panels, its coordinates and its offset in shared memory."""
    layout = subtile.layout
    step = layout.swizzle_bytes // unit_bytes(layout)
    return [(tensor_map.coords(work, unit + i * step, line), i * layout.panel_bytes) for i in range(layout.panels)]


def load_tiles(ctx: Context, operand: Operand, queue: WorkQueue, pipeline: Pipeline) -> None:
    g = ctx.g
    reduction = ClusterReduction(ctx)
    with queue.work_tiles() as (work, turn):
        _load_operand(ctx, operand, pipeline, work, turn.get())
        reduction.wait_until_read()
        if operand is not g.weight:
            pass_sources(ctx, pipeline, turn.get(), ctx.lane == 0)
        elif g.sources:
            with when(takes_sources(ctx)):
                _load_sources(ctx, pipeline, work, turn.get())
    if operand is g.weight:
        pipeline.producer_tail()


def pass_sources(ctx: Context, pipeline: Pipeline, turn: Int32, arrives: Any = True) -> None:
    """For A's producers, which have nothing to add to the stages of C."""
    if ctx.g.sources:
        with when(takes_sources(ctx)):
            repeat(0, ctx.g.source_stages, lambda _: ptx.mbarrier_arrive(pipeline.producer_acquire(turn)[1], arrives))


def _load_operand(ctx: Context, operand: Operand, pipeline: Pipeline, work: WorkTile, turn: Int32) -> None:
    g = ctx.g
    # With K = 0 the descriptors still have one element, so the single stage starts past it and gets zeros.
    k_start = work.k_start + select(ctx.p.k == 0, g.tile_k, 0)
    if operand is g.operand_a:
        start, peers, first_peer = 0, sum(1 << i * g.cluster_m for i in range(g.cluster_n)), ctx.cta_m
    else:
        start, peers, first_peer = g.b_offset, (1 << g.cluster_m) - 1, ctx.cta_n * g.cluster_m
    mask = Int32(peers) << ctx.first_peer + first_peer if operand.multicast > 1 else None
    scales = g.scales if operand is g.weight else None
    packed = ScaleLoads(ctx, work) if g.packed and operand is g.weight else None

    def load_stages(byte_count: Any, each_box: EachBox) -> None:
        def load_stage(k_tile: Int32) -> None:
            (index, full), k = pipeline.producer_acquire(turn), k_start + k_tile * g.tile_k
            stage = pipeline.address(index)
            tile = stage + start
            with cute.arch.elect_one():
                ptx.mbarrier_expect_tx(full, byte_count + (scales.bytes if scales else packed.bytes if packed else 0))
                each_box(k, lambda box: ptx.tma_load(box.descriptor, box.coords, tile + box.offset, full, mask))
                if packed:
                    packed.load(k, stage, full)
                if scales:
                    block = work.batch * ceil_div(ctx.p.m, 128) + (work.row >> 7)
                    coords = (0, divide(k, g.variant.sf_vec_size)[0], block)
                    ptx.tma_load(ctx.p.maps["sfb"].descriptor, coords, stage + g.scales_offset, full)

        repeat(0, work.k_tiles, load_stage)

    Boxes(ctx, operand, work).specialise(load_stages)


def prefetch_weight(ctx: Context, work: WorkTile) -> None:
    """Fetches the weight's first stage into L2. More would delay the previous kernel's own loads.

    That needs no barrier, nor the end of the previous kernel: L2 is coherent with whatever that one still writes.
    """
    g = ctx.g
    boxes = Boxes(ctx, g.weight, work)
    # Boxes that reach outside the matrix are slow.
    with when(boxes.is_whole & (ctx.p.k >= g.tile_k)), cute.arch.elect_one():
        boxes.whole(work.k_start, lambda box: ptx.tma_prefetch(box.descriptor, box.coords))
        if g.packed:
            ScaleLoads(ctx, work).prefetch(work.k_start)


def _load_sources(ctx: Context, pipeline: Pipeline, work: WorkTile, turn: Int32) -> None:
    """In run-time loops: unrolled, the coordinates would not fit in a producer's registers."""
    g = ctx.g
    step_bytes = g.tile_warpgroups * sum(
        select(is_given(ctx, subtile), subtile.box_lines * subtile.layout.line_bytes, 0) for subtile in g.sources
    )

    def load_stage(first: Int32) -> None:
        steps = min_(g.run_steps - first, g.steps_per_stage)
        stage, full = pipeline.producer_acquire(turn)
        address = pipeline.address(stage)
        with cute.arch.elect_one():
            ptx.mbarrier_expect_tx(full, steps * step_bytes)

        def load_step(index: Int32) -> None:
            place, warpgroup_m = divide(index, g.tile_warpgroups)
            block, col = step_origin(ctx, warpgroup_m, first + place)
            row, col = work.row + 64 * (warpgroup_m * g.m_blocks + block), work.col + col
            for subtile in g.sources:
                tensor_map, tile = ctx.p.maps[subtile.name], address + source_offset(ctx, place, warpgroup_m, subtile)
                with when(is_given(ctx, subtile)), cute.arch.elect_one():
                    for coords, offset in subtile_boxes(
                        tensor_map, subtile, work, *subtile_origin(g, subtile, row, col)
                    ):
                        ptx.tma_load(tensor_map.descriptor, coords, tile + offset, full)

        repeat(0, steps * g.tile_warpgroups, load_step)

    repeat(0, g.run_steps, load_stage, step=g.steps_per_stage)
