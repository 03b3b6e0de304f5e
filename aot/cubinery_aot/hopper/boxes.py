"""The TMA boxes that make up an operand's tile.

TMA fills a line that lies outside the matrix with zeros, several times more slowly than it copies one. A tile's rows
and columns past the matrix's edge are never stored, so they are not loaded either, and hold whatever was there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64, cute

from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import ceil_div, clamp, divide, max_, select, when
from cubinery_aot.hopper.geometry import EDGE_LINES, TOLERATED_LINES, Operand
from cubinery_aot.hopper.scheduler import row_count
from cubinery_aot.hopper.tensor_map import in_units, unit_bytes
from cubinery_aot.hopper.work_tile import WorkTile


class Box(NamedTuple):
    descriptor: Int64
    coords: tuple
    #: In the operand's tile.
    offset: Any
    panel: int


def _left(ctx: Context, operand: Operand, work: WorkTile) -> Int32:
    """Rows or columns from the tile's first to the matrix's edge."""
    return row_count(ctx, work) - work.row if operand is ctx.g.operand_a else ctx.p.n - work.col


def is_whole(ctx: Context, operand: Operand, work: WorkTile) -> Boolean:
    """Whether every box of the tile is loaded at full size."""
    layout = operand.layout
    if not operand.k_major:
        tolerated = layout.swizzle_bytes // unit_bytes(layout) - 1
    elif operand.skips_lines:
        tolerated = TOLERATED_LINES if operand.edge_lines else operand.box_lines - 1
    else:
        return Boolean(True)
    return _left(ctx, operand, work) >= operand.extent // len(operand.names) - tolerated


class Boxes:
    """The boxes that this CTA loads of one operand's tile: its slice of the lines of every panel."""

    def __init__(self, ctx: Context, operand: Operand, work: WorkTile, whole: bool) -> None:
        """A tile that is known to be `whole` needs none of the arithmetic for edges."""
        self.ctx, self.operand, self.work = ctx, operand, work
        layout, parts = operand.layout, len(operand.names)
        self._first, share = (work.row, ctx.cta_n) if operand is ctx.g.operand_a else (work.col, ctx.cta_m)
        share = share if operand.multicast > 1 else 0
        self._own = share * operand.box_lines
        self._panels = layout.panels // layout.inner_parts
        #: What reaches a stage from all the CTAs that share it.
        self.bytes: Any = layout.bytes
        if whole:
            return
        inside = clamp(_left(ctx, operand, work), 0, operand.extent // parts)
        if not operand.k_major:
            self._kept_panels = ceil_div(inside, layout.swizzle_bytes // unit_bytes(layout))
            self.bytes = self._kept_panels * (parts * layout.panel_bytes)
        elif operand.skips_lines:
            # TMA writes to multiples of 128 bytes.
            unit = 128 // layout.swizzle_bytes
            self._divide_lines(inside + (unit - 1) & -unit, share)

    def _divide_lines(self, lines: Int32, share: Any) -> None:
        """Divides the lines inside the matrix into whole slices, one for each CTA, and a rest for small boxes."""
        operand = self.operand
        slices, rest = divide(lines, operand.box_lines)
        is_worth_whole = rest > (operand.box_lines - TOLERATED_LINES - 1 if operand.edge_lines else 0)
        slices, rest = slices + select(is_worth_whole, 1, 0), select(is_worth_whole, 0, rest)
        self._has_whole_slice = Int32(cute.arch.make_warp_uniform(slices)) > share
        self._rest = Int32(cute.arch.make_warp_uniform(select(slices == share, rest, 0)))
        # The last box moves back to overlap the one before it, rather than the edge.
        self._last_box = max_(self._rest - EDGE_LINES, 0)
        lines = slices * operand.box_lines + (rest + (EDGE_LINES - 1) & -EDGE_LINES)
        self.bytes = lines * (len(operand.names) * operand.layout.line_bytes)

    def whole(self, k: Int32) -> Iterator[Box]:
        return self._boxes(k, self._own, "")

    def each_inside(self, k: Int32, load: Callable[[Iterator[Box]], None]) -> None:
        """Calls `load`, under run-time control flow, with the boxes that touch the matrix."""
        operand = self.operand

        if not operand.k_major:
            for panel in range(self._panels):
                with when(self._kept_panels > panel):
                    load(box for box in self.whole(k) if box.panel == panel)
        elif operand.skips_lines:
            with when(self._has_whole_slice):
                load(self.whole(k))
            # Unrolled, as a loop issues boxes more slowly than a small tile is multiplied.
            for line in range(0, operand.box_lines - TOLERATED_LINES - 1, EDGE_LINES) if operand.edge_lines else ():
                with when(self._rest > line):
                    load(self._boxes(k, self._own + (line - EDGE_LINES if line else self._last_box), "_edge"))
        else:
            load(self.whole(k))

    def _boxes(self, k: Int32, first_line: Any, suffix: str) -> Iterator[Box]:
        operand, layout, parts = self.operand, self.operand.layout, len(self.operand.names)
        inner, line = (k, self._first) if operand.k_major else (self._first, k)
        for part, name in enumerate(operand.names):
            tensor_map = self.ctx.p.maps[name + suffix]
            part_offset = part * (layout.panel_bytes if operand.k_major else layout.bytes) // parts
            for panel in range(self._panels):
                unit = in_units(layout, inner) + panel * layout.swizzle_bytes // unit_bytes(layout)
                offset = first_line * layout.swizzle_bytes + (part_offset + panel * layout.panel_bytes)
                yield Box(tensor_map.descriptor, tensor_map.coords(self.work, unit, line + first_line), offset, panel)
