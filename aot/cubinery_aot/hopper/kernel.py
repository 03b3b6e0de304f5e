"""The GEMM kernel: who does what.

    warpgroup 0, warp 0     loads operands and C into the ring by TMA (`loads`)
                 warp 1     chooses tiles, in the cluster's first block only (`scheduler`)
                 warps 2-3  gather A into the ring, if the variant gathers (`gather`)
    warpgroups 1 and up     multiply (`mainloop`), then finish and store the tile (`epilogue`)

Cooperative consumers share each tile by rows. Pingpong consumers take a tile each and turns at the tensor cores, so
that one's epilogue hides behind the other's main loop.

Barriers: the work queue's, the ring's and those of split K are mbarriers. Named barriers 1 to 3 each join one consumer
warpgroup in its epilogue, and 4 and 5 pass the pingpong turn. A block stays until every arrival that another block
owes it has come: a relaxed cluster barrier would let it leave with one in flight.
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
from cubinery_aot.hopper.ring import Ring
from cubinery_aot.hopper.scheduler import Queue, schedule
from cubinery_aot.hopper.split import Exchange

_TURN_BARRIER = 4


def gemm(g: Geometry, parameters: Parameters) -> None:
    ctx = Context(g, parameters)
    with when(ctx.consumer < 0):
        with when(ctx.warp == 0), cute.arch.elect_one():
            for tensor_map in parameters.maps.values():
                ptx.run("prefetch.tensormap [$0];", tensor_map.descriptor)
        with when(ctx.warp == 1), cute.arch.elect_one():
            Ring(ctx).initialise()
            Queue(ctx).initialise()
            if g.splits > 1:
                Exchange(ctx).initialise()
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
            Gatherer(ctx, ctx.warp - 2).run(Queue(ctx), Ring(ctx))
    with when(ctx.warp == 0):
        loads.load_tiles(ctx, Queue(ctx), Ring(ctx))
    with when((ctx.warp == 1) & (ctx.rank == 0)):
        schedule(ctx, Queue(ctx))


def _consume(ctx: Context) -> None:
    g = ctx.g
    pingpong = g.teams > 1
    if g.consumers > 1:
        cute.arch.setmaxregister_increase(g.consumer_registers)

    def take_turn() -> None:
        if pingpong:
            ptx.barrier_sync(ctx.team + _TURN_BARRIER, 256)

    def pass_turn() -> None:
        if pingpong:
            ptx.barrier_arrive((ctx.team ^ 1) + _TURN_BARRIER, 256)

    with when(ctx.team == 1):
        pass_turn()
    ptx.wait_for_earlier_kernels()
    ptx.let_next_kernel_start()
    queue, ring = Queue(ctx), Ring(ctx)
    epilogue = Epilogue(ctx, ring)
    main_loop = MainLoop(ctx, ring, epilogue.staging.send_held)
    exchange = Exchange(ctx) if g.splits > 1 else None
    with queue.each_tile() as (work, turn):

        def compute() -> None:
            epilogue.before_tile(work)
            take_turn()
            acc = main_loop.run(work, pass_turn)
            if exchange is None:
                return epilogue.run(work, acc)

            def hand_over() -> None:
                exchange.send(acc)
                epilogue.leave_out()

            either(exchange.owns, lambda: epilogue.run(work, exchange.add_up(acc)), hand_over)

        def skip() -> None:
            ring.skip(work.k_tiles + (select(loads.takes_sources(ctx), g.source_slots, 0) if g.sources else 0))

        if pingpong:
            either(turn.get() == ctx.team, compute, skip)
        else:
            compute()
    with when(queue.turn.get() == ctx.team):
        # The last tile's owner has passed the turn; no barrier is left half full.
        take_turn()
    epilogue.finish()
    if exchange:
        with when(~exchange.owns):
            exchange.wait_until_taken()
