"""FP8 with an fp32 scale for every 128 values along k: the scales' loads, and the main loop that applies them.

Each pipeline stage has a slot of scales beside it. For each block of k, it holds one for each of the tile's tokens, and
then one for each `weight_granule` rows of its weight. Threads copy them with cp.async, four bytes at a time, so scales
can have any strides, and a group of rows can start anywhere.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64

from cubinery_aot.hopper import fragments, loads, ptx, wgmma
from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import ceil_div, divide, fold, max_, min_, repeat, select
from cubinery_aot.hopper.geometry import PROMOTION_K, ScaleSlot
from cubinery_aot.hopper.parameters import Strided
from cubinery_aot.hopper.pipeline import Pipeline
from cubinery_aot.hopper.scheduler import WorkQueue, col_count, row_count, work_tile
from cubinery_aot.hopper.work_tile import WorkTile

#: The first of three named barriers, on which each warpgroup waits for its turn.
_TURN_BARRIER = 8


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


class ScaleCopies:
    """One warp's share of a tile's scales. Rows outside the matrix get none, as their results are never stored."""

    def __init__(self, ctx: Context, work: WorkTile, first_line: Any, lines: int, takes_weight: Any = True) -> None:
        """The warp has `lines` of the tile's tokens, from `first_line` on."""
        self.ctx, self.lines, self.tokens = ctx, lines, ctx.p.scales["a_scale"]
        first, count = _extents(ctx, work)[0]
        self._line = first_line + ctx.lane
        self._lines_left = min_(count - first - first_line, lines) - ctx.lane
        if ctx.g.variant.gathers:
            self._start = self.tokens.address
        elif ctx.g.variant.ragged_axis:
            self._start = _row_address(self.tokens, 0, work.start + first + self._line)
        else:
            self._start = _row_address(self.tokens, work.batch, first + self._line)
        self._weights = [(*source, exists & takes_weight) for *source, exists in _weight_scales(ctx, work)]

    def copy(self, k: Int32, stage: Int32, gathered: Sequence[Int32] | None = None) -> None:
        """For the stage at this address. `gathered` has A's row for each of the lane's lines."""
        ctx, slot = self.ctx, _slot(self.ctx)
        target = ctx.smem + ctx.g.scale_slots_offset + divide(stage - ctx.smem, ctx.g.stage_bytes)[0] * slot.bytes
        blocks = ceil_div(ctx.p.k, PROMOTION_K)
        for index in range(slot.blocks):
            block, at = (k >> 7) + index, target + index * slot.block_bytes
            # A block beyond k gets scales of 0.
            size, block = select(block < blocks, 4, 0), Int64(max_(min_(block, blocks - 1), 0))
            start = self._start + block * self.tokens.strides[2]
            for i in range(0, self.lines, 32):
                source = start + Int64(gathered[i // 32] if gathered else i) * self.tokens.strides[1]
                _copy(at + 4 * (self._line + i), source, size, i < self._lines_left)
            for i, (address, stride, exists) in enumerate(self._weights):
                _copy(at + 4 * (slot.tokens + 32 * i + ctx.lane), address + block * stride, size, exists)


def _copy(target: Int32, source: Int64, size: Int32, predicate: Boolean) -> None:
    ptx.run("@$3 cp.async.ca.shared.global [$0], [$1], 4, $2;", target, source, size, predicate)


def load_scales(ctx: Context, queue: WorkQueue, pipeline: Pipeline) -> None:
    """The scale warp. Where A is gathered, the gather warps do its work."""
    g = ctx.g
    if queue.first:
        # As the weight itself is, its first scales are fetched into L2 while the previous kernel runs.
        work = work_tile(ctx, queue.first)
        for address, stride, exists in _weight_scales(ctx, work):
            first = address + Int64(work.k_start >> 7) * stride
            ptx.run("@$1 prefetch.global.L2 [$0];", first, exists & (work.k_start < ctx.p.k))
    ptx.griddepcontrol_wait()
    with queue.work_tiles() as (work, turn):
        copies = ScaleCopies(ctx, work, 0, g.tokens.extent)

        def load_stage(k_tile: Int32) -> None:
            stage, full = pipeline.producer_acquire(turn.get())
            copies.copy(work.k_start + k_tile * g.tile_k, stage)
            ptx.run("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", full)

        repeat(0, work.k_tiles, load_stage)
        loads.pass_sources(ctx, pipeline, turn.get())
    ptx.run("cp.async.wait_all;")


class _SlotReader:
    """A consumer's scales of one stage, by its values' rows and columns in the MMA's frame. Each is read once."""

    def __init__(self, ctx: Context, stage: Int32) -> None:
        g, self._slot = ctx.g, _slot(ctx)
        start = ctx.smem + g.scale_slots_offset + stage * self._slot.bytes
        sides = [(start, 1), (start + 4 * self._slot.tokens, self._slot.weight_granule)]
        (rows, self._row_granule), (cols, self._col_granule) = sides[::-1] if g.swap else sides
        self._rows = rows + 4 * divide(ctx.first_row + fragments.own_row(ctx), self._row_granule)[0]
        self._cols = cols + (4 * fragments.own_col(ctx) if self._col_granule == 1 else 0)
        self._read: dict[tuple[str, int], Any] = {}

    def of_row(self, depth: int, row: int) -> Float32:
        offset = depth * self._slot.block_bytes + 4 * (row // self._row_granule)
        if ("row", offset) not in self._read:
            self._read["row", offset] = ptx.load_shared(self._rows + offset, kind=Float32)
        return self._read["row", offset]

    def of_col(self, depth: int, col: int) -> Float32:
        pair, within = divmod(col // self._col_granule, 2)
        offset = depth * self._slot.block_bytes + 8 * pair
        if ("col", offset) not in self._read:
            self._read["col", offset] = ptx.load_shared_vector(self._cols + offset, 2, Float32)
        return self._read["col", offset][within]


class ScaledMainLoop:
    """The product of each block of k is a sum of its own, which is added to the accumulators times its two scales.

    While one warpgroup adds, another has the tensor cores. Left alone, warpgroups would interleave their MMAs, and then
    all add at once. So they issue their sums in turn. Where registers allow, a warpgroup has two sums under way.
    """

    def __init__(self, ctx: Context, pipeline: Pipeline, during_mma: Callable[[Int32], None]) -> None:
        self.ctx, self.pipeline = ctx, pipeline
        g = ctx.g
        self.a = wgmma.SmemDescriptor(g.operand_a, ctx.smem, ctx.first_row, g.stage_bytes)
        self.b = wgmma.SmemDescriptor(g.operand_b, ctx.smem + g.b_offset, 0, g.stage_bytes)
        #: Each is a block of k, a 64-row block, and a first column.
        self.sums = [
            (depth, block, col)
            for depth in range(_slot(ctx).blocks)
            for block in range(len(g.mma_rows))
            for col in range(0, g.tile_n, g.promotion_n)
        ]
        self._takes_turns: Any = False

    def _turn(self, action: str, warpgroup: Any, predicate: Any = True) -> None:
        if self.ctx.g.tile_warpgroups > 1:
            ptx.run(f"@$1 bar.{action} $0, 256;", warpgroup + _TURN_BARRIER, Boolean(self._takes_turns & predicate))

    def run(self, work: WorkTile, issued: Callable[[], None]) -> list[Float32]:
        ctx, g = self.ctx, self.ctx.g
        last = g.tile_warpgroups - 1
        # A warpgroup whose rows are all outside the matrix does not come here.
        self._takes_turns = work.row + last * 64 * g.m_blocks < row_count(ctx, work)
        acc = [Float32(0)] * (len(g.mma_rows) * g.tile_n // 2)
        acc = fold(0, work.k_tiles, acc, self._stage)
        issued()
        # The first warpgroup starts each tile with the turn.
        self._turn("sync", 0, ctx.warpgroup_m == 0)
        return acc

    def _wait(self) -> Int32:
        stage = self.pipeline.consumer_wait()
        if self.ctx.g.variant.gathers:
            # The gather's copies are ordinary writes, and the MMAs read through the async proxy.
            ptx.fence_proxy_async()
        return stage

    def _stage(self, k_tile: Int32, acc: list) -> list:
        stage = self._wait()
        g, slot, spent = self.ctx.g, _SlotReader(self.ctx, stage), None
        ahead, self._has_turn = g.sums_in_flight - 1, (k_tile == 0) & (self.ctx.warpgroup_m == 0)
        running = [self._issue(stage, *it) for it in self.sums[:ahead]]
        for index, (depth, block, col) in enumerate(self.sums):
            scales = [
                (slot.of_row(depth, g.mma_rows[block] + down), slot.of_col(depth, col + across))
                for down, across in map(fragments.position, range(g.promotion_n // 2))
            ]
            running += [self._issue(stage, *it, spent) for it in self.sums[index + ahead : index + ahead + 1]]
            wgmma.wait(len(running) - 1)
            if index == len(self.sums) - 1:
                self.pipeline.consumer_release(stage)
            first, spent = (block * g.tile_n + col) // 2, wgmma.fence_operands(running.pop(0))
            terms = zip(spent, scales, acc[first:], strict=False)
            added = [ptx.fma(value, ptx.multiply(*pair), old) for value, pair, old in terms]
            acc[first : first + len(added)] = wgmma.fence_operands(added)
        return acc

    def _issue(self, stage: Int32, depth: int, block: int, col: int, spent: list | None = None) -> list:
        """The sum overwrites one that is `spent`. If the assembler knew, it would take other registers, and spill."""
        ctx, g = self.ctx, self.ctx.g
        short, adds = spent, ctx.p.k < 0 if spent else None
        self._turn("sync", ctx.warpgroup_m, ~self._has_turn if (depth, block, col) == self.sums[0] else True)
        wgmma.fence()
        for k in range(depth * PROMOTION_K, (depth + 1) * PROMOTION_K, wgmma.mma_k(g.operand_b)):
            a, b = self.a.at(stage, g.mma_rows[block], k), self.b.at(stage, col, k)
            short, adds = wgmma.mma(short, g.promotion_n, self.a, a, self.b, b, adds), None
        wgmma.commit()
        self._turn("arrive", select(ctx.warpgroup_m == g.tile_warpgroups - 1, 0, ctx.warpgroup_m + 1))
        assert short
        return short
