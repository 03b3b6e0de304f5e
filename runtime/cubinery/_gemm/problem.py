"""From a call's arguments to what a kernel must compute: every check that does not depend on which kernel runs."""

from __future__ import annotations

import itertools
import math
from functools import lru_cache
from typing import Any

from cubinery._device import views
from cubinery._device.arrays import Array, common_device, dtype_name, item_bytes, row_major
from cubinery._device.views import View, expect_dtype, expect_shape
from cubinery._spec import rules
from cubinery._spec.variant import CHOICES, VECTORS, WIDE, Variant, default_out_dtype
from cubinery.config import Config
from cubinery.errors import ArgumentError

SCALARS = ("alpha", "beta", "sr_seed")


class Problem:
    """A checked call.

    `views` and `numbers` hold the kernel's arguments by the kernel's names. `requests` are the variants, with open
    tiling, that would serve it: more than one where a dimension of size 1 leaves a layout open.
    """

    def __init__(self, op: str, arrays: dict[str, Array], numbers: dict[str, Any], options: dict[str, Any]) -> None:
        self.op, self.arrays, self.options = op, dict(arrays), options
        self.views: dict[str, View] = {}
        #: The results that the caller did not give.
        self.allocations: dict[str, Array] = {}
        self.device = common_device(arrays)
        self.config = Config() if options["config"] is None else options["config"]
        if not isinstance(self.config, Config):
            raise ArgumentError(f"config is {self.config!r}; it must be a cubinery.Config")

        self._keys: dict[str, Any] = {}
        self._read_options()
        self._read_scalars(numbers)
        self._read_operands()
        self._read_results()
        self._fold_leading_dimensions()
        if op == "gemm_amax":
            self._read_scales()
        self.requests = self._requests()

    @property
    def empty(self) -> bool:
        return 0 in (self.l, self.m, self.n)

    def _choose(self, key: str, value: Any, name: str | None = None) -> Any:
        if value not in CHOICES[key]:
            raise ArgumentError(f"{name or key} is {value!r}; it must be one of {', '.join(map(str, CHOICES[key]))}")
        self._keys[key] = value
        return value

    def _read_options(self) -> None:
        options = self.options
        for key in ("accumulate", "activation", "gate_layout"):
            if key in options:
                self._choose(key, "none" if key == "activation" and options[key] is None else options[key])
        if (rounding := options.get("rounding", "nearest")) not in ("nearest", "stochastic"):
            raise ArgumentError(f"rounding is {rounding!r}; it must be 'nearest' or 'stochastic'")
        if (adds := options.get("add_to_output", False)) not in (True, False):
            raise ArgumentError(f"add_to_output is {adds!r}; it must be True or False")
        if adds and "out" not in self.arrays:
            raise ArgumentError("add_to_output adds to out, so out must be given")
        self._terms = ["stochastic"] * (rounding == "stochastic") + ["add_to_output"] * bool(adds)

    def _read_scalars(self, numbers: dict[str, Any]) -> None:
        self.numbers = numbers
        if not isinstance(seed := numbers.get("sr_seed", 0), int):
            raise ArgumentError(f"sr_seed is {seed!r}; it must be an int or a one-element int32 tensor")
        for name in SCALARS:
            if array := self.arrays.get(name):
                if math.prod(array.shape) != 1:
                    raise ArgumentError(f"{name} has the shape {array.shape}; it must be a number or have one element")
                dtypes = ("int32", "uint32", "int64") if name == "sr_seed" else ("fp32",)
                self.views[f"{name}_ptr"] = views.packed(name, array, *dtypes)

    def _operand(self, name: str) -> Array:
        array = self.arrays[name]
        if array.dtype == "uint8" and self.op == "gemm_amax":
            array = self.arrays[name] = array._replace(dtype="e2m1")
        return array

    def _read_operands(self) -> None:
        """Finds n, k and `lead`: the output's dimensions before n."""
        a, b = self._operand("a"), self._operand("b")
        self._choose("dtype", a.dtype, "a's dtype")
        self._choose("b_dtype", b.dtype, "b's dtype")
        by_m, by_k, indices = (self.arrays.get(name) for name in ("cu_seqlens_m", "cu_seqlens_k", "a_idx"))
        if by_m and by_k:
            raise ArgumentError("cu_seqlens_m and cu_seqlens_k cannot be given together")
        if indices and not (by_m or by_k):
            raise ArgumentError(
                "a_idx needs cu_seqlens_m or cu_seqlens_k; one group with the offsets [0, total] will do"
            )
        ranks = (len(a.shape), len(b.shape))
        if by_m:
            valid, wanted = ranks == (2, 3), "with cu_seqlens_m they must be (total_m, k) and (l, n, k)"
        elif by_k:
            valid, wanted = ranks == (2, 2), "with cu_seqlens_k they must be (m, total_k) and (n, total_k)"
        elif self.op == "gemm_amax":
            valid = ranks in ((2, 2), (3, 3)) and a.shape[:-2] == b.shape[:-2]
            wanted = "they must be (m, k) and (n, k), or (l, m, k) and (l, n, k)"
        else:
            valid = (
                (ranks[0] >= 1 and ranks[1] == 2) or ranks == (2, 3) or (ranks == (3, 3) and a.shape[0] == b.shape[0])
            )
            wanted = "they must be (..., k) and (n, k), or (l, m, k) and (l, n, k)"
        # A packed operand beside an unpacked one has a rule of its own, which says more than their shapes do.
        any_depth = (by_k and indices) or (a.dtype == "e2m1") != (b.dtype == "e2m1")
        if not valid or not (any_depth or a.shape[-1] == b.shape[-1]):
            raise ArgumentError(f"a has the shape {a.shape} and b {b.shape}; {wanted}")

        self.k = b.shape[-1]
        self.lead = (b.shape[0], a.shape[0]) if ranks == (2, 3) else a.shape[:-1]
        self._axis = "m" if by_m else "k" if by_k else None
        self._keys["ragged"] = f"{self._axis or 'none'}{'+gather' * bool(indices)}"
        #: The number of batches or groups that an argument can tell apart. More leading dimensions count as rows.
        self._batches = self.lead[0] if len(self.lead) == 2 else 1
        if offsets := by_m or by_k:
            name = f"cu_seqlens_{self._axis}"
            self._batches = b.shape[0] if by_m else max(math.prod(offsets.shape) - 1, 0)
            expect_shape(name, offsets, (self._batches + 1,))
            self.views["cu_seqlens"] = views.packed(name, offsets, "int32")
            total = math.prod(indices.shape) if indices else a.shape[0]
            self.lead = (total,) if by_m else (self._batches, a.shape[0])
            if (extent := total if by_m else self.k) > views.MAX_RAGGED_EXTENT:
                raise ArgumentError(f"total_{self._axis} is {extent}; it goes up to {views.MAX_RAGGED_EXTENT}")
        if indices:
            expect_shape("a_idx", indices, self.lead if by_m else (self.k,))
            self.views["a_idx"] = views.packed("a_idx", indices, "int32")
            if indices.shape[0] and not a.shape[0 if by_m else 1]:
                raise ArgumentError(f"a has the shape {a.shape}, so there is nothing for a_idx to pick")
        if permute := self.arrays.get("batch_idx_permute"):
            expect_shape("batch_idx_permute", permute, (self._batches,))
            order = views.packed("batch_idx_permute", permute, "int32")
            # One batch has one order, and folding may yet cut it into several.
            if self._batches > 1:
                self.views["batch_idx_permute"] = order
        self._read_weights(b)

    def _read_weights(self, b: Array) -> None:
        self.n = b.shape[-2]
        self._weights = {"b": View("b", b.shape, b.strides, b.dtype)}
        concat = self._keys.get("gate_layout") == "concat"
        if up := self.arrays.get("b_up"):
            if not concat:
                raise ArgumentError("b is a pair of gate and up weights, which needs gate_layout='concat'")
            expect_shape("the up weight", up, b.shape)
            expect_dtype("the up weight", up.dtype, b.dtype)
            self._weights["b_up"] = View("b_up", up.shape, up.strides, up.dtype)
            self.n *= 2
        elif self.op == "gemm_gated" and self.n % 2:
            raise ArgumentError(f"b has {self.n} rows; gemm_gated needs as many up rows as gate rows")
        elif concat:
            half = self._weights["b"]._replace(shape=(*b.shape[:-2], self.n // 2, self.k))
            self._weights = {"b": half, "b_up": half._replace(offset=self.n // 2 * b.strides[-2] * item_bytes(b.dtype))}

    def _result(self, name: str, shape: tuple[int, ...], dtype: str, padded: bool = False) -> Array:
        if name not in self.arrays:
            strides = row_major((*shape[:-1], views.padded(shape[-1], item_bytes(dtype))) if padded else shape)
            self.arrays[name] = self.allocations[name] = Array(shape, strides, dtype, self.device, 0)
        return self.arrays[name]

    def _read_results(self) -> None:
        asked = None if self.options["out_dtype"] is None else dtype_name(self.options["out_dtype"])
        asked = "e2m1" if asked == "uint8" and self.op == "gemm_amax" else asked
        given = "out" in self.arrays and self._operand("out").dtype
        if given and asked and given != asked:
            raise ArgumentError(f"out is {given}, but out_dtype is {asked}; leave out_dtype out")
        default = default_out_dtype(self.op, self._keys["dtype"])
        dtype = self._choose("out_dtype", given or asked or default, "the output's dtype")
        if dtype == "e2m1" and self.n % 2:
            raise ArgumentError(f"b has {self.n} rows, but an e2m1 output holds columns in pairs")
        shape = (*self.lead, self.n // 2 if self.op == "gemm_gated" or dtype == "e2m1" else self.n)
        expect_shape("out", self._result("out", shape, dtype, padded=True), shape)
        if partials := self.arrays.get("partials"):
            assert self.config.tile
            expect_shape("colvec_reduce", partials, (*self.lead, -(-self.n // self.config.tile[1])))
            self.views["partials"] = views.packed("partials", partials, "fp32")
        elif self.op == "gemm_sq_reduce":
            expect_shape("sum_sq_out", self._result("sum_sq_out", self.lead, "fp32"), self.lead)
            self.views["sum_sq"] = views.packed("sum_sq_out", self.arrays["sum_sq_out"], "fp32")
        if self.op == "gemm_amax":
            expect_shape("amax_out", self._result("amax_out", (1,), "fp32"), (1,), (), (1, 1), (1, 1, 1))
            self.views["amax"] = views.packed("amax_out", self.arrays["amax_out"], "fp32")

    def _along_lead(self) -> dict[str, View]:
        """The arguments that share the output's leading dimensions, each with one more dimension after those."""
        lead, n, out = self.lead, self.n, self.arrays["out"]
        found = {"out": views.broadcast("out", out, out.shape)}
        if not self._axis:
            found["a"] = views.broadcast("a", self.arrays["a"], (*lead, self.k))
        unbatched = lead[1:] if len(lead) == 2 else lead
        for term, name in (("c", "c"), ("preact", "preact_out"), *zip(VECTORS, VECTORS, strict=True)):
            if not (array := self.arrays.get(name)):
                continue
            expect_dtype(name, array.dtype, *WIDE)
            if term.startswith("rowvec"):
                expect_shape(name, array, (n,), (self._batches, n))
                view = views.broadcast(name, array, (self._batches, n))
            elif term.startswith("colvec"):
                expect_shape(name, array, lead, unbatched, (1, *lead) if len(lead) == 1 else lead)
                array = array._replace(shape=(*array.shape[-len(lead) :], 1), strides=(*array.strides[-len(lead) :], 0))
                view = views.broadcast(name, array, (*lead, 1))
            else:
                expect_shape(name, array, (*lead, n), (*(unbatched if term == "c" else lead), n))
                view = views.broadcast(name, array, (*lead, n))
            if term == "c" and self.numbers.get("beta") == 0:
                continue
            (self.views if term.startswith("rowvec") else found)[term] = view
            self._terms.append(term)
            self._keys[f"{term}_dtype"] = array.dtype
        return found

    def _fold_leading_dimensions(self) -> None:
        """Leading dimensions become rows, which tile best, unless strides or per-batch arguments need batches."""
        found = self._along_lead()
        rowvecs = {name: view for name, view in self.views.items() if name.startswith("rowvec")}
        per_batch = len(self.arrays["b"].shape) == 3 or self._axis == "k" or "batch_idx_permute" in self.views
        per_batch = per_batch or any(view.strides[0] for view in rowvecs.values())
        for split in [1] if per_batch and len(self.lead) == 2 else range(max(len(self.lead), 1)):
            folded = {name: part for name, view in found.items() if (part := views.fold(view, split, 1))}
            if len(folded) == len(found):
                break
        else:
            name = next(found[name].source for name in found if name not in folded)
            raise ArgumentError(f"the strides of {name} do not let its leading dimensions merge; make it contiguous")
        self.l, self.m = folded["out"].shape[:2]
        self.l = self._batches if self._axis else self.l
        for name, view in folded.items():
            self.views[name] = view._replace(shape=view.shape[:2], strides=view.strides[:2]) if "vec" in name else view
        for name, view in rowvecs.items():
            self.views[name] = view._replace(shape=(self.l, self.n))
        if self._axis:
            self.views["a"] = views.broadcast("a", self.arrays["a"], (1, *self.arrays["a"].shape))
        for name, view in self._weights.items():
            batches = 1 if self._axis == "k" else self.l
            self.views[name] = view._replace(shape=(batches, *view.shape[-2:]), strides=(0, *view.strides)[-3:])

    def _read_scales(self) -> None:
        sfa, sfb = (
            "e8m0" if (dtype := self.arrays[name].dtype) in ("int8", "uint8") else dtype for name in ("sfa", "sfb")
        )
        self._choose("sf_dtype", sfa, "sfa's dtype")
        expect_dtype("sfb", sfb, sfa)
        size = self.options["sf_vec_size"]
        size = self._choose("sf_vec_size", (16 if sfa == "e4m3" else 32) if size is None else size)
        if size == 16 and self._keys["dtype"] == "e2m1" and "uint8" in (self.arrays[it].dtype for it in ("sfa", "sfb")):
            raise ArgumentError(
                "uint8 scales with sf_vec_size 16 could be NVFP4's e4m3 or e8m0; "
                "view them as float8_e4m3fn or float8_e8m0fnu"
            )
        self.k *= 2 if self._keys["dtype"] == "e2m1" else 1

    def _check_scale_shapes(self) -> None:
        for name, rows in (("sfa", self.m), ("sfb", self.n)):
            shape = (self.l, -(-rows // 128), -(-self.k // (4 * self._keys["sf_vec_size"])), 32, 4, 4)
            expect_shape(name, self.arrays[name], shape, shape[1:] if self.l == 1 else shape)
            self.views[name] = views.packed(name, self.arrays[name], self.arrays[name].dtype)

    def _requests(self) -> tuple[Variant, ...]:
        def majors(name: str, letters: str) -> str:
            view = self.views.get(name)
            return views.majors(view, self.arrays[view.source], letters) if view else letters[::-1]

        for name in ("out", "preact"):
            if name in self.views:
                views.expect_distinct_elements(self.views[name])
        b_majors = "".join(major for major in majors("b", "nk") if major in majors("b_up", "nk"))
        if not b_majors:
            raise ArgumentError("the gate and up weights must be contiguous in the same dimension")
        layouts = tuple(map("".join, itertools.product(majors("a", "mk"), b_majors, majors("out", "mn"))))
        others = tuple(majors(name, "mn") if name in self.views else "n" for name in ("c", "preact"))
        keys = (("op", self.op), ("epilogue", tuple(self._terms)), *self._keys.items())
        requests = _valid_requests(keys, layouts, others)
        if self.op == "gemm_amax":
            # After the rules, which explain a wrong scale type better than the shape that follows from it.
            self._check_scale_shapes()
        return requests


@lru_cache(maxsize=1024)
def _valid_requests(keys: tuple, layouts: tuple[str, ...], others: tuple[str, ...]) -> tuple[Variant, ...]:
    candidates = [
        Variant.create(**dict(keys), layout=layout, c_major=c_major, preact_major=preact_major)
        for layout, c_major, preact_major in itertools.product(layouts, *others)
    ]
    valid = tuple(variant for variant in candidates if rules.violation(variant) is None)
    if not valid:
        raise ArgumentError(rules.violation(candidates[0]))
    return valid
