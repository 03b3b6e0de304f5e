"""For each kind of problem: its inputs, our public call, the peers and the expected result."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F

from cubinery.torch import dequantize, pack_scales, quantize
from cubinery_aot.bench import peers
from cubinery_aot.bench.suites import EXPERTS, Problem


@dataclass(kw_only=True)
class Contest:
    """Each callable but `make` takes one input set, as positional arguments."""

    make: Callable[[], tuple[Any, ...]]
    op: str = ""
    #: The positional and keyword arguments of our call.
    arguments: Callable[..., tuple[tuple[Any, ...], dict[str, Any]]] = lambda *inputs: (inputs, {})
    #: In place of those two, where we make other calls than one GEMM.
    ours: Callable[..., Any] | None = None
    peers: dict[str, Callable[..., Any]]
    #: Timed for comparison, but they compute something else.
    bounds: dict[str, Callable[..., Any]] = field(default_factory=dict)
    #: In fp32.
    expected: Callable[..., Any]
    #: From a contender's name and result, the part that is checked.
    compared: Callable[[str, Any], Any] = lambda name, result: result
    #: The least that must move to or from memory.
    bytes: float
    #: Of a block's error, as a fraction of its norm: a few bf16 roundings.
    tolerance: float = 2**-6


@dataclass
class Contests:
    """Where a problem can be put in several ways, such as gate layouts, it takes the first that the library has."""

    library: Any
    device: torch.device

    def __post_init__(self) -> None:
        self.generator = torch.Generator(self.device).manual_seed(0)

    def gemm(self, p: Problem) -> Contest:
        batch, multiply = ((p.l,), torch.bmm) if p.l > 1 else ((), torch.mm)

        def operand(rows: int, major: str, scale: float) -> torch.Tensor:
            if major == "k":
                return self.random(*batch, rows, p.k, scale=scale)
            return self.random(*batch, p.k, rows, scale=scale).mT

        out_dtype = self._first("out_dtype", ("bf16", "fp32"), op="gemm", dtype="bf16", layout=p.form, ragged="none")
        wide = {"out_dtype": torch.float32} if out_dtype == "fp32" else {}
        return Contest(
            make=lambda: (operand(p.m, p.form[0], 1), operand(p.n, p.form[1], p.k**-0.5)),
            op="gemm",
            arguments=lambda a, b: ((a, b), wide),
            peers={"cuBLAS": lambda a, b: multiply(a, b.mT, **wide)},
            expected=lambda a, b: a.float() @ b.float().mT,
            bytes=p.l * _bytes(p, out=4 if wide else 2),
        )

    def fp8(self, p: Problem) -> Contest:
        scale_a, scale_b, alpha = (torch.full((1,), value, device=self.device) for value in (0.5, 0.25, 0.125))
        fast = p.form == "fast"
        return Contest(
            make=lambda: tuple(self.random(rows, p.k).to(torch.float8_e4m3fn) for rows in (p.m, p.n)),
            op="gemm",
            arguments=lambda a, b: ((a, b), {"alpha": alpha, "accumulate": p.form}),
            peers={
                "_scaled_mm": lambda a, b: torch._scaled_mm(
                    a, b.T, scale_a, scale_b, out_dtype=torch.bfloat16, use_fast_accum=fast
                )
            },
            expected=lambda a, b: a.float() @ b.float().T * alpha,
            bytes=_bytes(p, operand=1),
            tolerance=2**-4 if fast else Contest.tolerance,
        )

    def swiglu(self, p: Problem) -> Contest:
        layout = self._first("gate_layout", ("concat", "interleaved"), op="gemm_gated", dtype="bf16", ragged="none")
        return self._fused(
            lambda: (self.random(p.m, p.k), self.weight(p.n, p.k), layout),
            peers.swiglu,
            op="gemm_gated",
            arguments=lambda x, w, _: ((x, w), {"activation": "swiglu", "gate_layout": layout}),
            bytes=_bytes(p, out=1),
        )

    def bias_gelu(self, p: Problem) -> Contest:
        gelu = self._first("activation", ("gelu_tanh_approx", "gelu_erf"), op="gemm_act", dtype="bf16", ragged="none")
        approximate = "none" if gelu == "gelu_erf" else "tanh"
        return self._fused(
            lambda: (self.random(p.m, p.k), self.weight(p.n, p.k), self.random(p.n), approximate),
            peers.bias_gelu,
            op="gemm_act",
            arguments=lambda x, w, bias, _: ((x, w), {"activation": gelu, "rowvec_bias": bias}),
            bytes=_bytes(p),
        )

    def sq_reduce(self, p: Problem) -> Contest:
        return self._fused(
            lambda: (self.random(p.m, p.k), self.weight(p.n, p.k), self.random(p.m, p.n), self.random(p.n)),
            peers.sq_reduce,
            op="gemm_sq_reduce",
            arguments=lambda x, w, c, gamma: ((x, w), {"c": c, "rowvec_scale": gamma}),
            bytes=_bytes(p, out=4),
        )

    def moe(self, p: Problem) -> Contest:
        sizes, offsets = self._groups(p.m, p.form)
        ends = offsets[1:].clone()
        return Contest(
            make=lambda: (self.random(p.m, p.k), self.weight(EXPERTS, p.n, p.k)),
            op="gemm",
            arguments=lambda x, w: ((x, w), {"cu_seqlens_m": offsets}),
            peers={"_grouped_mm": lambda x, w: torch._grouped_mm(x, w.mT, offs=ends)},
            bounds={"bmm": lambda x, w: torch.bmm(x.view(EXPERTS, -1, p.k), w.mT)},
            expected=lambda x, w: _grouped(x, w, sizes),
            bytes=2 * (p.m * (p.n + p.k) + sum(map(bool, sizes)) * p.n * p.k),
        )

    def moe_gather(self, p: Problem) -> Contest:
        """Each token goes to eight experts. A library that gathers only with a gate races with SwiGLU."""
        sizes, offsets = self._groups(p.m, p.form)
        ends, tokens = offsets[1:].clone(), p.m // 8
        picks = (torch.randperm(p.m, device=self.device, generator=self.generator) % tokens).int()
        options: dict[str, Any] = {"cu_seqlens_m": offsets, "a_idx": picks}
        op = self._first("op", ("gemm", "gemm_gated"), dtype="bf16", layout="kkn", ragged="m+gather")
        layout = self._first("gate_layout", ("concat", "interleaved"), op=op, dtype="bf16", ragged="m+gather")
        if op == "gemm_gated":
            options.update(activation="swiglu", gate_layout=layout)

        def finish(x: torch.Tensor) -> torch.Tensor:
            return peers.gate(x, layout) if op == "gemm_gated" else x

        return Contest(
            make=lambda: (self.random(tokens, p.k), self.weight(EXPERTS, p.n, p.k)),
            op=op,
            arguments=lambda x, w: ((x, w), options),
            peers={"_grouped_mm": lambda x, w: finish(torch._grouped_mm(x.index_select(0, picks), w.mT, offs=ends))},
            expected=lambda x, w: finish(_grouped(x[picks], w, sizes)),
            bytes=2 * tokens * p.k + (2 if op == "gemm" else 1) * p.m * p.n + 2 * sum(map(bool, sizes)) * p.n * p.k,
        )

    def moe_wgrad(self, p: Problem) -> Contest:
        # `_grouped_mm` wants each K group aligned, and not empty.
        sizes, offsets = self._groups(p.k, p.form, unit=8, least=8)
        ends = offsets[1:].clone()
        out_dtype = self._first("out_dtype", ("bf16", "fp32"), op="gemm", dtype="bf16", ragged="k")
        return Contest(
            make=lambda: (self.random(p.k, p.m), self.random(p.k, p.n)),
            op="gemm",
            arguments=lambda dy, x: ((dy.T, x.T), {"cu_seqlens_k": offsets, "out_dtype": out_dtype}),
            peers={"_grouped_mm": lambda dy, x: torch._grouped_mm(dy.T, x, offs=ends)},
            bounds={"bmm": lambda dy, x: torch.bmm(dy.view(EXPERTS, -1, p.m).mT, x.view(EXPERTS, -1, p.n))},
            expected=lambda dy, x: torch.stack(
                [left.float().T @ right.float() for left, right in zip(dy.split(sizes), x.split(sizes), strict=True)]
            ),
            bytes=_bytes(p, out=EXPERTS * (4 if out_dtype == "fp32" else 2)),
        )

    def amax(self, p: Problem) -> Contest:
        """The peer gets plain scales, and writes bf16 even where we write fp32."""
        fp8 = p.form == "mxfp8"
        keys = {"dtype": "e4m3", "sf_dtype": "e8m0"} if fp8 else {"dtype": "e2m1", "sf_dtype": "e4m3"}
        out_dtype = self._first("out_dtype", ("bf16", "fp32"), op="gemm_amax", layout="kkn", **keys)

        def make() -> tuple[Any, ...]:
            (a, sfa), (b, sfb) = (quantize(self.random(rows, p.k), p.form) for rows in (p.m, p.n))
            views = (*peers.as_blocks(a, sfa, (1,)), *peers.as_blocks(b, sfb, (0, 1)))
            return a, b, pack_scales(sfa), pack_scales(sfb), (sfa, sfb), views

        def expected(a: torch.Tensor, b: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, ...]:
            sfa, sfb = rest[2]
            out = dequantize(a, sfa, p.form) @ dequantize(b, sfb, p.form).T
            return out, out.abs().amax()

        return Contest(
            make=make,
            op="gemm_amax",
            arguments=lambda *inputs: (inputs[:4], {"out_dtype": out_dtype, "sf_vec_size": 32 if fp8 else 16}),
            peers={"compile": lambda *inputs: peers.compiled(peers.block_scaled)(*inputs[-1])},
            expected=expected,
            bytes=_bytes(p, operand=1 + 1 / 32 if fp8 else 1 / 2 + 1 / 16, out=4 if out_dtype == "fp32" else 2),
        )

    def random(self, *shape: int, scale: float = 1.0) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=self.device)
        return tensor.normal_(std=scale, generator=self.generator)

    def weight(self, *shape: int) -> torch.Tensor:
        return self.random(*shape, scale=shape[-1] ** -0.5)

    def _fused(self, make: Callable[[], tuple[Any, ...]], formula: Callable[..., Any], **rest: Any) -> Contest:
        return Contest(
            make=make,
            peers={"compile": lambda *inputs: peers.compiled(formula)(*inputs), "eager": formula},
            expected=lambda *inputs: formula(*(x.float() if isinstance(x, torch.Tensor) else x for x in inputs)),
            **rest,
        )

    def _groups(self, total: int, spread: str, unit: int = 1, least: int = 0) -> tuple[list[int], torch.Tensor]:
        """Sizes and offsets. Skewed sizes fall off as 1 / rank, with the ranks scattered over the experts."""
        shares = [1 if spread == "even" else 1 / (1 + expert * 37 % EXPERTS) for expert in range(EXPERTS)]
        units = (total - least * EXPERTS) // unit
        ends = [round(units * share / sum(shares)) * unit for share in itertools.accumulate(shares)]
        sizes = [end - start + least for start, end in itertools.pairwise([0, *ends])]
        return sizes, torch.tensor([0, *itertools.accumulate(sizes)], dtype=torch.int32, device=self.device)

    def _first(self, key: str, values: tuple[str, ...], **keys: str) -> str:
        built = {
            getattr(variant, key)
            for index in self.library.indexes
            for variant in (kernel.variant for kernel in index.kernels)
            if all(getattr(variant, name, None) == value for name, value in keys.items())
            and not {"add_to_output", "stochastic"} & set(variant.epilogue)
        }
        return next((value for value in values if value in built), values[0])


def mismatch(got: Any, want: Any, tolerance: float) -> str | None:
    """What is wrong with a result, judged by the error's norm in each 64x64 block."""
    for mine, theirs in zip(*(x if isinstance(x, tuple) else (x,) for x in (got, want)), strict=True):
        if mine.squeeze().shape != theirs.squeeze().shape:
            return f"wrong result: shape {tuple(mine.shape)}, not {tuple(theirs.shape)}"
        error = (_block_norms(mine.reshape(theirs.shape) - theirs) / _block_norms(theirs).clamp(min=1e-30)).max()
        if not error <= tolerance:
            return f"wrong result: a block's error is {float(error):.3g} of its norm"
    return None


def _block_norms(x: torch.Tensor) -> torch.Tensor:
    x = torch.atleast_2d(x).flatten(0, -2)
    x = F.pad(x, (0, -x.shape[1] % 64, 0, -x.shape[0] % 64))
    return x.square().unflatten(1, (-1, 64)).sum(2).unflatten(0, (-1, 64)).sum(1).sqrt()


def _grouped(x: torch.Tensor, w: torch.Tensor, sizes: list[int]) -> torch.Tensor:
    return torch.cat([rows.float() @ weight.float().T for rows, weight in zip(x.split(sizes), w, strict=True)])


def _bytes(p: Problem, operand: float = 2, out: float = 2) -> float:
    return operand * (p.m + p.n) * p.k + out * p.m * p.n
