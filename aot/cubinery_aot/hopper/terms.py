"""The epilogue's arithmetic. A term changes or observes the values of one step.

Each term rounds its own result. If the compiler could fuse two, a value's bits would depend on the variant's tiling,
and on the terms that it has but the call leaves out.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import add
from typing import Any

from cutlass import Float32, Int32, Int64

from cubinery._spec.formats import BITS
from cubinery._spec.variant import VECTORS
from cubinery_aot.hopper import formats, fragments, ptx, wgmma
from cubinery_aot.hopper.activations import ACTIVATIONS, GATES
from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import Var, ceil_div, divide, min_, select, when
from cubinery_aot.hopper.scheduler import col_count, row_count
from cubinery_aot.hopper.work_tile import WorkTile


@dataclass
class Step:
    """A warpgroup's 64 rows by `subtile_n` columns, in each part of the tile."""

    work: WorkTile
    index: int
    #: Run-time values, for a step that was deferred or that split K dealt out.
    block: Any
    col: Any
    #: The thread's values, for each part.
    parts: list[list[Float32]]


class Term:
    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx

    def before_mainloop(self, work: WorkTile) -> None:
        """Before the main loop, which hides the latency of loads started here."""

    def after_mainloop(self) -> None:
        """What is written to shared memory here is visible to the warpgroup in `apply`."""

    def apply(self, step: Step) -> None:
        raise NotImplementedError

    def after_step(self, step: Step) -> None:
        """After every term's `apply`."""

    def finish(self) -> None:
        """After the last tile."""


def scalar_bits(ctx: Context, name: str) -> Int32:
    scalar = ctx.p.scalars[name]
    return ptx.load_global(scalar.address, 32, scalar.address != 0, scalar.bits)


def first_row(ctx: Context, step: Step) -> Int32:
    """The step's first row in the batch or group."""
    return step.work.row + ctx.first_row + 64 * step.block


def rows_end(ctx: Context, work: WorkTile, rows: Int32) -> Int32:
    """The rows that the MMA adds to a short tile are not this tile's."""
    return min_(rows, work.row + ctx.g.tile_m) if ctx.g.tile_m < 64 else rows


class Alpha(Term):
    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        self.alpha = ptx.as_float(scalar_bits(ctx, "alpha"))

    def apply(self, step: Step) -> None:
        step.parts = [[ptx.multiply(value, self.alpha) for value in part] for part in step.parts]


class VectorTerm(Term):
    """A bias or a scale. The warpgroup stages the tile's share as fp32, so any stride or type costs the same."""

    def __init__(self, ctx: Context, name: str) -> None:
        super().__init__(ctx)
        g = ctx.g
        self.name, self.dtype = name, getattr(g.variant, f"{name}_dtype")
        self.scales, self.along_cols, self.length = name.endswith("scale"), g.along_cols(name), g.vector_length(name)
        #: Only a vector along the weight differs between the gate and the up.
        self.part_length = g.part_n if self.along_cols else 64 * g.m_blocks
        earlier = sum(map(g.vector_length, g.vectors[: g.vectors.index(name)]))
        self.staged = ctx.smem + ctx.consumer * g.vector_bytes + (g.vectors_offset + 4 * earlier)

    def before_mainloop(self, work: WorkTile) -> None:
        ctx, g, vector = self.ctx, self.ctx.g, self.ctx.p.vectors[self.name]
        self.loaded = []
        for at in (ctx.thread + i for i in range(0, self.length, 128)):
            batch = work.batch
            part = select(at >= self.part_length, 1, 0) if self.part_length < self.length else 0
            first = work.col if self.along_cols else work.row + ctx.first_row
            count = (col_count if self.along_cols else row_count)(ctx, work)
            index, start = first + at - part * self.part_length, part * count
            if self.along_cols == g.swap:
                batch, start = (0, work.start) if g.variant.ragged_axis == "m" else (batch, start)
            elif g.deals_rows:
                start = index + part
            address = vector.address + Int64(batch) * vector.batch_stride + Int64(start + index) * vector.stride
            exists = (vector.address != 0) & (at < self.length) & (index < count)
            neutral = formats.ONE[self.dtype] if self.scales else 0
            self.loaded.append(ptx.load_global(address, BITS[self.dtype], exists, neutral))

    def after_mainloop(self) -> None:
        for i, bits in enumerate(wgmma.fence_operands(self.loaded)):
            at = self.ctx.thread + 128 * i
            with when(at < self.length):
                ptx.store("shared", self.staged + 4 * at, formats.to_float(self.dtype, bits))

    def _operands(self, step: Step, part: int) -> list[Float32]:
        """One for each of the thread's values."""
        ctx, g = self.ctx, self.ctx.g
        staged = self.staged + 4 * (part * self.part_length % self.length)
        if self.along_cols:
            first = staged + 4 * fragments.own_col(ctx) + 4 * step.col
            pairs = (ptx.load_shared_vector(first + 4 * col, 2, Float32) for col in range(0, g.subtile_n, 8))
            return [value for pair in pairs for value in 2 * pair]
        first = staged + 4 * fragments.own_row(ctx) + 4 * 64 * step.block
        upper, lower = (ptx.load_shared(first + 4 * row, kind=Float32) for row in (0, 8))
        return [upper, upper, lower, lower] * (g.subtile_n // 8)

    def apply(self, step: Step) -> None:
        for part, values in enumerate(step.parts):
            step.parts[part] = list(map(ptx.multiply if self.scales else add, values, self._operands(step, part)))


class Activation(Term):
    def apply(self, step: Step) -> None:
        function = ACTIVATIONS[str(self.ctx.g.variant.activation)]
        step.parts = [[function(value) for value in part] for part in step.parts]


class Gate(Term):
    def apply(self, step: Step) -> None:
        function = GATES[str(self.ctx.g.variant.activation)]
        if len(step.parts) == 2:
            step.parts = [list(map(function, *step.parts))]
        else:
            (values,) = step.parts
            step.parts = [fragments.compact_columns(self.ctx, list(map(function, values[::2], values[1::2])))]


def _mix(bits: Int32) -> Int32:
    """An integer hash whose upper half depends on every bit of its input."""
    bits = (bits ^ ptx.shift_right(bits, 16)) * ptx.word(0x85EBCA6B)
    return (bits ^ ptx.shift_right(bits, 13)) * ptx.word(0xC2B2AE35)


class StochasticRounding(Term):
    """Leaves values that bf16 holds exactly. The random bits hash the seed, the row over all batches, and n."""

    #: Odd, and far from every simple fraction of 2^32, so that neighbouring positions hash from distant words.
    STRIDE = 0x9E3779B9

    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        self.key = _mix(scalar_bits(ctx, "sr_seed") + ptx.word(self.STRIDE))

    def apply(self, step: Step) -> None:
        ctx, stride = self.ctx, ptx.word(self.STRIDE)
        row = first_row(ctx, step) + fragments.own_row(ctx)
        col = step.work.col + step.col + fragments.own_col(ctx)
        m, n, batch_rows = (col, row, ctx.p.n) if ctx.g.swap else (row, col, ctx.p.m)
        m += step.work.start if ctx.g.variant.ragged_axis == "m" else step.work.batch * batch_rows
        line_keys: dict[int, Int32] = {}
        rounded = []
        for i, value in enumerate(step.parts[0]):
            down, across = fragments.position(i)[:: -1 if ctx.g.swap else 1]
            if down not in line_keys:
                line_keys[down] = _mix(self.key + (m + down) * stride) + n * stride
            noise = ptx.shift_right(_mix(line_keys[down] + ptx.word(across * self.STRIDE % 2**32)), 16)
            truncated = ptx.as_float(ptx.as_bits(value) + noise & ptx.word(0xFFFF0000))
            rounded.append(select(value == value, truncated, value))
        step.parts = [rounded]


class _RowReduction(Term):
    """Folds the real columns of each of a thread's two rows."""

    def combine(self, total: Any, value: Float32) -> Any:
        raise NotImplementedError

    def row_done(self, work: WorkTile, row: Int32, exists: Any, total: Any) -> None:
        raise NotImplementedError

    def apply(self, step: Step) -> None:
        ctx, g = self.ctx, self.ctx.g
        if step.col == 0:
            self.totals = [Float32(0), Float32(0)]
        cols_left = min_(ctx.p.n - step.work.col, g.tile_n) - fragments.own_col(ctx)
        for i, value in enumerate(step.parts[0]):
            down, across = fragments.position(i)
            real = select(cols_left > step.col + across, value, Float32(0))
            self.totals[down // 8] = self.combine(self.totals[down // 8], real)
        # Otherwise the compiler may put this off to the last step, and keep every value until then.
        self.totals = wgmma.fence_operands(self.totals)
        if step.col + g.subtile_n >= g.tile_n:
            for down, total in zip((0, 8), self.totals, strict=True):
                row = first_row(ctx, step) + fragments.own_row(ctx) + down
                self.row_done(step.work, row, row < rows_end(ctx, step.work, row_count(ctx, step.work)), total)


class SquareSum(_RowReduction):
    """Writes each tile's sums to `partials`, so that they are added up in a fixed order."""

    def combine(self, total: Float32, value: Float32) -> Float32:
        return ptx.fma(value, value, total)

    def row_done(self, work: WorkTile, row: Int32, exists: Any, total: Float32) -> None:
        ctx, g, p = self.ctx, self.ctx.g, self.ctx.p
        for distance in (1, 2):
            total += ptx.shuffle(total, distance, "bfly")
        earlier = Int64(work.start) if g.variant.ragged_axis == "m" else Int64(work.batch) * Int64(p.m)
        index = (earlier + Int64(row)) * Int64(ceil_div(p.n, g.tile_n)) + Int64(divide(work.col, g.tile_n)[0])
        with when(exists & (work.col < p.n) & (ctx.lane & 3 == 0)):
            ptx.store("global", p.pointers["partials"] + 4 * index, total)


class Amax(_RowReduction):
    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        self.largest = Var(Float32(0))

    def combine(self, total: Float32, value: Float32) -> Float32:
        return ptx.compute("{ .reg .f32 t; abs.f32 t, $2; max.NaN.f32 $0, $1, t; }", Float32, total, value)

    def row_done(self, work: WorkTile, row: Int32, exists: Any, total: Float32) -> None:
        self.largest.set(self.combine(self.largest.get(), select(exists, total, Float32(0))))

    def finish(self) -> None:
        # As signed integers, magnitudes keep their order, with NaN on top and any negative starting value below.
        bits = ptx.asm("redux.sync.max.s32 $0, $1, 0xffffffff;", [Int32], [ptx.as_bits(self.largest.get())])[0]
        with when(self.ctx.lane == 0):
            ptx.run("red.relaxed.gpu.global.max.s32 [$0], $1;", self.ctx.p.pointers["amax"], bits)


BY_NAME: dict[str, Callable[[Context], Term]] = {
    "alpha": Alpha,
    **{name: partial(VectorTerm, name=name) for name in VECTORS},
    "stochastic": StochasticRounding,
    "activation": Activation,
    "gate": Gate,
    "sum_sq": SquareSum,
    "amax": Amax,
}
