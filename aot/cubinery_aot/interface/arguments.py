"""The fake arguments of a GEMM's host function, as docs/architecture.md lists them. Importing this imports the DSL."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import cute
from cutlass.cute import runtime

from cubinery._spec import limits
from cubinery._spec.formats import BITS, per_unit
from cubinery._spec.operations import TERMS
from cubinery._spec.packing import PACKED
from cubinery._spec.variant import Variant
from cubinery_aot.errors import BuildError
from cubinery_aot.interface.base import KernelSource

#: The type of one stored unit: e2m1 comes two to a byte.
STORED = {
    "fp32": cutlass.Float32,
    "int32": cutlass.Int32,
    "bf16": cutlass.BFloat16,
    "fp16": cutlass.Float16,
    "e4m3": cutlass.Float8E4M3FN,
    "e5m2": cutlass.Float8E5M2,
    **dict.fromkeys(("e2m1", *PACKED), cutlass.Uint8),
}


class GemmArguments:
    """What every provider takes. Each adds its own scratch."""

    def __init__(self, variant: Variant) -> None:
        self._variant = variant
        self._values: dict[str, Any] = {}
        self._notes: dict[str, dict[str, Any]] = {}
        self._symbols: dict[str, Any] = {}
        # Exported C structs have their fields in this order.
        self._terms = sorted(variant.terms, key=lambda term: [*TERMS, term.name].index(term.name))
        self._matrices(variant)
        self._extras(variant)

    def scratch(self, name: str, element: Any, align: int = 4, **notes: Any) -> None:
        self._pointer(name, element, align, kind="scratch", **notes)

    def source(self, function: Callable[..., None]) -> KernelSource:
        """`function` names its parameters after the arguments, and gets `None` for those that the variant lacks."""
        values = {name: self._values.get(name) for name in inspect.signature(function).parameters}
        return KernelSource(function, values, {name: notes for name, notes in self._notes.items() if name in values})

    def whole(self, host: Callable[[dict[str, Any]], None]) -> KernelSource:
        """For a host function that takes all the arguments, by name."""
        names = list(self._values)

        def gemm(*values: Any, **named: Any) -> None:
            host({**dict(zip(names, values, strict=False)), **named})

        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        gemm.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return self.source(cute.jit(gemm, preprocess=False))

    def _add(self, name: str, value: Any, **notes: Any) -> None:
        if name in self._values:
            raise BuildError(f"the kernel already has an argument {name}. Give the function's another name.")
        self._values[name] = value
        self._notes[name] = notes

    def _symbol(self, name: str) -> Any:
        if name not in self._symbols:
            multiple = limits.multiples(self._variant).get(name, 1)
            packed = per_unit(self._variant.dtype) if name == "k" else 1
            self._symbols[name] = cute.sym_int(symbol=name, divisibility=max(1, multiple // packed))
        return self._symbols[name]

    def _shape(self, names: tuple[str | int, ...]) -> tuple:
        return tuple(self._symbol(name) if isinstance(name, str) else name for name in names)

    def _matrix(self, name: str, dtype: str, shape: tuple[str | int, ...], last_contiguous: bool, **notes: Any) -> None:
        batch, line = (cute.sym_int64(divisibility=128 // max(8, BITS[dtype])) for _ in range(2))
        stride = (batch, line, 1) if last_contiguous else (batch, 1, line)
        self._add(name, runtime.make_fake_tensor(STORED[dtype], self._shape(shape), stride, assumed_align=16), **notes)

    def _pointer(self, name: str, element: Any, align: int = 4, **notes: Any) -> None:
        self._add(name, runtime.nullptr(element, cutlass.AddressSpace.gmem, align), **notes)

    def _scalar(self, name: str, kind: Any) -> None:
        self._add(name, kind(0))
        self._pointer(f"{name}_ptr", kind, nullable=True)

    def _matrices(self, v: Variant) -> None:
        by_m, by_k, concat = v.ragged_axis == "m", v.ragged_axis == "k", v.halves_b
        a_shape = ("a_rows" if by_m and v.gathers else "m", "a_cols" if by_k and v.gathers else "k")
        self._matrix("a", v.dtype, (1 if v.ragged_axis else "l", *a_shape), v.layout[0] == "k")
        for name in ("b", "b_up") if concat else ("b",):
            b_shape = (1 if by_k else "l", "out_cols" if concat else "n", "row_bytes" if v.packed else "k")
            self._matrix(name, v.b_dtype, b_shape, v.layout[1] == "k")
            if v.packed:
                self._matrix(f"{name}_scales", v.b_dtype, ("l", "panels", "panel_bytes"), True)
        for name in ("b_group", "b_zeros", "b_fp16_scales", "b_up_row") if v.packed else ():
            self._add(name, cutlass.Int32(0))
        batches = 1 if by_m else "l"
        out_columns = v.operation.columns / per_unit(v.out_dtype)

        def extent(axis: str, columns: float) -> str:
            return axis if axis == "m" or columns == 1 else "out_cols" if columns == out_columns else "pairs"

        if out_columns:
            self._matrix("out", v.out_dtype, (batches, "m", extent("n", out_columns)), v.layout[2] == "n")
        else:
            self._strided("out", "fp32", (batches, "m", "out_cols"))
        if v.b_scale:
            self._strided("a_scale", "fp32", (batches, a_shape[0], "k_blocks"))
            for name in ("b_scale", "b_up_scale") if concat else ("b_scale",):
                self._strided(name, "fp32", ("l", "b_scale_rows", "k_blocks"))
        if v.has("out_scale"):
            self._strided("out_scale", "fp32", (batches, "m", "out_blocks"))
        for term in sorted((term for term in self._terms if term.strided), key=lambda term: -len(term.axes)):
            shape = (batches if "m" in term.axes else "l", *(extent(axis, term.columns) for axis in term.axes))
            name, dtype, notes = term.name, v.dtype_of(term.name), {"nullable": term.nullable}
            if term.axes == "mn":
                self._matrix(name, dtype, shape, v.major_of(name) == "n", **notes)
            else:
                self._strided(name, dtype, shape, **notes)

    def _strided(self, name: str, dtype: str, shape: tuple[str | int, ...], **notes: Any) -> None:
        strides, align = tuple(cute.sym_int64() for _ in shape), STORED[dtype].width // 8
        self._add(
            name, runtime.make_fake_tensor(STORED[dtype], self._shape(shape), strides, assumed_align=align), **notes
        )

    def _extras(self, v: Variant) -> None:
        assert v.tile
        for scalar in (term.scalar for term in self._terms if term.scalar):
            self._scalar(scalar.name, STORED.get(scalar.dtype, cutlass.Uint32))
        if v.ragged_axis:
            self._pointer("m_indices" if v.indexed else "cu_seqlens", cutlass.Int32)
        if v.masked:
            self._pointer("masked_m", cutlass.Int32)
        if v.gathers:
            self._pointer("a_idx", cutlass.Int32)
        self._pointer("batch_idx_permute", cutlass.Int32, nullable=True)
        for name in v.operation.scales:
            self._pointer(name, cutlass.Uint8, 16)
        for term in (term for term in self._terms if term.reduced):
            # Without the result, the second launch is left out.
            self._pointer(term.name, cutlass.Float32, **{"nullable" if term.partials else "zeroed": True})
            if term.partials:
                native = v.provider == "native"
                tiles = ("out_cols", v.tile[1] // 2) if v.halves_b else ("n", 64 if v.swap_ab and native else v.tile[1])
                factors = (("l", 1), ("m", 1), tiles)[v.ragged_axis == "m" :]
                self.scratch(term.partials, cutlass.Float32, unit=4, factors=factors)
        self._add("max_swizzle_size", cutlass.Int32(1))
        self._add("resident_clusters", cutlass.Int32(1), kind="resident_clusters")
        self._add("stream", runtime.make_fake_stream())
