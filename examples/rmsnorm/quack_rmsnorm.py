"""Fake arguments for quack's RMSNorm."""

from __future__ import annotations

import os
from typing import Any

from cutlass import BFloat16, Float32, cute
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor


def build(width: int, residual: bool) -> tuple[Any, dict[str, Any]]:
    # The build sets CUTE_DSL_ARCH. Without a switch of its own, quack would ask a GPU.
    os.environ["QUACK_ARCH"] = os.environ["CUTE_DSL_ARCH"][3:-1]
    from quack.rmsnorm import RMSNorm

    rows = cute.sym_int(symbol="rows")

    def matrix() -> cute.Tensor:
        return make_fake_tensor(BFloat16, (rows, width), (cute.sym_int64(divisibility=8), 1), assumed_align=16)

    return RMSNorm(BFloat16, width), {
        **dict.fromkeys(("mB", "mResO", "mRstd", "mMean")),
        "mX": matrix(),
        "mW": make_fake_tensor(BFloat16, (width,), (1,), assumed_align=16),
        "mRes": matrix() if residual else None,
        "mO": matrix(),
        "eps": Float32(0),
        "stream": make_fake_stream(),
    }
