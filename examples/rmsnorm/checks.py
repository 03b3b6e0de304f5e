"""Calls the kernel with neither quack nor the DSL installed. `kernel` is `cubinery.load("artifacts")["rmsnorm"]`."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F


def check_rmsnorm(kernel: Any, width: int, residual: bool) -> None:
    weight = torch.randn(width, device="cuda", dtype=torch.bfloat16)
    for rows in (1, 37, 4099):
        x, added, out = torch.randn(3, rows, width, device="cuda", dtype=torch.bfloat16)
        kernel(x, weight, mRes=added if residual else None, mO=out, eps=1e-5)
        want = F.rms_norm(x.double() + (added.double() if residual else 0), (width,), weight.double(), 1e-5)
        torch.testing.assert_close(out.double(), want, rtol=2**-7, atol=1e-5)
