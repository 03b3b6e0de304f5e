"""The host function around quack's: it turns our operations' arguments into the ones that quack takes."""

from __future__ import annotations

import math
from typing import Any

from cutlass import AddressSpace, Float32, Int32, Int64, cute
from quack.tile_scheduler import TileSchedulerOptions
from quack.varlen_utils import VarlenArguments

from cubinery._spec.variant import VECTORS, Variant
from cubinery_aot.hopper import partials, ptx
from cubinery_aot.hopper.control import ceil_div, select
from cubinery_aot.interface.arguments import GemmArguments
from cubinery_aot.interface.base import KernelSource
from cubinery_aot.upstream import quack_edges, quack_kernel
from cubinery_aot.upstream.quack_terms import Number


def source(variant: Variant) -> KernelSource:
    assert variant.cluster
    arguments = GemmArguments(variant)
    # Blackwell steals work in hardware.
    if variant.scheduler == "dynamic" and variant.architecture.generation == "Hopper":
        arguments.scratch("tile_counter", Int32, unit=4, zeroed=True)
    if variant.split_k != 1:
        (rows, cols), (down, across) = variant.block_tile, variant.cluster
        clusters = (("l", 1), ("m", rows * down), ("n", cols * across))
        arguments.scratch("split_flags", Int32, unit=4 * down * across, factors=clusters, zeroed=True)
        arguments.scratch("split_sums", Float32, 16, unit=4 * rows * down * cols * across, factors=clusters)

    # fmt: off
    @cute.jit(preprocess=False)
    def gemm(  # type: ignore[no-untyped-def]
        a, b, b_up, out, c, preact, rowvec_bias, colvec_bias, rowvec_scale, colvec_scale,
        alpha, alpha_ptr, beta, beta_ptr, sr_seed, sr_seed_ptr, cu_seqlens, a_idx,
        sum_sq, partials, tile_counter, split_flags, split_sums, max_swizzle_size, resident_clusters, stream,
    ) -> None:
        _Host(variant, dict(locals())).launch()
    # fmt: on

    return arguments.source(gemm)


def _tensor(start: cute.Pointer, shape: tuple, stride: tuple) -> cute.Tensor:
    return cute.make_tensor(start, cute.make_layout(shape, stride=stride))


def _transposed(tensor: cute.Tensor) -> cute.Tensor:
    return cute.make_tensor(tensor.iterator, cute.select(tensor.layout, [0, 2, 1]))


class _Host:
    def __init__(self, variant: Variant, arguments: dict[str, Any]) -> None:
        self.v, self.arguments = variant, arguments
        b, out = arguments["b"], arguments["out"]
        self.m, self.k = Int32(out.shape[1]), Int32(b.shape[2])
        self.n = Int32(b.shape[1]) * (2 if variant.gate_layout == "concat" else 1)
        self.batches = Int32((out if variant.ragged_axis == "k" else b).shape[0])

    def launch(self) -> None:
        v, arguments = self.v, self.arguments
        a, b = arguments["a"], arguments["b"]
        if v.gate_layout == "concat":
            # The calls see to it that `b_up` follows `b` in one tensor, unless the halves have one row each.
            line = Int64(arguments["b_up"].iterator.toint() - b.iterator.toint()) // (b.element_type.width // 8)
            line = cute.assume(select(self.n == 2, line, Int64(b.stride[1])), divby=128 // b.element_type.width)
            b = _tensor(b.iterator, (b.shape[0], self.n, b.shape[2]), (b.stride[0], line, 1))
        if v.ragged_axis:
            a = a[0, None, None]
        if v.ragged_axis == "k":
            b = b[0, None, None]
        main, others = quack_kernel.outputs(v)
        stores = {name: quack_edges.split(*self._output(name)) for name in (*others, main) if name}
        mapped = {name: self._flat(tensor) for name, (tensor, _) in stores.items()}
        c = None if arguments["c"] is None else self._flat(self._c())
        epilogue = quack_kernel.EpilogueArguments(
            k=self.k,
            has_c=None if c is None else select(arguments["c"].iterator.toint() != 0, 1, 0),
            edges=tuple(edge for _, edge in stores.values()),
            add_to_output="add_to_output" in v.epilogue,
            **{name: mapped[name] for name in others},
            **{name: arguments[name] for name in VECTORS},
            **{name: self._number(name) for name in ("alpha", "beta", "sr_seed") if arguments[name] is not None},
            **self._partials(),
            **self._split_k(),
        )
        schedule = TileSchedulerOptions(
            arguments["resident_clusters"],
            max_swizzle_size=arguments["max_swizzle_size"],
            tile_count_semaphore=arguments["tile_counter"],
        )
        operands = (b, a) if v.swap_ab else (a, b)
        quack_kernel.create(v)(
            *operands, mapped.get(main or ""), c, epilogue, schedule, self._groups(), arguments["stream"]
        )
        if v.has("sum_sq"):
            partials.add_up(v, arguments, ceil_div(self.n, v.block_tile[1]), self.batches)

    def _flat(self, tensor: cute.Tensor) -> cute.Tensor:
        """With ragged m, quack takes matrices of the output's shape with no batch dimension."""
        return tensor[0, None, None] if self.v.ragged_axis == "m" else tensor

    def _output(self, name: str) -> tuple[cute.Tensor, Any]:
        """As the kernel sees it, and whether the call gave it."""
        tensor = self.arguments[name.partition("_")[0]]
        address = tensor.iterator.toint()
        if name.startswith("preact_"):
            half, size, start = self.n >> 1, tensor.element_type.width // 8, tensor.iterator
            if name == "preact_up":
                start = cute.make_ptr(start.dtype, address + Int64(half) * size, start.memspace, assumed_align=size)
            tensor = _tensor(start, (*tensor.shape[:2], half), tensor.stride)
        return _transposed(tensor) if self.v.swap_ab else tensor, name == "out" or address != 0

    def _c(self) -> cute.Tensor:
        """quack always loads C. In place of an absent one it gets one element of the output, which is then ignored."""
        c = self.arguments["c"]
        given = c.iterator.toint() != 0
        address = select(given, c.iterator.toint(), self.arguments["out"].iterator.toint())
        start = cute.make_ptr(c.element_type, address, AddressSpace.gmem, assumed_align=16)
        shape = tuple(it if isinstance(it, int) else select(given, Int32(it), Int32(1)) for it in c.shape)
        c = _tensor(start, shape, c.stride)
        return _transposed(c) if self.v.swap_ab else c

    def _number(self, name: str) -> Number:
        value = self.arguments[name]
        bits = ptx.as_bits(value) if isinstance(value, Float32) else Int32(value)
        return Number(bits, self.arguments[f"{name}_ptr"].toint())

    def _groups(self) -> Any:
        v = self.v
        if not v.ragged_axis:
            return None
        offsets = _tensor(self.arguments["cu_seqlens"], (self.batches + 1,), (1,))
        picks = _tensor(self.arguments["a_idx"], (getattr(self, v.ragged_axis),), (1,)) if v.gathers else None
        return VarlenArguments(**{f"mCuSeqlens{v.ragged_axis.upper()}": offsets}, mAIdx=picks)

    def _partials(self) -> dict[str, cute.Tensor]:
        if not self.v.has("sum_sq"):
            return {}
        tiles = ceil_div(self.n, self.v.block_tile[1])
        shape, stride = (self.batches, self.m, tiles), (Int64(self.m) * Int64(tiles), Int64(tiles), 1)
        return {"partials": self._flat(_tensor(self.arguments["partials"], shape, stride))}

    def _split_k(self) -> dict[str, cute.Tensor]:
        """A flag and a tile of sums for each block of each cluster."""
        v = self.v
        if v.split_k == 1:
            return {}
        assert v.cluster
        sides = zip((self.m, self.n), v.block_tile, v.cluster, strict=True)
        rows, cols = [ceil_div(size, tile * count) * count for size, tile, count in sides][:: -1 if v.swap_ab else 1]
        area, shape = math.prod(v.block_tile), (rows, cols, self.batches)
        steps = (Int64(1), Int64(rows), Int64(rows) * Int64(cols))
        sums = (1, *(cute.assume(step * area, divby=4) for step in steps))
        return {
            "split_k_semaphore": _tensor(self.arguments["split_flags"], shape, steps),
            "split_k_workspace": _tensor(self.arguments["split_sums"], (area, *shape), sums),
        }
