"""`a_scale`, `b_scale` and `out_scale` in a case: how they are drawn, and how a call takes them."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from cubinery._spec.block_scales import SCALE_BLOCK, blocks
from cubinery._spec.variant import Variant
from cubinery_aot.verify.cases import Case

#: A's scales are up to so many powers of two above 1 where B's are as far below, so that every block counts.
_REACH = 40


def is_pair(variant: Variant, case: Case) -> bool:
    """Whether a concatenated gate is passed as two weights. One whose up half starts inside a block is `1x128`'s."""
    straddles = variant.b_scale == "128x128" and case.n // 2 % SCALE_BLOCK
    return variant.halves_b and bool(straddles or case.scalars == "tensors")


def weight_rows(variant: Variant, case: Case) -> int:
    """How many rows of the call's weight share a scale."""
    straddles = variant.halves_b and not is_pair(variant, case) and case.n // 2 % SCALE_BLOCK
    return SCALE_BLOCK if variant.b_scale == "128x128" or (straddles and case.terms != "all") else 1


def draw(
    variant: Variant, case: Case, a: torch.Tensor, b: torch.Tensor, generator: torch.Generator
) -> list[torch.Tensor]:
    """A scale for each block of each row of these, whose gate and up rows alternate."""
    options, depth = {"generator": generator, "device": a.device}, blocks(a.shape[-1])
    shift = torch.randint(-_REACH, _REACH + 1, (depth,), **options)

    def scales(rows: tuple, sign: int) -> torch.Tensor:
        return (2 * torch.rand((*rows, depth), **options) - 1 + sign * shift).exp2()

    row = torch.arange(b.shape[1], device=a.device)
    if variant.halves_b:
        up_start = SCALE_BLOCK * blocks(b.shape[1]) if is_pair(variant, case) else case.n // 2
        row = row % 2 * up_start + row // 2
    stored = scales((1 if case.broadcast else len(b), 2 * b.shape[1] + SCALE_BLOCK), -1)
    return [scales(a.shape[:-1], 1), stored[:, row // weight_rows(variant, case)].expand(len(b), -1, -1)]


def largest(x: torch.Tensor) -> torch.Tensor:
    """The largest magnitude in each block of a row."""
    return F.pad(x.abs(), (0, -x.shape[-1] % SCALE_BLOCK)).unflatten(-1, (blocks(x.shape[-1]), SCALE_BLOCK)).amax(-1)


def expanded(scales: torch.Tensor, extent: int, dim: int = -1) -> torch.Tensor:
    """One for each of `extent` values, unless there is one already."""
    return scales if scales.shape[dim] == extent else scales.repeat_interleave(SCALE_BLOCK, dim).narrow(dim, 0, extent)
