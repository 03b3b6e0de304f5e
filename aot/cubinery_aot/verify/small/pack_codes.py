"""`pack_codes` in torch. The kernel must give the same bytes."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from cubinery._spec import code_layouts
from cubinery._spec.code_layouts import AWQ, BYTES, GPTQ, ROWS, ZERO_BYTES
from cubinery._spec.packing import PACKED, Packing
from cubinery.torch._four_bit import packer
from cubinery_aot.verify.buffers import GUARD

#: Matrices, n and k: within a chunk, whole CTAs, and an edge in each.
_SHAPES = ((1, 8, 8), (2, 128, 512), (3, 72, 288), (2, 200, 1000), (1, 67, 96), (2, 5, 77))
_ZEROS = (None, ZERO_BYTES, code_layouts.ZERO_WORDS, code_layouts.GPTQ_ZERO_WORDS, code_layouts.AWQ_ZERO_WORDS)
#: A format, its group, and the layout of any zero points. The cases take them in turn.
_SCALES = (*itertools.product(["int4"], (0, *PACKED["int4"].groups), _ZEROS), ("mxfp4", 32, None), ("nvfp4", 16, None))


def twin(stored: Tensor, order: Tensor, scales: Tensor, zeros: Tensor, data: Tensor, *numbers: int) -> None:
    (layout, zero_layout, k, group, *_), (_, n, _, width) = numbers, scales.shape
    format = next(name for name, it in PACKED.items() if it.scale_bytes == width and group in (0, *it.groups))
    packing = Packing(format, n, k, group, "", len(zeros) > 0)
    packer.write(data, packing, packer.Codes(stored, layout), order, scales, packer.Codes(zeros, zero_layout))


def check(kernel: Any, device: str = "cuda") -> None:
    generator, kinds = (
        torch.Generator(device).manual_seed(0),
        itertools.cycle(itertools.product((False, True), _SCALES)),
    )

    def random(limit: int, *shape: int, transposed: bool = False) -> Tensor:
        if transposed:
            return random(limit, shape[0], shape[2], shape[1], shape[3]).transpose(1, 2)
        return torch.randint(limit, shape, dtype=torch.uint8, generator=generator, device=device)

    for count, n, k in _SHAPES:
        sizes = {BYTES: n * k, ROWS: n * -(-k // 2), GPTQ: k % 8 == 0 and n * k // 2, AWQ: n % 8 == 0 and n * k // 2}
        shuffled = torch.rand((count, k), generator=generator, device=device).argsort().int()
        for layout, size in ((layout, size) for layout, size in sizes.items() if size):
            values = random(16 if layout == BYTES else 256, 1 + count * size)
            for skipped, order in ((0, shuffled[:0]), (1, shuffled[:0]), (0, shuffled)):
                transposed, (format, group, zero_layout) = next(kinds)
                packing, groups = Packing(format, n, k, group, "", zero_layout is not None), -(-k // (group or k))
                scales = random(256, count, n, groups, PACKED[format].scale_bytes, transposed=transposed)
                limit, lines, width = (16, n, 1) if zero_layout == ZERO_BYTES else (256, -(-n // 8), 4)
                zeros = random(limit, count * packing.zeros, lines, groups, width, transposed=transposed)
                read = values[skipped:][: count * size].view(count, size), order, scales, zeros
                numbers = layout, zero_layout or 0, *packer.kernel_numbers(packing)
                got, want = torch.full((2, count, packing.nbytes + 32), GUARD, dtype=torch.uint8, device=device)
                kernel(*read, got[:, 16:-16], *numbers)
                twin(*read, want[:, 16:-16], *numbers)
                case = f"layouts {numbers[:2]} of {count} x {packing}, {skipped} bytes off, {len(order)} orders"
                assert torch.equal(got, want), f"{case}: {int((got != want).sum())} bytes differ"
