"""The fake arguments of a variant's host function, as docs/architecture.md lists them."""

from __future__ import annotations

from typing import Any

import cutlass
from cutlass import cute
from cutlass.cute import runtime

from cubinery.variant import BITS
from cubinery_aot.hopper.geometry import Geometry

_TYPES = {
    "fp32": cutlass.Float32,
    "bf16": cutlass.BFloat16,
    "fp16": cutlass.Float16,
    "e4m3": cutlass.Float8E4M3FN,
    "e5m2": cutlass.Float8E5M2,
    "e2m1": cutlass.Uint8,
}
#: A widened operand is padded to multiples of this in both dimensions.
WIDENED_PADDING = 64


class Arguments:
    def __init__(self, g: Geometry) -> None:
        self.values: dict[str, Any] = {}
        self.notes: dict[str, dict[str, Any]] = {}
        self._symbols: dict[str, Any] = {}
        self._matrices(g)
        self._extras(g)

    def _add(self, name: str, value: Any, **notes: Any) -> None:
        self.values[name] = value
        self.notes[name] = notes

    def _shape(self, names: tuple[str | int, ...]) -> tuple:
        return tuple(
            self._symbols.setdefault(name, cute.sym_int(symbol=name)) if isinstance(name, str) else name
            for name in names
        )

    def _matrix(self, name: str, dtype: str, shape: tuple[str | int, ...], last_contiguous: bool, **notes: Any) -> None:
        batch, line = (cute.sym_int64(divisibility=128 // max(8, BITS[dtype])) for _ in range(2))
        stride = (batch, line, 1) if last_contiguous else (batch, 1, line)
        self._add(name, runtime.make_fake_tensor(_TYPES[dtype], self._shape(shape), stride, assumed_align=16), **notes)

    def _pointer(self, name: str, element: Any, align: int = 4, **notes: Any) -> None:
        self._add(name, runtime.nullptr(element, cutlass.AddressSpace.gmem, align), **notes)

    def _scalar(self, name: str, kind: Any) -> None:
        self._add(name, kind(0))
        self._pointer(f"{name}_ptr", kind, nullable=True)

    def _matrices(self, g: Geometry) -> None:
        v = g.variant
        by_m, by_k = v.ragged_axis == "m", v.ragged_axis == "k"
        a_shape = ("a_rows" if by_m and v.gathers else "m", "a_cols" if by_k and v.gathers else "k")
        self._matrix("a", v.dtype, (1 if v.ragged_axis else "l", *a_shape), v.layout[0] == "k")
        for name in g.part_names("b"):
            shape = (1 if by_k else "l", "n" if g.parts == 1 else "out_cols", "k")
            self._matrix(name, v.b_dtype, shape, v.layout[1] == "k")
        batches = 1 if by_m else "l"
        halved = v.op == "gemm_gated" or v.out_dtype == "e2m1"
        self._matrix("out", v.out_dtype, (batches, "m", "out_cols" if halved else "n"), v.layout[2] == "n")
        for term in ("c", "preact"):
            if term in v.epilogue:
                dtype, major = getattr(v, f"{term}_dtype"), getattr(v, f"{term}_major")
                self._matrix(term, dtype, (batches, "m", "n"), major == "n", nullable=True)
        for name in g.vectors:
            dtype = getattr(v, f"{name}_dtype")
            extents = self._shape(("l", "n") if name.startswith("rowvec") else (batches, "m"))
            strides = (cute.sym_int64(), cute.sym_int64())
            vector = runtime.make_fake_tensor(_TYPES[dtype], extents, strides, assumed_align=BITS[dtype] // 8)
            self._add(name, vector, nullable=True)

    def _extras(self, g: Geometry) -> None:
        v = g.variant
        if v.op == "gemm_amax":
            self._pointer("sfa", cutlass.Uint8, 16)
            self._pointer("sfb", cutlass.Uint8, 16)
            self._pointer("amax", cutlass.Float32, zeroed=True)
            for name, rows in [("widened_a", "m"), ("widened_b", "n")][: 1 if g.widens else 2]:
                factors = (("l", 1), (rows, WIDENED_PADDING), ("k", WIDENED_PADDING * BITS[v.dtype] // 8))
                self._pointer(name, cutlass.BFloat16, 128, kind="scratch", unit=2 * WIDENED_PADDING**2, factors=factors)
        else:
            self._scalar("alpha", cutlass.Float32)
        if "c" in v.epilogue:
            self._scalar("beta", cutlass.Float32)
        if "stochastic" in v.epilogue:
            self._scalar("sr_seed", cutlass.Uint32)
        if v.ragged_axis:
            self._pointer("cu_seqlens", cutlass.Int32)
        if v.gathers:
            self._pointer("a_idx", cutlass.Int32)
        self._pointer("batch_idx_permute", cutlass.Int32, nullable=True)
        if v.op == "gemm_sq_reduce":
            factors = (("l", 1), ("m", 1), ("n", g.cols))[v.ragged_axis == "m" :]  # type: ignore[assignment]
            self._pointer("partials", cutlass.Float32, kind="scratch", unit=4, factors=factors)
            self._pointer("sum_sq", cutlass.Float32, nullable=True)
        if v.scheduler == "dynamic":
            self._pointer("tile_counter", cutlass.Int32, kind="scratch", unit=4, zeroed=True)
        self._add("max_swizzle_size", cutlass.Int32(1))
        self._add("resident_clusters", cutlass.Int32(1), kind="resident_clusters")
        self._add("stream", runtime.make_fake_stream())
