"""Modules that take over the weights of torch's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cubinery.errors import ArgumentError
from cubinery.library import DEFAULT, Library
from cubinery.torch._gradients import GATES, GateFunction, LinearFunction, dense, multiply

#: The gate for each class of activation, torch's and Hugging Face's, by name.
_GATE_OF = {
    **dict.fromkeys(("SiLU", "SiLUActivation"), "swiglu"),
    **dict.fromkeys(("GELUTanh", "PytorchGELUTanh", "NewGELUActivation"), "geglu"),
    "ReLU": "reglu",
    "Sigmoid": "glu",
}
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def _autocasts(tensor: Tensor) -> bool:
    """Torch's rule: autocast leaves integers and float64 alone."""
    return tensor.is_floating_point() and tensor.dtype != torch.float64


def _prepared(x: Tensor, *parameters: Tensor | None) -> tuple[bool, tuple]:
    """Whether autograd must see the call, and its tensors in the type of CUDA's autocast."""
    tensors = (dense(x), *parameters)
    if torch.is_autocast_enabled("cuda"):
        dtype = torch.get_autocast_dtype("cuda")
        tensors = tuple(it.to(dtype) if it is not None and _autocasts(it) else it for it in tensors)
    return torch.is_grad_enabled() and any(it is not None and it.requires_grad for it in tensors), tensors


def _expect_plain(name: str, linear: nn.Module) -> None:
    if type(linear) not in (nn.Linear, Linear):
        raise ArgumentError(f"{name} is a {type(linear).__name__}; only a plain torch.nn.Linear can be taken over")


class Linear(nn.Linear):
    """`torch.nn.Linear` on cubinery's kernels, with the same arguments, parameters and state-dict keys."""

    def __init__(self, *arguments: Any, library: Library | None = None, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._library_name = (library or DEFAULT)._name

    @classmethod
    def from_module(cls, linear: nn.Linear, *, library: Library | None = None) -> Linear:
        """It shares the other's parameters, so tied weights and optimisers go on working."""
        _expect_plain("the module", linear)
        made = cls(linear.in_features, linear.out_features, bias=False, device="meta", library=library)
        made.weight, made.bias = linear.weight, linear.bias
        return made.train(linear.training)

    def forward(self, input: Tensor) -> Tensor:
        differentiates, (x, weight, bias) = _prepared(input, self.weight, self.bias)
        if differentiates:
            return LinearFunction.apply(x, weight, bias, self._library_name)
        return multiply(self._library_name, "gemm", x, weight, rowvec_bias=bias)


class GatedMLP(nn.Module):
    """`down_proj(gate(gate_proj(x), up_proj(x)))` in two launches. It shares the three modules' parameters."""

    def __init__(
        self,
        gate_proj: nn.Linear,
        up_proj: nn.Linear,
        down_proj: nn.Linear,
        *,
        activation: str = "swiglu",
        library: Library | None = None,
    ) -> None:
        super().__init__()
        if activation not in GATES:
            raise ArgumentError(f"activation is {activation!r}; it must be one of {', '.join(GATES)}")
        for name, linear in zip(_PROJECTIONS, (gate_proj, up_proj, down_proj), strict=True):
            _expect_plain(name, linear)
            setattr(self, name, Linear.from_module(linear, library=library))
        if gate_proj.weight.shape != up_proj.weight.shape or (gate_proj.bias is None) != (up_proj.bias is None):
            raise ArgumentError(f"gate_proj is {gate_proj} and up_proj {up_proj}; they must be alike")
        self.activation = activation

    @classmethod
    def from_module(cls, mlp: nn.Module, *, activation: str | None = None, library: Library | None = None) -> GatedMLP:
        """From a module with `gate_proj`, `up_proj` and `down_proj`. Without `activation`, its `act_fn` decides."""
        if others := [key for key in mlp.state_dict() if key.partition(".")[0] not in _PROJECTIONS]:
            raise ArgumentError(f"{type(mlp).__name__} also holds {others[0]}, which a GatedMLP would lose")
        if missing := [name for name in _PROJECTIONS if not hasattr(mlp, name)]:
            raise ArgumentError(f"{type(mlp).__name__} has no {missing[0]}. Pass its three modules to GatedMLP.")
        function = getattr(mlp, "act_fn", None)
        is_tanh_gelu = isinstance(function, nn.GELU) and function.approximate == "tanh"
        activation = activation or ("geglu" if is_tanh_gelu else _GATE_OF.get(type(function).__name__))
        if activation is None:
            raise ArgumentError(f"act_fn is {function}, which names no gate. Pass activation=: {', '.join(GATES)}")
        made = cls(*(getattr(mlp, name) for name in _PROJECTIONS), activation=activation, library=library)
        return made.train(mlp.training)

    def forward(self, x: Tensor) -> Tensor:
        gate_proj, up_proj, name = self.gate_proj, self.up_proj, self.gate_proj._library_name
        bias = None if gate_proj.bias is None else torch.cat((gate_proj.bias, up_proj.bias))
        differentiates, (x, gate, up, bias) = _prepared(x, gate_proj.weight, up_proj.weight, bias)
        if differentiates:
            hidden = GateFunction.apply(x, gate, up, bias, self.activation, name)
        else:
            hidden = multiply(name, "gemm_gated", x, (gate, up), activation=self.activation, rowvec_bias=bias)
        return self.down_proj(hidden)

    def extra_repr(self) -> str:
        return f"activation={self.activation}"


def convert(model: nn.Module, *, gated: Sequence[type] = (), library: Library | None = None) -> nn.Module:
    """In place, make each plain `torch.nn.Linear` a `Linear`, and each module of a `gated` class a `GatedMLP`.

    Returns the model, or its replacement if it is such a module itself.
    """
    if type(model) in gated:
        return GatedMLP.from_module(model, library=library)
    if type(model) is nn.Linear:
        return Linear.from_module(model, library=library)
    for name, child in list(model._modules.items()):
        if child is not None:
            setattr(model, name, convert(child, gated=gated, library=library))
    return model
