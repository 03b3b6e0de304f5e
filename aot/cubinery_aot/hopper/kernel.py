"""The warp-specialised GEMM kernel.

    warpgroup 0, warp 0     TMA producer: loads operands and C into the pipeline (`loads`)
                 warp 1     tile scheduler, in the cluster's first CTA only (`scheduler`)
                 warps 2-3  gather producers: load A with cp.async, if the variant gathers (`gather`)
    warpgroups 1 and up     consumers: run the MMAs (`mainloop`), then finish and store the tile (`epilogue`)

Cooperative consumers share each tile by rows. Pingpong consumers take a tile each and alternate on the tensor cores, so
that one's epilogue overlaps the other's main loop.

    mbarrier            arrivals                                                     waited on by
    stage full          the TMA warp, with the bytes; each gather thread             consumers
    stage empty         each warp of the tile's consumers, in every multicast peer   producers
    queue slot full     the scheduler warp                                           producers and consumers
    queue slot empty    each producer and consumer warp of the cluster               the scheduler warp
    partials arrived    the owning warpgroup, with the bytes (split K)               the owning warpgroup
    partials taken      each warp of the owning warpgroup                            the warpgroups that sent them

Named barriers 1 to 3 each join one consumer warpgroup in its epilogue, and 4 and 5 pass the pingpong turn. A CTA does
not exit until it has seen every arrival that other CTAs owe it: a relaxed cluster barrier would not guarantee that.
"""

from __future__ import annotations

from cutlass import cute

from cubinery_aot.hopper import loads, ptx
from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import either, select, when
from cubinery_aot.hopper.epilogue import Epilogue
from cubinery_aot.hopper.gather import Gatherer
from cubinery_aot.hopper.geometry import Geometry
from cubinery_aot.hopper.mainloop import MainLoop
from cubinery_aot.hopper.parameters import Parameters
from cubinery_aot.hopper.pipeline import Pipeline
from cubinery_aot.hopper.scheduler import WorkQueue, schedule
from cubinery_aot.hopper.split_k import ClusterReduction

_TURN_BARRIER = 4


def gemm(g: Geometry, parameters: Parameters) -> None:
    ctx = Context(g, parameters)
    with when(ctx.consumer < 0):
        with when(ctx.warp == 0), cute.arch.elect_one():
            for tensor_map in parameters.maps.values():
                ptx.run("prefetch.tensormap [$0];", tensor_map.descriptor)
        with when(ctx.warp == 1), cute.arch.elect_one():
            Pipeline(ctx).initialise()
            WorkQueue(ctx).initialise()
            if g.splits > 1:
                ClusterReduction(ctx).initialise()
            cute.arch.mbarrier_init_fence()
    if g.cluster_size > 1:
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()
    else:
        cute.arch.sync_threads()
    either(ctx.consumer < 0, lambda: _produce(ctx), lambda: _consume(ctx))


def _produce(ctx: Context) -> None:
    g = ctx.g
    if g.consumers > 1:
        cute.arch.setmaxregister_decrease(g.producer_registers)
    if g.variant.gathers:
        with when(ctx.warp >= 2):
            Gatherer(ctx, ctx.warp - 2).run(WorkQueue(ctx), Pipeline(ctx))
    with when(ctx.warp == 0):
        loads.load_tiles(ctx, WorkQueue(ctx), Pipeline(ctx))
    with when((ctx.warp == 1) & (ctx.rank == 0)):
        schedule(ctx, WorkQueue(ctx))


def _consume(ctx: Context) -> None:
    g = ctx.g
    pingpong = g.turns > 1
    if g.consumers > 1:
        cute.arch.setmaxregister_increase(g.consumer_registers)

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
    queue, pipeline = WorkQueue(ctx), Pipeline(ctx)
    epilogue = Epilogue(ctx, pipeline)
    main_loop = MainLoop(ctx, pipeline, epilogue.staging.store_deferred)
    reduction = ClusterReduction(ctx) if g.splits > 1 else None
    with queue.work_tiles() as (work, turn):

        def compute() -> None:
            epilogue.before_mainloop(work)
            take_turn()
            acc = main_loop.run(work, pass_turn)
            if reduction is None:
                return epilogue.run(work, acc)

            def hand_over() -> None:
                reduction.send(acc)
                epilogue.skip()

            either(reduction.owns, lambda: epilogue.run(work, reduction.add_up(acc)), hand_over)

        def skip() -> None:
            pipeline.skip(work.k_tiles + (select(loads.takes_sources(ctx), g.source_stages, 0) if g.sources else 0))

        if pingpong:
            either(turn.get() == ctx.turn, compute, skip)
        else:
            compute()
    with when(queue.turn.get() == ctx.turn):
        # Matches the last tile's `pass_turn`, so that no named barrier is left with pending arrivals.
        take_turn()
    epilogue.finish()
    if reduction:
        with when(~reduction.owns):
            reduction.wait_until_taken()
