"""Fake arguments for the Hopper forward kernel of FlashAttention-4."""

from __future__ import annotations

import os
from typing import Any

from cutlass import BFloat16, Float32, cute
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor


def build(head_dim: int, group: int, causal: bool) -> tuple[Any, dict[str, Any]]:
    """`group` query heads share each key head. The tensors are `(batch, tokens, heads, head_dim)`."""
    # The build sets CUTE_DSL_ARCH. Without a switch of its own, quack would ask a GPU.
    os.environ["QUACK_ARCH"] = os.environ["CUTE_DSL_ARCH"][3:-1]
    from flash_attn.cute.config import SM90_TMA_REGISTERS
    from flash_attn.cute.flash_fwd_sm90 import FlashAttentionForwardSm90

    batch, queries, keys, key_heads = (cute.sym_int(symbol=it) for it in ("batch", "queries", "keys", "key_heads"))
    # Nothing else tells the kernel's signature how the heads are related.
    heads = key_heads if group == 1 else cute.sym_int(symbol="heads", divisibility=group)

    def tensor(tokens: Any, heads: Any) -> cute.Tensor:
        strides = (*(cute.sym_int64(divisibility=8) for _ in range(3)), 1)
        return make_fake_tensor(BFloat16, (batch, tokens, heads, head_dim), strides, assumed_align=16)

    kernel = FlashAttentionForwardSm90(
        BFloat16,
        head_dim,
        head_dim,
        group,
        is_causal=causal,
        pack_gqa=False,
        num_stages=2,
        registers=SM90_TMA_REGISTERS[2],
    )
    return kernel, {
        "mQ": tensor(queries, heads),
        "mK": tensor(keys, key_heads),
        "mV": tensor(keys, key_heads),
        "mO": tensor(queries, heads),
        "mLSE": None,
        "softmax_scale": Float32(1),
        "stream": make_fake_stream(),
    }
