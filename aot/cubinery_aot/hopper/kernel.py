"""The warp-specialised GEMM kernel.

    warpgroup 0, warp 0     TMA producer: loads B and C into the pipeline (`loads`)
                 warp 1     tile scheduler, in the cluster's first CTA only (`scheduler`)
                 warp 2     TMA producer: loads A
                 warp 3     loads the scales of block-scaled FP8 (`block_scales`)
                 warps 2-3  or gather producers: load A with cp.async, if the variant gathers (`gather`)
    warpgroups 1 and up     consumers: run the MMAs (`mainloop`), then finish and store the tile (`epilogue`)

Cooperative consumers share each tile by rows. Pingpong consumers take a tile each and alternate on the tensor cores, so
that one's epilogue overlaps the other's main loop.

    mbarrier            arrivals                                                     waited on by
    stage full          each TMA warp, with its bytes; each gather or scale thread   consumers
    stage empty         each warp of the tile's consumers, in every multicast peer   producers
    queue slot full     the scheduler warp                                           producers and consumers
    queue slot empty    each producer and consumer warp of the cluster               the scheduler warp
    inbox free          each consumer warp of the CTAs that split a tile's K         their consumers, before sending
    inbox arrived       the owning warpgroup, with the bytes                         the owning warpgroup
    inbox read          each consumer warp, in every multicast peer                  producers, if it overlays stages

Named barriers 0 and 6 end the set-up (`prologue`). 1 to 3 each join one consumer warpgroup in its epilogue, 4 and 5
pass the pingpong turn, and 7 joins all consumers after their last tile. A CTA does not exit until it has seen every
arrival that other CTAs owe it: a relaxed cluster barrier would not guarantee that.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from cutlass import cute

from cubinery_aot.hopper import loads, prologue, ptx
from cubinery_aot.hopper.block_scales import ScaledMainLoop, load_scales
from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import either, select, when
from cubinery_aot.hopper.epilogue import Epilogue
from cubinery_aot.hopper.gather import Gatherer
from cubinery_aot.hopper.geometry import Geometry, Operand
from cubinery_aot.hopper.mainloop import MainLoop
from cubinery_aot.hopper.packed_mainloop import PackedMainLoop
from cubinery_aot.hopper.parameters import Parameters
from cubinery_aot.hopper.pipeline import Pipeline
from cubinery_aot.hopper.scheduler import WorkQueue, col_count, first_item, is_one_wave, row_count, schedule, work_tile
from cubinery_aot.hopper.split_k import ClusterReduction
from cubinery_aot.hopper.stream_k import GlobalReduction

_TURN_BARRIER = 4
MAIN_LOOPS: dict[str, Any] = {"plain": MainLoop, "packed": PackedMainLoop, "scaled": ScaledMainLoop}


def gemm(g: Geometry, parameters: Parameters) -> None:
    ctx = Context(g, parameters)
    either(ctx.consumer < 0, lambda: _produce(ctx), lambda: _consume(ctx))


def _produce(ctx: Context) -> None:
    g = ctx.g
    if g.consumers > 1:
        cute.arch.setmaxregister_decrease(g.producer_registers)

    def load() -> None:
        # Both TMA warps run this code, as a copy for each would be a twentieth of the cubin.
        prologue.start_loading(ctx)
        first = first_item(ctx)

        def operand_tiles(operand: Operand) -> None:
            if first and operand is g.weight:
                loads.prefetch_weight(ctx, work_tile(ctx, first))
            prologue.wait_to_load(ctx)
            loads.load_tiles(ctx, operand, WorkQueue(ctx, first), Pipeline(ctx))

        if g.variant.gathers:
            operand_tiles(g.weight)
        else:
            either(ctx.warp == 0, partial(operand_tiles, g.weight), partial(operand_tiles, g.tokens))
        prologue.after_loads(ctx)

    def assist() -> None:
        prologue.set_up(ctx)
        prologue.wait(ctx)
        with when((ctx.warp == 1) & (ctx.rank == 0) & ~is_one_wave(ctx)):
            schedule(ctx, WorkQueue(ctx))
        if g.variant.gathers:
            with when(ctx.warp >= 2):
                Gatherer(ctx, ctx.warp - 2).run(WorkQueue(ctx), Pipeline(ctx))
        elif g.scale_warps:
            with when(ctx.warp == 3):
                load_scales(ctx, WorkQueue(ctx, first_item(ctx)), Pipeline(ctx))

    either((ctx.warp if g.variant.gathers else ctx.warp & 1) == 0, load, assist)


def _consume(ctx: Context) -> None:
    g = ctx.g
    pingpong = g.turns > 1
    prologue.arrive(ctx)
    if g.consumers > 1:
        cute.arch.setmaxregister_increase(g.consumer_registers)
    prologue.wait(ctx)

    def take_turn() -> None:
        if pingpong:
            ptx.barrier_sync(ctx.turn + _TURN_BARRIER, 256)

    def pass_turn() -> None:
        if pingpong:
            ptx.barrier_arrive((ctx.turn ^ 1) + _TURN_BARRIER, 256)

    with when(ctx.turn == 1):
        pass_turn()
    ptx.griddepcontrol_wait()
    ptx.griddepcontrol_launch_dependents()
    queue, pipeline = WorkQueue(ctx, first_item(ctx)), Pipeline(ctx)
    epilogue = Epilogue(ctx, pipeline)
    main_loop = MAIN_LOOPS[g.multiplies](ctx, pipeline, epilogue.staging.store_deferred)
    reduction = ClusterReduction(ctx) if g.splits > 1 else None
    with queue.work_tiles() as (work, turn):

        def compute() -> None:
            epilogue.before_mainloop(work)
            if reduction:
                reduction.before_mainloop()
            take_turn()
            steps = epilogue.steps(main_loop.run(work, pass_turn))
            if reduction:
                steps = reduction.reduce(steps)
            finish = partial(epilogue.run, work, steps)
            if ctx.p.tail:
                finish = partial(GlobalReduction(ctx).reduce, work, steps, partial(epilogue.run, work), epilogue.skip)
            if reduction is None or reduction.owns is True:
                finish()
            else:
                either(reduction.owns, finish, epilogue.skip)

        def skip() -> None:
            pipeline.skip(work.k_tiles + (select(loads.takes_sources(ctx), g.source_stages, 0) if g.sources else 0))

        def idle() -> None:
            pipeline.consumer_discard(work.k_tiles)
            epilogue.skip()

        if pingpong:
            either(turn.get() == ctx.turn, compute, skip)
        elif g.tile_warpgroups > 1 and not reduction and not g.variant.ragged_axis:
            # Rows past the matrix's end would only take the tensor cores from the other warpgroups. At a group's end
            # they are multiplied all the same: skipping them measures 6% slower on uneven groups.
            either((work.row + ctx.first_row < row_count(ctx, work)) & (work.col < col_count(ctx, work)), compute, idle)
        else:
            compute()
    with when(queue.turn.get() == ctx.turn):
        # Matches the last tile's `pass_turn`, so that no named barrier is left with pending arrivals.
        take_turn()
    epilogue.finish()
