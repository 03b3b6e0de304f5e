"""The sort of an expert layer's slots, in torch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def twin(ids: Tensor, offsets: Tensor, tokens: Tensor, rows: Tensor, choices: int) -> None:
    experts = len(offsets) - 1
    absent = (ids < 0) | (ids >= experts)
    groups = ids.masked_fill(absent, experts)
    slots, counts = groups.argsort(stable=True), groups.bincount(minlength=experts + 1)
    offsets.copy_(counts.cumsum(0) - counts)
    tokens.copy_(slots // choices)
    rows.copy_(slots.argsort().masked_fill(absent, len(ids)))


def check(kernel: Any) -> None:
    """The last cases give a warp more than 32 slots."""
    cases = (
        (1, 1, 1),
        (1, 8, 128),
        (37, 3, 5),
        (128, 8, 1023),
        (4096, 8, 128),
        (4099, 2, 8),
        (16385, 8, 33),
        (99999, 6, 2),
    )
    for count, choices, experts in cases:
        ids = torch.randint(-1, experts + 1, (count * choices,), device="cuda")
        ids[5::97] += 2**32
        found, expected = (
            [ids.new_full((size + 2,), -7, dtype=torch.int32) for size in (experts + 1, len(ids), len(ids))]
            for _ in range(2)
        )
        kernel(ids, *(it[1:-1] for it in found), choices)
        twin(ids, *(it[1:-1] for it in expected), choices)  # type: ignore[call-arg, arg-type]
        torch.testing.assert_close(found, expected)
