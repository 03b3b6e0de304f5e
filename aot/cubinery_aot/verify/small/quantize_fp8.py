"""`quantize_fp8` in torch. The kernel must give the same bits."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from cubinery_aot.verify import formats
from cubinery_aot.verify.buffers import GUARD, POISON, Buffer

#: Rows and columns: none, within a chunk, whole blocks, an edge in each, and rows that a CTA's registers do not hold.
_SHAPES = ((0, 128), (3, 0), (1, 1), (5, 7), (8, 512), (67, 1160), (1030, 777), (3, 40_000), (2, 20_001))


def quantize(x: torch.Tensor, block: int | None, power_of_two: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    """The e4m3 values and the scales `(..., blocks)` of fp32 values."""
    k = x.shape[-1]
    blocks = F.pad(x, (0, -k % block)).unflatten(-1, (-1, block)) if block and k else F.pad(x, (0, 1))[..., None, :]
    largest = blocks.abs().amax(-1)
    # Torch would multiply by the reciprocal of a number.
    divisor = (largest / torch.full_like(largest, 448)).clamp(min=2.0**-126)
    if power_of_two:
        rounded = (divisor.view(torch.int32) + 0x7FFFFF & 0x7F800000).view(torch.float32)
        divisor = torch.where(divisor.isnan(), divisor, rounded)
    values = formats.encode((blocks / divisor[..., None]).flatten(-2)[..., :k], "e4m3")
    return values, torch.where(largest == 0, 0.0, divisor)[..., : -(-k // block) if block else 1]


def twin(
    x: torch.Tensor, out: torch.Tensor, scale: torch.Tensor, power_of_two: int, *, dtype: str, block: int | None
) -> None:
    for target, values in zip((out, scale), quantize(x.float(), block, bool(power_of_two)), strict=True):
        target.copy_(values)


def check(kernel: Any, dtype: str, block: int | None, device: str = "cuda") -> None:
    on, generator = torch.device(device), torch.Generator(device).manual_seed(0)
    reach = 12 if dtype == "fp16" else 120
    for number, (rows, k) in enumerate(_SHAPES):
        sizes = torch.randint(-reach, reach, (rows, 1), generator=generator, device=on).float().exp2()
        values = torch.randn((rows, k), generator=generator, device=on) * sizes
        if rows > 4:
            values[1], values[2, k // 2] = 0, torch.nan
        for skipped in (0, 1):
            # Without its first column, a matrix is misaligned.
            x = Buffer((rows, k), dtype, on, surround=POISON).write(values)[:, skipped:]
            want = quantize(x.float(), block, power_of_two := bool((number + skipped) % 2))
            out = Buffer(want[0].shape, "e4m3", on, surround=GUARD)
            scale = Buffer(want[1].shape, "fp32", on, surround=GUARD, transposed=not skipped)
            kernel(x, out.tensor, scale.tensor, int(power_of_two))
            for name, got, wanted in zip(("out", "scale"), (out, scale), want, strict=True):
                case = f"{name} of {tuple(x.shape)}, power_of_two={power_of_two}"
                found, wanted = got.read(), wanted.float()
                wrong = ((found != wanted) & ~(found.isnan() & wanted.isnan())).nonzero()
                assert not len(wrong), f"{case}: {len(wrong)} values differ, the first at {wrong[0].tolist()}"
                assert not got.damage(), f"{case}: {got.damage()}"
