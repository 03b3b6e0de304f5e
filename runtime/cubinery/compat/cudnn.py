"""The interface of cuDNN's block-scaled GEMM with amax, for torch tensors.

It is batch-last: A is `(m, k, l)`, B `(n, k, l)`, C `(m, n, l)`, the scales `(32, 4, Rm, 4, Rk, l)` and amax
`(1, 1, 1)`. On Hopper the tile and the cluster are hints, which selection does not follow.
"""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch

from cubinery import tracing
from cubinery._device import allocators, arrays, streams
from cubinery._gemm.api import Tensor
from cubinery._gemm.dispatcher import entry_point
from cubinery._spec.operations import TERMS, Operation
from cubinery._traced.alignment import new_aligned
from cubinery.errors import ArgumentError
from cubinery.library import DEFAULT

__all__ = ["GemmAmaxSm100", "gemm_amax_wrapper_sm100"]

_running_amax = entry_point(
    Operation("gemm_amax", TERMS["amax"]._replace(role="running"), ragged="", scale_layout="swizzled", out_dtype="fp32")
)


def _batch_first(name: str, tensor: Tensor) -> Tensor:
    order = (5, 2, 4, 0, 1, 3) if name.startswith("sf") else (2, 0, 1)
    if not isinstance(tensor, torch.Tensor) or tensor.dim() != len(order):
        found = f"has the shape {tuple(tensor.shape)}" if isinstance(tensor, torch.Tensor) else "is not a torch tensor"
        raise ArgumentError(f"{name} {found}; it must have {len(order)} dimensions, with the batch last")
    return tensor.permute(order)


def _operands(*tensors: Tensor) -> list[Tensor]:
    return list(map(_batch_first, ("a", "b", "sfa", "sfb", "c"), tensors))


def _expect_fp32(acc_dtype: Any) -> None:
    if acc_dtype != torch.float32:
        raise ArgumentError(f"acc_dtype is {acc_dtype}; it must be torch.float32")


def _m_major(a: Tensor, b: Tensor, dtype: torch.dtype, stream: Any) -> Tensor:
    l, m, _ = a.shape
    n = b.shape[1] // (2 if arrays.dtype_name(dtype) in ("e2m1", "uint8") else 1)
    on_stream = stream is not None and a.is_cuda and not tracing.diverts(a)
    with allocators.of(a).on(streams.handle(stream), a.get_device()) if on_stream else nullcontext():
        return new_aligned(a, (l, n, m), dtype).mT


class GemmAmaxSm100:
    """`cubinery.gemm_amax` as an object: make it from tensors like those of the calls, then `execute` it.

    Args:
        sample_a, sample_b, sample_c: `(m, k, l)`, `(n, k, l)`, and the output `(m, n, l)`.
        sample_sfa, sample_sfb: Their scales, `(32, 4, ceil(rows / 128), 4, ceil(k / sf_vec_size / 4), l)`.
        sample_amax: fp32 `(1, 1, 1)`.
        acc_dtype: It must be `torch.float32`.
        mma_tiler_mn, cluster_shape_mn: They are accepted and not followed.
        sf_vec_size: How many values share a scale: 32 or 16.
    """

    # fmt: off
    def __init__(
        self, sample_a: Tensor, sample_b: Tensor, sample_sfa: Tensor, sample_sfb: Tensor, sample_c: Tensor,
        sample_amax: Tensor, acc_dtype: Any = torch.float32, mma_tiler_mn: tuple[int, int] = (128, 128),
        cluster_shape_mn: tuple[int, int] = (1, 1), sf_vec_size: int = 32,
    ) -> None:
        self._samples = (sample_a, sample_b, sample_sfa, sample_sfb, sample_c)
        self._amax, self._acc_dtype, self._sf_vec_size = sample_amax, acc_dtype, sf_vec_size

    def check_support(self) -> bool:
        """True, or an error that gives the rule or the manifest entry that is missing."""
        _expect_fp32(self._acc_dtype)
        *inputs, c = _operands(*self._samples)
        DEFAULT.bind("gemm_amax", *inputs, out=c, amax_out=self._amax, sf_vec_size=self._sf_vec_size)
        return True

    def compile(self, current_stream: Any = None) -> None:
        """Loads the kernel. Nothing is compiled, and `current_stream` is unused."""
        self.check_support()

    def execute(
        self, a_tensor: Tensor, b_tensor: Tensor, sfa_tensor: Tensor, sfb_tensor: Tensor, c_tensor: Tensor,
        amax_tensor: Tensor, current_stream: Any = None, skip_compile: bool = False,
    ) -> None:
        """Launches the product.

        Args:
            a_tensor, b_tensor, sfa_tensor, sfb_tensor, c_tensor: Like the samples.
            amax_tensor: It keeps the larger of its value and this product's largest magnitude.
            current_stream: As `stream` in `cubinery.gemm`.
            skip_compile: It is accepted and changes nothing.
        """
        _expect_fp32(self._acc_dtype)
        *inputs, c = _operands(a_tensor, b_tensor, sfa_tensor, sfb_tensor, c_tensor)
        options = {"sf_vec_size": self._sf_vec_size, "stream": current_stream}
        _running_amax(DEFAULT, *inputs, out=c, amax_out=amax_tensor, **options)


def gemm_amax_wrapper_sm100(
    a_tensor: Tensor,
    b_tensor: Tensor,
    sfa_tensor: Tensor,
    sfb_tensor: Tensor,
    c_major: str = "n",
    c_dtype: Any = torch.float32,
    acc_dtype: Any = torch.float32,
    mma_tiler_mn: tuple[int, int] = (128, 128),
    cluster_shape_mn: tuple[int, int] = (1, 1),
    sf_vec_size: int = 32,
    stream: Any = None,
) -> tuple[Tensor, Tensor]:
    # fmt: on
    """`cubinery.gemm_amax` with the batch last.

    Args:
        a_tensor, b_tensor, sfa_tensor, sfb_tensor, acc_dtype, mma_tiler_mn, cluster_shape_mn, sf_vec_size: As for
            `GemmAmaxSm100`.
        c_major: The output's contiguous dimension, "n" or "m".
        c_dtype: Its torch dtype.
        stream: As in `cubinery.gemm`.

    Returns:
        `(c, amax)`, newly allocated: `(m, n, l)` and `(1, 1, 1)`.
    """
    _expect_fp32(acc_dtype)
    if c_major not in ("m", "n"):
        raise ArgumentError(f"c_major is {c_major!r}; it must be 'm' or 'n'")
    a, b, sfa, sfb = _operands(a_tensor, b_tensor, sfa_tensor, sfb_tensor)
    if not isinstance(c_dtype, torch.dtype):
        raise ArgumentError(f"c_dtype is {c_dtype!r}; it must be a torch dtype")
    out = _m_major(a, b, c_dtype, stream) if c_major == "m" else None
    c, amax = DEFAULT.gemm_amax(a, b, sfa, sfb, out=out, out_dtype=c_dtype, sf_vec_size=sf_vec_size, stream=stream)
    return c.view(c_dtype).permute(1, 2, 0), amax.view(1, 1, 1)
