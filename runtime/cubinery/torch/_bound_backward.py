"""A layer's backward GEMMs, bound to shapes that keep coming, with one test of their tensors for all three.

A small model's training step is bound by the host, where recognising a call costs about as much as launching it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cubinery import library, tracing
from cubinery._device import torch_private
from cubinery._device.views import ALIGNMENT
from cubinery._launch.guards import LOWEST_ADDRESS
from cubinery._spec.operations import Operation
from cubinery.torch._bias import BIAS_GRADIENT, ones_for
from cubinery.torch._operands import is_transposed

INPUT_GRADIENT = Operation("gemm", "alpha", transposed=("b",))
WEIGHT_GRADIENT = Operation("gemm", "alpha", transposed=("a", "b"))
#: Binding takes about as long as it saves in so many calls. So shapes that seldom repeat are never bound.
CALLS_TO_BIND = 4
#: Beyond this, all are forgotten.
_MOST_SHAPES = 512

_current_stream, _forward_ad = torch_private.current_stream(), torch_private.forward_ad()
_dispatch_modes = torch_private.dispatch_modes()
#: From the output's gradient, the input and the weight, to the three gradients. None for tensors that are not its own.
_Backward = Callable[[Tensor, Tensor, Tensor], Any]


@dataclass
class _Seen:
    backward: _Backward | None = None
    misses: int = 0
    due: int = CALLS_TO_BIND


_seen: dict[tuple, _Seen] = {}


def bound_gradients(name: str, grad: Tensor, x: Any, weight: Tensor, wants: tuple[bool, ...]) -> tuple | None:
    """None unless these shapes have been bound."""
    if type(grad) is not Tensor or x is None or not grad.is_cuda or _dispatch_modes():
        return None
    kernels = library.named(name) if name else library.DEFAULT
    if (seen := _seen.get(key := (kernels, wants, grad.nbytes, weight.nbytes))) is None:
        if len(_seen) >= _MOST_SHAPES:
            _seen.clear()
        seen = _seen[key] = _Seen()
    if seen.backward and (found := seen.backward(grad, x, weight)):
        return found
    seen.misses += 1
    if seen.misses >= seen.due and not tracing.recordings and not torch.cuda.is_current_stream_capturing():
        seen.backward = _bind(kernels, grad, x, weight, wants) or seen.backward
        # Shapes that take turns under one key, or cannot be bound, are tried ever more seldom.
        seen.due *= 4
    return None


def _bind(kernels: library.Library, grad: Tensor, x: Tensor, weight: Tensor, wants: tuple) -> _Backward | None:
    tensors, device, swaps = [grad, x, weight], grad.get_device(), is_transposed(weight)
    check = torch_private.tensor_guard(tensors, [[*it.shape] for it in tensors], [[*it.stride()] for it in tensors])
    ones, own_stream = ones_for(kernels, grad) if wants[2] else None, _current_stream(device)
    by_x = kernels._unchecked(INPUT_GRADIENT, grad, weight) if wants[0] else None
    by_weight = kernels._unchecked(WEIGHT_GRADIENT, *((x, grad) if swaps else (grad, x))) if wants[1] else None
    by_bias = None if ones is None else kernels._unchecked(BIAS_GRADIENT, ones, grad)
    if not check or (bool(by_x), bool(by_weight), bool(by_bias)) != wants:
        return None

    def backward(grad: Tensor, x: Tensor, weight: Tensor) -> tuple | None:
        if not check(grad, x, weight) or _forward_ad._current_level >= 0:
            return None
        at_grad, at_x, at_weight, stream = grad.data_ptr(), x.data_ptr(), weight.data_ptr(), _current_stream(device)
        if (at_grad | at_x | at_weight) % ALIGNMENT or min(at_grad, at_x, at_weight) < LOWEST_ADDRESS:
            return None
        # The ones belong to one stream, and to no graph.
        if by_bias and (stream != own_stream or torch.cuda.is_current_stream_capturing()):
            return None
        return (
            by_x and by_x(stream, at_grad, at_weight),
            by_weight and (by_weight(stream, at_x, at_grad).mT if swaps else by_weight(stream, at_grad, at_x)),
            by_bias and by_bias(stream, Tensor.data_ptr(ones), at_grad).squeeze_(0),
        )

    return backward
