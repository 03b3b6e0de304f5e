"""The linear layers of FP8 checkpoints, as transformers and compressed-tensors load them. Neither is imported here.

Activations are quantised as they come: by blocks for a weight with blocks, and else by tokens. A checkpoint's static
scale for them is not used.
"""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from cubinery._spec.block_scales import SCALE_BLOCK
from cubinery.torch._extensions import Projection, has_class, own_class_of
from cubinery.torch._linear import redirect
from cubinery.torch._operands import PLAIN_TENSORS
from cubinery.torch._weights import FP8, Weight

FINEGRAINED = "transformers.integrations.finegrained_fp8"


def scaled(matrix: Tensor, bias: Tensor | None, scale: Tensor, block: Any) -> Weight | None:
    """`block` is the layer's own account of what shares a scale, or None for a row or the whole matrix."""
    if matrix.dtype != FP8 or type(matrix) not in PLAIN_TENSORS or matrix.shape[-1] % 16:
        return None
    if block is not None:
        return Weight(matrix, bias, scale) if tuple(block) == (SCALE_BLOCK, SCALE_BLOCK) else None
    if matrix.dim() != 2 or scale.numel() not in (1, len(matrix)):
        return None
    return Weight(matrix, bias, scale.reshape(-1).float().expand(len(matrix)))


class _Scaled(Projection):
    def _in_torch(self, x: Tensor) -> Tensor:
        """The layer's own `forward` would need Triton, or expects its weight to have been widened."""
        if (weight := self._weight()) is None:
            return super()._in_torch(x)
        bias = None if weight.bias is None else weight.bias.to(x.dtype)
        return F.linear(x, weight.frozen_if_quantized().widened(x.dtype), bias)


class FineGrainedLinear(_Scaled):
    @staticmethod
    def stands_for(module: nn.Module) -> bool:
        return has_class(module, FINEGRAINED, "FP8Linear")

    def _weight(self) -> Weight | None:
        return scaled(self.weight, self.bias, self.weight_scale_inv, self.block_size)


class RowScaledLinear(_Scaled):
    """What transformers makes of a compressed-tensors checkpoint with `use_optimized_inference`."""

    @staticmethod
    def stands_for(module: nn.Module) -> bool:
        return has_class(module, "transformers.integrations.compressed_tensors", "CompressedTensorsFP8Linear")

    def _weight(self) -> Weight | None:
        return scaled(self.weight, self.bias, self.weight_scale, None)


class CompressedLinear(_Scaled):
    """A `torch.nn.Linear` that compressed-tensors holds in FP8 until the model's first call, which widens them all."""

    @staticmethod
    def stands_for(module: nn.Module) -> bool:
        return own_class_of(module) is nn.Linear and is_compressed(module)

    def _weight(self) -> Weight | None:
        scheme = self.quantization_scheme
        inputs, weights = scheme.input_activations, scheme.weights
        if inputs is None or (inputs.type, inputs.num_bits) != ("float", 8) or scheme.output_activations is not None:
            return None
        if (
            not weights.symmetric
            or weights.strategy not in ("tensor", "channel", "block")
            or not hasattr(self, "weight")
        ):
            return None
        return scaled(self.weight, self.bias, self.weight_scale, weights.block_structure)


def is_compressed(module: nn.Module) -> bool:
    return getattr(module, "quantization_status", None) == "compressed" and hasattr(module, "weight_scale")


def keep_compressed(model: Any) -> None:
    """Takes from a model the hook that would widen its weights, and from its layers their emulation of FP8."""
    for module in model.modules():
        if hook := vars(module).pop("ct_decompress_hook", None):
            hook.remove()
        if isinstance(module, CompressedLinear):
            redirect(module, lambda function: function.__code__.co_name == "quantized_forward")
