"""Epilogue inputs as our operations pass them: nullable at run time, and with any stride."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Int32, Int64, cute
from quack.cute_dsl_utils import ParamsBase
from quack.epilogue import ops

from cubinery._spec.formats import BITS
from cubinery._spec.variant import Variant
from cubinery_aot.hopper import formats, ptx
from cubinery_aot.hopper.control import when


@dataclass
class Number(ParamsBase):
    bits: Int32
    #: Where it is not null, the value there wins.
    address: Int64


class Scalar(ops.Scalar):
    def begin(self, gemm: Any, number: Number, shared: None, context: Any) -> Any:
        bits = ptx.load_global(number.address, 32, number.address != 0, number.bits)
        return bits if self.dtype is Int32 else ptx.as_float(bits)


class Vector(ops.VecLoad):
    """Stages a tile's share of a bias or a scale as fp32. quack's own class then hands it to the threads."""

    def __init__(self, name: str, variant: Variant) -> None:
        super().__init__(name)
        self.dim = int(name.startswith("rowvec") != variant.swap_ab)
        self.stored: str = getattr(variant, f"{name}_dtype")
        self.neutral = formats.ONE[self.stored] if name.endswith("scale") else 0
        self.halves = variant.gate_layout == "concat" and self.dim == 1

    def to_params(self, gemm: Any, arguments: Any) -> dict[str, Any]:
        return {self.name: getattr(arguments, self.name)}

    def smem_bytes(self, vector: Any, tile: tuple[int, ...], *unused: Any) -> Any:
        return ops.EpiSmemBytes(unstaged=4 * tile[self.dim])

    def smem_struct_field(self, gemm: Any, params: Any) -> tuple[str, Any]:
        return f"s_{self.name}", cute.struct.Align[cute.struct.MemRange[Float32, gemm.cta_tile_shape_mnk[self.dim]], 16]

    def begin(self, gemm: Any, vector: cute.Tensor, shared: cute.Tensor, context: Any) -> list[cute.Tensor]:
        groups, batch, length = context.varlen_manager, context.batch_idx, gemm.cta_tile_shape_mnk[self.dim]
        start, count, base = Int32(0), Int32(vector.shape[1]), vector.iterator.toint()
        if groups.varlen_m and self.dim == 0:
            batch, start, count = 0, groups.params.cu_seqlens_m[batch], groups.len_m(batch)
        for first in range(0, length, context.num_epi_threads):
            place = context.tidx + first
            index = context.tile_coord_mnkl[self.dim] * length + place
            # quack interleaves the two halves of B as it loads them.
            source = (index >> 1) + (index & 1) * (count >> 1) if self.halves else start + index
            offset = Int64(batch) * Int64(vector.stride[0]) + Int64(source) * Int64(vector.stride[1])
            with when(place < length):
                address, exists = base + offset * (BITS[self.stored] // 8), (base != 0) & (index < count)
                bits = ptx.load_global(address, BITS[self.stored], exists, self.neutral)
                shared[place] = formats.to_float(self.stored, bits)

        spread = cute.make_layout((context.tile_M, context.tile_N), stride=(1 - self.dim, self.dim))
        own = context.partition_for_epilogue_fn(cute.make_tensor(shared.iterator, spread))
        if context.tiled_copy_t2r is not None:
            own = context.tiled_copy_r2s.retile(own)
        one_subtile = cute.group_modes(own, 3, cute.rank(own))[None, None, None, 0]
        return [own, cute.make_rmem_tensor(one_subtile.layout, Float32)]
