"""The TMA boxes that make up an operand's tile.

TMA fills a line that lies outside the matrix with zeros, several times more slowly than it copies one. A tile's rows
and columns past the matrix's edge are never stored, so they are not loaded either, and hold whatever was there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64, cute

from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import ceil_div, clamp, divide, either, max_, min_, repeat, select, when
from cubinery_aot.hopper.geometry import TOLERATED_LINES, Operand
from cubinery_aot.hopper.scheduler import col_count, row_count
from cubinery_aot.hopper.tensor_map import in_units, unit_bytes
from cubinery_aot.hopper.work_tile import WorkTile

#: A tile with more values than this, or with more boxes than this on an edge, is large enough to hide a loop.
_SMALL_TILE, _MOST_SPECIALISED = 64 * 128, 4
#: The coordinates of more boxes would not fit in a producer's registers.
_MOST_UNROLLED = 8


class Box(NamedTuple):
    descriptor: Int64
    coords: tuple
    #: In the operand's tile.
    offset: Any


#: Takes a stage's first k, and a function to call with each of its boxes.
EachBox = Callable[[Int32, Callable[[Box], None]], None]
#: Takes a stage's first k, and the index of a panel or of a small box.
_BoxesAt = Callable[[Int32, Any], Iterator[Box]]


class Boxes:
    """The boxes that this CTA loads of one operand's tile: its slice of the lines of every panel."""

    def __init__(self, ctx: Context, operand: Operand, work: WorkTile) -> None:
        self.ctx, self.operand, self.work = ctx, operand, work
        layout, is_rows = operand.layout, operand is ctx.g.operand_a
        self._first = work.row if is_rows else work.col
        self._share = 0 if operand.multicast == 1 else ctx.cta_n if is_rows else ctx.cta_m
        self._own = self._share * operand.box_lines
        self._panels = layout.panels // layout.inner_parts
        self._panel_units = layout.swizzle_bytes // unit_bytes(layout)
        #: TMA writes to multiples of 128 bytes, so lines are counted in groups of so many.
        self._line_unit = 128 // layout.swizzle_bytes
        self._extent = operand.extent // len(operand.names)
        #: Rows or columns from the tile's first to the matrix's edge.
        self._left = (row_count if is_rows else col_count)(ctx, work) - self._first

    @property
    def is_whole(self) -> Boolean:
        """Whether every box of the tile is loaded at full size."""
        operand = self.operand
        if not operand.k_major:
            return self._left > self._extent - self._panel_units
        if not operand.skips_lines:
            return Boolean(True)
        if not operand.edge_lines:
            return self._left > self._extent - operand.box_lines
        return self._left > self._extent - TOLERATED_LINES - self._line_unit

    def whole(self, k: Int32, use: Callable[[Box], None]) -> None:
        _each_box(lambda k, panel: self._boxes(k, panel, self._own), self._panels, k, use)

    def specialise(self, load_stages: Callable[[Any, EachBox], None]) -> None:
        """Calls `load_stages` with the boxes that touch the matrix, and the bytes that reach a stage from all CTAs.

        In a small tile each number of boxes gets a loop of its own, as a few branches take longer than its MMAs.
        """
        operand = self.operand
        whole = partial(load_stages, operand.layout.bytes, self.whole)
        if operand.k_major and not operand.skips_lines:
            return whole()
        either(self.is_whole, whole, partial(self._fewer_lines if operand.k_major else self._fewer_panels, load_stages))

    def _fewer_panels(self, load_stages: Callable[[Any, EachBox], None]) -> None:
        count = ceil_div(clamp(self._left, 0, self._extent), self._panel_units)
        byte_count = count * (len(self.operand.names) * self.operand.layout.panel_bytes)
        self._by_count(
            count, self._panels - 1, partial(load_stages, byte_count), lambda k, i: self._boxes(k, i, self._own)
        )

    def _fewer_lines(self, load_stages: Callable[[Any, EachBox], None]) -> None:
        """The lines inside the matrix are whole slices, one for each CTA, and a rest for small boxes."""
        operand, small, unit = self.operand, self.operand.edge_lines, self._line_unit
        slices, rest = divide(clamp(self._left, 0, self._extent) + (unit - 1) & -unit, operand.box_lines)
        most_rest = operand.box_lines - TOLERATED_LINES - 1 if small else 0
        slices, rest = slices + select(rest > most_rest, 1, 0), select(rest > most_rest, 0, rest)
        count = ceil_div(rest, small or 1)
        lines = slices * operand.box_lines + count * small
        load = partial(load_stages, lines * (len(operand.names) * operand.layout.line_bytes))
        # The last box moves back to overlap the one before it, rather than the edge.
        last = _uniform(max_(rest - small, 0))

        def small_boxes(k: Int32, index: Any) -> Iterator[Box]:
            for panel in range(self._panels):
                yield from self._boxes(k, panel, self._own + min_(last, Int32(index * small)), "_edge")

        def partly() -> None:
            self._by_count(select(slices == self._share, count, 0), -(-most_rest // (small or 1)), load, small_boxes)

        if operand.multicast == 1:
            return partly()
        either(_uniform(slices) > self._share, partial(load, self.whole), partly)

    def _by_count(self, count: Int32, most: int, load: Callable[[EachBox], None], boxes: _BoxesAt) -> None:
        g, count = self.ctx.g, _uniform(count)
        specialised = range(min(most, _MOST_SPECIALISED) + 1 if g.tile_m * g.tile_n <= _SMALL_TILE or not most else 0)
        for known in specialised:
            with when(count == known):
                load(partial(_each_box, boxes, known))
        if most not in specialised:
            with when(not specialised or count > _MOST_SPECIALISED):
                load(partial(_each_box, boxes, count))

    def _boxes(self, k: Int32, panel: Any, first_line: Any, suffix: str = "") -> Iterator[Box]:
        operand, layout, parts = self.operand, self.operand.layout, len(self.operand.names)
        inner, line = (k, self._first) if operand.k_major else (self._first, k)
        unit = in_units(layout, inner) + panel * self._panel_units
        for part, name in enumerate(operand.names):
            tensor_map = self.ctx.p.maps[name + suffix]
            part_offset = part * (layout.panel_bytes if operand.k_major else layout.bytes) // parts
            offset = first_line * layout.swizzle_bytes + (part_offset + panel * layout.panel_bytes)
            yield Box(tensor_map.descriptor, tensor_map.coords(self.work, unit, line + first_line), offset)


def _uniform(value: Int32) -> Int32:
    return Int32(cute.arch.make_warp_uniform(value))


def _each_box(boxes: _BoxesAt, count: Any, k: Int32, use: Callable[[Box], None]) -> None:
    def at(index: Any) -> None:
        for box in boxes(k, index):
            use(box)

    if isinstance(count, int) and count <= _MOST_UNROLLED:
        for index in range(count):
            at(index)
    else:
        repeat(0, count, at)
