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
#: The types of activations.
HALVES = (torch.bfloat16, torch.float16)
#: Guards that recognise the usual calls in a tenth of the time, by their number of tensors and `optional`.
_usual: dict[tuple[int, bool], tuple] = {}
_MOST_USUAL = 16


def prepare(tensors: tuple, optional: bool) -> tuple[bool, tuple] | None:
    """Whether autograd must see the call, and the input and parameters as the kernels take them, after CUDA's autocast.

    With `optional`, None if the call is one for torch.
    """
    x, is_eager = tensors[0], not is_dynamo_compiling() and _forward_ad._current_level < 0
    if is_eager:
        given = [it for it in tensors if it is not None]
        for check, wants_gradient in _usual.get((len(given), optional), ()):
            if check(*given) and x.size(-1) != 1:
                return wants_gradient and torch.is_grad_enabled(), tensors
    wants_gradient = False
    if optional and not isinstance(x, Tensor):
        return None
    autocast = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None
    suits = not optional or (is_ordinary(x) and (autocast or x.dtype) in HALVES)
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
    elif is_eager and autocast is None:
        _remember(tensors, optional, wants_gradient)
    return wants_gradient and torch.is_grad_enabled(), tensors


def _remember(tensors: tuple, optional: bool, wants_gradient: bool) -> None:
    """A call that needed nothing done. The guard covers all that `prepare` asked, but the width and forward mode."""
    given = [it for it in tensors if it is not None]
    if all(type(it) in (Tensor, nn.Parameter) and it.is_cuda and it.layout == torch.strided for it in given):
        shapes, strides = ([[None] * it.dim() for it in given] for _ in range(2))
        strides[0][-1] = 1  # type: ignore[call-overload]
        if check := torch_private.tensor_guard(given, shapes, strides):
            key = len(given), optional
            _usual[key] = ((check, wants_gradient), *_usual.get(key, ())[: _MOST_USUAL - 1])


def dense(x: Tensor) -> Tensor:
    """Contiguous in its last dimension. A single column is padded, or it would count as contiguous in its rows."""
    if x.shape[-1] == 1:
        return F.pad(x, (0, padded(1, x.element_size()) - 1))[..., :1]
    return x if x.stride()[-1] == 1 else x.contiguous()


def transposed(weight: Tensor) -> Tensor:
    """For `prepare`. Dynamo would make a guard of `weight.mT.requires_grad`, and then fails if guards are filtered."""
    return weight.transpose(-2, -1)


def is_transposed(weight: Tensor) -> bool:
    strides = weight.stride()
    return strides[-1] != 1 and strides[-2] == 1


def _autocasts(tensor: Tensor) -> bool:
    """Torch's rule: autocast leaves integers and float64 alone."""
    return tensor.is_floating_point() and tensor.dtype != torch.float64


def on_device(x: Tensor) -> bool:
    if x.is_cuda or not tracing.recordings:
        return x.is_cuda
    return is_dynamo_compiling() or tracing.diverts(x) or tracing.runs_on_cpu(x)


def expect_on_device(x: Tensor) -> None:
    """For a function that cannot leave its call to torch."""
    if not (torch.compiler.is_compiling() or on_device(x) or torch_private.is_fake(x)):
        hint = ", or trace the call under cubinery.compile_only()" * x.is_meta
        raise ArgumentError(f"x is on {x.device}; move it to a CUDA device{hint}")


def is_ordinary(x: Tensor) -> bool:
    """Whether a launch can stand for torch's operator. `torch.func`, forward mode and `jit.trace` would not see it."""
    if type(x) not in PLAIN_TENSORS or x.is_nested or not on_device(x):
        return False
    return not (_transforms_are_active() or _forward_ad._current_level >= 0 or torch.jit.is_tracing())


def group_of_each_row(offsets: Tensor, rows: int) -> Tensor:
    """Rows past the last group count as its own."""
    # The cast makes a copy. Inductor in torch 2.11 would search a slice from the start of its storage.
    return torch.bucketize(torch.arange(rows, device=offsets.device), offsets[1:-1].long(), right=True)
