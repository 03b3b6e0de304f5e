"""Whether the kernels take a module's tensors, and in which types."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from cubinery import tracing
from cubinery._device import torch_private
from cubinery._device.views import padded
from cubinery.errors import ArgumentError

#: Any other class, such as a sharded or a quantised tensor, has a meaning of its own for `F.linear`.
PLAIN_TENSORS = (Tensor, nn.Parameter, *torch_private.fake_classes())
_transforms_are_active, _forward_ad = torch_private.transforms_are_active(), torch_private.forward_ad()
_any_autocast, _jit_tracer = torch_private.any_autocast(), torch_private.jit_tracer()
_HALVES, _STRIDED, _Parameter = (torch.bfloat16, torch.float16), torch.strided, nn.Parameter


def prepare(tensors: tuple, optional: bool) -> tuple[bool, tuple] | None:
    """Whether autograd must see the call, and the input and parameters as the kernels take them, after CUDA's autocast.

    With `optional`, None if the call is one for torch.
    """
    if (wants_gradient := _as_usual(tensors)) is not None:
        return wants_gradient and torch.is_grad_enabled(), tensors
    x, wants_gradient = tensors[0], False
    if optional and not isinstance(x, Tensor):
        return None
    autocast = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None
    suits = not optional or (_is_ordinary(x) and (autocast or x.dtype) in _HALVES)
    for tensor in tensors:
        if tensor is None:
            continue
        if tensor.is_meta and not (x.is_meta or tracing.recordings):
            # An operator would take the call for a traced one, and return an output that nothing wrote.
            raise ArgumentError(f"a parameter is on the meta device and the input on {x.device}; load the weights")
        if optional and suits:
            is_plain = type(tensor) in PLAIN_TENSORS and tensor.layout == torch.strided
            suits = is_plain and (tensor.dtype == x.dtype if autocast is None else _autocasts(tensor))
        wants_gradient = wants_gradient or tensor.requires_grad
    if not suits:
        return None
    if autocast is not None:
        tensors = tuple(it.to(autocast) if it is not None and _autocasts(it) else it for it in tensors)
    if x.shape[-1] == 1:
        tensors = tuple(it if it is None or it.dim() < 2 else dense(it) for it in tensors)
    elif x.stride()[-1] != 1:
        tensors = (dense(tensors[0]), *tensors[1:])
    return wants_gradient and torch.is_grad_enabled(), tensors


def _as_usual(tensors: tuple) -> bool | None:
    """Whether a tensor requires a gradient, in the usual call, which needs nothing done; else None. It saves time."""
    x = tensors[0]
    if is_dynamo_compiling() or type(x) is not Tensor or not x.is_cuda or (dtype := x.dtype) not in _HALVES:
        return None
    if _any_autocast() or _transforms_are_active() or _forward_ad._current_level >= 0 or _jit_tracer() or x.is_nested:
        return None
    if x.layout is not _STRIDED or not x.is_contiguous() or x.shape[-1] == 1:
        return None
    wants_gradient = x.requires_grad
    for it in tensors[1:]:
        if it is not None:
            if type(it) is not _Parameter or it.dtype is not dtype or not it.is_cuda or it.layout is not _STRIDED:
                return None
            wants_gradient = wants_gradient or it.requires_grad
    return wants_gradient


def dense(x: Tensor) -> Tensor:
    """Contiguous in its last dimension. A single column is padded, or it would count as contiguous in its rows."""
    if x.shape[-1] == 1:
        return F.pad(x, (0, padded(1, x.element_size()) - 1))[..., :1]
    return x if x.stride()[-1] == 1 else x.contiguous()


def _autocasts(tensor: Tensor) -> bool:
    """Torch's rule: autocast leaves integers and float64 alone."""
    return tensor.is_floating_point() and tensor.dtype != torch.float64


def on_device(x: Tensor) -> bool:
    if x.is_cuda or not tracing.recordings:
        return x.is_cuda
    return is_dynamo_compiling() or tracing.diverts(x) or tracing.runs_on_cpu(x)


def _is_ordinary(x: Tensor) -> bool:
    """Whether a launch can stand for torch's operator. `torch.func`, forward mode and `jit.trace` would not see it."""
    if type(x) not in PLAIN_TENSORS or x.is_nested or not on_device(x):
        return False
    return not (_transforms_are_active() or _forward_ad._current_level >= 0 or torch.jit.is_tracing())
