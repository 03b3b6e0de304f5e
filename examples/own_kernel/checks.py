"""Calls the kernel with no DSL installed. `kernel` is `cubinery.load("artifacts")["scale_add"]`."""

from __future__ import annotations

from typing import Any

import torch


def check_scale_add(kernel: Any, dtype: str, adds: bool, clamps: bool) -> None:
    kind = {"bf16": torch.bfloat16, "fp32": torch.float32}[dtype]
    for rows, cols in ((0, 8), (1, 1), (5000, 777)):
        x, y = (torch.randn(rows, cols + 3, device="cuda", dtype=kind)[:, :cols] for _ in range(2))
        out = torch.full((rows, cols), torch.nan, device="cuda", dtype=kind)
        # The tensors decide `dtype` and `adds`. No argument shows `clamps`, so the call names it.
        kernel(x, out, y if adds else None, scale=0.5, clamps=clamps)
        want = 0.5 * x.float() + (y.float() if adds else 0)
        torch.testing.assert_close(out, (want.relu() if clamps else want).to(kind), rtol=0, atol=0)
