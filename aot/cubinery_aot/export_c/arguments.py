"""A signature as a C struct, with the statements that check it and the expression of each plan input.

The rules are those of `cubinery._launch.binding`, so that both give a kernel the same bytes.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from cubinery._device import views
from cubinery._device.arrays import item_bytes
from cubinery._launch.binding import SCRATCH_ALIGNMENT
from cubinery._spec import limits
from cubinery._spec.block_scales import SCALE_BLOCK
from cubinery._spec.formats import per_unit
from cubinery._spec.operations import TERMS
from cubinery._spec.signature import Argument, Signature
from cubinery._spec.user_variant import AnyVariant
from cubinery._spec.variant import Variant
from cubinery.config import Config
from cubinery_aot.export_c.names import distinct, literal

_OWN_FIELDS = ("workspace", "workspace_bytes")
_GEMM_DEFAULTS = {
    **{term.scalar.name: term.scalar.default for term in TERMS.values() if term.scalar},
    "max_swizzle_size": Config.max_swizzle_size,
}
_TYPES = {"fp32": "float", "fp64": "double", "bool": "int"}


class Field(NamedTuple):
    name: str
    #: `None` for a tensor.
    type: str | None
    comment: str
    default: str | None


class Arguments:
    """In its statements `x` is the struct, and `symbol[i]` a symbol's value or -1."""

    def __init__(self, signature: Signature, variant: AnyVariant) -> None:
        self._gemm = variant if isinstance(variant, Variant) else None
        self._symbols = {symbol.name: (number, symbol) for number, symbol in enumerate(signature.symbols)}
        passed = [it for it in signature.arguments if it.kind in ("tensor", "pointer", "scalar")]
        self._fields = dict(zip(passed, distinct((it.name for it in passed), _OWN_FIELDS), strict=True))
        self.symbol_count = max(1, len(self._symbols))
        self.rank = max([1, *(len(it.shape) for it in passed)])
        self.fields = [self._field(argument, name) for argument, name in self._fields.items()]
        self.checks = [line for argument in passed for line in self._check(argument)]
        self.checks += self._gemm_checks() if self._gemm else []
        self.checks += [line for argument in passed if argument.nullable for line in self._absent(argument)]
        #: For each scratch argument, the factors of its size and its alignment.
        self.scratch = [self._factors(it) for it in signature.arguments if it.kind == "scratch"]
        self.scratch_alignment = SCRATCH_ALIGNMENT
        self.workspace_alignment = max([1, *(it.align for it in signature.arguments if it.kind == "scratch")])
        self.inputs: dict[str, str] = {}
        #: Addresses and sizes.
        self.zeroed: list[tuple[str, str]] = []
        self._read_inputs(signature)
        #: For a GEMM, when there is nothing to compute, and then the results that are zero, with their sizes.
        self.nothing_to_do, self.zeroed_results = self._emptiness()

    def _field(self, argument: Argument, name: str) -> Field:
        traits = [argument.dtype or ""]
        if argument.kind == "tensor":
            strides = (
                "1" if stride == 1 else "any" if isinstance(stride, str) else str(stride) for stride in argument.stride
            )
            traits += [f"shape ({', '.join(map(str, argument.shape))})", f"stride ({', '.join(strides)})"]
        traits += [f"aligned to {argument.align}"] * (argument.align > 1) + ["may be null"] * argument.nullable
        if argument.kind != "scalar":
            return Field(name, None if argument.kind == "tensor" else "const void *", literal(", ".join(traits)), None)
        default = _GEMM_DEFAULTS.get(argument.name) if self._gemm else argument.value
        kind = _TYPES.get(str(argument.dtype), f"{argument.dtype}_t")
        number = None if not default else repr(float(default)) if kind in ("float", "double") else str(int(default))
        return Field(name, f"{kind} ", literal(traits[0]), number and f"({kind}){number}")

    def _symbol(self, name: str) -> str:
        return f"symbol[{self._symbols[name][0]}]"

    def _check(self, argument: Argument) -> Iterator[str]:
        name = self._fields[argument]
        if argument.kind == "scalar":
            if argument.divisibility > 1:
                yield _refuse(
                    f"x->{name} % {argument.divisibility}", f"{name} must be a multiple of {argument.divisibility}"
                )
            return
        address = f"x->{name}.data" if argument.kind == "tensor" else f"x->{name}"
        empty = f"is_empty(&x->{name}, {len(argument.shape)})" if argument.kind == "tensor" else "0"
        if not argument.nullable:
            yield _refuse(f"!{address} && !{empty}", f"{name} is null")
        yield _refuse(f"(uintptr_t){address} % {argument.align}", f"{name} must be aligned to {argument.align} bytes")
        given = f"{address} && " if argument.nullable else ""
        for axis, (extent, stride) in enumerate(zip(argument.shape, argument.stride, strict=True)):
            extent_at, stride_at = f"{name}.shape[{axis}]", f"{name}.stride[{axis}]"
            yield _refuse(f"{given}x->{extent_at} < 0", f"{extent_at} is negative")
            yield self._match(given, extent_at, extent)
            yield f"if (x->{extent_at} <= 1 || {empty}) x->{stride_at} = 0;"
            yield "else " + self._match(given, stride_at, stride)
            if self._gemm:
                most = views.MAX_STRIDE // item_bytes(str(argument.dtype))
                outside = f"x->{extent_at} > {views.MAX_EXTENT} || x->{stride_at} < 0 || x->{stride_at} >= {most}"
                yield _refuse(f"{given}({outside})", f"{extent_at} or {stride_at} is out of range")

    def _match(self, given: str, place: str, wanted: int | str) -> str:
        if isinstance(wanted, int):
            return _refuse(f"{given}x->{place} != INT64_C({wanted})", f"{place} must be {wanted}")
        symbol = self._symbols[wanted][1]
        matches = f"matches(&{self._symbol(wanted)}, x->{place}, {symbol.bits}, {symbol.divisibility})"
        multiple = f" multiple of {symbol.divisibility}" if symbol.divisibility > 1 else ""
        return _refuse(f"{given}!{matches}", f"{place} must be an int{symbol.bits}{multiple}, and agree on {wanted}")

    def _gemm_checks(self) -> list[str]:
        v, checks = self._gemm, []
        assert v
        names = set(self._fields.values())
        if "max_swizzle_size" in names:
            checks.append(_refuse("x->max_swizzle_size < 1", "max_swizzle_size must be at least 1"))
        for name, columns in (("out_cols", v.operation.columns / per_unit(v.out_dtype)), ("pairs", 0.5)):
            if name in self._symbols and "n" in self._symbols:
                n, own = self._symbol("n"), self._symbol(name)
                rule = {0: f"{name} must be 0", 2: f"{name} must be twice n"}.get(int(columns), "")
                rule = f"n must be {'twice' if columns == 0.5 else 'four times'} {name}" if 0 < columns < 1 else rule
                checks.append(_refuse(f"{n} >= 0 && {int(4 * columns)} * {n} != 4 * {own}", rule))
        if v.operation.paired and "n" in self._symbols:
            checks.append(_refuse(f"{self._symbol('n')} > 0 && {self._symbol('n')} % 2", "n must be even"))
        if v.grouped:
            axis = v.ragged_axis or "m"
            checks.append(_refuse(f"{self._symbol(axis)} > {views.MAX_RAGGED_EXTENT}", f"{axis} goes up to 2**30"))
        checks += self._block_scale_checks(v)
        if v.gathers:
            picked = self._symbol("a_rows" if v.ragged_axis == "m" else "a_cols")
            checks.append(_refuse(f"!{picked} && {self._symbol(v.ragged[0])}", "a has nothing for a_idx to pick"))
        written = ("out", *(term.name for term in v.terms if term.array and not term.reduced and term.role != "input"))
        for name in (name for argument, name in self._fields.items() if argument.name in written):
            checks.append(_refuse(f"x->{name}.data && overlaps(&x->{name})", f"the strides of {name} overlap"))
        if "b_up" in names and not limits.takes_weight_pair(v):
            follows = f"(const char *)x->b.data + x->b.shape[1] * x->b.stride[1] * {item_bytes(v.b_dtype)}"
            checks.append(
                _refuse(f"x->b.shape[1] > 1 && x->b_up.data != {follows}", "b_up must follow b in one tensor")
            )
        if least := -(-limits.least_depth(v) // per_unit(v.dtype)):
            checks.append(_refuse(f"{self._symbol('k')} < {least}", f"k must be at least {least}"))
        # An empty operand is never read, but a descriptor needs a real address.
        real = "x->out.data" if v.operation.columns else "x->workspace"
        operands = sorted(names.intersection(("a", "b", "b_up")))
        return [*sorted(checks), *(f"if (is_empty(&x->{it}, 3)) x->{it}.data = {real};" for it in operands)]

    def _block_scale_checks(self, v: Variant) -> Iterator[str]:
        def blocks(extent: str) -> str:
            return f"({extent} + {SCALE_BLOCK - 1}) / {SCALE_BLOCK}"

        if v.has("out_scale"):
            wrong = f"x->out_scale.shape[2] != {blocks('x->out.shape[2]')}"
            yield _refuse(wrong, "out_scale needs a column for every 128 of out")
        if v.b_scale:
            rows = "x->b.shape[1]"
            yield _refuse(
                f"x->a_scale.shape[2] != {blocks('x->a.shape[2]')}", "the scales need a column for every 128 of k"
            )
            # Both halves of a concatenated gate can be given the one array that has the scales of both.
            extents = [rows, *[f"2 * {rows}"] * v.halves_b]
            counts = list(map(blocks, extents)) + extents * (v.b_scale == "1x128")
            if v.b_scale == "128x128" and len(counts) == 2:
                counts[1] = f"({rows} % {SCALE_BLOCK} ? -1 : {counts[1]})"
            wrong = " && ".join(f"x->b_scale.shape[1] != {count}" for count in counts)
            yield _refuse(wrong, f"b_scale does not have the rows of {v.b_scale} blocks of b")

    def _absent(self, argument: Argument) -> Iterator[str]:
        name = self._fields[argument]
        for axis, extent in enumerate(argument.shape):
            value = extent if isinstance(extent, int) else f"{self._symbol(extent)} < 0 ? 1 : {self._symbol(extent)}"
            yield f"if (!x->{name}.data) {{ x->{name}.shape[{axis}] = {value}; x->{name}.stride[{axis}] = 0; }}"

    def _factors(self, argument: Argument) -> str:
        counts = (
            f"(uint64_t)(({self._symbol(name)} + {divisor - 1}) / {divisor})" for name, divisor in argument.factors
        )
        return " * ".join([f"UINT64_C({argument.unit})", *counts])

    def _read_inputs(self, signature: Signature) -> None:
        scratch = [it for it in signature.arguments if it.kind == "scratch"]
        for argument in signature.arguments:
            name, field = argument.name, f"x->{self._fields.get(argument)}"
            if argument.kind == "tensor":
                self.inputs[f"{name}.ptr"] = f"(uintptr_t){field}.data"
                for part, axis in ((part, axis) for part in ("shape", "stride") for axis in range(len(argument.shape))):
                    self.inputs[f"{name}.{part}.{axis}"] = f"{field}.{part}[{axis}]"
            elif argument.kind == "scratch":
                self.inputs[name] = f"((uintptr_t)x->workspace + scratch.offset[{scratch.index(argument)}])"
            elif argument.kind == "resident_clusters":
                self.inputs[name] = "kernel->resident_clusters"
            elif argument in self._fields:
                cast = "(uintptr_t)" if argument.kind == "pointer" else "!!" if argument.dtype == "bool" else ""
                self.inputs[name] = cast + field
            if argument.zeroed:
                size = f"scratch.size[{scratch.index(argument)}]" if argument.kind == "scratch" else "4"
                self.zeroed.append((self.inputs[name], size))

    def _emptiness(self) -> tuple[str | None, dict[str, str]]:
        if not self._gemm:
            return None, {}
        rows = "4 * (size_t)(x->out.shape[0] * x->out.shape[1])"
        sizes = {it.name: rows if it.axes else "4" for it in self._gemm.terms if it.reduced}
        results = {name: sizes[argument.name] for argument, name in self._fields.items() if argument.name in sizes}
        empty = "is_empty(&x->out, 3)" if self._gemm.operation.columns else "is_empty(&x->out, 2) || !x->b.shape[1]"
        return f"{empty} || !{self._symbol('l')}", results


def _refuse(condition: str, message: str) -> str:
    return f"if ({condition}) return {literal(message)};"
