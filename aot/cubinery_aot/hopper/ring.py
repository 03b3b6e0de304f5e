"""The ring of shared-memory stages through which operands, and then C, reach the consumers."""

from __future__ import annotations

from typing import Any

from cutlass import Int32

from cubinery_aot.hopper import ptx
from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import Var, divide, repeat, select
from cubinery_aot.hopper.geometry import GATHER_WARPS, MAX_STAGES

#: An empty barrier and two full barriers for each slot.
BARRIER_BYTES = 3 * 8 * MAX_STAGES


class Ring:
    """One thread's place in the ring.

    A slot is empty when every warp of one team, in every block that shares operands, has released it: any of those
    blocks may multicast into it. Each team has full barriers of its own, so it sees every phase of them although it
    skips the other team's slots.
    """

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self._barriers = ctx.shared + ctx.g.control_offset
        self._index = Var(0)
        #: One parity bit for each slot.
        self._parities = Var(0)
        self._released = self._empty(0)
        if ctx.g.sharing > 1:
            self._released = ptx.in_block(self._released, ctx.first_sharer + divide(ctx.lane, ctx.g.sharing)[1])

    def initialise(self) -> None:
        g = self.ctx.g
        for slot in range(g.stages):
            ptx.mbarrier_init(self._empty(slot), 4 * g.team_size * g.sharing)
            for team in range(g.teams):
                ptx.mbarrier_init(self._full(slot, team), 1 + 32 * GATHER_WARPS * g.variant.gathers)

    def _empty(self, slot: Any) -> Int32:
        return self._barriers + 8 * slot

    def _full(self, slot: Any, team: Any) -> Int32:
        return self._barriers + 8 * (slot + MAX_STAGES * (team + 1))

    def _next(self) -> tuple[Int32, Int32]:
        slot, parities = self._index.get(), self._parities.get()
        self._index.set(select(slot == self.ctx.g.stages - 1, 0, slot + 1))
        self._parities.set(parities ^ Int32(1) << slot)
        return slot, parities >> slot & 1

    def address(self, slot: Int32) -> Int32:
        return self.ctx.shared + slot * self.ctx.g.stage_bytes

    def acquire(self, team: Any) -> tuple[Int32, Int32]:
        """For a producer: the next slot's address, once it is empty, and the barrier that says it is full."""
        slot, parity = self._next()
        ptx.mbarrier_wait(self._empty(slot), parity ^ 1)
        return self.address(slot), self._full(slot, team)

    def close(self) -> None:
        """For the TMA warp: a block may not leave while another's release is on its way to it."""
        if self.ctx.g.sharing > 1:
            repeat(0, self.ctx.g.stages, lambda _: self.acquire(0))

    def wait(self) -> Int32:
        """For a consumer: the next slot, once it is full."""
        slot, parity = self._next()
        ptx.mbarrier_wait(self._full(slot, self.ctx.team), parity)
        return slot

    def release(self, slot: Int32) -> None:
        size = self.ctx.g.sharing
        ptx.mbarrier_arrive(self._released + 8 * slot, self.ctx.lane < size, "cluster" if size > 1 else "cta")

    def skip(self, slots: Int32) -> None:
        self._index.set(divide(self._index.get() + slots, self.ctx.g.stages)[1])
