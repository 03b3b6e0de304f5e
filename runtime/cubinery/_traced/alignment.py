"""The padded copies that the modules make of operands which the kernels cannot take as they are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from cubinery._device.views import ALIGNMENT, padded
from cubinery.errors import ArgumentError


def realigning(call: Callable[..., Any], a: torch.Tensor, b: Any, **keywords: Any) -> Any:
    """If the call is refused, it is repeated with copies of the operands that need them."""
    try:
        return call(a, b, **keywords)
    except ArgumentError:
        given = [a, *(b if type(b) is tuple else (b,))]
        copies = list(map(_aligned, given))
        if all(copy is value for copy, value in zip(copies, given, strict=True)):
            raise
    return call(copies[0], tuple(copies[1:]) if type(b) is tuple else copies[1], **keywords)


def _aligned(x: Any) -> Any:
    """A matrix keeps its contiguous dimension, so that the same kernels serve it."""
    if not isinstance(x, torch.Tensor):
        return x
    if x.dim() >= 2 and x.stride(-2) == 1 and x.stride(-1) != 1:
        transposed = x.mT
        aligned = _aligned(transposed)
        return x if aligned is transposed else aligned.mT
    unit = ALIGNMENT // x.element_size()
    fits = x.dim() in (1, 2) and x.stride(-1) == 1 and all(step % unit == 0 for step in x.stride()[:-1])
    if x.dim() == 0 or (fits and x.storage_offset() % unit == 0):
        return x
    return new_aligned(x, x.shape, x.dtype).copy_(x)


def new_aligned(like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """An empty tensor on the other's device, with padded rows."""
    made = like.new_empty((*shape[:-1], width := padded(shape[-1], dtype.itemsize)), dtype=dtype)
    return made if type(width) is int and width == shape[-1] else made[..., : shape[-1]]
