"""How the modules' functions reach autograd. `torch.export` keeps no `autograd.Function`'s backward, so it gets
operators with gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from cubinery._device import torch_private
from cubinery._device.torch_private import is_exporting
from cubinery.torch import _gradients
from cubinery.torch._gradients import GateFunction, LinearFunction, MLPFunction, activated

_transforms_are_active = torch_private.transforms_are_active()
_apply_linear, _apply_mlp = map(torch_private.bare_apply, (LinearFunction, MLPFunction))


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, library: str, invariant: bool) -> Tensor:
    with torch.no_grad():
        return _gradients.multiply(library, invariant, "gemm", x, weight, rowvec_bias=bias)


def _save_linear(ctx: Any, inputs: tuple, output: Tensor) -> None:
    x, weight, _, ctx.name, _ = inputs
    ctx.save_for_backward(x, weight)


def _gate(
    x: Tensor, gate: Tensor, up: Tensor, bias: Tensor | None, activation: str, library: str, invariant: bool
) -> tuple[Tensor, Tensor]:
    with torch.no_grad():
        return activated(x, gate, up, bias, activation, library, invariant)


def _save_gate(ctx: Any, inputs: tuple, output: tuple) -> None:
    x, gate, up, _, ctx.activation, ctx.name, _ = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(x, gate, up, output[1])


def _define(name: str, forward: Any, save: Any, backward: Any) -> None:
    operator = torch.library.custom_op(f"cubinery::{name}", forward, mutates_args=())
    operator.register_fake(forward)
    operator.register_autograd(lambda ctx, grad, *unused: backward(ctx, grad), setup_context=save)


_define("linear", _linear, _save_linear, LinearFunction.backward)
_define("gate", _gate, _save_gate, GateFunction.backward)


def _is_eager() -> bool:
    return not (is_dynamo_compiling() or is_compiling() or _transforms_are_active())


def differentiable_linear(*arguments: Any) -> Tensor:
    """`LinearFunction`, also while a program is exported."""
    if _is_eager():
        return _apply_linear(*arguments)
    return (torch.ops.cubinery.linear if is_exporting() else LinearFunction.apply)(*arguments)


def differentiable_gate(*arguments: Any) -> Tensor:
    """`GateFunction`, likewise."""
    return torch.ops.cubinery.gate(*arguments)[0] if is_exporting() else GateFunction.apply(*arguments)


def differentiable_mlp(*arguments: Any) -> Tensor:
    """`MLPFunction`, which is not for export."""
    return _apply_mlp(*arguments) if _is_eager() else MLPFunction.apply(*arguments)
