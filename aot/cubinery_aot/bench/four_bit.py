"""The contests of the `four_bit` suite. Humming joins them where it is installed."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from cubinery.torch import PackedWeight
from cubinery_aot.bench import peers
from cubinery_aot.bench.contests import Contest, Contests
from cubinery_aot.bench.suites import Problem

_GROUP = 128
#: Beyond so many tokens torch's kernel is many times slower than any other, and a dense copy is the only peer.
_TORCH_TOKENS, _PACKED_TOKENS = 64, 1024
#: Each of gpt-oss's tokens goes to so many experts.
_TOP_K = 4


@dataclass
class _Int4:
    """A weight in each peer's form."""

    dense: Tensor
    torch_form: tuple[Tensor, Tensor] | None = None
    humming: Any = None

    @classmethod
    def of(cls, codes: Tensor, scales: Tensor, dense: Tensor, names: list[str]) -> _Int4:
        made, (n, k) = cls(dense), codes.shape
        if "_weight_int4pack_mm" in names:
            packed = torch._convert_weight_to_int4pack(codes[:, 0::2] << 4 | codes[:, 1::2], 8)
            made.torch_form = packed, torch.stack((scales.T, torch.zeros_like(scales.T)), -1)
        if "Humming" in names:
            settings = {"dtype": "uint4", "group_size": _GROUP}
            layer = (
                import_module("humming.layer").HummingLayer(n, k, settings, torch_dtype=scales.dtype).to(codes.device)
            )
            words = (codes[:, 0::2] | codes[:, 1::2] << 4).view(torch.int32)
            layer.load_from_tensors({"weight": words, "weight_scale": scales})
            layer.transform()
            made.humming = layer
        return made


@cache
def _humming_tiling(layer_config: Any, tokens: int) -> str:
    """Its own choice. Without one, it would first compile those for every other number of tokens."""
    return json.dumps(import_module("humming.tune").get_heuristics_config(layer_config, shape_m=tokens))


def _humming(x: Tensor, data: Tensor, ours: PackedWeight, theirs: _Int4) -> Tensor:
    return theirs.humming(x, tuning_config=_humming_tiling(theirs.humming.humming_config, len(x)))


def _torch(x: Tensor, data: Tensor, ours: PackedWeight, theirs: _Int4) -> Tensor:
    assert theirs.torch_form
    return torch._weight_int4pack_mm(x, theirs.torch_form[0], _GROUP, theirs.torch_form[1])


class FourBitContests(Contests):
    """An input set names the packed bytes, so that there are enough sets for those alone to overflow L2."""

    def int4(self, p: Problem) -> Contest:
        found: dict[str, Any] = {"cuBLAS": lambda x, data, ours, theirs: torch.mm(x, theirs.dense.T)}
        if self.device.type == "cuda" and p.m <= _TORCH_TOKENS:
            found["_weight_int4pack_mm"] = _torch
        if self.device.type == "cuda" and p.m <= _PACKED_TOKENS and find_spec("humming"):
            found["Humming"] = _humming

        def make() -> tuple:
            codes, sizes = self._bytes(0, 16, p.n, p.k), self.random(p.n, p.k // _GROUP)
            scales = (sizes.abs() + 1) * (p.k**-0.5 / 8)
            ours = PackedWeight.from_codes(codes, scales)
            return self.random(p.m, p.k), ours.data, ours, _Int4.of(codes, scales, ours.dequantize(), list(found))

        return Contest(
            make=make,
            op="gemm",
            arguments=lambda x, data, ours, theirs: ((x, ours), {}),
            peers=found,
            expected=lambda x, data, ours, theirs: x.float() @ theirs.dense.float().T,
            bytes=p.n * p.k * (0.5 + 2 / _GROUP) + 2 * p.m * (p.n + p.k),
        )

    def mxfp4_experts(self, p: Problem) -> Contest:
        """`m` counts tokens, each of which chooses its experts at random. The form "gated" also gathers them."""
        chosen = torch.rand(p.m, p.l, device=self.device, generator=self.generator).topk(_TOP_K).indices.flatten()
        experts, slots = chosen.sort(stable=True)
        offsets = torch.searchsorted(experts, torch.arange(p.l + 1, device=self.device)).int()
        gated, used, tokens = p.form == "gated", experts.unique().tolist(), (slots // _TOP_K).int()
        op, options = "gemm_gated" if gated else "gemm", dict[str, Any](cu_seqlens_m=offsets)
        options.update({"a_idx": tokens, "gate_layout": "concat"} if gated else {})

        def make() -> tuple:
            ours = PackedWeight.from_mxfp4(
                self._bytes(0, 256, p.l, p.n, p.k // 2), self._bytes(119, 122, p.l, p.n, p.k // 32)
            )
            return self.random(p.m if gated else len(slots), p.k), ours.data[: len(used)], ours, [ours.dequantize()]

        def expected(x: Tensor, data: Tensor, ours: PackedWeight, dense: list[Tensor]) -> Tensor:
            rows = x[tokens] if gated else x
            product = torch.cat([rows[experts == it].float() @ dense[0][it].float().T for it in used])
            return peers.gate(product, "concat") if gated else product

        return Contest(
            make=make,
            op=op,
            arguments=lambda x, data, ours, dense: ((x, ours), options),
            peers={"our bf16": lambda x, data, ours, dense: getattr(self.library, op)(x, dense[0], **options)},
            expected=expected,
            bytes=len(used) * p.n * p.k * (0.5 + 1 / 32) + 2 * len(slots) * (p.n + p.k),
        )

    def _bytes(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, dtype=torch.uint8, device=self.device, generator=self.generator)
