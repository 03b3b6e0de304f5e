"""FP8 with an fp32 scale for every 128 values along k: the scales' loads, and the main loop that applies them.

Each pipeline stage has a slot of scales beside it. For each block of k, it holds one for each of the tile's tokens, and
then one for each `weight_granule` rows of its weight. Threads copy them with cp.async, four bytes at a time, so scales
can have any strides, and a group of rows can start anywhere.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64

from cubinery_aot.hopper import fragments, loads, ptx, wgmma
from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import Var, divide, either, fold, min_, select, when
from cubinery_aot.hopper.geometry import PROMOTION_K, ScaleSlot
from cubinery_aot.hopper.mainloop import MainLoop
from cubinery_aot.hopper.parameters import Strided
from cubinery_aot.hopper.pipeline import Pipeline
from cubinery_aot.hopper.scheduler import WorkQueue, col_count, row_count, work_tile
from cubinery_aot.hopper.work_tile import WorkTile


def _slot(ctx: Context) -> ScaleSlot:
    assert ctx.g.scale_slot
    return ctx.g.scale_slot


def _extents(ctx: Context, work: WorkTile) -> tuple[tuple[Int32, Int32], tuple[Int32, Int32]]:
    """For the tokens and for one part of the weight: the tile's first row, and the number of rows in the matrix."""
    sides = (work.row, row_count(ctx, work)), (work.col, col_count(ctx, work))
    return sides[::-1] if ctx.g.swap else sides


def _row_address(scales: Strided, batch: Any, row: Int32) -> Int64:
    return scales.address + Int64(batch) * scales.strides[0] + Int64(row) * scales.strides[1]


def _weight_scales(ctx: Context, work: WorkTile) -> list[tuple[Int64, Int64, Boolean]]:
    """For each of this lane's granules of the weight: its first scale, the stride along k, and whether it exists."""
    g, (first, count) = ctx.g, _extents(ctx, work)[1]
    granule, part_rows = _slot(ctx).weight_granule, g.weight.extent // g.parts
    gate, up = (ctx.p.scales[name] for name in ("b_scale", "b_up_scale" if g.parts == 2 else "b_scale"))
    rows = gate.rows
    # The kernel for a scale in each row also takes blocks of rows, which need not then line up with its tiles.
    shift = 7 if granule > 1 else select((rows == count) | (rows == g.parts * count), 0, 7)
    # One array can have the scales of both the gate and the up.
    up_start = select(rows > (count - 1 >> shift) + 1, count, 0)
    found = []
    for at in ((ctx.lane + i) * granule for i in range(0, _slot(ctx).weights, 32)):
        is_up = g.parts == 2 and at >= part_rows
        row = first + at - select(is_up, part_rows, 0)
        own = (_row_address(it, work.batch, row + start >> shift) for it, start in ((up, up_start), (gate, 0)))
        exists = (at < g.weight.extent) & (row < count)
        found.append((select(is_up, *own), select(is_up, up.strides[2], gate.strides[2]), exists))
    return found


class _Copy(NamedTuple):
    """A lane's copies of one block of k, which share an address."""

    source: Int64
    #: From one block's source to the next's.
    stride: Int64
    #: In the slot.
    place: Int32
    #: One for each copy. They are 32 scales apart, in the source and in the slot.
    predicates: tuple

    def moved(self, blocks: Any) -> _Copy:
        return self._replace(source=ptx.compute("add.s64 $0, $1, $2;", Int64, self.source, blocks * self.stride))


def weight_copies(ctx: Context, work: WorkTile, predicate: Any = True) -> list[_Copy]:
    return [
        _Copy(address, stride, 4 * (_slot(ctx).tokens + 32 * i + ctx.lane), (exists & predicate,))
        for i, (address, stride, exists) in enumerate(_weight_scales(ctx, work))
    ]


def token_copies(ctx: Context, batch: Any, rows: Sequence[Int32], first_line: Any, lines: int) -> list[_Copy]:
    """For `lines` of the tile's. `rows` has A's row for each of the lane's."""
    scales = ctx.p.scales["a_scale"]
    return [
        _Copy(
            _row_address(scales, batch, row),
            scales.strides[2],
            4 * (first_line + line + ctx.lane),
            (lines - line >= 32 or ctx.lane < lines - line,),
        )
        for line, row in zip(range(0, lines, 32), rows, strict=True)
    ]


def copy_scales(ctx: Context, copies: Sequence[_Copy], k_left: Int32, stage: Int32) -> list[_Copy]:
    """Gives the next stage's copies. A block beyond k gets scales of 0, and reads nothing."""
    slot = _slot(ctx)
    target = ctx.smem + ctx.g.scale_slots_offset + stage * slot.bytes
    for block in range(slot.blocks):
        beyond = k_left <= block * PROMOTION_K
        for it in copies:
            for offset, predicate in zip(itertools.count(0, 4 * 32), it.predicates):
                text = f"@$3 cp.async.ca.shared.global [$0], [$1+{offset}], 4, $2;"
                ptx.run(
                    text, target + block * slot.block_bytes + it.place + offset, it.source, beyond, Boolean(predicate)
                )
        copies = [it.moved(1) for it in copies]
    return list(copies)


def load_scales(ctx: Context, queue: WorkQueue, pipeline: Pipeline) -> None:
    """The scale warp. Where A is gathered, the gather warps do its work."""
    if queue.first:
        # As the weight itself is, its first scales are fetched into L2 while the previous kernel runs.
        work = work_tile(ctx, queue.first)
        for address, stride, exists in _weight_scales(ctx, work):
            first = address + Int64(work.k_start >> 7) * stride
            ptx.run("@$1 prefetch.global.L2 [$0];", first, exists & (work.k_start < ctx.p.k))
    ptx.griddepcontrol_wait()
    with queue.work_tiles() as (work, turn):
        _load_tile(ctx, pipeline, work, turn.get())
        loads.pass_sources(ctx, pipeline, turn.get())
    ptx.run("cp.async.wait_all;")


def _load_tile(ctx: Context, pipeline: Pipeline, work: WorkTile, turn: Int32) -> None:
    """This warp takes issue slots from a consumer whose additions are barely hidden.

    Twenty more instructions in its loop cost the kernel 6%. So it carries its addresses along, and scales that are
    contiguous in m share one.
    """
    g, scales, lines, (first, count) = ctx.g, ctx.p.scales["a_scale"], ctx.g.tokens.extent, _extents(ctx, work)[0]
    batch, start = (0, work.start) if g.variant.ragged_axis else (work.batch, 0)

    def load_stages(of_tokens: list[_Copy]) -> None:
        copies = [it.moved(Int64(work.k_start >> 7)) for it in of_tokens + weight_copies(ctx, work)]

        def load_stage(past_k: Int32, sources: list[Int64]) -> list[Int64]:
            stage, full = pipeline.producer_acquire(turn)
            present = [it._replace(source=source) for it, source in zip(copies, sources, strict=True)]
            following = copy_scales(ctx, present, -past_k, stage)
            ptx.run("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", full)
            return [it.source for it in following]

        past_k = work.k_start - ctx.p.k
        fold(past_k, past_k + work.k_tiles * g.tile_k, [it.source for it in copies], load_stage, g.tile_k)

    def any_rows() -> None:
        rows = [start + min_(first + line + ctx.lane, count - 1) for line in range(0, lines, 32)]
        load_stages(token_copies(ctx, batch, rows, 0, lines))

    def adjacent_rows() -> None:
        """Rows past the matrix's edge are never stored, so their scales may be anything."""
        inside = tuple(line + ctx.lane < min_(count - first, lines) for line in range(0, lines, 32))
        source = _row_address(scales, batch, start + first + ctx.lane)
        load_stages([_Copy(source, scales.strides[2], 4 * ctx.lane, inside)])

    if lines <= 32:
        any_rows()
    else:
        either(scales.strides[1] == 4, adjacent_rows, any_rows)


class _SlotReader:
    """A consumer's scales of one stage, by its values' rows and columns in the MMA's frame. Each is read once."""

    def __init__(self, ctx: Context, stage: Int32) -> None:
        g, self._slot = ctx.g, _slot(ctx)
        start = ctx.smem + g.scale_slots_offset + stage * self._slot.bytes
        sides = [(start, 1), (start + 4 * self._slot.tokens, self._slot.weight_granule)]
        (rows, self._row_granule), (cols, self._col_granule) = sides[::-1] if g.swap else sides
        self._rows = rows + 4 * divide(ctx.first_row + fragments.own_row(ctx), self._row_granule)[0]
        self._cols = cols + (4 * fragments.own_col(ctx) if self._col_granule == 1 else 0)
        self.read: dict[tuple[str, int], Any] = {}

    def of_row(self, depth: int, row: int) -> Float32:
        offset = depth * self._slot.block_bytes + 4 * (row // self._row_granule)
        if ("row", offset) not in self.read:
            self.read["row", offset] = ptx.load_shared(self._rows + offset, kind=Float32)
        return self.read["row", offset]

    def of_col(self, depth: int, col: int) -> Float32:
        offset = depth * self._slot.block_bytes + 4 * (col // self._col_granule)
        if ("col", offset) not in self.read:
            pair = ptx.load_shared_vector(self._cols + (offset & -8), 2, Float32)
            self.read["col", offset & -8], self.read["col", offset | 4] = pair
        return self.read["col", offset]


class ScaledMainLoop(MainLoop):
    """The product of each block of k is a sum of its own, which is added to the accumulators times its two scales.

    While one warpgroup adds, another has the tensor cores. Where registers allow, so has this one's next sum.
    """

    def run(self, work: WorkTile, issued: Callable[[], None]) -> list[Float32]:
        g = self.ctx.g
        acc = [Float32(0)] * (len(g.mma_rows) * g.tile_n // 2)
        if g.tile_warpgroups == 2:
            acc = self._waiting_ahead(work, acc)
        else:
            acc = fold(
                0, work.k_tiles, acc, lambda _, acc: self._stage(it := self._wait(), _SlotReader(self.ctx, it), acc)
            )
        issued()
        return acc

    def _waiting_ahead(self, work: WorkTile, acc: list) -> list:
        """One other warpgroup's MMAs only just hide this one's additions, so it waits for a stage during its own."""
        ctx, stage = self.ctx, Var(self._wait())

        def first_scales() -> dict:
            slot = _SlotReader(ctx, stage.get())
            if not ctx.g.swap and _slot(ctx).weight_granule > 1:
                self._scales(slot, 0, 0, 0)
            return slot.read

        held = {key: Var(it) for key, it in first_scales().items()}

        def multiply(k_tile: Int32, acc: list) -> list:
            def wait_for_next() -> None:
                with when(k_tile + 1 < work.k_tiles):
                    stage.set(self._wait())
                for key, it in first_scales().items():
                    held[key].set(it)

            slot = _SlotReader(ctx, stage.get())
            slot.read.update({key: it.get() for key, it in held.items()})
            return self._stage(stage.get(), slot, acc, wait_for_next)

        return fold(0, work.k_tiles, acc, multiply)

    def _scales(self, slot: _SlotReader, depth: int, block: int, col: int) -> list[tuple[Float32, Float32]]:
        """The two of each value of a sum."""
        g = self.ctx.g
        places = map(fragments.position, range(g.promotion_n // 2))
        return [
            (slot.of_row(depth, g.mma_rows[block] + down), slot.of_col(depth, col + across)) for down, across in places
        ]

    def _stage(
        self, stage: Int32, slot: _SlotReader, acc: list, during_last: Callable[[], None] = lambda: None
    ) -> list:
        g, spent = self.ctx.g, None
        sums = [
            (depth, block, col)
            for depth in range(g.tile_k // PROMOTION_K)
            for block in range(len(g.mma_rows))
            for col in range(0, g.tile_n, g.promotion_n)
        ]
        ahead = g.sums_in_flight - 1
        running = [self._issue(stage, *it) for it in sums[:ahead]]
        for index, (depth, block, col) in enumerate(sums):
            scales = self._scales(slot, depth, block, col)
            running += [self._issue(stage, *it, spent) for it in sums[index + ahead : index + ahead + 1]]
            if is_last := index == len(sums) - 1:
                during_last()
            wgmma.wait(len(running) - 1)
            if is_last:
                self.pipeline.consumer_release(stage)
            first, spent = (block * g.tile_n + col) // 2, wgmma.fence_operands(running.pop(0))
            terms = zip(spent, scales, acc[first:], strict=False)
            added = [ptx.fma(value, ptx.multiply(*pair), old) for value, pair, old in terms]
            acc[first : first + len(added)] = wgmma.fence_operands(added)
        return acc

    def _issue(self, stage: Int32, depth: int, block: int, col: int, spent: list | None = None) -> list:
        """The sum overwrites one that is `spent`. If the assembler knew, it would take other registers, and spill."""
        g, short, adds = self.ctx.g, spent, self.ctx.p.k < 0 if spent else None
        assert self.a
        wgmma.fence()
        for k in range(depth * PROMOTION_K, (depth + 1) * PROMOTION_K, self.mma_k):
            a, b = self.a.at(stage, g.mma_rows[block], k), self.b.at(stage, col, k)
            short, adds = wgmma.mma(short, g.promotion_n, self.a, a, self.b, b, adds), None
        wgmma.commit()
        assert short
        return short
