"""Modules and helpers for torch users. Importing this registers the operators `torch.ops.cubinery`."""

from cubinery._traced import user_operator  # noqa: F401
from cubinery.torch._convert import convert
from cubinery.torch._coverage import coverage
from cubinery.torch._four_bit.layers import PackedLinear
from cubinery.torch._four_bit.pretrained import from_pretrained
from cubinery.torch._four_bit.weight import PackedWeight
from cubinery.torch._linear import Linear
from cubinery.torch._loss.function import linear_cross_entropy
from cubinery.torch._modules import GatedMLP
from cubinery.torch._moe.layer import moe
from cubinery.torch._quantize import dequantize, pack_scales, quantize

__all__ = [
    "GatedMLP",
    "Linear",
    "PackedLinear",
    "PackedWeight",
    "convert",
    "coverage",
    "dequantize",
    "from_pretrained",
    "linear_cross_entropy",
    "moe",
    "pack_scales",
    "quantize",
]
