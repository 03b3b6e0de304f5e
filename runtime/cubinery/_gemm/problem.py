"""From a call's arguments to what a kernel must compute: every check that does not depend on which kernel runs.

Sizes may be symbols (`_launch.sizes`), so they are only compared and computed with.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from functools import lru_cache
from typing import Any

from cubinery._device import allocators, views
from cubinery._device.arrays import Array, dtype_name, item_bytes, number
from cubinery._device.views import View, expect_dtype, expect_shape
from cubinery._gemm import block_scales, shapes
from cubinery._gemm.packed import PackedOperand
from cubinery._launch.binding import WORKSPACE
from cubinery._launch.call import Call
from cubinery._spec import rules
from cubinery._spec.formats import WIDE, format_of, per_unit
from cubinery._spec.operations import Operation, Term
from cubinery._spec.variant import CHOICES, Variant
from cubinery.config import Config
from cubinery.errors import ArgumentError


class Problem:
    """A checked call.

    `views` and `numbers` hold the kernel's arguments by the kernel's names. `requests` are the variants, with open
    tiling, that would serve it: more than one where a dimension of size 1 leaves a layout open.
    """

    def __init__(self, operation: Operation, call: Call) -> None:
        self.operation, self.arrays, self.device = operation, dict(call.arrays), call.device
        self.arrays.update({name: views.transposed(name, call.arrays[name]) for name in operation.transposed})
        self.numbers = {it.name: call.numbers.get(it.name, it.default or 0) for it in operation.scalars}
        self.views: dict[str, View] = {}
        #: The results that the caller did not give.
        self.allocations: dict[str, Array] = {}
        #: What the caller may not have meant.
        self.warnings: list[str] = []
        #: Whether any amount of scratch memory can be had.
        self.allocates_scratch = WORKSPACE not in call.arrays and allocators.serves(call.owning_array)
        self._options = {name: call.values.get(name, default) for name, default in operation.options.items()}
        self.config = Config() if self._options["config"] is None else self._options["config"]
        if not isinstance(self.config, Config):
            raise ArgumentError(f"config is {self.config!r}; it must be a cubinery.Config")

        #: The variant's keys, and the terms of its epilogue.
        self._keys: dict[str, Any] = {"op": operation.name, "function": operation.function}
        self._terms: list[str] = []
        packed = self._options["packing"] and PackedOperand(self._options["packing"], self.arrays)
        self._read_formats()
        for term in operation.terms:
            self._read_options(term)
            self._read_scalar(term, call)
        self._read_operands()
        self._read_invariance()
        self._read_groups()
        self._read_mask(call)
        self._read_weights()
        self._read_results()
        self._fold_leading_dimensions()
        # After the rules, which explain a wrong scale type better than the shape that follows from it.
        self._read_scales()
        if packed:
            packed.add_arguments(self.views, self.numbers)

    @property
    def selected_m(self) -> Any:
        """The rows for which a kernel is chosen."""
        return self.m if self._expected_m is None else min(self.m, self._expected_m)

    @property
    def empty(self) -> bool:
        return 0 in (self.l, self.m, self.n)

    def _choose(self, key: str, value: Any, name: str | None = None) -> Any:
        if value not in CHOICES[key]:
            keys = [{"dtype": it, **self._keys, key: it} for it in CHOICES[key]]
            valid = [it[key] for it in keys if not rules.violation(Variant.create(**it))] or CHOICES[key]
            listed = ", ".join("None" if it == "none" else str(it) for it in valid)
            raise ArgumentError(f"{name or key} is {value!r}; it must be one of {listed}")
        self._keys[key] = value
        return value

    def _unpacked(self, dtype: str) -> str:
        return "e2m1" if dtype == "uint8" and self.operation.scales else dtype

    def _read_formats(self) -> None:
        self._choose("dtype", self._unpacked(self.arrays["a"].dtype), "a's dtype")
        self._choose("b_dtype", self._unpacked(self.arrays["b"].dtype), "b's dtype")
        self._choose("accumulate", self._options.get("accumulate", "exact"))
        if not (names := self.operation.scales):
            return
        stored = [self.arrays[name].dtype for name in names]
        ours, theirs = ("e8m0" if dtype in ("int8", "uint8") else dtype for dtype in stored)
        self._choose("sf_dtype", ours, f"{names[0]}'s dtype")
        expect_dtype(names[1], theirs, ours)
        if (size := self._options["sf_vec_size"]) is not None:
            self._choose("sf_vec_size", size)
        if size == 16 and self._keys["dtype"] == "e2m1" and "uint8" in stored:
            raise ArgumentError(
                "uint8 scales with sf_vec_size 16 could be NVFP4's e4m3 or e8m0; "
                "view them as float8_e4m3fn or float8_e8m0fnu"
            )

    def _read_options(self, term: Term) -> None:
        unset = {"activation": "none", "gate_layout": "concat" if "b_up" in self.arrays else "interleaved"}
        for key in term.keys:
            self._choose(key.name, unset.get(key.name) if self._options[key.name] is None else self._options[key.name])
        if switch := term.switch:
            if (value := self._options[switch.name]) not in switch.values:
                raise ArgumentError(f"{switch.name} is {value!r}; it must be {' or '.join(map(repr, switch.values))}")
            if value == switch.values[1]:
                self._terms.append(term.name)
                if term.reads_out and "out" not in self.arrays:
                    raise ArgumentError(f"{switch.name} adds to out, so out must be given")

    def _read_scalar(self, term: Term, call: Call) -> None:
        if not term.scalar:
            return
        name, integral = term.scalar.name, term.scalar.dtype != "fp32"
        if term.scalar.default is None and name not in call.given:
            return
        self._terms += [term.name] * (term.of_function and not term.implied)
        if array := self.arrays.get(name):
            if math.prod(array.shape) != 1:
                raise ArgumentError(f"{name} has the shape {array.shape}; it must be a number or have one element")
            dtypes = ("int32", "uint32", "int64") if integral else ("fp32",)
            self.views[f"{name}_ptr"] = views.packed(name, array, *dtypes)
        elif integral and not isinstance(self.numbers[name], int):
            raise ArgumentError(f"{name} is {self.numbers[name]!r}; it must be an int or a one-element int32 tensor")
        if term.array and term.array not in self.arrays and (array or self.numbers[name] != term.scalar.default):
            start = " To start a sum, leave add_to_output out." * bool(self._options.get("add_to_output"))
            self.warnings.append(
                f"{name} needs {term.array}, which it multiplies, and has no effect without it.{start}"
            )

    def _read_operands(self) -> None:
        a, b, by_m, by_k, indices = map(self.arrays.get, ("a", "b", "cu_seqlens_m", "cu_seqlens_k", "a_idx"))
        assert a and b
        if row_groups := self.arrays.get("m_indices"):
            if by_m or by_k or indices or "batch_idx_permute" in self.arrays:
                raise ArgumentError("m_indices does not combine with cu_seqlens, a_idx or batch_idx_permute")
            by_m = row_groups
        if by_m and by_k:
            raise ArgumentError("cu_seqlens_m and cu_seqlens_k cannot be given together")
        if indices and not (by_m or by_k):
            raise ArgumentError(
                "a_idx needs cu_seqlens_m or cu_seqlens_k; one group with the offsets [0, total] will do"
            )
        ranks = (len(a.shape), len(b.shape))
        alike = ranks in ((2, 2), (3, 3)) and a.shape[:-2] == b.shape[:-2]
        if by_m:
            valid, wanted = (
                ranks == (2, 3),
                f"with {'m_indices' if row_groups else 'cu_seqlens_m'} they must be (total_m, k) and (l, n, k)",
            )
        elif by_k:
            valid, wanted = ranks == (2, 2), "with cu_seqlens_k they must be (m, total_k) and (n, total_k)"
        elif self.operation.scales:
            valid, wanted = alike, "they must be (m, k) and (n, k), or (l, m, k) and (l, n, k)"
        else:
            valid = alike or (ranks[0] >= 1 and ranks[1] == 2) or ranks == (2, 3)
            wanted = "they must be (..., k) and (n, k), or (l, m, k) and (l, n, k)"
        # A packed operand beside an unpacked one has a rule of its own, which says more than their shapes do.
        any_depth = (by_k and indices) or per_unit(self._keys["dtype"]) != per_unit(self._keys["b_dtype"])
        if not valid or not (any_depth or a.shape[-1] == b.shape[-1]):
            raise ArgumentError(f"a has the shape {a.shape} and b {b.shape}; {wanted}")
        self.k = b.shape[-1] * per_unit(self._keys["b_dtype"])
        self._axis = "m" if by_m else "k" if by_k else None
        self._keys["ragged"] = f"{self._axis or 'none'}{'+gather' * bool(indices)}{'+indices' * bool(row_groups)}"

    def _read_invariance(self) -> None:
        self.batch_invariant = self._options["batch_invariant"]
        if not isinstance(self.batch_invariant, bool):
            raise ArgumentError(f"batch_invariant is {self.batch_invariant!r}; it must be False or True")
        if not self.batch_invariant:
            return
        for holds, cause in (
            (self._axis == "k", "cu_seqlens_k, which sums over the tokens"),
            ("stochastic" in self._terms, "stochastic rounding, whose bits depend on a row's position"),
            ((self.config.split_k or 1) > 1, f"the config's split_k={self.config.split_k}"),
            (self.config.scheduler == "stream_k", "the config's scheduler='stream_k'"),
        ):
            if holds:
                raise ArgumentError(f"batch_invariant does not combine with {cause}")
        self.config = replace(self.config, split_k=1)

    def _read_groups(self) -> None:
        """Also finds `lead`, the output's dimensions before n."""
        a, b, by_m, name = self.arrays["a"], self.arrays["b"], self._axis == "m", f"cu_seqlens_{self._axis}"
        if offsets := self.arrays.get(name):
            expect_shape(name, offsets, (b.shape[0] + 1 if by_m else max(math.prod(offsets.shape), 1),))
            self.views["cu_seqlens"] = views.packed(name, offsets, "int32")
        if row_groups := self.arrays.get("m_indices"):
            expect_shape("m_indices", row_groups, a.shape[:1])
            self.views["m_indices"] = views.packed("m_indices", row_groups, "int32")
        if indices := self.arrays.get("a_idx"):
            expect_shape("a_idx", indices, (math.prod(indices.shape) if by_m else self.k,))
            self.views["a_idx"] = views.packed("a_idx", indices, "int32")
            if indices.shape[0] and not a.shape[0 if by_m else 1]:
                raise ArgumentError(f"a has the shape {a.shape}, so there is nothing for a_idx to pick")
        self._shapes = {name: array.shape for name, array in self.arrays.items()}
        self.lead, self.n = shapes.leading(self._shapes), shapes.columns(self._shapes)
        if self._axis and (total := self.lead[0] if by_m else self.k) > views.MAX_RAGGED_EXTENT:
            raise ArgumentError(f"total_{self._axis} is {total}; it goes up to {views.MAX_RAGGED_EXTENT}")
        #: The number of batches or groups that an argument can tell apart. More leading dimensions count as rows.
        self._batches = b.shape[0] if by_m else self.lead[0] if len(self.lead) == 2 else 1
        if permute := self.arrays.get("batch_idx_permute"):
            expect_shape("batch_idx_permute", permute, (self._batches,))
            order = views.packed("batch_idx_permute", permute, "int32")
            # One batch has one order, and folding may yet cut it into several.
            if self._batches > 1:
                self.views["batch_idx_permute"] = order

    def _read_mask(self, call: Call) -> None:
        self._expected_m, counts = None, self.arrays.get("masked_m")
        if (hint := call.values.get("expected_m")) is not None:
            if type(call.numbers.get("expected_m")) is not int or not counts:
                raise ArgumentError(f"expected_m is {hint!r}; it must be an int, and goes with masked_m")
            self._expected_m = max(call.symbol("expected_m"), 1)
        if not counts:
            return
        if self._axis or len(self.lead) != 2:
            shape = self.arrays["a"].shape
            raise ArgumentError(f"masked_m is for an a of shape (l, m, k), without cu_seqlens; a has the shape {shape}")
        if self.lead[1] > views.MAX_RAGGED_EXTENT:
            raise ArgumentError(f"m is {self.lead[1]}; with masked_m it goes up to {views.MAX_RAGGED_EXTENT}")
        expect_shape("masked_m", counts, (self._batches,))
        self.views["masked_m"], self._keys["ragged"] = views.packed("masked_m", counts, "int32"), "masked"

    def _read_weights(self) -> None:
        b, concat = self.arrays["b"], self._keys.get("gate_layout") == "concat" and self.operation.merges == 2
        self._weights = {"b": View("b", b.shape, b.strides, b.dtype)}
        if up := self.arrays.get("b_up"):
            if not concat:
                raise ArgumentError("b is a pair of gate and up weights, which needs gate_layout='concat'")
            expect_shape("the up weight", up, b.shape)
            expect_dtype("the up weight", up.dtype, b.dtype)
            self._weights["b_up"] = View("b_up", up.shape, up.strides, up.dtype)
        elif self.n % self.operation.merges:
            raise ArgumentError(f"b has {self.n} rows; {self.operation.label} needs as many up rows as gate rows")
        elif self.operation.paired and self.n % 2:
            raise ArgumentError(f"b has {self.n} rows, but {self.operation.label} takes columns in pairs")
        elif concat:
            half = self._weights["b"]._replace(shape=(*b.shape[:-2], self.n // 2, b.shape[-1]))
            self._weights = {"b": half, "b_up": half._replace(offset=self.n // 2 * b.strides[-2] * item_bytes(b.dtype))}
        if "a_scale" in self.arrays or "b_scale" in self.arrays:
            self._keys["b_scale"], scales = block_scales.of_weight(self.arrays, concat)
            self._weights.update(scales)

    def _read_results(self) -> None:
        asked = None if self._options["out_dtype"] is None else self._unpacked(dtype_name(self._options["out_dtype"]))
        given = "out" in self.arrays and self._unpacked(self.arrays["out"].dtype)
        if given and asked and given != asked:
            raise ArgumentError(f"out is {given}, but out_dtype is {asked}; leave out_dtype out")
        default = self.operation.out_dtype(self._keys["dtype"], self.arrays)
        dtype = self._choose("out_dtype", given or asked or default, "the output's dtype")
        if self.n % per_unit(dtype):
            raise ArgumentError(f"b has {self.n} rows, but an {dtype} output holds columns in pairs")
        for name, described in shapes.results(self.operation.forms, self._shapes, dtype).items():
            if name not in self.arrays:
                self.arrays[name] = self.allocations[name] = Array(*described, self.device, 0)
            is_single = any(term.array == name and not term.axes for term in self.operation.terms)
            expect_shape(name, self.arrays[name], described[0], *[(), (1, 1), (1, 1, 1)] * is_single)
        for term in self.operation.terms:
            if term.role == "parts":
                assert term.array and term.partials and self.config.tile
                expect_shape(term.array, self.arrays[term.array], (*self.lead, -(-self.n // self.config.tile[1])))
                self.views[term.partials] = views.packed(term.array, self.arrays[term.array], "fp32")
            elif term.array and term.reduced and (array := self.arrays.get(term.array)):
                if term.nullable:
                    expect_shape(term.array, array, self.lead)
                    self._terms.append(term.name)
                if term.reduces != "sum" and not self.n:
                    raise ArgumentError(f"b has no rows, so there is no {term.reduces} for {term.array}")
                self.views[term.name] = views.packed(term.array, array, "fp32")
        if not self.operation.columns:
            self.arrays["out"] = Array((*self.lead, 0), (0,) * (len(self.lead) + 1), dtype, self.device, 0)

    def _along_lead(self) -> dict[str, View]:
        """The arguments that share the output's leading dimensions, each with one more dimension after those."""
        lead, a, out = self.lead, self.arrays["a"], self.arrays["out"]
        # An `out` of no columns only tells the kernel the number of rows, so any address will do.
        found = {"out": views.broadcast("out" if self.operation.columns else self.operation.results[0], out, out.shape)}
        if not self._axis:
            found["a"] = views.broadcast("a", a, (*lead, a.shape[-1]))
        if "b_scale" in self._keys:
            rows = (1, a.shape[0]) if self._axis else lead
            (self.views if self._axis else found)["a_scale"] = block_scales.of_rows(
                "a_scale", self.arrays, a.shape, rows
            )
        if "out_scale" in self.arrays:
            found["out_scale"] = block_scales.of_rows("out_scale", self.arrays, out.shape, lead)
            self._terms.append("out_scale")
        unbatched = lead[1:] if len(lead) == 2 else lead
        for term in self.operation.terms:
            if not (term.strided and (array := self.arrays.get(name := str(term.array)))):
                continue
            n = shapes.width(self.n, term.columns)
            expect_dtype(name, array.dtype, *[out.dtype if term.dtype == "out" else term.dtype] if term.dtype else WIDE)
            if term.axes == "n":
                expect_shape(name, array, (n,), (self._batches, n))
                view = views.broadcast(name, array, (self._batches, n))
            elif term.axes == "m":
                expect_shape(name, array, lead, unbatched, (1, *lead) if len(lead) == 1 else lead)
                array = array._replace(shape=(*array.shape[-len(lead) :], 1), strides=(*array.strides[-len(lead) :], 0))
                view = views.broadcast(name, array, (*lead, 1))
            else:
                expect_shape(name, array, (*lead, n), (*(unbatched if term.role == "input" else lead), n))
                view = views.broadcast(name, array, (*lead, n))
            if not (term.scalar and self.numbers[term.scalar.name] == 0):
                (self.views if term.axes == "n" else found)[term.name] = view
                self._terms += [term.name] * term.nullable
                self._keys.update({} if term.dtype else {f"{term.name}_dtype": array.dtype})
        return found

    def _fold_leading_dimensions(self) -> None:
        """Leading dimensions become rows, which tile best, unless strides or per-batch arguments need batches."""
        found = self._along_lead()
        rowvecs = {
            it.name: self.views[it.name] for it in self.operation.terms if it.axes == "n" and it.name in self.views
        }
        per_batch = len(self.arrays["b"].shape) == 3 or self._axis == "k" or "batch_idx_permute" in self.views
        per_batch = per_batch or "masked_m" in self.views or any(view.strides[0] for view in rowvecs.values())
        unmerged, refusals = [], []
        # Many rows are never made batches of one row, which would be tens of times slower than a copy.
        splits = range(len(self.lead) + (not self.lead or self.lead[-1] == 1))
        for split in [1] if per_batch and len(self.lead) == 2 else splits:
            folded = {name: part for name, view in found.items() if (part := views.fold(view, split, 1))}
            unmerged += [found[name].source for name in found if name not in folded]
            if len(folded) == len(found):
                try:
                    return self._use_folded(folded, rowvecs)
                except ArgumentError as error:
                    refusals.append(error)
        raise (
            refusals[0]
            if refusals
            else ArgumentError(
                f"the strides of {unmerged[0]} do not let its leading dimensions merge; make it contiguous"
            )
        )

    def _use_folded(self, folded: dict[str, View], rowvecs: dict[str, View]) -> None:
        self.l, self.m = folded["out"].shape[:2]
        self.l = self._batches if self._axis else self.l
        self.views.update(folded)
        for term in self.operation.terms:
            if term.axes == "m" and (view := folded.get(term.name)):
                self.views[term.name] = view._replace(shape=view.shape[:2], strides=view.strides[:2])
        self.views.update({name: view._replace(shape=(self.l, view.shape[1])) for name, view in rowvecs.items()})
        if self._axis:
            self.views["a"] = views.broadcast("a", self.arrays["a"], (1, *self.arrays["a"].shape))
        for name, view in self._weights.items():
            batches = 1 if self._axis == "k" else self.l
            self.views[name] = view._replace(shape=(batches, *view.shape[-2:]), strides=(0, *view.strides)[-3:])
        self.requests = self._requests()

    def _requests(self) -> tuple[Variant, ...]:
        def majors(name: str, letters: str) -> str:
            view = self.views.get(name)
            return views.majors(view, self.arrays[view.source], letters) if view else letters[::-1]

        for view in self.views.values():
            if view.source in self.operation.written:
                views.expect_distinct_elements(view)
        b_majors = "".join(major for major in majors("b", "nk") if major in majors("b_up", "nk"))
        if not b_majors:
            raise ArgumentError("the gate and up weights must be contiguous in the same dimension")
        choices = {"layout": tuple(map("".join, itertools.product(majors("a", "mk"), b_majors, majors("out", "mn"))))}
        for term in self.operation.terms:
            if term.axes == "mn" and term.dtype:
                if "n" not in majors(term.name, "mn"):
                    raise ArgumentError(f"{term.array} must be contiguous in its last dimension")
            elif term.axes == "mn" and term.name in self._terms:
                choices[f"{term.name}_major"] = tuple(majors(term.name, "mn"))
        return _valid_requests((*self._keys.items(), ("epilogue", tuple(self._terms))), tuple(choices.items()))

    def _read_scales(self) -> None:
        for name, rows, dtype in zip(self.operation.scales, (self.m, self.n), ("dtype", "b_dtype"), strict=False):
            scaled = format_of(self._keys[dtype], self._keys["sf_dtype"], self._keys.get("sf_vec_size"))
            shape = scaled.scale_shape(self.l, rows, self.k)
            expect_shape(name, self.arrays[name], shape, shape[1:] if self.l == 1 else shape)
            self.views[name] = views.packed(name, self.arrays[name], self.arrays[name].dtype)


@lru_cache(maxsize=1024)
def _valid_requests(keys: tuple, choices: tuple) -> tuple[Variant, ...]:
    names, values = zip(*choices, strict=True)
    candidates = [Variant.create(**dict((*keys, *zip(names, it, strict=True)))) for it in itertools.product(*values)]
    valid = tuple(variant for variant in candidates if rules.violation(variant) is None)
    if not valid:
        raise ArgumentError(rules.violation(candidates[0]))
    return valid


def describe(operation: Operation, named: dict[str, Any], **how: Any) -> Call:
    """A call with these values, which `Operation.name_arguments` gives."""
    optional = [it.name for it in operation.scalars if it.default is None and it.name not in operation.required]
    scalars = [it.name for it in operation.scalars if it.name in named]
    scalars = [name for name in scalars if named[name] is not None or name not in optional]
    numbers = [name for name in (*scalars, *operation.hints) if number(named.get(name)) is not None]
    given = [name for name in operation.arrays if named.get(name) is not None or name in operation.required]
    given += [name for name in scalars if name not in numbers]
    try:
        return Call(named, given, numbers, operation.written, **how)
    except ArgumentError as error:
        others = [name for name in given if name not in ("a_scale", "b_scale", "b_up_scale")]
        if others == given:
            raise
        arrays = Call(named, others, numbers, operation.written, **how).arrays
        raise ArgumentError(f"{str(error).rstrip('.')}. {block_scales.expected(arrays)}") from None
