"""Which tile comes next. One warp of each cluster decides, and hands the answer to all the others through a queue."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from cutlass import Int32, Int64, cute

from cubinery_aot.hopper import ptx, ring
from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import Var, ceil_div, clamp, divide, least, most, select, when, while_
from cubinery_aot.hopper.geometry import GATHER_WARPS, Geometry

_ITEM_BYTES = 32
#: Four items, each with two barriers.
QUEUE_BYTES = 4 * (_ITEM_BYTES + 16)


class Work(NamedTuple):
    """One block's tile."""

    #: The first row (within the group, with ragged m), and the first column of each part.
    row: Int32
    col: Int32
    batch: Int32
    #: The group's range on the ragged axis.
    start: Any
    end: Any
    #: Stages to multiply. An empty K still has one, of zeros, so that the main loop always runs.
    k_tiles: Int32
    #: Where this block's part of k starts.
    first_k: Any


def row_count(ctx: Context, work: Work) -> Int32:
    """Of the tile's batch or group."""
    return work.end - work.start if ctx.g.variant.ragged_axis == "m" else ctx.p.rows


def cluster_tiles(g: Geometry, rows: Any, cols: Any) -> tuple[Int32, Int32]:
    return ceil_div(rows, g.rows * g.cluster_rows), ceil_div(cols, g.part_cols * g.cluster_cols)


class Queue:
    """It lives in every block; the cluster's first block fills them all, and holds the barriers that free a slot."""

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        g = ctx.g
        # A block that took several tiles ahead would leave nothing to steal.
        self._depth = 1 if g.variant.scheduler == "dynamic" else 4
        self._vectors = 2 if g.variant.ragged_axis else 1
        self._full = ctx.shared + g.control_offset + ring.BARRIER_BYTES
        self._empty = self._full + 8 * 4
        self._items = self._empty + 8 * 4
        self._count = Var(0)

    def initialise(self) -> None:
        g = self.ctx.g
        readers = 4 * g.consumers + 1 + GATHER_WARPS * g.variant.gathers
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
        address, full = self._items + _ITEM_BYTES * slot, self._full + 8 * slot
        with when(lane < size):
            if size == 1:
                for i in range(0, len(words), 4):
                    ptx.store("shared", address + 4 * i, *words[i : i + 4])
                ptx.mbarrier_arrive(full)
            else:
                address, full = ptx.in_block(address, lane), ptx.in_block(full, lane)
                ptx.mbarrier_expect(full, 4 * len(words), "cluster")
                for i in range(0, len(words), 4):
                    ptx.store_to_block(address + 4 * i, words[i : i + 4], full)

    def close(self, slot: Int32) -> None:
        """Nobody frees the last item. The block may not leave before the others' arrivals have reached it."""
        self.put(slot, [-1, 0, 0, 0, 0])
        if self.ctx.g.cluster_size > 1:
            for _ in range(self._depth - 1):
                self.reserve()

    def _take(self) -> list[Int32]:
        ctx = self.ctx
        slot, parity = self._next()
        ptx.mbarrier_wait(self._full + 8 * slot, parity)
        address = self._items + _ITEM_BYTES * slot
        words = [word for i in range(self._vectors) for word in ptx.load_shared_vector(address + 16 * i, 4)]
        # The broadcast tells the assembler that these are uniform, and that every lane has finished reading.
        item = [Int32(cute.arch.make_warp_uniform(word)) for word in words[: 1 + 2 * self._vectors]]
        frees = (ctx.lane == 0) & (item[0] >= 0)
        if ctx.g.cluster_size > 1:
            ptx.mbarrier_arrive(ptx.in_block(self._empty + 8 * slot, 0), frees, "cluster")
        else:
            ptx.mbarrier_arrive(self._empty + 8 * slot, frees)
        return item

    @contextmanager
    def each_tile(self) -> Iterator[tuple[Work, Var]]:
        """A loop over this block's tiles, for a whole warp. Also gives the team whose turn it is."""
        ctx, g = self.ctx, self.ctx.g
        item = [Var(0) for _ in range(5)]
        self.turn = turn = Var(0)

        def more() -> Any:
            for cell, value in zip(item, self._take(), strict=False):
                cell.set(value)
            return item[0].get() >= 0

        with while_(more):
            tile_row, tile_col, batch, start, end = (cell.get() for cell in item)
            k = end - start if g.variant.ragged_axis == "k" else ctx.p.k
            row = (tile_row * g.cluster_rows + ctx.cluster_row) * g.rows
            col = (tile_col * g.cluster_cols + ctx.cluster_col) * g.part_cols
            k_tiles = most(ceil_div(k, g.depth * g.splits), 1)
            yield Work(row, col, batch, start, end, k_tiles, ctx.split * k_tiles * g.depth), turn
            turn.set(turn.get() ^ g.teams - 1)


def schedule(ctx: Context, queue: Queue) -> None:
    """The scheduler warp."""
    g, p = ctx.g, ctx.p
    reads_memory = bool(g.variant.ragged_axis or g.variant.scheduler == "dynamic")
    with when(reads_memory or p.pointers["batch_idx_permute"] != 0):
        ptx.wait_for_earlier_kernels()
    order = _RaggedOrder(ctx) if g.variant.ragged_axis == "m" else _EvenOrder(ctx)
    clusters = divide(cute.arch.grid_dim()[0], g.cluster_size)[0]
    index = Var(divide(cute.arch.block_idx()[0], g.cluster_size)[0])
    slot = Var(queue.reserve())
    with while_(lambda: order.seek(index.get())):
        queue.put(slot.get(), order.item(index.get()))
        slot.set(queue.reserve())
        if g.variant.scheduler == "dynamic":
            text = "@$3 atom.relaxed.gpu.global.add.u32 $0, [$2], 1;"
            taken = ptx.asm(text, [Int32], [0, p.pointers["tile_counter"], ctx.lane == 0], tied=1)[0]
            index.set(clusters + ptx.shuffle(taken, 0))
        else:
            # The grid scheduler launches a cluster for every tile, so this steps past the end.
            index.set(index.get() + clusters)
    queue.close(slot.get())


def _group(ctx: Context, position: Int32, exists: Any) -> tuple[Int32, Any, Any]:
    """The batch scheduled at `position` and its range, clamped so that bad values stay inside the tensors."""
    p, axis = ctx.p, ctx.g.variant.ragged_axis
    permute = p.pointers["batch_idx_permute"]
    batch = clamp(
        ptx.load_global(permute + Int64(position) * 4, 32, (permute != 0) & exists, position), 0, p.batches - 1
    )
    if axis is None:
        return batch, 0, 0
    total = p.rows if axis == "m" else p.k
    offsets = p.pointers["cu_seqlens"] + Int64(batch) * 4
    start, end = (ptx.load_global(offsets + 4 * i, 32, exists, 0) for i in range(2))
    start = clamp(start, 0, total)
    return batch, start, clamp(end, start, total)


def _swizzled(index: Int32, tile_rows: Int32, tile_cols: Int32, width: Int32) -> list[Int32]:
    """Tiles in bands, `width` across the shorter side, so that a wave is nearly square and shares much of L2.

    Every other band runs backwards, and starts on the operand tiles that the band before it left in the cache.
    """
    tall = tile_rows > tile_cols
    short, long = least(tile_rows, tile_cols), most(tile_rows, tile_cols)
    width = least(width, short)
    band, index = divide(index, width * long)
    along, across = divide(index, least(width, short - band * width))
    side = band * width + across
    along = select(band & 1 == 1, long - 1 - along, along)
    return [select(tall, along, side), select(tall, side, along)]


class _EvenOrder:
    """Every batch has the same tiles."""

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self.tile_rows, self.tile_cols = cluster_tiles(ctx.g, ctx.p.rows, ctx.p.cols)
        self.tiles = self.tile_rows * self.tile_cols

    def seek(self, index: Int32) -> Any:
        return index < self.tiles * self.ctx.p.batches

    def item(self, index: Int32) -> list[Any]:
        position, index = divide(index, self.tiles)
        tile = _swizzled(index, self.tile_rows, self.tile_cols, self.ctx.p.swizzle)
        return [*tile, *_group(self.ctx, position, True)]


class _RaggedOrder:
    """Groups of rows. Each lane holds one of 32 groups, and the window moves on as the tile index grows."""

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self.tile_cols = cluster_tiles(ctx.g, 0, ctx.p.cols)[1]
        self.next_group = Var(0)
        self.group = [Var(0) for _ in range(3)]
        #: Tiles up to the end of this lane's group, and up to the end of the window.
        self.lane_end, self.window_end = Var(0), Var(0)

    def _tile_rows(self, start: Int32, end: Int32) -> Int32:
        return cluster_tiles(self.ctx.g, end - start, 0)[0]

    def seek(self, index: Int32) -> Any:
        lane, groups = self.ctx.lane, self.ctx.p.batches
        with while_(lambda: (index >= self.window_end.get()) & (self.next_group.get() < groups)):
            position = self.next_group.get() + lane
            group = _group(self.ctx, position, position < groups)
            tiles = self._tile_rows(*group[1:]) * self.tile_cols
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
        tile_rows = self._tile_rows(start, end)
        index -= tiles_end - tile_rows * self.tile_cols
        return [*_swizzled(index, tile_rows, self.tile_cols, self.ctx.p.swizzle), batch, start, end]
