"""From launch to the first load. Unless a kernel before it overlaps it, every cycle here adds to a call's time.

So a TMA warp does no set-up and waits only for what its first load needs: the pipeline's barriers, in this CTA and in
those that it multicasts to. Warps 1 and 3 share the set-up.
"""

from __future__ import annotations

from itertools import zip_longest

from cutlass import Int64, cute

from cubinery_aot.hopper import ptx
from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import select, when
from cubinery_aot.hopper.pipeline import Pipeline
from cubinery_aot.hopper.scheduler import WorkQueue, is_one_wave
from cubinery_aot.hopper.split_k import ClusterReduction

_CTA_BARRIER, _PRODUCER_BARRIER = 0, 6


def _prefetch_descriptor(address: Int64) -> None:
    ptx.run("prefetch.tensormap [$0];", address)


def start_loading(ctx: Context) -> None:
    """For a TMA warp."""
    g, maps = ctx.g, ctx.p.maps
    weight, tokens = (
        [maps[name].descriptor for part in operand.names for name in (part, f"{part}_edge") if name in maps]
        for operand in (g.weight, g.tokens)
    )
    with cute.arch.elect_one():
        for pair in zip_longest(weight, tokens or weight, fillvalue=weight[0]):
            _prefetch_descriptor(select(ctx.warp == 0, *pair))
    arrive(ctx)


def set_up(ctx: Context) -> None:
    """For the other warps of the producers' warpgroup."""
    g = ctx.g
    with when(ctx.warp == 1), cute.arch.elect_one():
        Pipeline(ctx).initialise_full()
    with when(ctx.warp == 3), cute.arch.elect_one():
        Pipeline(ctx).initialise_empty()
        if g.splits > 1:
            ClusterReduction(ctx).initialise()
    if g.multicast_size == 1:
        ptx.barrier_arrive(_PRODUCER_BARRIER, 128)
    with when((ctx.warp == 1) & ~is_one_wave(ctx)), cute.arch.elect_one():
        WorkQueue(ctx).initialise()
    cute.arch.mbarrier_init_fence()
    arrive(ctx)
    with when(ctx.warp == 3), cute.arch.elect_one():
        for name in filter(ctx.p.maps.__contains__, ["sfb", *(it.name for it in (*g.sources, *g.results))]):
            _prefetch_descriptor(ctx.p.maps[name].descriptor)


def arrive(ctx: Context) -> None:
    """Every warp calls this once, and then `wait` or `wait_to_load`."""
    if ctx.g.cluster_size > 1:
        cute.arch.cluster_arrive_relaxed()


def wait(ctx: Context) -> None:
    """For all barriers of the cluster."""
    if ctx.g.cluster_size > 1:
        cute.arch.cluster_wait()
    else:
        ptx.barrier_sync(_CTA_BARRIER, ctx.g.threads)


def wait_to_load(ctx: Context) -> None:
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


def after_loads(ctx: Context) -> None:
    """For a TMA warp: ends the cluster's barrier, if `wait_to_load` did not."""
    if ctx.g.multicast_size == 1 and ctx.g.cluster_size > 1:
        with when(is_one_wave(ctx)):
            wait(ctx)
