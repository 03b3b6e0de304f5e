"""A bias is the weight of an input that is always one. As such, its gradient takes the GPU less time than a sum."""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

from cubinery import library, tracing
from cubinery._device import torch_private
from cubinery._device.arrays import dtype_name
from cubinery._device.views import padded
from cubinery._gemm.dispatcher import entry_point
from cubinery._spec.operations import Operation
from cubinery._spec.variant import Variant

_current_stream = torch_private.current_stream()
#: A call tries its operation's signatures one by one, so these are kept apart from the weights'.
BIAS_GRADIENT = Operation("gemm", "alpha", transposed=("a", "b"))
_gradient = entry_point(BIAS_GRADIENT)


def sum_by_product(kernels: library.Library, grad: Tensor) -> Tensor | None:
    """Over the tokens. None if the library has no good kernel for it."""
    return None if (ones := ones_for(kernels, grad)) is None else _gradient(kernels, ones, grad).squeeze_(0)


def ones_for(kernels: library.Library, grad: Tensor) -> Tensor | None:
    """That input, for use on the current stream."""
    shape, dtype, device = grad.shape, grad.dtype, grad.get_device()
    # The kernels refuse other widths, and a refusal is slow.
    if len(shape) < 2 or shape[-1] % 8 or tracing.recordings or not _splits_k(kernels._name, dtype):
        return None
    # A graph must own what it reads, and fills it only when it is replayed.
    ones = _ones.__wrapped__ if torch.cuda.is_current_stream_capturing() else _ones
    return ones(shape[:-1], dtype, device, _current_stream(device))


@lru_cache(maxsize=16)
def _ones(tokens: tuple[int, ...], dtype: torch.dtype, device: int, stream: int) -> Tensor:
    """Each stream has its own, so none reads them before they are filled or after they are freed."""
    return torch.ones(*tokens, padded(1, dtype.itemsize), dtype=dtype, device=torch.device("cuda", device))[..., :1]


@lru_cache(maxsize=16)
def _splits_k(name: str, dtype: torch.dtype) -> bool:
    """Without split K, a few multiprocessors would read the whole matrix."""
    kind = Variant.create(op="gemm", dtype=dtype_name(dtype), layout="mnn")
    variants = (it.variant for index in library.named(name)._indexes_for([kind]) for it in index.kernels)
    return any(isinstance(it, Variant) and (it.split_k or 1) > 1 and it.untiled() == kind for it in variants)
