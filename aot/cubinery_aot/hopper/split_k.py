"""Split K: the CTAs of one cluster each multiply a part of k, and add their sums through each other's shared memory.

Each warpgroup's rows have one owner among those CTAs, which adds in a fixed order and runs the epilogue. So results
repeat bit for bit, and no global scratch memory is needed.
"""

from __future__ import annotations

from typing import Any

from cutlass import Float32, Int32

from cubinery_aot.hopper import ptx
from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import Var, divide, select
from cubinery_aot.hopper.geometry import REDUCTION_OFFSET

#: A warpgroup sends four values from each thread at a time.
_ROUND_BYTES = 128 * 16


class ClusterReduction:
    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        g = ctx.g
        self._barriers = ctx.smem + g.control_offset + REDUCTION_OFFSET
        place, self._owner = divide(ctx.warpgroup_m, g.splits)
        self.owns = ctx.split == self._owner
        self._inbox = ctx.smem + g.inbox_offset + place * ((g.splits - 1) * g.partial_bytes) + ctx.thread * 16
        self._parity = Var(0)

    def initialise(self) -> None:
        for warpgroup_m in range(self.ctx.g.tile_warpgroups):
            ptx.mbarrier_init(self._arrived(warpgroup_m), 1)
            ptx.mbarrier_init(self._taken(warpgroup_m), 4)

    def _arrived(self, warpgroup_m: Any) -> Int32:
        """In the owner: every other CTA's sums are in the inbox."""
        return self._barriers + 16 * warpgroup_m

    def _taken(self, warpgroup_m: Any) -> Int32:
        """In the others: the owner has read them."""
        return self._arrived(warpgroup_m) + 8

    def _in_split(self, address: Int32, split: Int32) -> Int32:
        ctx = self.ctx
        return ptx.in_cta(address, ctx.rank + (split - ctx.split) * ctx.g.multicast_size)

    def _next_parity(self) -> Int32:
        parity = self._parity.get()
        self._parity.set(parity ^ 1)
        return parity

    def wait_until_taken(self) -> None:
        ptx.mbarrier_wait(self._taken(self.ctx.warpgroup_m), self._next_parity() ^ 1)

    def send(self, acc: list[Float32]) -> None:
        ctx = self.ctx
        self.wait_until_taken()
        share = select(ctx.split > self._owner, ctx.split - 1, ctx.split)
        inbox = self._in_split(self._inbox + share * ctx.g.partial_bytes, self._owner)
        arrived = self._in_split(self._arrived(ctx.warpgroup_m), self._owner)
        for i in range(0, len(acc), 4):
            ptx.store_to_cta(inbox + i // 4 * _ROUND_BYTES, [ptx.as_bits(value) for value in acc[i : i + 4]], arrived)

    def add_up(self, acc: list[Float32]) -> list[Float32]:
        ctx, g = self.ctx, self.ctx.g
        arrived = self._arrived(ctx.warpgroup_m)
        ptx.mbarrier_expect_tx(arrived, (g.splits - 1) * g.partial_bytes, predicate=ctx.thread == 0)
        ptx.mbarrier_wait(arrived, self._next_parity())
        acc = list(acc)
        for share in range(g.splits - 1):
            for i in range(0, len(acc), 4):
                theirs = ptx.load_shared_vector(
                    self._inbox + (share * g.partial_bytes + i // 4 * _ROUND_BYTES), 4, Float32
                )
                acc[i : i + 4] = [mine + other for mine, other in zip(acc[i : i + 4], theirs, strict=True)]
        # Without the fence, the arrival overtakes loads that wait behind a queue of global stores.
        ptx.fence_proxy_async()
        ptx.run("bar.warp.sync 0xffffffff;")
        taken = self._in_split(self._taken(ctx.warpgroup_m), divide(ctx.lane, g.splits)[1])
        ptx.mbarrier_arrive(taken, (ctx.lane < g.splits) & (ctx.lane != ctx.split), "cluster")
        return acc
