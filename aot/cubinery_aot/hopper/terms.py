"""The epilogue's arithmetic. A term changes or observes the values of one step.

Each term rounds its own result. If the compiler could fuse two, a value's bits would depend on the variant's tiling,
and on the terms that it has but the call leaves out.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from operator import add
from typing import Any

from cutlass import Float32, Int32, Int64

from cubinery._spec import operations
from cubinery._spec.formats import BITS
from cubinery_aot.hopper import formats, fragments, ptx, reducers, wgmma
from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import Var, ceil_div, choose, divide, min_, select, when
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


def own_origin(ctx: Context, step: Step) -> tuple[Int32, Int32]:
    """The problem's row, counted over all batches, and its column in a part, of the thread's first value."""
    row = first_row(ctx, step) + fragments.own_row(ctx)
    col = step.work.col + step.col + fragments.own_col(ctx)
    m, n, batch_rows = (col, row, ctx.p.n) if ctx.g.swap else (row, col, ctx.p.m)
    return m + (step.work.start if ctx.g.variant.ragged_axis == "m" else step.work.batch * batch_rows), n


def rows_end(ctx: Context, work: WorkTile, rows: Int32) -> Int32:
    """The rows that the MMA adds to a short tile are not this tile's."""
    return min_(rows, work.row + ctx.g.tile_m) if ctx.g.tile_m < 64 else rows


class Alpha(Term):
    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        self.alpha = ptx.as_float(scalar_bits(ctx, "alpha"))

    def apply(self, step: Step) -> None:
        def scaled(part: list[Float32]) -> list[Float32]:
            return [ptx.multiply(value, self.alpha) for value in part]

        def scaled_unless_by_one(part: list[Float32]) -> list[Float32]:
            return choose(self.alpha == 1.0, len(part), lambda: part, lambda: wgmma.fence_operands(scaled(part)))

        # Each instruction for an element costs a large GEMM about 0.5%, and a function can scale by itself.
        step.parts = list(map(scaled_unless_by_one if self.ctx.g.variant.function else scaled, step.parts))


class VectorTerm(Term):
    """A bias, a scale or a function's vector.

    The warpgroup stages the tile's share as 32-bit words, so any stride or type costs the same.
    """

    def __init__(self, ctx: Context, term: operations.Term) -> None:
        super().__init__(ctx)
        g, name = ctx.g, term.name
        self.name, self.dtype, self.per_pair = name, g.variant.dtype_of(name).replace("int", "fp"), term.columns < 1
        self.scales, self.along_cols, self.length = name.endswith("scale"), g.along_cols(name), g.vector_length(name)
        #: Only a vector along the weight differs between the gate and the up.
        self.part_length = g.part_n if self.along_cols else 64 * g.m_blocks
        earlier = sum(map(g.vector_length, [*g.vectors][: [*g.vectors].index(name)]))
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
            elif self.per_pair:
                start = 0 if g.parts == 2 else (index >> 1) - index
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

    def operands(self, step: Step, part: int) -> list[Float32]:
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
            step.parts[part] = list(map(ptx.multiply if self.scales else add, values, self.operands(step, part)))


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
        m, n = own_origin(ctx, step)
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

    reducer: reducers.Reducer
    #: Whether a step that lies inside the matrix has code of its own, with no test of each column.
    has_fast_path = False

    def row_done(self, work: WorkTile, row: Int32, exists: Any, total: Float32) -> None:
        raise NotImplementedError

    def apply(self, step: Step) -> None:
        self.take(step, step.parts)

    def take(self, step: Step, sides: list[list[Float32]], stride: int = 1) -> None:
        """Each list has a value for every `stride`-th of the thread's places."""
        ctx, g, reducer = self.ctx, self.ctx.g, self.reducer
        if step.col == 0:
            self.states = [reducer.start(), reducer.start()]
        cols = min_(ctx.p.n - step.work.col, g.part_n)

        def folded(tests: bool) -> list[Float32]:
            cols_left, rows = cols - fragments.own_col(ctx), (list[Float32](), list[Float32]())
            for i, values in enumerate(zip(*sides, strict=True)):
                down, across = fragments.position(i * stride)
                is_real = cols_left > step.col + across if tests else True
                rows[down // 8].extend(select(is_real, it, Float32(reducer.neutral)) for it in values)
            # Otherwise the compiler may put this off to the last step, and keep every value until then.
            return wgmma.fence_operands([it for state in map(reducer.fold, self.states, rows) for it in state])

        if self.has_fast_path:
            inside, count = cols >= step.col + g.subtile_n, 2 * len(self.states[0])
            both = choose(inside, count, lambda: folded(False), lambda: folded(True))
        else:
            both = folded(True)
        self.states = [both[: len(both) // 2], both[len(both) // 2 :]]
        if step.col + g.subtile_n >= g.part_n:
            for down, state in zip((0, 8), self.states, strict=True):
                row = first_row(ctx, step) + fragments.own_row(ctx) + down
                exists = row < rows_end(ctx, step.work, row_count(ctx, step.work))
                self.row_done(step.work, row, exists, reducer.total(state))


class RowPartials(_RowReduction):
    """Writes each tile's results to the term's `partials`, so that they are reduced in a fixed order."""

    def __init__(self, ctx: Context, term: operations.Term, reducer: reducers.Reducer) -> None:
        super().__init__(ctx)
        self.partials, self.reducer, self.has_fast_path = str(term.partials), reducer, term.of_function

    def row_done(self, work: WorkTile, row: Int32, exists: Any, total: Float32) -> None:
        ctx, g, p = self.ctx, self.ctx.g, self.ctx.p
        total = self.reducer.across_lanes(total, 4)
        earlier = Int64(work.start) if g.variant.ragged_axis == "m" else Int64(work.batch) * Int64(p.m)
        index = (earlier + Int64(row)) * Int64(ceil_div(p.n, g.part_n)) + Int64(divide(work.col, g.part_n)[0])
        with when(exists & (work.col < p.n) & (ctx.lane & 3 == 0)):
            ptx.store("global", p.pointers[self.partials] + 4 * index, total)


class Amax(_RowReduction):
    reducer = reducers.Magnitude()

    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        self.largest = Var(Float32(0))

    def row_done(self, work: WorkTile, row: Int32, exists: Any, total: Float32) -> None:
        self.largest.set(self.reducer.combine(self.largest.get(), select(exists, total, Float32(0))))

    def finish(self) -> None:
        # As signed integers, magnitudes keep their order, with NaN on top and any negative starting value below.
        bits = ptx.asm("redux.sync.max.s32 $0, $1, 0xffffffff;", [Int32], [ptx.as_bits(self.largest.get())])[0]
        with when(self.ctx.lane == 0):
            ptx.run("red.relaxed.gpu.global.max.s32 [$0], $1;", self.ctx.p.pointers["amax"], bits)


BY_NAME: dict[str, Callable[[Context], Term]] = {
    "alpha": Alpha,
    "stochastic": StochasticRounding,
    "amax": Amax,
}
