"""Modules and helpers for torch users. Importing this registers the operators `torch.ops.cubinery`."""

from cubinery._traced import user_operator  # noqa: F401
from cubinery.torch._modules import GatedMLP, Linear, convert
from cubinery.torch._quantize import dequantize, pack_scales, quantize

__all__ = ["GatedMLP", "Linear", "convert", "dequantize", "pack_scales", "quantize"]
