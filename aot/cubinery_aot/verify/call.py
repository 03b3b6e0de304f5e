"""Turns a case's dense data into the arguments of a public call."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch

import cubinery
from cubinery._spec import limits
from cubinery._spec.block_scales import blocks
from cubinery._spec.variant import Variant
from cubinery.torch import pack_scales
from cubinery_aot.verify import block_scales, formats
from cubinery_aot.verify.buffers import GUARD, POISON, Buffer
from cubinery_aot.verify.cases import Case
from cubinery_aot.verify.data import Data


class Call:
    """The operation, called with `args` and `options`, fills `outputs`."""

    def __init__(self, variant: Variant, case: Case, data: Data) -> None:
        self.variant, self.case, self.data, self.device = variant, case, data, data.a.device
        self.options: dict[str, Any] = {}
        self.outputs: dict[str, Buffer] = {}
        self.batched = bool(case.groups or case.l)
        self.l = len(data.a)
        if variant.masked:
            # Values outside 0..m are clamped.
            self.options["masked_m"] = self._integers([case.m + 1000, case.m // 2, -3, case.m - 1][: self.l])
        self.args = [self._a(), self._packed() if variant.packed else self._b()]
        if variant.b_scale:
            self._block_scales()
        if variant.block_scaled:
            self.args += [self._scales(data.sfa, case.m), self._scales(data.sfb, case.n)]
        self._terms()
        self._outputs()
        self._options()

    def run(self, library: Any, **options: Any) -> None:
        v = self.variant
        method = library[v.function.name] if v.function else getattr(library, v.op)
        method(*self.args, **{**self.options, **options})

    def rows(self, dense: torch.Tensor, fill: float = math.nan) -> torch.Tensor:
        """Cut `(l, M, ...)` down to the rows that the call has. Rows past the last group hold `fill`."""
        if self.variant.ragged_axis == "m":
            return self._joined(dense, fill)
        if self.variant.masked:
            hidden = self.hidden_rows.view(self.l, self.case.m, *[1] * (dense.dim() - 2))
            return dense[:, : self.case.m].masked_fill(hidden, fill)
        return dense[:, : self.case.m] if self.batched else dense[0, : self.case.m]

    @property
    def hidden_rows(self) -> torch.Tensor:
        """`(l, m)`: those beyond `masked_m`."""
        return torch.arange(self.case.m, device=self.device) >= self.options["masked_m"][:, None]

    def columns(self, dense: torch.Tensor, share: float = 1) -> torch.Tensor:
        """Cut the last dimension down to `share` times the call's n. Gate and up columns get the call's order."""
        cut, has_both = dense[..., : int(self.case.n * share)], share == max(1, self.variant.operation.columns)
        is_concat = has_both and self.variant.gate_layout == "concat"
        return torch.cat((cut[..., 0::2], cut[..., 1::2]), -1) if is_concat else cut

    def matrix(self, dense: torch.Tensor, share: float = 1) -> torch.Tensor:
        return self.rows(self.columns(dense, share))

    def _joined(self, dense: torch.Tensor, fill: float) -> torch.Tensor:
        parts = [dense[group, :size] for group, size in enumerate(self.case.groups)]
        return torch.cat((*parts, dense.new_full((self.case.tail, *dense.shape[2:]), fill)))

    def _input(self, values: torch.Tensor, dtype: str, transposed: bool = False) -> torch.Tensor:
        buffer = Buffer(values.shape, dtype, self.device, surround=POISON, transposed=transposed, tight=self.case.tight)
        return buffer.write(values)

    def _integers(self, values: Any) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def _a(self) -> torch.Tensor:
        variant, data = self.variant, self.data
        if data.source is not None:
            self.options["a_idx"] = self._joined(data.picks, 0).int()
            values = data.source if variant.ragged_axis == "m" else data.source.T[: self.case.m]
        elif variant.ragged_axis == "k":
            values = self._joined(data.a.mT, math.nan).T[: self.case.m]
        else:
            values = self.rows(data.a)
        return self._input(values, variant.dtype, variant.layout[0] == "m")

    def _packed(self) -> Any:
        case, weight, batched = self.case, self.data.weight, self.batched and not self.case.broadcast
        assert weight
        if self.variant.gate_layout == "concat" and case.scalars == "tensors":
            return tuple(weight.pack(slice(half, case.n, 2), batched) for half in (0, 1))
        return weight.pack(self.columns(torch.arange(case.n, device=self.device)), batched)

    def _b(self) -> torch.Tensor | tuple[torch.Tensor, ...]:
        variant, values = self.variant, self.columns(self.data.b.mT)
        if variant.ragged_axis == "k":
            values = self._joined(values, math.nan)
        elif self.case.broadcast or not self.batched:
            values = values[0]
        transposed = variant.layout[1] == "n"
        # In one n-major tensor, the up half may start at an address that is not aligned.
        unaligned = transposed and self.case.n % 16
        pairs = variant.halves_b and limits.takes_weight_pair(variant)
        if pairs and (unaligned or block_scales.is_pair(variant, self.case)):
            return tuple(self._input(half.mT, variant.b_dtype, transposed) for half in values.chunk(2, -1))
        return self._input(values.mT, variant.b_dtype, transposed)

    def _block_scales(self) -> None:
        """Cases with tight strides have them contiguous in k."""
        case, data, step = self.case, self.data, block_scales.weight_rows(self.variant, self.case)
        assert data.sfa is not None and data.sfb is not None
        of_a = self.rows(data.sfa) if data.source_scales is None else data.source_scales
        of_b = self.columns(data.sfb.mT).mT[slice(None) if self.batched and not case.broadcast else 0]
        halves = of_b.chunk(2 if isinstance(self.args[1], tuple) else 1, -2)
        stored = tuple(self._input(half[..., ::step, :], "fp32", case.permute) for half in halves)
        self.options["a_scale"] = self._input(of_a, "fp32", not case.tight)
        self.options["b_scale"] = stored if len(stored) == 2 else stored[0]

    def _scales(self, dense: torch.Tensor, rows: int) -> torch.Tensor:
        if self.variant.sf_dtype == "e8m0":
            codes, dtype = (dense.view(torch.int32) >> 23).to(torch.uint8), torch.float8_e8m0fnu
        else:
            codes, dtype = formats.encode(dense, "e4m3").view(torch.uint8), torch.float8_e4m3fn
        blocks = codes.shape[2]
        # The padding alternates between NaN and the scale of the largest magnitude.
        padded = codes.new_full((self.l, math.ceil(rows / 128) * 128, math.ceil(blocks / 4) * 4), POISON)
        padded[:, 1::2] = POISON - 1
        if self.variant.provider == "cudnn":
            padded.zero_()  # Its kernel needs finite padding.
        padded[:, :rows, :blocks] = codes[:, :rows]
        return pack_scales(padded).view(dtype)

    def _terms(self) -> None:
        variant, case = self.variant, self.case
        for term in variant.terms:
            name = term.name
            dense = self.data.inputs.get(term.keyword) if term.of_function else self.data.terms.get(name)
            if not term.array or dense is None:
                continue
            if term.axes == "mn":
                values = self.matrix(dense, term.columns)
            else:
                values = self.columns(dense[:, 0], term.columns) if term.axes == "n" else self.rows(dense[..., 0])
                if values.dim() == 2 and (case.broadcast or not self.batched):
                    values = values[0]
            self.options[term.array] = self._input(values, variant.dtype_of(name), variant.major_of(name) == "m")

    def _outputs(self) -> None:
        variant, case = self.variant, self.case
        rows = self.rows(self.data.a[..., :0]).shape[:-1]

        def add(name: str, shape: tuple[int, ...], dtype: str, major: str | None) -> Buffer:
            buffer = Buffer(shape, dtype, self.device, surround=GUARD, transposed=major == "m", tight=case.tight)
            self.outputs[name], self.options[name] = buffer, buffer.tensor
            return buffer

        if share := variant.operation.columns:
            out = add("out", (*rows, int(case.n * share)), variant.out_dtype, variant.layout[2])
        for term in variant.terms:
            name = str(term.array)
            if term.reads_out:
                out.write(self.matrix(self.data.terms[term.name]))
            elif term.role == "input" or not (term.implied or term.name in case.present(variant)):
                continue
            elif term.role == "scales":
                add(name, (*rows, blocks(out.tensor.shape[-1])), "fp32", "n" if case.tight else "m")
            elif term.axes == "mn":
                add(name, (*rows, int(case.n * term.columns)), variant.dtype_of(term.name), variant.major_of(term.name))
            elif term.axes:
                self.options[name] = add(name, (math.prod(rows),), "fp32", None).tensor.view(rows)
            elif term.role == "result":
                # A finite value, because a maximum that was not reset would drop a NaN unseen.
                add(name, (1,), "fp32", None).tensor.fill_(3e38)

    def _options(self) -> None:
        variant, case, options = self.variant, self.case, self.options
        for term in variant.terms:
            if (
                term.scalar
                and (term.of_function or case.scalars != "absent")
                and (not term.array or term.array in options)
            ):
                value = (self.data.inputs if term.of_function else self.data.scalars)[term.scalar.name]
                if case.scalars == "tensors":
                    integral = isinstance(value, int)
                    signed = value - 2**32 * (value >= 2**31)
                    value = self._integers([signed]) if integral else torch.full((1,), value, device=self.device)
                options[term.scalar.name] = value
        if variant.indexed:
            indices = [group for group, size in enumerate(case.groups) for _ in range(size)]
            options["m_indices"] = self._integers([*indices, *[-1] * case.tail])
        elif variant.ragged_axis:
            options[f"cu_seqlens_{variant.ragged_axis}"] = self._integers([0, *itertools.accumulate(case.groups)])
        if case.permute:
            options["batch_idx_permute"] = self._integers([*range(1, self.l, 2), *range(0, self.l, 2)])
        if case.max_swizzle_size:
            options["config"] = cubinery.Config(max_swizzle_size=case.max_swizzle_size)
        options.update(variant.options())
