"""From launch to the first load. Unless a kernel before it overlaps it, every cycle here adds to a call's time.

So a TMA warp does no set-up and waits only for what its first load needs: the pipeline's barriers, in this CTA and in
those that it multicasts to. Warps 1 and 3 share the set-up.
"""

from __future__ import annotations

from collections.abc import Iterable

from cutlass import Boolean, Int32, cute

from cubinery_aot.hopper import ptx
from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import when
from cubinery_aot.hopper.geometry import STARTED_OFFSET, Operand
from cubinery_aot.hopper.pipeline import Pipeline
from cubinery_aot.hopper.scheduler import WorkQueue, is_one_wave
from cubinery_aot.hopper.split_k import ClusterReduction

_CTA_BARRIER, _PRODUCER_BARRIER = 0, 6
#: The TMA warp passes `griddepcontrol.wait` sooner than this if the previous kernel has already ended.
_PATIENCE_NANOSECONDS = 300


def _started(ctx: Context) -> Int32:
    return ctx.smem + (ctx.g.control_offset + STARTED_OFFSET)


def _prefetch_descriptors(ctx: Context, names: Iterable[str]) -> None:
    with cute.arch.elect_one():
        for name in filter(ctx.p.maps.__contains__, names):
            ptx.run("prefetch.tensormap [$0];", ctx.p.maps[name].descriptor)


def begin(ctx: Context) -> None:
    """Every warp calls this first, and later `wait` or `wait_to_load`."""
    g = ctx.g
    with when(ctx.consumer < 0):
        loaders = {0: g.weight} if g.variant.gathers else {0: g.weight, 2: g.tokens}
        for warp, operand in loaders.items():
            with when(ctx.warp == warp):
                _prefetch_descriptors(ctx, (name + suffix for name in operand.names for suffix in ("", "_edge")))
        with when(ctx.warp != 0 if g.variant.gathers else ctx.warp & 1 == 1):
            _set_up(ctx)
    if g.cluster_size > 1:
        cute.arch.cluster_arrive_relaxed()
    with when((ctx.consumer == 0) & (ctx.warp == 3)):
        _prefetch_descriptors(ctx, ["sfb", *(subtile.name for subtile in (*g.sources, *g.results))])


def _set_up(ctx: Context) -> None:
    """For the producers' warps that issue no TMA loads."""
    g = ctx.g
    with when(ctx.warp == 1), cute.arch.elect_one():
        Pipeline(ctx).initialise_full()
        ptx.mbarrier_init(_started(ctx), 1)
    with when(ctx.warp == 3), cute.arch.elect_one():
        Pipeline(ctx).initialise_empty()
        if g.splits > 1:
            ClusterReduction(ctx).initialise()
    if g.multicast_size == 1:
        ptx.barrier_arrive(_PRODUCER_BARRIER, 128)
    with when((ctx.warp == 1) & ~is_one_wave(ctx)), cute.arch.elect_one():
        WorkQueue(ctx).initialise()
    cute.arch.mbarrier_init_fence()


def wait(ctx: Context) -> None:
    """For all barriers of the cluster."""
    if ctx.g.cluster_size > 1:
        cute.arch.cluster_wait()
    else:
        ptx.barrier_sync(_CTA_BARRIER, ctx.g.threads)


def wait_to_load(ctx: Context, operand: Operand) -> None:
    """For a TMA warp: until the pipeline's barriers exist and the previous kernel has ended."""
    if ctx.g.multicast_size > 1:
        wait(ctx)
    else:
        if ctx.g.cluster_size == 1:
            with when(is_one_wave(ctx)):
                ptx.barrier_arrive(_CTA_BARRIER, ctx.g.threads)
        ptx.barrier_sync(_PRODUCER_BARRIER, 128)
        with when(~is_one_wave(ctx)):
            wait(ctx)
    ptx.griddepcontrol_wait()
    if operand is ctx.g.weight:
        ptx.mbarrier_arrive(_started(ctx), ctx.lane == 0)


def after_loads(ctx: Context) -> None:
    """For a TMA warp: ends the cluster's barrier, if `wait_to_load` did not."""
    if ctx.g.multicast_size == 1 and ctx.g.cluster_size > 1:
        with when(is_one_wave(ctx)):
            wait(ctx)


def previous_kernel_runs(ctx: Context) -> Boolean:
    """For an idle warp: whether the TMA warp is still held up after a short while."""
    ptx.run(f"nanosleep.u32 {_PATIENCE_NANOSECONDS};")
    return ~ptx.mbarrier_test(_started(ctx), 0)
