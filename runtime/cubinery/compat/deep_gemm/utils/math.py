"""Casts to e4m3, each of which gives the values and their fp32 scales. `use_ue8m0` makes those powers of two."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cubinery.errors import ArgumentError
from cubinery.library import DEFAULT

__all__ = ["align", "ceil_div", "per_block_cast_to_fp8", "per_channel_cast_to_fp8", "per_token_cast_to_fp8"]


def ceil_div(x: Any, y: int) -> Any:
    """`x / y`, rounded up."""
    return (x + (y - 1)) // y


def align(x: Any, y: int) -> Any:
    """`x`, rounded up to a multiple of `y`."""
    return ceil_div(x, y) * y


def _expect_hopper(gran_k: int, packed: bool = False) -> None:
    if gran_k != 128 or packed:
        raise ArgumentError("on Hopper a scale is fp32 and is for 128 values: gran_k is 128, without use_packed_ue8m0")


def per_token_cast_to_fp8(
    x: Tensor, use_ue8m0: bool = False, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[Tensor, Tensor]:
    """A scale for each 1 by 128 block."""
    _expect_hopper(gran_k, use_packed_ue8m0)
    scales = x.new_empty((*x.shape[:-1], ceil_div(x.shape[-1], 128)), dtype=torch.float32)
    return DEFAULT.quantize_fp8(x.detach(), power_of_two=bool(use_ue8m0), out_scale=scales)


def per_channel_cast_to_fp8(x: Tensor, use_ue8m0: bool = False, gran_k: int = 128) -> tuple[Tensor, Tensor]:
    """A scale for each 128 by 1 block."""
    values, scales = per_token_cast_to_fp8(x.T, use_ue8m0, gran_k)
    return values.T.contiguous(), scales.T.contiguous()


def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool = False, gran_k: int = 128) -> tuple[Tensor, Tensor]:
    """A scale for each 128 by 128 block."""
    _expect_hopper(gran_k)
    (rows, cols), (down, across) = x.shape, (ceil_div(it, 128) for it in x.shape)
    whole = torch.nn.functional.pad(x.detach(), (0, -cols % 128, 0, -rows % 128))
    blocks = whole.reshape(down, 128, across, 128).transpose(1, 2).flatten(2)
    values, scales = DEFAULT.quantize_fp8(blocks, block=None, power_of_two=bool(use_ue8m0))
    return values.unflatten(2, (128, 128)).transpose(1, 2).reshape(whole.shape)[:rows, :cols].contiguous(), scales
