"""The contests of the `block_fp8` suite. DeepGEMM joins them where it is installed."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from cubinery._spec.block_scales import SCALE_BLOCK, blocks
from cubinery._spec.operations import INDEXED_ROWS
from cubinery.compat.deep_gemm.utils import align, get_mn_major_tma_aligned_tensor
from cubinery.torch._gates import Gate
from cubinery.torch._gradients import Settings
from cubinery.torch._moe.layer import expand
from cubinery.torch._moe.routing import Routing
from cubinery.torch._weights import Weight, project
from cubinery_aot.bench import peers
from cubinery_aot.bench.contests import Contest, Contests
from cubinery_aot.bench.suites import Problem
from cubinery_aot.verify.block_scales import expanded

#: Each token of an expert layer goes to so many experts.
_TOP_K = 8
#: Two roundings to e4m3, of 3 bits each.
_QUANTIZED_TOLERANCE = 2**-4


def _numbers(values: Tensor, scales: Tensor) -> Tensor:
    return values.float() * expanded(expanded(scales, values.shape[-1]), values.shape[-2], -2)


def _deep_gemm(call: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    """`call` takes the module, and then an input set."""
    if not find_spec("deep_gemm"):
        return {}
    module = import_module("deep_gemm")
    return {"DeepGEMM": lambda *inputs: call(module, *inputs)}


class BlockFp8Contests(Contests):
    """A's scales are laid out as both peers need them, so that neither has a launch to transpose them."""

    def block_fp8(self, p: Problem) -> Contest:
        def theirs(deep_gemm: Any, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> Tensor:
            deep_gemm.fp8_gemm_nt((a, a_scale), (b, b_scale), out := self._out(p.m, p.n), compiled_dims="nk")
            return out

        def scaled_mm(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> Tensor:
            return torch._scaled_mm(a, b.T, a_scale, b_scale.T, out_dtype=torch.bfloat16)

        torch_takes = self.device.type == "cuda" and p.m % 4 == p.n % SCALE_BLOCK == blocks(p.k) % 4 == 0
        return Contest(
            make=lambda: (*self._tokens(p.m, p.k), *self._weight(p.n, p.k)),
            op="gemm",
            arguments=lambda a, a_scale, b, b_scale: ((a, b), {"a_scale": a_scale, "b_scale": b_scale}),
            peers={**_deep_gemm(theirs), **({"_scaled_mm": scaled_mm} if torch_takes else {})},
            expected=lambda *inputs: _numbers(*inputs[:2]) @ _numbers(*inputs[2:]).T,
            bytes=(p.m + p.n) * p.k + 2 * p.m * p.n,
        )

    def fp8_contiguous(self, p: Problem) -> Contest:
        """Our groups follow each other. DeepGEMM's are padded to 128 rows, as it needs."""
        sizes = self._sizes(p)
        offsets, (groups, places, sources) = self._offsets(sizes), self._padded(sizes)

        def make() -> tuple[Tensor, ...]:
            a, a_scale = self._tokens(sum(sizes), p.k)
            padded = a.view(torch.uint8)[sources].view(a.dtype), get_mn_major_tma_aligned_tensor(a_scale[sources])
            return a, a_scale, *self._weight(p.l, p.n, p.k), *padded

        def theirs(deep_gemm: Any, *inputs: Tensor) -> Tensor:
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
                inputs[4:], inputs[2:4], out := self._out(len(groups), p.n), groups
            )
            return out

        return Contest(
            make=make,
            op="gemm",
            arguments=lambda a, sa, b, sb, *_: ((a, b), {"a_scale": sa, "b_scale": sb, "cu_seqlens_m": offsets}),
            peers=_deep_gemm(theirs),
            expected=lambda a, a_scale, b, b_scale, *_: _grouped(_numbers(a, a_scale), b, b_scale, sizes),
            compared=lambda name, out: out[places] if name == "DeepGEMM" else out,
            bytes=sum(sizes) * (p.k + 2 * p.n) + p.l * p.n * p.k,
        )

    def fp8_masked(self, p: Problem) -> Contest:
        sizes, most = self._sizes(p), align(2 * p.m, INDEXED_ROWS)
        counts = torch.tensor(sizes, dtype=torch.int32, device=self.device)
        used, options = (
            torch.arange(most, device=self.device) < counts[:, None],
            {"masked_m": counts, "expected_m": p.m},
        )

        def theirs(deep_gemm: Any, *inputs: Tensor) -> Tensor:
            deep_gemm.fp8_m_grouped_gemm_nt_masked(
                inputs[:2], inputs[2:], out := self._out(p.l, most, p.n), counts, p.m
            )
            return out

        return Contest(
            make=lambda: (*self._tokens(p.l, most, p.k), *self._weight(p.l, p.n, p.k)),
            op="gemm",
            arguments=lambda a, a_scale, b, b_scale: ((a, b), {"a_scale": a_scale, "b_scale": b_scale, **options}),
            peers=_deep_gemm(theirs),
            expected=lambda a, a_scale, b, b_scale: _grouped(_numbers(a, a_scale)[used], b, b_scale, sizes),
            compared=lambda _, out: out[used],
            bytes=sum(sizes) * (p.k + 2 * p.n) + p.l * p.n * p.k,
        )

    def fp8_experts(self, p: Problem) -> Contest:
        """From bf16 tokens of width k, through experts of width n / 3, to each expert's rows of width k.

        DeepGEMM gets the least that it needs: one kernel that gathers and quantises, and one for SwiGLU and quantising.
        """
        sizes, inner, library = self._sizes(p), p.n // 3, self.library
        offsets, (groups, places, sources) = self._offsets(sizes), self._padded(sizes)
        tokens = max(sum(sizes) // _TOP_K, *sizes)
        chosen = (torch.randperm(tokens, device=self.device, generator=self.generator)[:size] for size in sizes)
        picks = torch.cat([it.sort().values for it in chosen]).int()
        padded_picks = torch.where(groups < 0, -1, picks[sources])

        def ours(x: Tensor, *weights: Tensor) -> Tensor:
            """As a converted model's experts run, between their sort and their weighted sum."""
            how, (up, down) = Settings(library._name, False), (Weight(weights[i], None, weights[i + 1]) for i in (0, 2))
            h = expand(how, x, up, Routing(offsets, picks, picks), Gate("swiglu"), then=down)
            return project(how, "gemm", h, down, cu_seqlens_m=offsets)

        def theirs(deep_gemm: Any, x: Tensor, *weights: Tensor) -> Tensor:
            from cubinery_aot.bench.triton_quantize import quantize

            multiply, h = deep_gemm.m_grouped_fp8_gemm_nt_contiguous, self._out(len(groups), 2 * inner)
            multiply(quantize(x, padded_picks), weights[:2], h, groups)
            multiply(quantize(h, groups, gated=True), weights[2:], out := self._out(len(groups), p.k), groups)
            return out

        def expected(x: Tensor, *weights: Tensor) -> Tensor:
            h = peers.gate(_grouped(_numbers(*library.quantize_fp8(x))[picks], weights[0], weights[1], sizes), "concat")
            return _grouped(h, weights[2], weights[3], sizes)

        return Contest(
            make=lambda: (self.random(tokens, p.k), *self._weight(p.l, 2 * inner, p.k), *self._weight(p.l, p.k, inner)),
            ours=ours,
            peers=_deep_gemm(theirs),
            expected=expected,
            compared=lambda name, out: out[places] if name == "DeepGEMM" else out,
            bytes=p.l * p.n * p.k + 2 * (tokens + len(picks)) * p.k,
            tolerance=_QUANTIZED_TOLERANCE,
        )

    def quantize_fp8(self, p: Problem) -> Contest:
        def theirs(x: Tensor) -> tuple[Tensor, Tensor]:
            from cubinery_aot.bench.triton_quantize import quantize

            return quantize(x, rows)

        rows = torch.arange(p.m, dtype=torch.int32, device=self.device)
        return Contest(
            make=lambda: (self.random(p.m, p.k),),
            ours=self.library.quantize_fp8,
            peers={"Triton": theirs} if self.device.type == "cuda" else {},
            expected=Tensor.float,
            compared=lambda _, pair: _numbers(*pair),
            bytes=p.m * (3 * p.k + 4 * blocks(p.k)),
            tolerance=_QUANTIZED_TOLERANCE,
        )

    def _out(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device=self.device)

    def _values(self, *shape: int) -> Tensor:
        """As quantising normal values gives them."""
        return self.random(*shape, scale=128).clamp_(-448, 448).to(torch.float8_e4m3fn)

    def _scales(self, *shape: int) -> Tensor:
        return (torch.rand(shape, device=self.device, generator=self.generator) + 0.5) / 128

    def _tokens(self, *shape: int) -> tuple[Tensor, Tensor]:
        return self._values(*shape), get_mn_major_tma_aligned_tensor(self._scales(*shape[:-1], blocks(shape[-1])))

    def _weight(self, *shape: int) -> tuple[Tensor, Tensor]:
        return self._values(*shape), self._scales(*shape[:-2], *map(blocks, shape[-2:])) * shape[-1] ** -0.5

    def _sizes(self, p: Problem) -> list[int]:
        """Within 30% of m, as in DeepGEMM's own benchmark."""
        draw = random.Random(0).random
        return [max(1, round(p.m * (0.7 + 0.6 * draw()))) for _ in range(p.l)]

    def _offsets(self, sizes: list[int]) -> Tensor:
        return torch.tensor([0, *itertools.accumulate(sizes)], dtype=torch.int32, device=self.device)

    def _padded(self, sizes: list[int]) -> tuple[Tensor, Tensor, Tensor]:
        """Each padded row's group or -1; each real row's place among the padded ones; and the reverse of that."""
        runs = ([group] * size + [-1] * (-size % INDEXED_ROWS) for group, size in enumerate(sizes))
        groups = torch.tensor([*itertools.chain(*runs)], dtype=torch.int32, device=self.device)
        return groups, (groups >= 0).nonzero()[:, 0], (groups >= 0).cumsum(0) - 1


def _grouped(x: Tensor, weights: Tensor, scales: Tensor, sizes: list[int]) -> Tensor:
    return torch.cat(
        [rows @ _numbers(*weight).T for rows, *weight in zip(x.split(sizes), weights, scales, strict=True)]
    )
