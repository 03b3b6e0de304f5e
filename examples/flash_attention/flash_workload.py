"""FlashAttention-4's forward pass. `run` is the capture, and `check_attention` compares it with torch."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from flash_attn.cute import flash_attn_func


def run(device: torch.device, group: int, causal: bool, batch: int = 2, tokens: int = 2048) -> list[torch.Tensor]:
    """`group` query heads share each key head."""
    q, k, v = (torch.randn(batch, tokens, heads, 128, device=device).bfloat16() for heads in (8 * group, 8, 8))
    return [flash_attn_func(q, k, v, causal=causal)[0], q, k, v]


def check_attention(device: torch.device, group: int, causal: bool) -> None:
    for batch, tokens in ((2, 2048), (3, 1500)):
        out, q, k, v = (it.transpose(1, 2) for it in run(device, group, causal, batch, tokens))
        exact, baseline = (
            F.scaled_dot_product_attention(q.to(dtype), k.to(dtype), v.to(dtype), is_causal=causal, enable_gqa=True)
            for dtype in (torch.float64, torch.bfloat16)
        )
        error, allowed = (out - exact).abs().max(), 2 * (baseline - exact).abs().max()
        assert error <= allowed, f"the largest error is {error:.3g}, where twice torch's is {allowed:.3g}"
