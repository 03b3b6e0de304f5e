"""Calls of each kind for any number of tokens, on the first rows of tensors that are made once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from cubinery.torch import pack_scales, quantize

#: From a number of tokens: an operation's name, its arguments and its keywords.
Form = Callable[[int], tuple[str, tuple, dict[str, Any]]]


def forms(x: torch.Tensor, w: torch.Tensor) -> dict[str, Form]:
    """By the names in `suites.NEW_SIZES`. `x` has twice the rows that are asked for at most."""
    out, experts, up = x.new_empty(len(x), len(w)), torch.stack((w, w)), w.clone()
    offsets = torch.tensor([0, 1, 2], dtype=torch.int32, device=x.device)
    (a, sfa), (b, sfb) = ((values, pack_scales(scales)) for values, scales in (quantize(it, "mxfp8") for it in (x, w)))
    return {
        "out=": lambda m: ("gemm", (x[:m], w), {"out": out[:m]}),
        "(1, m, k)": lambda m: ("gemm", (x[None, :m], w), {}),
        "(2, m, k)": lambda m: ("gemm", (x[: 2 * m].view(2, m, -1), w), {}),
        "activation": lambda m: ("gemm_act", (x[None, :m], w), {"activation": "gelu_tanh_approx"}),
        "gated": lambda m: ("gemm_gated", (x[None, :m], (w, up)), {}),
        "square sum": lambda m: ("gemm_sq_reduce", (x[None, :m], w), {}),
        "block scales": lambda m: ("gemm_amax", (a[:m], b, sfa[..., : -(-m // 128), :, :, :, :], sfb), {}),
        "ragged": lambda m: ("gemm", (x[:m], experts), {"cu_seqlens_m": offsets}),
        "weight gradient": lambda m: ("gemm", (out[:m].T, x[:m].T), {}),
    }
