"""The weighted sum of an expert layer, in torch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cubinery._device.allocators import torch_dtype


def twin(outputs: Tensor, rows: Tensor, weights: Tensor, out: Tensor, **params: str) -> None:
    terms = outputs[rows.clamp(0, len(outputs) - 1)].double() * weights[..., None]
    out.copy_(terms.where(((rows >= 0) & (rows < len(outputs)))[..., None], 0).sum(1))


def check(kernel: Any, dtype: str, weights_dtype: str) -> None:
    """On small integers, whose sums fp32 holds exactly. Absent rows have NaN weights."""
    for tokens, choices, width in (1, 1, 8), (1, 8, 2048), (37, 3, 264), (900, 10, 2880):
        count = tokens * choices
        outputs = torch.randint(-99, 99, (count, width + 8), device="cuda").to(torch_dtype(dtype))[:, :width]
        rows = torch.randint(-1, count + 1, (tokens, choices), dtype=torch.int32, device="cuda")
        weights = (torch.randint_like(rows, -9, 9) / 8).to(torch_dtype(weights_dtype))
        weights[(rows < 0) | (rows == count)] = torch.nan
        found, expected = (outputs.new_full((tokens + 1, width + 16), 7) for _ in range(2))
        kernel(outputs, rows, weights, found[:-1, :width])
        twin(outputs, rows, weights, expected[:-1, :width])
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
