"""The stream-K scheduler: the tiles of a partial wave are cut along k, so that the idle clusters each take a part.

Every tile is cut at the same places, since CTAs that are at different depths would share nothing in L2. A warpgroup
writes its sums to scratch memory and counts itself in. The last of a tile's parts to arrive adds them all up, in the
parts' order, and runs the epilogue. So results repeat bit for bit, and no CTA ever waits for another.

A counter is valid only under a 56-bit tag. The first to arrive sets the tag, and the last clears it. So the scratch
memory need not be zeroed, which would take a memset, and 2 microseconds, before every launch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64

from cubinery._spec.limits import STREAM_K_CTAS, STREAM_K_PARTS, STREAM_K_STEPS
from cubinery_aot.hopper import ptx
from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import Var, ceil_div, clamp, divide, either, max_, min_, repeat, select, when
from cubinery_aot.hopper.geometry import Geometry
from cubinery_aot.hopper.parameters import Tail
from cubinery_aot.hopper.work_tile import WorkTile

#: As floating-point numbers of any width, these bytes are unlikely ones.
_TAG = 0x7FB5_F9E3_FFA7_6D00
#: A slot is a line for the counter, then rounds of four values from each of a warpgroup's threads.
_COUNTER_BYTES, _ROUND_BYTES = 128, 128 * 16
#: A thread loads about so many values before it waits for any.
_VALUES_IN_FLIGHT = 96


def _slot_bytes(g: Geometry) -> int:
    return _COUNTER_BYTES + g.run_bytes


def scratch_bytes(g: Geometry) -> int:
    return STREAM_K_CTAS * g.tile_warpgroups * _slot_bytes(g)


def tail(g: Geometry, tiles: Int32, resident: Int32, k: Int32) -> Tail:
    """On the host. `cost.stream_k_parts` counts the parts in the same way."""
    rest, steps = max_(divide(tiles, resident)[1], 1), max_(ceil_div(k, g.tile_k * g.splits), 1)
    room = divide(min_(resident, STREAM_K_CTAS // g.cluster_size), rest)[0]
    parts = clamp(min_(room, divide(steps, STREAM_K_STEPS)[0]), 1, STREAM_K_PARTS)
    parts = select(divide(tiles, resident)[1] == 0, 1, parts)
    k_tiles = divide(steps - 1, parts)[0] + 1
    parts = divide(steps - 1, k_tiles)[0] + 1
    return Tail(select(parts > 1, tiles - rest, tiles), rest, parts, k_tiles)


class GlobalReduction:
    def __init__(self, ctx: Context) -> None:
        assert ctx.p.tail
        self.ctx, self.tail = ctx, ctx.p.tail

    def reduce(
        self, work: WorkTile, steps: list[list[Float32]], finish: Callable[[list], None], skip: Callable[[], None]
    ) -> None:
        """Calls `finish` with the whole sums of the steps, or `skip` if another part will have them."""
        sums, is_last = [[Var(value) for value in step] for step in steps], Var(Boolean(True))
        cells = [cell for step in sums for cell in step]
        with when(work.start >= 0):
            first = self._slot(work.start - work.end * self.tail.tiles)
            is_last.set(self._arrive(first, self._slot(work.start), [cell.get() for cell in cells]))
            with when(is_last.get()):
                self._add_up(first, cells)
        either(is_last.get(), lambda: finish([[cell.get() for cell in step] for step in sums]), skip)

    def _slot(self, place: Int32) -> Int64:
        ctx, g = self.ctx, self.ctx.g
        index = (place * g.cluster_size + ctx.rank) * g.tile_warpgroups + ctx.warpgroup_m
        return ctx.p.pointers["part_sums"] + Int64(index * _slot_bytes(g))

    def _arrive(self, counter: Int64, slot: Int64, values: list[Float32]) -> Boolean:
        ctx, counts = self.ctx, self.ctx.thread == 0
        text = "@$3 ld.relaxed.gpu.global.b64 $0, [$2];"
        seen = ptx.asm(text, [Int64], [Int64(_TAG), counter, counts], tied=1)[0]
        mine = slot + Int64(_COUNTER_BYTES + ctx.thread * 16)
        for i in range(0, len(values), 4):
            ptx.store("global", mine + i // 4 * _ROUND_BYTES, *map(ptx.as_bits, values[i : i + 4]))
        # If the swap fails, another part has set the tag since. It stays until this part has arrived.
        text = "{ .reg .b64 old; @$3 atom.relaxed.gpu.global.cas.b64 old, [$0], $1, $2; }"
        ptx.run(text, counter, seen, Int64(_TAG), seen & -256 != _TAG)
        ptx.barrier_sync(ctx.consumer + 1, 128)
        text = "@$3 atom.acq_rel.gpu.global.add.u64 $0, [$2], 1;"
        before = ptx.asm(text, [Int64], [Int64(0), counter, counts], tied=1)[0]
        is_last = before == Int64(self.tail.parts - 1) + _TAG
        ptx.run("@$1 st.relaxed.gpu.global.b64 [$0], 0;", counter, is_last)
        return ptx.asm("bar.red.or.pred $0, $1, 128, $2;", [Boolean], [ctx.consumer + 1, is_last])[0]

    def _add_up(self, first: Int64, cells: list[Var]) -> None:
        g, parts = self.ctx.g, self.tail.parts
        stride = self.tail.tiles * (g.cluster_size * g.tile_warpgroups * _slot_bytes(g))
        together = max(1, min(4, _VALUES_IN_FLIGHT // len(cells)))
        for cell in cells:
            cell.set(Float32(0))

        def add(start: Int32) -> None:
            for part in (start + i for i in range(together)):
                mine = first + Int64(part * stride + (_COUNTER_BYTES + self.ctx.thread * 16))
                for i in range(0, len(cells), 4):
                    loaded = _load(mine + i // 4 * _ROUND_BYTES, together == 1 or part < parts)
                    for cell, value in zip(cells[i : i + 4], loaded, strict=True):
                        cell.set(cell.get() + value)

        repeat(0, parts, add, step=together)


def _load(address: Int64, exists: Any) -> list[Float32]:
    text = "@$9 ld.global.cg.v4.f32 {$0, $1, $2, $3}, [$8];"
    return ptx.asm(text, [Float32] * 4, [*[Float32(0)] * 4, address, Boolean(exists)], tied=4)
