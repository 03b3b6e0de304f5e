"""Modules that hold 4-bit weights. On the CPU, and for a gradient, torch multiplies by a dense copy of one matrix."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cubinery._spec.packing import VERSION
from cubinery.errors import ArgumentError
from cubinery.torch import _experts
from cubinery.torch._extensions import Extension, Projection, extend
from cubinery.torch._findings import attributes
from cubinery.torch._four_bit.weight import PackedWeight
from cubinery.torch._gradients import Settings
from cubinery.torch._moe.layer import contract, expand
from cubinery.torch._moe.routing import route
from cubinery.torch._operands import dense, prepare
from cubinery.torch._served import INFERENCE
from cubinery.torch._weights import Weight, project

_PACKED = f"_packed_v{VERSION}"


def hold(module: nn.Module, name: str, weight: PackedWeight) -> None:
    """As integer buffers, which move with the module, and which a change of its dtype leaves alone.

    The name has the order's version, so that another release's state dict does not load.
    """
    module.register_buffer(name + _PACKED, weight.data)
    module.register_buffer(f"{name}_order", weight.order)
    setattr(module, f"_{name}_packing", (weight.packing, weight.order_digest))


def held(module: Any, name: str) -> PackedWeight:
    buffers, (packing, digest) = module._buffers, getattr(module, f"_{name}_packing")
    return PackedWeight(buffers[name + _PACKED], packing, buffers[f"{name}_order"], digest)


def _in_torch(x: Tensor, matrix: PackedWeight, bias: Tensor | None) -> Tensor:
    return F.linear(x, matrix.dequantize(x.dtype), None if bias is None else bias.to(x.dtype))


def _taken(x: Tensor, *others: Tensor | None) -> Tensor | None:
    """The input as the kernels take it, or None if the call is one for torch."""
    wants_gradient = torch.is_grad_enabled() and any(it is not None and it.requires_grad for it in (x, *others))
    return None if wants_gradient or (prepared := prepare((x,), True)) is None else prepared[1][0]


class PackedLinear(Projection):
    """A linear layer with a 4-bit weight, for bf16 or fp16 inputs.

    On the CPU, and where the input needs a gradient, torch multiplies by a dense copy of the weight.

    Args:
        weight: A `PackedWeight` of `(out_features, in_features)`. The attribute of that name gives it back.
        bias: `(out_features,)`. It becomes a frozen parameter.
    """

    _findings, _findings_key = attributes(INFERENCE).values()

    def __init__(self, weight: PackedWeight, bias: Tensor | None = None) -> None:
        super().__init__()
        if not isinstance(weight, PackedWeight) or len(weight.shape) != 2:
            raise ArgumentError(f"weight is {weight!r:.80}; it must be a PackedWeight of two dimensions")
        self.out_features, self.in_features = weight.shape
        if bias is not None and bias.shape != (self.out_features,):
            raise ArgumentError(f"bias has the shape {tuple(bias.shape)}; it must be ({self.out_features},)")
        hold(self, "weight", weight)
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach(), requires_grad=False))

    __reduce_ex__ = nn.Module.__reduce_ex__

    @property
    def weight(self) -> PackedWeight:
        return held(self, "weight")

    def _weight(self) -> Weight:
        return Weight(held(self, "weight"), self._parameters["bias"])

    def forward(self, input: Tensor) -> Tensor:
        weight = self._weight()
        if (x := _taken(input, weight.bias)) is None:
            return _in_torch(input, weight.matrix, weight.bias)
        if weight.bias is not None and weight.bias.dtype != x.dtype:
            weight = Weight(weight.matrix, weight.bias.to(x.dtype))
        return project(Settings(self._library_name, self._batch_invariant), "gemm", x, weight).contiguous()

    def extra_repr(self) -> str:
        return f"{self.weight!r}, bias={self.bias is not None}"


class PackedExperts(Extension):
    """transformers' experts. A gate and an up that cannot be one weight stay two, and torch applies the gate."""

    #: The names of what `hold` has put here: one or two first weights, and the second.
    _held: tuple[str, ...] = ()

    def _weights(self) -> tuple[Weight, ...]:
        biases = [self._parameters.get(f"{name}_bias") for name in self._held]
        return tuple([Weight(held(self, name), bias) for name, bias in zip(self._held, biases, strict=True)])

    def _gate(self: Any, parts: list[Tensor]) -> Tensor:
        joined = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        return self._apply_gate(joined) if self.has_gate else self.act_fn(joined)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """The names are those of transformers' registry."""
        tokens, ids, factors, [*ups, down] = hidden_states, top_k_index, top_k_weights, self._weights()
        if (x := _taken(tokens, factors, down.bias)) is None:
            return self._in_torch(tokens, ids, factors)
        if len(ups) == 1 and (out := _experts.run(self, tokens, ids, factors)) is not None:
            return out
        how = Settings(self._library_name, self._batch_invariant)
        routing = route(how.library_name, ids, down.matrix.shape[0])
        hidden = self._gate([expand(how, x, up, routing, None) for up in ups])
        return contract(how, dense(hidden.to(x.dtype)), down, routing, factors).to(tokens.dtype)

    def _in_torch(self, tokens: Tensor, ids: Tensor, factors: Tensor) -> Tensor:
        [*ups, down], out = self._weights(), torch.zeros_like(tokens, dtype=torch.float32)

        def apply(x: Tensor, weight: Weight, expert: int) -> Tensor:
            return _in_torch(x, weight.matrix[expert], None if weight.bias is None else weight.bias[expert])

        for expert in filter(range(down.matrix.shape[0]).__contains__, ids.unique().tolist()):
            token, slot = torch.where(ids == expert)
            rows = apply(self._gate([apply(tokens[token], up, expert) for up in ups]), down, expert)
            out = out.index_add(0, token, rows.float() * factors[token, slot, None])
        return out.to(tokens.dtype)


def pack_experts(module: Any, attribute: str, weights: list[PackedWeight]) -> None:
    """In place of one of its parameters, the module gets this weight, or this gate and up."""
    names = [attribute] if len(weights) == 1 else ["gate_proj", "up_proj"]
    delattr(module, attribute)
    for name, weight in zip(names, weights, strict=True):
        hold(module, name, weight)
    order = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")
    extend(module, PackedExperts, _held=tuple(it for it in order if it + _PACKED in module._buffers))
