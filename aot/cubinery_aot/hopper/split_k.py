"""Split K: the CTAs of a cluster each multiply a part of k, then reduce-scatter through distributed shared memory.

A warpgroup's epilogue steps are cut into `runs`, and each run has one owner among those CTAs. The owner receives the
others' partial sums in its inbox, adds them in a fixed order and runs the epilogue. So results repeat bit for bit, no
global scratch is needed, and no CTA waits for one that is not resident.
"""

from __future__ import annotations

from typing import Any

from cutlass import Float32, Int32

from cubinery_aot.hopper import ptx
from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import Var, divide, select, when
from cubinery_aot.hopper.geometry import REDUCTION_OFFSET

#: A warpgroup sends four values from each thread at a time.
_ROUND_BYTES = 128 * 16


def _owned_run(ctx: Context, warpgroup_m: Any) -> Int32:
    """The runs of all warpgroups are dealt to the CTAs in turn. From `runs` on, this CTA has none of that one's."""
    g = ctx.g
    return divide(ctx.split + warpgroup_m * (g.splits - g.runs), g.splits)[1]


def step_origin(ctx: Context, warpgroup_m: Any, index: Any) -> tuple[Any, Any]:
    """The 64-row block and first column of a warpgroup's `index`-th step in this CTA.

    The last run can be short. Its missing steps start at `part_n`, from where nothing is stored.
    """
    g = ctx.g
    if g.runs > 1:
        index = _owned_run(ctx, warpgroup_m) * g.run_steps + index
    if isinstance(index, int):
        return g.steps[index]
    block, across = divide(index, len(g.steps) // g.m_blocks)
    exists = g.runs == 1 or index < len(g.steps)
    return select(exists, block, 0), select(exists, across * g.subtile_n, g.part_n)


class ClusterReduction:
    """A large inbox overlays the pipeline's stages. Then it is free only after the main loop, and producers pause."""

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        g = ctx.g
        #: The inboxes of all the CTAs that split this tile can be written.
        self._free = ctx.smem + g.control_offset + REDUCTION_OFFSET
        #: The inboxes of all multicast peers have been read, so that the stages can be filled again.
        self._read = self._free + 8
        self._run = _owned_run(ctx, ctx.warpgroup_m)
        self.owns: Any = g.runs == g.splits or self._run < g.runs
        self._parity = Var(0)

    def initialise(self) -> None:
        g = self.ctx.g
        ptx.mbarrier_init(self._free, 4 * g.tile_warpgroups * g.splits)
        ptx.mbarrier_init(self._read, 4 * g.tile_warpgroups * g.multicast_size)
        for warpgroup_m in range(g.tile_warpgroups):
            ptx.mbarrier_init(self._arrived(warpgroup_m), 1)

    def _arrived(self, warpgroup_m: Any) -> Int32:
        """In the owner: every other CTA's sums are in the inbox."""
        return self._free + 16 + 8 * warpgroup_m

    def _in_split(self, address: Int32, split: Int32) -> Int32:
        ctx = self.ctx
        return ptx.in_cta(address, ctx.rank + (split - ctx.split) * ctx.g.multicast_size)

    def _inbox(self, run: Any) -> tuple[Int32, Int32]:
        """This thread's place in the inbox of a run's owner, and that owner."""
        ctx, g = self.ctx, self.ctx.g
        place, owner = divide(ctx.warpgroup_m * g.runs + run, g.splits)
        return ctx.smem + g.inbox_offset + place * ((g.splits - 1) * g.run_bytes) + ctx.thread * 16, owner

    def _after_reads(self) -> None:
        # Without the fence, an arrival overtakes loads that wait behind a queue of global stores.
        ptx.fence_proxy_async()
        ptx.run("bar.warp.sync 0xffffffff;")

    def _free_inbox(self) -> None:
        ctx, splits = self.ctx, self.ctx.g.splits
        ptx.mbarrier_arrive(self._in_split(self._free, divide(ctx.lane, splits)[1]), ctx.lane < splits, "cluster")

    def before_mainloop(self) -> None:
        if not self.ctx.g.inbox_overlays:
            self._after_reads()
            self._free_inbox()

    def wait_until_read(self) -> None:
        """For a producer, after a tile's operands."""
        if self.ctx.g.inbox_overlays:
            ptx.mbarrier_wait(self._read, self._parity.get())
            self._parity.set(self._parity.get() ^ 1)

    def reduce(self, steps: list[list[Float32]]) -> list[list[Float32]]:
        """From the values of every step to the sums of this CTA's steps. They mean nothing unless it `owns` any."""
        ctx, g = self.ctx, self.ctx.g
        parity, count = self._parity.get(), g.parts * g.subtile_n // 2
        self._parity.set(parity ^ 1)
        # A short step or run is sent without its padding, for which the owner reads whatever its inbox holds.
        runs = [
            {
                at * count + i: value
                for at, step in enumerate(steps[first : first + g.run_steps])
                for i, value in enumerate(step)
            }
            for first in range(0, len(steps), g.run_steps)
        ]
        if g.inbox_overlays:
            self._free_inbox()
        ptx.mbarrier_wait(self._free, parity)
        for run, values in enumerate(runs):
            self._send(run, values)

        sums, sent = [runs[0].get(i, Float32(0)) for i in range(g.run_steps * count)], Int32(len(runs[0]))
        for run, values in list(enumerate(runs))[1:]:
            sums = [select(self._run == run, values[i], it) if i in values else it for i, it in enumerate(sums)]
            sent = select(self._run == run, len(values), sent)
        arrived = self._arrived(ctx.warpgroup_m)
        with when(self.owns):
            ptx.mbarrier_expect_tx(arrived, sent * ((g.splits - 1) * 128 * 4), predicate=ctx.thread == 0)
            ptx.mbarrier_wait(arrived, parity)
        inbox = self._inbox(select(self.owns, self._run, 0))[0]
        for sender in range(g.splits - 1):
            for i in range(0, len(sums), 4):
                theirs = ptx.load_shared_vector(inbox + (sender * g.run_bytes + i // 4 * _ROUND_BYTES), 4, Float32)
                sums[i : i + 4] = [mine + other for mine, other in zip(sums[i : i + 4], theirs, strict=True)]
        if g.inbox_overlays:
            self._after_reads()
            peer = ctx.first_peer + divide(ctx.lane, g.multicast_size)[1]
            ptx.mbarrier_arrive(ptx.in_cta(self._read, peer), ctx.lane < g.multicast_size, "cluster")
        return [sums[i : i + count] for i in range(0, len(sums), count)]

    def _send(self, run: int, values: dict[int, Float32]) -> None:
        ctx = self.ctx
        inbox, owner = self._inbox(run)
        with when(owner != ctx.split):
            sender = select(ctx.split > owner, ctx.split - 1, ctx.split)
            inbox = self._in_split(inbox + sender * ctx.g.run_bytes, owner)
            arrived = self._in_split(self._arrived(ctx.warpgroup_m), owner)
            for i in list(values)[::4]:
                words = [ptx.as_bits(values[i + j]) for j in range(4)]
                ptx.store_to_cta(inbox + i // 4 * _ROUND_BYTES, words, arrived)
