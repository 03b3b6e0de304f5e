"""The TMA boxes that make up an operand's tile.

TMA fills a line that lies outside the matrix with zeros, several times more slowly than it copies one. A tile's rows
and columns past the matrix's edge are never stored, so they are not loaded either, and hold whatever was there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from cutlass import Int32, Int64

from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import ceil_div, clamp, either, repeat, when
from cubinery_aot.hopper.geometry import Operand
from cubinery_aot.hopper.matrix import in_units, unit_bytes
from cubinery_aot.hopper.scheduler import Work


class Box(NamedTuple):
    descriptor: Int64
    coords: tuple
    #: In the operand's tile.
    offset: Any
    panel: int


class Boxes:
    """Of one tile: this block's share of the lines of every panel."""

    def __init__(self, ctx: Context, operand: Operand, work: Work) -> None:
        self.ctx, self.operand, self.work = ctx, operand, work
        panels, parts, is_rows = operand.panels, len(operand.names), operand is ctx.g.row_operand
        self._first, share = (work.row, ctx.cluster_col) if is_rows else (work.col, ctx.cluster_row)
        self._own = share * operand.box_lines if operand.sharers > 1 else 0
        self._panels = panels.count // panels.inner_parts
        total = ctx.p.cols if not is_rows else work.end - work.start if ctx.g.variant.ragged_axis == "m" else ctx.p.rows
        inside = clamp(total - self._first, 0, operand.extent // parts)
        #: What reaches a stage from all the blocks that share it.
        self.bytes: Any = panels.bytes
        if not operand.k_major:
            self._kept_panels = ceil_div(inside, panels.span // unit_bytes(panels))
            self.bytes = self._kept_panels * (parts * panels.panel_bytes)
        elif operand.edge_lines:
            lines = inside + (operand.edge_lines - 1) & -operand.edge_lines
            self._kept_lines = clamp(lines - self._own, 0, operand.box_lines)
            self.bytes = lines * (parts * panels.line_bytes)

    def whole(self, k: Int32) -> Iterator[Box]:
        return self._boxes(k, self._own, "")

    def each_inside(self, k: Int32, load: Callable[[Iterator[Box]], None]) -> None:
        """Calls `load`, under run-time control flow, with the boxes that touch the matrix."""
        operand = self.operand

        def load_small() -> None:
            lines = (self._own, self._own + self._kept_lines)
            repeat(*lines, lambda line: load(self._boxes(k, line, "_edge")), step=operand.edge_lines)

        if not operand.k_major:
            for panel in range(self._panels):
                with when(self._kept_panels > panel):
                    load(box for box in self.whole(k) if box.panel == panel)  # noqa: B023
        elif operand.edge_lines:
            either(self._kept_lines == operand.box_lines, lambda: load(self.whole(k)), load_small)
        else:
            load(self.whole(k))

    def _boxes(self, k: Int32, first_line: Any, suffix: str) -> Iterator[Box]:
        operand, panels, parts = self.operand, self.operand.panels, len(self.operand.names)
        inner, line = (k, self._first) if operand.k_major else (self._first, k)
        for part, name in enumerate(operand.names):
            tensor_map = self.ctx.p.maps[name + suffix]
            part_offset = part * (panels.panel_bytes if operand.k_major else panels.bytes) // parts
            for panel in range(self._panels):
                unit = in_units(panels, inner) + panel * panels.span // unit_bytes(panels)
                offset = first_line * panels.span + (part_offset + panel * panels.panel_bytes)
                yield Box(tensor_map.descriptor, tensor_map.coords(self.work, unit, line + first_line), offset, panel)
