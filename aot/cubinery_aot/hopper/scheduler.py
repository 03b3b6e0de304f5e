"""The persistent tile scheduler. One warp of each cluster picks the work tiles, and queues them for the others."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cutlass import Boolean, Int32, Int64, cute

from cubinery._spec.operations import INDEXED_ROWS
from cubinery_aot.hopper import ptx, raster
from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import Var, ceil_div, clamp, divide, divide_small, max_, min_, select, when, while_
from cubinery_aot.hopper.geometry import GATHER_WARPS, QUEUE_DEPTH, QUEUE_ITEM_BYTES, QUEUE_OFFSET, Geometry
from cubinery_aot.hopper.parameters import Waves
from cubinery_aot.hopper.work_tile import WorkTile


def row_count(ctx: Context, work: WorkTile) -> Int32:
    """Of the tile's batch or group."""
    return work.end - work.start if ctx.g.variant.ragged_rows and not ctx.g.swap else ctx.p.m


def col_count(ctx: Context, work: WorkTile) -> Int32:
    return work.end - work.start if ctx.g.variant.ragged_rows and ctx.g.swap else ctx.p.n


def cluster_tiles(g: Geometry, rows: Any, cols: Any) -> tuple[Int32, Int32]:
    return ceil_div(rows, g.part_m * g.cluster_m), ceil_div(cols, g.part_n * g.cluster_n)


def is_one_wave(ctx: Context) -> Boolean:
    """Then the queue is not used."""
    return Boolean(False) if ctx.g.variant.grouped else ctx.p.waves != Waves.SEVERAL


def _first_index(ctx: Context) -> Int32:
    g = ctx.g
    index = divide(cute.arch.block_idx()[0], g.cluster_size)[0]
    if g.cluster_size == 1 or g.variant.scheduler == "grid" or g.variant.grouped:
        return index
    return raster.by_gpc(g, index, divide(cute.arch.grid_dim()[0], g.cluster_size)[0])


def first_item(ctx: Context) -> list[Any] | None:
    """Every warp finds the cluster's first tile itself, which is sooner. Ragged tiles all come from the scheduler."""
    g = ctx.g
    if g.variant.grouped:
        return None
    x, y, z = cute.arch.block_idx()
    x, by_cols = divide(x, g.cluster_size)[0], ctx.p.waves == Waves.ONE_BY_COLS
    cells = [Var(Int32(it)) for it in (select(by_cols, y, x), select(by_cols, x, y), z, 0, 0)[: 5 if ctx.p.tail else 3]]
    batch = cells[2]
    with when(ctx.p.waves <= Waves.ONE):
        # A persistent grid has a few hundred clusters at most.
        order = _EvenOrder(ctx, divide if g.variant.scheduler == "grid" else divide_small)
        for cell, value in zip(cells, order.place(_first_index(ctx)), strict=True):
            cell.set(Int32(cute.arch.make_warp_uniform(value)))
    with when(ctx.p.pointers["batch_idx_permute"] != 0):
        ptx.griddepcontrol_wait()
        batch.set(Int32(cute.arch.make_warp_uniform(_group(ctx, batch.get(), True)[0])))
    return [*(cell.get() for cell in cells), 0, 0][:5]


def work_tile(ctx: Context, item: Sequence[Any]) -> WorkTile:
    """This CTA's share of a cluster's item."""
    g, (tile_row, tile_col, batch, start, end) = ctx.g, item
    k = end - start if g.variant.ragged_axis == "k" else ctx.p.k
    row = (tile_row * g.cluster_m + ctx.cta_m) * g.part_m
    col = (tile_col * g.cluster_n + ctx.cta_n) * g.part_n
    k_tiles = max_(ceil_div(k, g.tile_k * g.splits), 1)
    if not ctx.p.tail:
        return WorkTile(row, col, batch, start, end, k_tiles, ctx.split * k_tiles * g.tile_k)
    k_tiles = select(start < 0, k_tiles, ctx.p.tail.k_tiles)
    skipped = (end * g.splits + ctx.split) * k_tiles
    k_tiles = clamp(ceil_div(k, g.tile_k) - skipped, 1, k_tiles)
    return WorkTile(row, col, batch, start, end, k_tiles, skipped * g.tile_k)


class WorkQueue:
    """Every CTA has a copy. The cluster's first CTA writes to all copies, and holds the empty barriers."""

    def __init__(self, ctx: Context, first: list[Any] | None = None) -> None:
        """`first` is the item that comes before the queue's, if any."""
        self.ctx, self.first = ctx, first
        g = ctx.g
        # A CTA that took several tiles ahead would leave nothing to steal.
        self._depth = 1 if g.variant.scheduler == "dynamic" else QUEUE_DEPTH
        self._vectors = 2 if g.variant.grouped or ctx.p.tail else 1
        self._full = ctx.smem + g.control_offset + QUEUE_OFFSET
        self._empty = self._full + 8 * QUEUE_DEPTH
        self._items = self._empty + 8 * QUEUE_DEPTH
        self._count = Var(0)

    def initialise(self) -> None:
        g = self.ctx.g
        readers = 4 * g.consumers + 1 + (GATHER_WARPS if g.variant.gathers else 1 + g.scale_warps)
        for slot in range(self._depth):
            ptx.mbarrier_init(self._full + 8 * slot, 1)
            ptx.mbarrier_init(self._empty + 8 * slot, readers * g.cluster_size)

    def _next(self) -> tuple[Int32, Int32]:
        count = self._count.get()
        self._count.set(count + 1)
        return count & self._depth - 1, count >> self._depth.bit_length() - 1 & 1

    def reserve(self) -> Int32:
        slot, parity = self._next()
        ptx.mbarrier_wait(self._empty + 8 * slot, parity ^ 1)
        return slot

    def put(self, slot: Int32, item: list[Any]) -> None:
        """`item` is a cluster's tile row (negative when none is left), tile column, batch, start and end."""
        lane, size = self.ctx.lane, self.ctx.g.cluster_size
        words = [*item, 0, 0, 0][: 4 * self._vectors]
        address, full = self._items + QUEUE_ITEM_BYTES * slot, self._full + 8 * slot
        with when(lane < size):
            if size == 1:
                for i in range(0, len(words), 4):
                    ptx.store("shared", address + 4 * i, *words[i : i + 4])
                ptx.mbarrier_arrive(full)
            else:
                address, full = ptx.in_cta(address, lane), ptx.in_cta(full, lane)
                ptx.mbarrier_expect_tx(full, 4 * len(words), "cluster")
                for i in range(0, len(words), 4):
                    ptx.store_to_cta(address + 4 * i, words[i : i + 4], full)

    def close(self, slot: Int32) -> None:
        """Queues the end mark, which no reader frees, then waits for the arrivals that other CTAs still owe."""
        self.put(slot, [-1, 0, 0, 0, 0])
        if self.ctx.g.cluster_size > 1:
            for _ in range(self._depth - 1):
                self.reserve()

    def _take(self) -> list[Int32]:
        ctx = self.ctx
        slot, parity = self._next()
        ptx.mbarrier_wait(self._full + 8 * slot, parity)
        address = self._items + QUEUE_ITEM_BYTES * slot
        words = [word for i in range(self._vectors) for word in ptx.load_shared_vector(address + 16 * i, 4)]
        # The broadcast tells the assembler that these are uniform, and that every lane has finished reading.
        item = [Int32(cute.arch.make_warp_uniform(word)) for word in words[: 1 + 2 * self._vectors]]
        frees = (ctx.lane == 0) & (item[0] >= 0)
        if ctx.g.cluster_size > 1:
            ptx.mbarrier_arrive(ptx.in_cta(self._empty + 8 * slot, 0), frees, "cluster")
        else:
            ptx.mbarrier_arrive(self._empty + 8 * slot, frees)
        return item

    @contextmanager
    def work_tiles(self) -> Iterator[tuple[WorkTile, Var]]:
        """A loop over this CTA's tiles, for a whole warp. Also gives the pingpong warpgroup that owns the tile."""
        item = [Var(0) for _ in range(5)]
        self.turn = turn = Var(0)

        def assign(values: Sequence[Any]) -> None:
            for cell, value in zip(item, values, strict=False):
                cell.set(value)

        assign(self.first or self._take())
        with while_(lambda: item[0].get() >= 0):
            yield work_tile(self.ctx, [cell.get() for cell in item]), turn
            turn.set(turn.get() ^ self.ctx.g.turns - 1)
            item[0].set(-1)
            with when(~is_one_wave(self.ctx)):
                assign(self._take())


def schedule(ctx: Context, queue: WorkQueue) -> None:
    """The scheduler warp."""
    g, p = ctx.g, ctx.p
    reads_memory = g.variant.grouped or g.variant.scheduler == "dynamic"
    with when(reads_memory or p.pointers["batch_idx_permute"] != 0):
        ptx.griddepcontrol_wait()
    order = _RaggedOrder(ctx) if g.variant.ragged_rows else _EvenOrder(ctx)
    clusters = divide(cute.arch.grid_dim()[0], g.cluster_size)[0]
    index = Var(_first_index(ctx))
    slot = Var(queue.reserve())

    def advance() -> None:
        if g.variant.scheduler == "dynamic":
            text = "@$3 atom.relaxed.gpu.global.add.u32 $0, [$2], 1;"
            taken = ptx.asm(text, [Int32], [0, p.pointers["tile_counter"], ctx.lane == 0], tied=1)[0]
            index.set(clusters + ptx.shuffle(taken, 0))
        else:
            # The grid scheduler launches a cluster for every tile, so this steps past the end.
            index.set(index.get() + clusters)

    if not g.variant.grouped:
        advance()
    with while_(lambda: order.seek(index.get())):
        queue.put(slot.get(), order.item(index.get()))
        slot.set(queue.reserve())
        advance()
    queue.close(slot.get())


def _group(ctx: Context, position: Int32, exists: Any) -> tuple[Int32, Any, Any]:
    """The batch scheduled at `position` and its range, clamped so that bad values stay inside the tensors."""
    p, axis = ctx.p, ctx.g.variant.ragged_axis
    permute = p.pointers["batch_idx_permute"]
    batch = clamp(
        ptx.load_global(permute + Int64(position) * 4, 32, (permute != 0) & exists, position), 0, p.batches - 1
    )
    if not ctx.g.variant.grouped:
        return batch, 0, 0
    total = p.k if axis == "k" else p.n if ctx.g.swap else p.m
    if ctx.g.variant.masked:
        return (
            batch,
            Int32(0),
            clamp(ptx.load_global(p.pointers["masked_m"] + Int64(batch) * 4, 32, exists, 0), 0, total),
        )
    offsets = p.pointers["cu_seqlens"] + Int64(batch) * 4
    start, end = (ptx.load_global(offsets + 4 * i, 32, exists, 0) for i in range(2))
    start = clamp(start, 0, total)
    return batch, start, clamp(end, start, total)


def _indexed_run(ctx: Context, position: Int32, exists: Any) -> tuple[Int32, Any, Any]:
    """With `m_indices`, each run of rows is scheduled as a group. One whose first index is negative is empty."""
    p, start = ctx.p, position * INDEXED_ROWS
    batch = ptx.load_global(p.pointers["m_indices"] + Int64(start) * 4, 32, exists, -1)
    end = select(batch < 0, start, min_(start + INDEXED_ROWS, p.n if ctx.g.swap else p.m))
    return clamp(batch, 0, p.batches - 1), start, end


class _EvenOrder:
    """Every batch has the same tiles. With stream-K, the tail's first parts are followed by its other parts."""

    def __init__(self, ctx: Context, divide: raster.Divide = divide) -> None:
        self.ctx, self.divide = ctx, divide
        self.tiles_m, self.tiles_n = cluster_tiles(ctx.g, ctx.p.m, ctx.p.n)
        self.tiles = self.tiles_m * self.tiles_n

    def seek(self, index: Int32) -> Any:
        tail = self.ctx.p.tail
        return index < self.tiles * self.ctx.p.batches + (tail.tiles * (tail.parts - 1) if tail else 0)

    def place(self, index: Int32) -> list[Int32]:
        """A tile's row, its column, and its batch's position in the order. With stream-K, also which part this is."""
        cut = []
        if tail := self.ctx.p.tail:
            part = self.divide(max_(index - tail.first, 0), tail.tiles)[0]
            cut, index = [index - tail.first, part], index - part * tail.tiles
        position, index = self.divide(index, self.tiles)
        return [*raster.place(index, self.tiles_m, self.tiles_n, self.ctx.p.bands, self.divide), position, *cut]

    def item(self, index: Int32) -> list[Any]:
        row, col, position, *cut = self.place(index)
        batch, *span = _group(self.ctx, position, True)
        return [row, col, batch, *(cut or span)]


class _RaggedOrder:
    """Groups of rows. Each lane holds one of 32 groups, and the window moves on as the tile index grows."""

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        #: Here m is the problem's, also with `swap_ab`.
        self.tiles_n = cluster_tiles(ctx.g, ctx.p.m, ctx.p.n)[not ctx.g.swap]
        self.next_group = Var(0)
        self.group = [Var(0) for _ in range(3)]
        #: Tiles up to the end of this lane's group, and up to the end of the window.
        self.lane_end, self.window_end = Var(0), Var(0)

    def _tiles_m(self, start: Int32, end: Int32) -> Int32:
        return cluster_tiles(self.ctx.g, end - start, end - start)[self.ctx.g.swap]

    def seek(self, index: Int32) -> Any:
        lane, p, indexed = self.ctx.lane, self.ctx.p, self.ctx.g.variant.indexed
        groups = ceil_div(p.n if self.ctx.g.swap else p.m, INDEXED_ROWS) if indexed else p.batches
        with while_(lambda: (index >= self.window_end.get()) & (self.next_group.get() < groups)):
            position = self.next_group.get() + lane
            group = (_indexed_run if indexed else _group)(self.ctx, position, position < groups)
            tiles = self._tiles_m(*group[1:]) * self.tiles_n
            for distance in (1, 2, 4, 8, 16):
                tiles += select(lane >= distance, ptx.shuffle(tiles, distance, "up"), 0)
            for cell, value in zip(self.group, group, strict=True):
                cell.set(value)
            self.lane_end.set(self.window_end.get() + tiles)
            self.window_end.set(ptx.shuffle(self.lane_end.get(), 31))
            self.next_group.set(self.next_group.get() + 32)
        return index < self.window_end.get()

    def item(self, index: Int32) -> list[Any]:
        owner = Int32(cute.arch.popc(cute.arch.vote_ballot_sync(self.lane_end.get() <= index)))
        batch, start, end, tiles_end = (ptx.shuffle(cell.get(), owner) for cell in (*self.group, self.lane_end))
        tiles_m = self._tiles_m(start, end)
        index -= tiles_end - tiles_m * self.tiles_n
        bands = raster.Bands.widest(min_(tiles_m, self.tiles_n), self.ctx.p.bands.width)
        return [*raster.place(index, tiles_m, self.tiles_n, bands)[:: -1 if self.ctx.g.swap else 1], batch, start, end]
