"""The pipeline of shared-memory stages through which operands, and then C, reach the consumers."""

from __future__ import annotations

from typing import Any

from cutlass import Int32

from cubinery_aot.hopper import ptx
from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import Var, divide, repeat, select
from cubinery_aot.hopper.geometry import GATHER_WARPS, MAX_STAGES, PIPELINE_OFFSET


class Pipeline:
    """The barriers of the stages, and one thread's position and phases.

    A stage is empty once every warp that works on its tile has released it, in every CTA that multicasts into it.
    Each pingpong warpgroup has its own full barriers, so that it sees all their phases although it skips the other's
    stages.
    """

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self._barriers = ctx.smem + ctx.g.control_offset + PIPELINE_OFFSET
        self._index = Var(0)
        #: One parity bit for each stage.
        self._parities = Var(0)
        self._released = self._empty(0)
        if ctx.g.multicast_size > 1:
            self._released = ptx.in_cta(self._released, ctx.first_peer + divide(ctx.lane, ctx.g.multicast_size)[1])

    def initialise_empty(self) -> None:
        g = self.ctx.g
        for stage in range(g.stages):
            ptx.mbarrier_init(self._empty(stage), 4 * g.tile_warpgroups * g.multicast_size)

    def initialise_full(self) -> None:
        g = self.ctx.g
        for stage in range(g.stages):
            for turn in range(g.turns):
                ptx.mbarrier_init(
                    self._full(stage, turn), 1 + (32 * GATHER_WARPS if g.variant.gathers else 1 + 32 * g.scale_warps)
                )

    def _empty(self, stage: Any) -> Int32:
        return self._barriers + 8 * stage

    def _full(self, stage: Any, turn: Any) -> Int32:
        return self._barriers + 8 * (stage + MAX_STAGES * (turn + 1))

    def _next(self) -> tuple[Int32, Int32]:
        stage, parities = self._index.get(), self._parities.get()
        wraps = stage == self.ctx.g.stages - 1
        self._index.set(select(wraps, 0, stage + 1))
        if self.ctx.g.scale_slot and self.ctx.g.turns == 1:
            # Where no stage is skipped, one bit serves them all. That main loop feels the instructions that it saves.
            self._parities.set(select(wraps, parities ^ 1, parities))
            return stage, parities
        self._parities.set(parities ^ Int32(1) << stage)
        return stage, parities >> stage & 1

    def address(self, stage: Int32) -> Int32:
        return self.ctx.smem + stage * self.ctx.g.stage_bytes

    def producer_acquire(self, turn: Any) -> tuple[Int32, Int32]:
        """The next stage, once it is empty, and the barrier that says it is full."""
        stage, parity = self._next()
        ptx.mbarrier_wait(self._empty(stage), parity ^ 1)
        return stage, self._full(stage, turn)

    def producer_tail(self) -> None:
        """Waits for all stages, as a CTA must not exit while a remote arrival is in flight to it."""
        if self.ctx.g.multicast_size > 1:
            repeat(0, self.ctx.g.stages, lambda _: self.producer_acquire(0))

    def consumer_wait(self) -> Int32:
        """The next stage, once it is full."""
        stage, parity = self._next()
        ptx.mbarrier_wait(self._full(stage, self.ctx.turn), parity)
        return stage

    def consumer_release(self, stage: Int32, holds: Any = None) -> None:
        size = self.ctx.g.multicast_size
        arrives = self.ctx.lane < size if holds is None else (self.ctx.lane < size) & holds
        ptx.mbarrier_arrive(self._released + 8 * stage, arrives, "cluster" if size > 1 else "cta")

    def consumer_discard(self, stages: Any) -> None:
        """Releases the next stages unread."""
        repeat(0, stages, lambda _: self.consumer_release(self.consumer_wait()))

    def skip(self, stages: Int32) -> None:
        self._index.set(divide(self._index.get() + stages, self.ctx.g.stages)[1])
