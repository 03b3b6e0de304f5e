"""The host function, from which the launch plan is lifted: descriptors, parameters and grids."""

from __future__ import annotations

from typing import Any

from cutlass import BFloat16, Float32, Int32, Int64, cute

from cubinery._spec.formats import BITS
from cubinery._spec.operations import INDEXED_ROWS
from cubinery._spec.variant import Variant
from cubinery_aot.hopper import kernel, packed_scales, partials, ptx, stream_k, widen
from cubinery_aot.hopper.control import ceil_div, divide, max_, min_, select, when
from cubinery_aot.hopper.geometry import Geometry, Subtile
from cubinery_aot.hopper.parameters import Edge, Parameters, Scalar, Strided, Tail, Vector, Waves
from cubinery_aot.hopper.raster import STORE_BOUND_K, Bands, line_bands, patch_bands
from cubinery_aot.hopper.scheduler import cluster_tiles
from cubinery_aot.hopper.symbols import named
from cubinery_aot.hopper.tensor_map import TensorMap, View, unit_bytes
from cubinery_aot.interface.arguments import GemmArguments
from cubinery_aot.interface.base import KernelSource

#: A widened operand is padded to multiples of this in both dimensions.
WIDENED_PADDING = 64


def source(variant: Variant) -> KernelSource:
    geometry = Geometry(variant)
    arguments = GemmArguments(variant)
    if variant.block_scaled:
        for name, rows in [("widened_a", "m"), ("widened_b", "n")][: 1 if geometry.widens else 2]:
            factors = (("l", 1), (rows, WIDENED_PADDING), ("k", WIDENED_PADDING * BITS[variant.dtype] // 8))
            arguments.scratch(name, BFloat16, 128, unit=2 * WIDENED_PADDING**2, factors=factors)
    if variant.scheduler == "dynamic":
        arguments.scratch("tile_counter", Int32, unit=4, zeroed=True)
    if variant.scheduler == "stream_k":
        arguments.scratch("part_sums", Float32, 16, unit=stream_k.scratch_bytes(geometry))

    return arguments.whole(lambda given: _Host(geometry, given).launch())


def _view(tensor: cute.Tensor) -> View:
    size = tensor.element_type.width // 8
    inner, outer = (2, 1) if isinstance(tensor.stride[2], int) else (1, 2)
    extents = (Int32(tensor.shape[i]) for i in (inner, outer, 0))
    return View(tensor.iterator.toint(), *extents, *(Int64(tensor.stride[i]) * size for i in (outer, 0)))


class _Host:
    def __init__(self, g: Geometry, arguments: dict[str, Any]) -> None:
        self.g, self.v, self.arguments = g, g.variant, arguments
        b, out = arguments["b"], arguments["out"]
        self.m, self.n = Int32(out.shape[1]), Int32(b.shape[1])
        self.k = Int32((arguments["a"] if g.packed else b).shape[2]) * (2 if self.v.dtype == "e2m1" else 1)
        self.batches = Int32((out if self.v.ragged_axis == "k" else b).shape[0])
        matrices = ("a", "b", "b_up", *(it.tensor for it in (*g.sources, *g.results)))
        self.views: dict[str, View] = {name: _view(arguments[name]) for name in matrices if name in arguments}
        if g.deals_rows:
            self.n, rows = self.n >> 1, self.views["b"]
            self.views["b"] = even = rows._replace(outer=self.n, line_stride=2 * rows.line_stride)
            self.views["b_up"] = even._replace(address=rows.address + rows.line_stride)
        self.maps: dict[str, TensorMap] = {}
        self.edges: dict[str, Edge] = {}
        self.tail: Tail | None = None

    def _address(self, name: str) -> Int64:
        return self.arguments[name].toint()

    def _launch(self, call: Any, grid: list[Any], threads: int, **options: Any) -> None:
        call.launch(grid=grid, block=[threads, 1, 1], stream=self.arguments["stream"], use_pdl=True, **options)

    def launch(self) -> None:
        g, v = self.g, self.v
        if v.block_scaled:
            self._widen("a", v.dtype, v.layout[0] == "k")
            if not g.widens:
                self._widen("b", v.b_dtype, v.layout[1] == "k")
        grid, waves, bands = self._schedule()
        parameters = self._parameters(waves, bands)

        @cute.kernel(preprocess=False)
        def gemm(parameters: Parameters) -> None:
            kernel.gemm(g, parameters)

        cluster = [g.cluster_size, 1, 1] if g.cluster_size > 1 else None
        options = {"cluster": cluster, "smem": g.smem_bytes, "min_blocks_per_mp": g.resident_ctas}
        if g.resident_ctas > 1:
            # Otherwise the DSL would ask the GPU of the machine that builds.
            options["preferred_smem_carveout"] = 100
        self._launch(named(gemm, v)(parameters), grid, g.threads, **options)
        partials.add_up(v, self.arguments, ceil_div(self.n, 64 if g.swap else g.part_n), self.batches)

    def _schedule(self) -> tuple[list[Any], Int32, Bands]:
        """The grid, and how its clusters find their tiles."""
        g, v, limit = self.g, self.v, max_(self.arguments["max_swizzle_size"], 1)
        tiles_m, tiles_n = cluster_tiles(g, *(self.m, self.n)[:: -1 if g.swap else 1])
        # With ragged m, each group can end in one more partly filled row of tiles.
        down, across = (tiles_n, tiles_m) if g.swap and v.ragged_axis else (tiles_m, tiles_n)
        tiles = (down + self.batches - 1 if v.ragged_axis == "m" else down * self.batches) * across
        if v.indexed:
            tiles = ceil_div(self.m, INDEXED_ROWS) * cluster_tiles(g, INDEXED_ROWS, INDEXED_ROWS)[g.swap] * across
        resident = self.arguments["resident_clusters"]
        if v.scheduler == "stream_k":
            self.tail = stream_k.tail(g, tiles, resident, self.k)
            tiles += self.tail.tiles * (self.tail.parts - 1)
        line = [(tiles if v.scheduler == "grid" else min_(tiles, resident)) * g.cluster_size, 1, 1]
        if v.ragged_rows:
            return line, Int32(Waves.SEVERAL), Bands(limit, Int32(0), Int32(0))

        one_wave: Any = not v.ragged_axis and tiles <= resident
        short, long = max_(min_(tiles_m, tiles_n), 1), max_(tiles_m, tiles_n)
        count = divide(short - 1, limit)[0] + 1
        in_waves = select(self.k <= STORE_BOUND_K, line_bands(g, tiles_m, tiles_n), count)
        count = select(one_wave, max_(count, patch_bands(g, tiles_m, tiles_n)), in_waves)
        # Clusters are renumbered, unless they all share an operand anyway.
        shaped = not self.tail and select(one_wave, count if g.cluster_size == 1 else short, 0) == 1
        grid = [select(shaped, *pair) for pair in zip([short * g.cluster_size, long, self.batches], line, strict=True)]
        by_short = select(tiles_m > tiles_n, Waves.ONE_BY_COLS, Waves.ONE_BY_ROWS)
        waves = select(shaped, by_short, select(one_wave, Waves.ONE, Waves.SEVERAL))
        return grid, Int32(waves), Bands.even(short, count)

    def _parameters(self, waves: Int32, bands: Bands) -> Parameters:
        g, v, arguments = self.g, self.v, self.arguments
        for operand in (g.operand_a, g.operand_b):
            for name in operand.names:
                if not (name == "a" and v.gathers):
                    ragged = v.ragged_axis == "k" or (v.ragged_axis == "m" and name == "a")
                    self.maps[name] = TensorMap.build(self.views[name], operand.layout, operand.box_lines, ragged)
                    if lines := operand.edge_lines:
                        self.maps[f"{name}_edge"] = TensorMap.build(self.views[name], operand.layout, lines, ragged)
        if g.scales:
            lines, blocks = 4 * ceil_div(self.k, 4 * int(v.sf_vec_size or 0)), self.batches * ceil_div(self.n, 128)
            view = View(self._address("sfb"), Int32(32), lines, blocks, Int64(128), Int64(lines) * 128)
            self.maps["sfb"] = TensorMap.build(view, g.scales, g.scales.outer)
        for subtile in (*g.sources, *g.results):
            self._describe(subtile)

        def scalar(name: str) -> Scalar:
            value = arguments[name]
            return Scalar(
                ptx.as_bits(value) if isinstance(value, Float32) else Int32(value), self._address(f"{name}_ptr")
            )

        def vector(tensor: cute.Tensor) -> Vector:
            size = tensor.element_type.width // 8
            return Vector(tensor.iterator.toint(), Int64(tensor.stride[1]) * size, Int64(tensor.stride[0]) * size)

        def strided(tensor: cute.Tensor) -> Strided:
            batch, row, block = (Int64(stride) * 4 for stride in tensor.stride)
            return Strided(tensor.iterator.toint(), Int32(tensor.shape[1]), (batch, row, block))

        scales = ("a_scale", "b_scale", "b_up_scale", "out_scale")
        reduced = (term.partials or term.name for term in v.terms if term.reduced)
        pointers = (
            "batch_idx_permute",
            "cu_seqlens",
            "masked_m",
            "m_indices",
            "a_idx",
            "tile_counter",
            "part_sums",
            *reduced,
        )
        return Parameters(
            m=self.n if g.swap else self.m,
            n=self.m if g.swap else self.n,
            k=self.k,
            batches=self.batches,
            waves=waves,
            bands=bands,
            tail=self.tail,
            maps=self.maps,
            edges=self.edges,
            scalars={term.scalar.name: scalar(term.scalar.name) for term in v.terms if term.scalar},
            vectors={name: vector(arguments[name]) for name in g.vectors},
            pointers={name: self._address(name) for name in pointers if name in arguments},
            gathered=self.views["a"] if v.gathers else None,
            packed=packed_scales.describe(g, arguments) if g.packed else None,
            scales={name: strided(arguments[name]) for name in scales if name in arguments},
            has_c=select(self.views["c"].address != 0, 1, 0) if v.has("c") else None,
        )

    def _describe(self, subtile: Subtile) -> None:
        """The descriptor of C or a result, and the edge that it leaves to the threads."""
        tensor = "out" if subtile.tensor == "old_out" else subtile.tensor
        view, unit = self.views[tensor], unit_bytes(subtile.layout)
        given: Any = True if tensor == "out" else view.address != 0
        offset, n_contiguous = Int64(0), subtile.cols_contiguous != self.g.swap
        if subtile.packs or subtile.half is not None:
            view = view._replace(inner=self.n) if n_contiguous else view._replace(outer=self.n)
            if subtile.half:
                offset = Int64(self.n) * (unit if n_contiguous else view.line_stride)
        covered = view.inner
        if subtile in self.g.results:
            # A TMA store writes whole 16-byte chunks, even past the extent.
            covered &= -(16 // unit)
        mapped = view._replace(address=view.address + (offset & -16), inner=covered)
        # The rows beyond a mask can be read, as their results are not stored.
        ragged, masked = self.v.ragged_axis == "m", self.v.masked and subtile in self.g.results
        self.maps[subtile.name] = TensorMap.build(mapped, subtile.layout, subtile.box_lines, ragged or masked, masked)
        if subtile in self.g.results or (subtile.half and n_contiguous):
            whole = view._replace(address=view.address + offset, inner=select(given, view.inner, 0))
            self.edges[subtile.name] = Edge(whole, select((offset & 15 == 0) & given, covered, 0))

    def _widen(self, name: str, dtype: str, k_major: bool) -> None:
        """Scales an operand into scratch memory, which then stands in for it."""
        variant, source = self.v, self.views[name]
        inner = source.inner * (8 // BITS[dtype])
        line_stride = Int64(ceil_div(inner, WIDENED_PADDING)) * (2 * WIDENED_PADDING)
        batch_stride = line_stride * Int64(source.outer)
        target = View(self._address(f"widened_{name}"), inner, source.outer, source.batches, line_stride, batch_stride)
        self.views[name] = target

        @cute.kernel(preprocess=False)
        def widen_matrix(source: View, scales: Int64, target: View) -> None:
            widen.widen_matrix(variant, dtype, k_major, source, scales, target)

        blocks = ceil_div(inner, widen.BLOCK_ELEMENTS) * ceil_div(source.outer, widen.BLOCK_LINES) * source.batches
        with when(self.k > 0):
            call = named(widen_matrix, variant, f"widen_{name}")(source, self._address(f"sf{name}"), target)
            self._launch(call, [blocks, 1, 1], widen.THREADS)
