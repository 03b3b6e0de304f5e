"""A vision transformer's patch embedding. It is written as a convolution, and is a linear layer of each patch."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling

from cubinery.torch._extensions import Extension, own_class_of
from cubinery.torch._findings import findings_of
from cubinery.torch._gradients import Settings
from cubinery.torch._operands import PLAIN_TENSORS, is_ordinary
from cubinery.torch._weights import Weight, linear, prepare_layer

#: cuDNN pads an image's few channels to 8, in a pass of its own. With more channels, or smaller patches, it does well.
_MOST_CHANNELS, _LEAST_SIDE = 4, 8
#: A training step on fewer values, about 28 images of 224 by 224, is bound by the host, where the copies cost time.
LEAST_TO_TRAIN = 2**22


def embeds_patches(conv: Any) -> bool:
    is_of_images = own_class_of(conv) is nn.Conv2d and conv.in_channels <= _MOST_CHANNELS
    return (
        is_of_images and _tiles_its_input(conv) and min(conv.kernel_size) >= _LEAST_SIDE and not conv.out_channels % 8
    )


def _tiles_its_input(conv: Any) -> bool:
    is_dense = conv.groups == 1 and conv.dilation == (1, 1)
    return is_dense and conv.stride == conv.kernel_size and conv.padding in ((0, 0), "valid")


class PatchEmbedding(Extension):
    """A compiler gets the convolution, whose dynamic sizes need not be whole patches."""

    def forward(self, input: Tensor) -> Tensor:
        out = None if is_compiling() else _embedded(self, input)
        return super().forward(input) if out is None else out


def _is_channels_first(it: Any) -> bool:
    """Torch's result would have other strides after a tensor whose channels are last, even a single one."""
    return type(it) in PLAIN_TENSORS and it.dim() == 4 and it.is_contiguous() and it.stride(1) != 1


def _embedded(conv: Any, x: Any) -> Tensor | None:
    """None for a call that is torch's. To read a parametrized weight here would compute it twice."""
    held, found = conv._parameters, findings_of(conv)
    if not (is_ordinary(x) and _is_channels_first(x) and _is_channels_first(kernel := held.get("weight"))):
        return None
    if "bias" not in held or "_conv_forward" in vars(conv) or not _tiles_its_input(conv):
        return None
    (batch, channels, rows, cols), (height, width) = x.shape, conv.kernel_size
    if kernel.shape[1:] != (channels, height, width) or rows % height or cols % width or x.numel() == 0:
        return None
    weight = Weight(kernel.flatten(1), held["bias"])
    if not found.form.serves(weight) or (prepared := prepare_layer(x, (weight,), True)) is None:
        return None
    differentiates, x, (weight,) = prepared
    if (x.dtype, differentiates) not in found.served:
        return None
    if differentiates and x.numel() < LEAST_TO_TRAIN and not conv._batch_invariant:
        return None
    patches = x.view(batch, channels, rows // height, height, cols // width, width).permute(0, 2, 4, 1, 3, 5).flatten(3)
    # Patches of 14 by 14 make rows that are no multiple of 16 bytes.
    if padding := -(channels * height * width) % 8:
        patches, weight = F.pad(patches, (0, padding)), Weight(F.pad(weight.matrix, (0, padding)), weight.bias)
    out = linear(Settings(conv._library_name, conv._batch_invariant), patches, weight, differentiates)
    return out.permute(0, 3, 1, 2).contiguous()
