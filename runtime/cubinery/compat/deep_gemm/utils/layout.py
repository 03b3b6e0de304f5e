"""The alignment of groups and the layout of scales. Our kernels take scales with any strides."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from cubinery._device.views import padded
from cubinery._spec.operations import INDEXED_ROWS
from cubinery.errors import ArgumentError

__all__ = [
    "get_k_alignment_for_contiguous_layout",
    "get_m_alignment_for_contiguous_layout",
    "get_mk_alignment_for_contiguous_layout",
    "get_mn_major_tma_aligned_tensor",
    "get_theoretical_mk_alignment_for_contiguous_layout",
    "get_tma_aligned_size",
    "set_mk_alignment_for_contiguous_layout",
    "transform_sf_into_required_layout",
]


def get_mk_alignment_for_contiguous_layout() -> int:
    """128: each group starts at a multiple of it."""
    return INDEXED_ROWS


get_m_alignment_for_contiguous_layout = get_k_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout


def get_theoretical_mk_alignment_for_contiguous_layout(
    expected_m: int | None = None, num_groups: int | None = None
) -> int:
    """128."""
    return INDEXED_ROWS


def set_mk_alignment_for_contiguous_layout(new_value: int) -> None:
    """Takes only 128."""
    if new_value != INDEXED_ROWS:
        raise ArgumentError(f"the alignment is {new_value!r}; on Hopper it must be {INDEXED_ROWS}")


def get_tma_aligned_size(mn: int, element_size: int) -> int:
    """`mn`, rounded up to whole 16 bytes."""
    return padded(mn, element_size)


def get_mn_major_tma_aligned_tensor(sf: Tensor) -> Tensor:
    """The scales `(..., mn, blocks)`, contiguous in mn and with aligned columns. Those that are so are not copied."""
    *batch, rows, blocks = sf.shape
    column = padded(rows, sf.element_size())
    if sf.stride() == (*[column * blocks] * len(batch), 1, column):
        return sf
    return sf.new_empty((*batch, blocks, column)).mT[..., :rows, :].copy_(sf)


def transform_sf_into_required_layout(
    sf: Tensor,
    mn: int,
    k: int,
    recipe: Any,
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
    psum_layout: Tensor | None = None,
) -> Tensor:
    """As on Hopper: the scales of single rows become contiguous in mn, and those of 128 rows stay as they are."""
    rows, depth = recipe if len(recipe) == 2 else (recipe[not is_sfa], recipe[2])
    if rows not in (1, 128) or depth != 128:
        raise ArgumentError(f"the recipe is {recipe!r}; on Hopper a scale is for 1 or 128 rows by 128")
    shape = (*[num_groups] * (num_groups is not None), -(-mn // rows), -(-k // depth))
    if sf.shape != shape:
        raise ArgumentError(f"sf has the shape {tuple(sf.shape)}; with this recipe it must be {shape}")
    return get_mn_major_tma_aligned_tensor(sf) if rows == 1 else sf
