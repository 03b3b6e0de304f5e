"""A packed weight's scales and zero points, from global memory to a stage and from there to a thread.

`cubinery._spec.packing` has their order. The size of a group, and whether it has a zero point, are run-time values.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from cutlass import Float32, Int32, Int64

from cubinery._spec.packing import FACTOR_BYTES, PANEL_K, RECORD_ROWS
from cubinery_aot.hopper import fragments, ptx, wgmma
from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import divide, min_, select
from cubinery_aot.hopper.geometry import Geometry
from cubinery_aot.hopper.parameters import PackedScales, Panels
from cubinery_aot.hopper.work_tile import WorkTile

#: The zero points of a weight that has none.
_MIDDLE = 0x8888


def describe(g: Geometry, arguments: Mapping[str, Any]) -> PackedScales:
    """On the host."""
    assert g.packed
    first, format = arguments["b_scales"], g.packed
    group = arguments["b_group"] if len(format.groups) > 1 else Int32(format.groups[0])
    zeros = select(arguments["b_zeros"] != 0, 1, 0) if format.zeros else Int32(0)
    record_bytes = Int32(0)
    for size in format.groups:
        sized = select(zeros != 0, format.record_bytes(size, True), format.record_bytes(size, False))
        record_bytes = select(group == size, sized, record_bytes)
    converts = Int32(0)
    if format.scale_bytes == 2:
        converts = select(arguments["b_fp16_scales"] != int(g.variant.dtype == "fp16"), 1, 0)
    panels = {}
    for name in g.scale_copies:
        tensor = arguments[f"{name}_scales"]
        first_row = arguments["b_up_row"] if name == "b_up" else Int32(0)
        panels[name] = Panels(tensor.iterator.toint(), Int64(tensor.stride[0]), first_row)
    return PackedScales(panels, Int32(first.shape[2]), Int32(first.shape[1]) - 1, record_bytes, group, zeros, converts)


def _row_step(g: Geometry) -> int:
    """An interleaved gate's two parts take the weight's rows in turn."""
    return g.parts // len(g.scale_copies)


def _slot(g: Geometry, panel: int, copy: int) -> int:
    return g.scales_offset + (panel * len(g.scale_copies) + copy) * g.scale_slot_bytes


class ScaleLoads:
    """For the warp that loads the weight: one bulk copy of a tile's records for each panel of a stage."""

    def __init__(self, ctx: Context, work: WorkTile) -> None:
        g, scales = ctx.g, ctx.p.packed
        assert scales
        self.g, self.scales, self._copies = g, scales, []
        for panels in scales.panels.values():
            record, skipped = divide(panels.first_row + work.row * _row_step(g), RECORD_ROWS)
            records = g.tile_m // len(g.scale_copies) // RECORD_ROWS + select(skipped != 0, 1, 0)
            # A cluster's last tiles can lie wholly outside the matrix.
            start = min_(record * scales.record_bytes, scales.panel_bytes - scales.record_bytes)
            address = panels.address + Int64(work.batch) * panels.batch_stride + Int64(start)
            self._copies.append((address, min_(records * scales.record_bytes, scales.panel_bytes - start)))
        self.bytes = g.scale_panels * sum(size for _, size in self._copies)

    def _each(self, k: Int32) -> Iterator[tuple[int, Int64, Int32]]:
        for panel in range(self.g.scale_panels):
            # Beyond k the activations are zero, so any finite scales will do.
            index = min_(divide(k, PANEL_K)[0] + panel, self.scales.last_panel)
            for copy, (address, size) in enumerate(self._copies):
                source = ptx.compute("mad.wide.u32 $0, $1, $2, $3;", Int64, index, self.scales.panel_bytes, address)
                yield _slot(self.g, panel, copy), source, size

    def load(self, k: Int32, stage: Int32, full: Int32) -> None:
        for slot, source, size in self._each(k):
            text = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], $2, [$3];"
            ptx.run(text, stage + slot, source, size, full)

    def prefetch(self, k: Int32) -> None:
        for _, source, size in self._each(k):
            ptx.run("cp.async.bulk.prefetch.L2.global [$0], $1;", source, size)


class RowScales:
    """For a consumer: what belongs to one of its two rows in an MMA, if groups are of this size."""

    def __init__(self, ctx: Context, mma: int, below: int, group: int) -> None:
        g, scales = ctx.g, ctx.p.packed
        assert g.packed and scales
        self.g, self.format, self.has_zeros = g, g.packed, scales.zeros != 0
        part, first = divmod(g.mma_rows[mma], g.part_m)
        self._copy = copy = part % len(g.scale_copies)
        # Otherwise the compiler would keep these offsets for every size of group, and through the epilogue.
        (own,) = wgmma.fence_operands([fragments.own_row(ctx)])
        row = (ctx.first_row + first + own + below) * _row_step(g) + part - copy
        if copy:
            row += scales.panels["b_up"].first_row & RECORD_ROWS - 1
        record, row = divide(row, RECORD_ROWS)
        self._record, self._in_panel = record * scales.record_bytes, PANEL_K // group
        self._first, self._group = row * self._in_panel, group

    def read(self, stage: Int32, k: Int32, panel: int) -> tuple[list[Int32], Int32 | None]:
        """Words of scales and a word of zero points, for as much of this panel as the stage from `k` covers."""
        g, size = self.g, self.format.scale_bytes
        index, count = self._first, max(1, min(g.tile_k, PANEL_K) // self._group)
        if count < self._in_panel:
            index += divide(k & PANEL_K - 1, self._group)[0]
        record = stage + self._record + _slot(g, panel, self._copy)
        address, width = record + index * size, count * size
        scales = ptx.load_shared_vector(address, 2) if width == 8 else [ptx.load_shared(address, 8 * width)]
        if not self.format.zeros:
            return scales, None
        address = record + (index >> 2) * 2 + RECORD_ROWS * self._in_panel * size
        (zeros,) = ptx.asm("@$3 ld.shared.u16 $0, [$2];", [Int32], [_MIDDLE, address, self.has_zeros], tied=1)
        return scales, zeros if count == 4 else ptx.shift_right(zeros, (index & 3) * 4)


def factors(ctx: Context, work: WorkTile) -> list[Float32]:
    """The scale of the whole matrix, for each of a warpgroup's MMAs."""
    assert ctx.p.packed
    addresses = (it.address + Int64(work.batch) * it.batch_stride for it in ctx.p.packed.panels.values())
    found = [ptx.as_float(ptx.load_global(address - FACTOR_BYTES, 32, True, 0)) for address in addresses]
    return [found[row // ctx.g.part_m % len(found)] for row in ctx.g.mma_rows]
