"""RMSNorms that a model writes out in six or more operations. Torch has one kernel for them, and one for a gradient."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from cubinery._device.torch_private import constant_for_dynamo
from cubinery.torch._extensions import Extension
from cubinery.torch._operands import HALVES, is_ordinary
from cubinery.torch._proof.norms import prove_norm


def may_be_a_norm(module: nn.Module) -> bool:
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    return weight is not None and type(weight) is nn.Parameter and weight.dim() == 1 and not module._modules


class FusedNorm(Extension):
    """A compiler gets the module's own `forward`, which it can fuse with what surrounds it."""

    def _prove(self) -> tuple:
        return prove_norm(self._own_class, self)

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        if is_compiling():
            # Through `super()`, a compiled model would test the class's bases for each norm, in every call.
            if _is_unpatched(type(self)):
                return self._own_forward(*arguments, **keywords)
        elif len(arguments) == 1 and not keywords:
            x, weight = arguments[0], self._parameters.get("weight")
            for formula in self._findings.formulas:
                if _fits(x, weight) and formula.guard(self, formula.constants):
                    if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
                        # Torch saves the very input, to which a residual may yet be added in place.
                        x = x.clone()
                    return torch.rms_norm(x, weight.shape, weight, formula.eps)
        return super().forward(*arguments, **keywords)


@constant_for_dynamo
def _is_unpatched(cls: Any) -> bool:
    return cls._own_forward is cls._own_class.forward


def _fits(x: Any, weight: Any) -> bool:
    """Whether torch's result would have the type and the strides of the module's own."""
    if type(x) is not Tensor or type(weight) is not nn.Parameter or not is_ordinary(x):
        return False
    alike = x.dtype is weight.dtype and x.dtype in HALVES and x.shape[-1:] == weight.shape
    return alike and x.is_contiguous() and not torch.is_autocast_enabled("cuda")
