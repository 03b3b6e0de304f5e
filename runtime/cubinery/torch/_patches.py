"""A vision transformer's patch embedding. It is written as a convolution, and is a linear layer of each patch."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from cubinery._device.torch_private import is_exporting
from cubinery.torch._extensions import Extension, own_class_of
from cubinery.torch._findings import findings_of
from cubinery.torch._gradients import Settings
from cubinery.torch._operands import PLAIN_TENSORS
from cubinery.torch._weights import Weight, linear, prepare_layer

#: cuDNN pads an image's few channels to 8, in a pass of its own. With more channels, or smaller patches, it does well.
_MOST_CHANNELS, _LEAST_SIDE = 4, 8


def embeds_patches(conv: Any) -> bool:
    is_of_images = own_class_of(conv) is nn.Conv2d and conv.in_channels <= _MOST_CHANNELS
    return (
        is_of_images and _tiles_its_input(conv) and min(conv.kernel_size) >= _LEAST_SIDE and not conv.out_channels % 8
    )


def _tiles_its_input(conv: Any) -> bool:
    is_dense = conv.groups == 1 and conv.dilation == (1, 1)
    return is_dense and conv.stride == conv.kernel_size and conv.padding in ((0, 0), "valid")


class PatchEmbedding(Extension):
    def forward(self, input: Tensor) -> Tensor:
        out = _embedded(self, input)
        return super().forward(input) if out is None else out


def _embedded(conv: Any, x: Any) -> Tensor | None:
    """None for a call that is torch's. In another memory format, its result would have other strides."""
    kernel, found = conv.weight, findings_of(conv)
    if type(x) not in PLAIN_TENSORS or type(kernel) not in PLAIN_TENSORS or x.is_nested or is_exporting():
        return None
    if x.dim() != 4 or not (_tiles_its_input(conv) and x.is_contiguous() and kernel.is_contiguous()):
        return None
    (batch, channels, rows, cols), (height, width) = x.shape, conv.kernel_size
    if kernel.shape[1:] != (channels, height, width) or rows % height or cols % width or x.numel() == 0:
        return None
    weight = Weight(kernel.flatten(1), conv.bias)
    if not found.form.serves(weight) or (prepared := prepare_layer(x, (weight,), True)) is None:
        return None
    differentiates, x, (weight,) = prepared
    if (x.dtype, differentiates) not in found.served:
        return None
    patches = x.view(batch, channels, rows // height, height, cols // width, width).permute(0, 2, 4, 1, 3, 5).flatten(3)
    # Patches of 14 by 14 make rows that are no multiple of 16 bytes.
    if padding := -(channels * height * width) % 8:
        patches, weight = F.pad(patches, (0, padding)), Weight(F.pad(weight.matrix, (0, padding)), weight.bias)
    out = linear(Settings(conv._library_name, conv._batch_invariant), patches, weight, differentiates)
    return out.permute(0, 3, 1, 2).contiguous()
