"""The scatter-add of `linear_cross_entropy`, in torch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cubinery._device.allocators import torch_dtype


def twin(x: Tensor, scales: Tensor, runs: Tensor, out: Tensor, **params: str) -> None:
    keys, tokens, _ = runs.long()
    out.copy_(out.double().index_add_(0, keys, x[tokens].double() * scales[tokens, None]))


def check(kernel: Any, dtype: str) -> None:
    """On small integers, whose sums fp32 holds exactly."""
    for tokens, count, width in (1, 1, 8), (37, 500, 264), (900, 3, 2880), (2000, 1500, 1024):
        x, found = (
            torch.randint(-9, 9, (it, width), device="cuda").to(torch_dtype(dtype)) for it in (tokens, count + 2)
        )
        keys, order = torch.randint(count, (tokens,), device="cuda").sort(stable=True)
        runs = torch.stack((keys, order, torch.searchsorted(keys, keys, right=True))).int()
        scales, expected = torch.randint(-9, 9, (tokens,), device="cuda") / 8, found.clone()
        kernel(x, scales, runs, found[1:-1])
        twin(x, scales, runs, expected[1:-1])
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
