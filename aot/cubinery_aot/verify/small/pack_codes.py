"""`pack_codes` in torch. The kernel must give the same bytes."""

from __future__ import annotations

from typing import Any

import torch

from cubinery._spec.code_layouts import AWQ, BYTES, GPTQ, ROWS
from cubinery.torch._four_bit.packer import write_codes
from cubinery_aot.verify.buffers import GUARD

#: Matrices, n and k: within a chunk, whole CTAs, and an edge in each.
_SHAPES = ((1, 8, 8), (2, 128, 512), (3, 72, 288), (2, 200, 1000), (1, 67, 96), (2, 5, 77))


def twin(stored: torch.Tensor, order: torch.Tensor, rows: torch.Tensor, layout: int, k: int) -> None:
    write_codes(stored, order, rows, layout, k)


def check(kernel: Any, device: str = "cuda") -> None:
    generator = torch.Generator(device).manual_seed(0)
    for count, n, k in _SHAPES:
        sizes = {BYTES: n * k, ROWS: n * -(-k // 2), GPTQ: k % 8 == 0 and n * k // 2, AWQ: n % 8 == 0 and n * k // 2}
        shuffled = torch.rand((count, k), generator=generator, device=device).argsort().int()
        for layout, size in ((layout, size) for layout, size in sizes.items() if size):
            limit, shape = 16 if layout == BYTES else 256, (1 + count * size,)
            values = torch.randint(limit, shape, dtype=torch.uint8, generator=generator, device=device)
            for skipped, order in ((0, shuffled[:0]), (1, shuffled[:0]), (0, shuffled)):
                stored, row_bytes = values[skipped:][: count * size].view(count, size), -(-k // 32) * 16
                got, want = torch.full((2, count, n + 2, row_bytes), GUARD, dtype=torch.uint8, device=device)
                kernel(stored, order, got[:, 1:-1], layout, k)
                twin(stored, order, want[:, 1:-1], layout, k)
                case = f"layout {layout} of {count} x {n} x {k}, {skipped} bytes off, {len(order)} orders"
                assert torch.equal(got, want), f"{case}: {int((got != want).sum())} bytes differ"
