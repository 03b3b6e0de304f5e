"""Calls the kernel with neither FlashAttention nor the DSL. `kernel` is `cubinery.load("artifacts")["attention"]`."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, dtype: torch.dtype) -> torch.Tensor:
    q, k, v = (tensor.transpose(1, 2).to(dtype) for tensor in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True).transpose(1, 2)


def check_attention(kernel: Any, head_dim: int, group: int, causal: bool) -> None:
    for batch, tokens, key_heads in ((1, 1, 1), (2, 333, 2), (3, 1500, 4)):
        q, out = torch.randn(2, batch, tokens, group * key_heads, head_dim, device="cuda", dtype=torch.bfloat16)
        k, v = torch.randn(2, batch, tokens, key_heads, head_dim, device="cuda", dtype=torch.bfloat16)
        kernel(q, k, v, out, softmax_scale=head_dim**-0.5, group=group, causal=causal)

        exact, baseline = (attention(q, k, v, causal, dtype) for dtype in (torch.float64, torch.bfloat16))
        error, allowed = (out - exact).abs().max(), 2 * (baseline - exact).abs().max()
        assert error <= allowed, f"the largest error is {error:.3g}, where twice torch's is {allowed:.3g}"
