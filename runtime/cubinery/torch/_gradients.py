"""The forward and backward GEMMs of the modules. They need the layouts `kkn`, `knn` and `mnn`."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cubinery import library
from cubinery._device import torch_private
from cubinery._traced import projections
from cubinery._traced.alignment import new_aligned, realigning
from cubinery.errors import ArgumentError
from cubinery.torch._operands import dense

_aten, _dispatch_modes = torch.ops.aten, torch_private.dispatch_modes()

#: For each gate: the function of g, and from an incoming gradient and g, the gradient of g.
GATES = {
    "swiglu": (F.silu, _aten.silu_backward),
    "geglu": (partial(F.gelu, approximate="tanh"), partial(_aten.gelu_backward, approximate="tanh")),
    "reglu": (F.relu, lambda grad, g: grad * (g > 0)),
    "glu": (torch.sigmoid, lambda grad, g: _aten.sigmoid_backward(grad, g.sigmoid())),
}


def expect_gate(activation: str) -> None:
    if activation not in GATES:
        raise ArgumentError(f"activation is {activation!r}; it must be one of {', '.join(GATES)}")


class Settings(NamedTuple):
    """How a module's calls run."""

    library_name: str
    batch_invariant: bool

    @classmethod
    def of(cls, given: library.Library | None, batch_invariant: bool) -> Settings:
        if not isinstance(batch_invariant, bool):
            raise ArgumentError(f"batch_invariant is {batch_invariant!r}; it must be False or True")
        return cls("" if given is None else given._name, batch_invariant)

    @property
    def attributes(self) -> dict[str, Any]:
        """As `Linear` and `GatedMLP` hold them, and their pickles."""
        return {"_library_name": self.library_name, "_batch_invariant": self.batch_invariant}


def multiply(name: str, invariant: bool, op: str, a: Tensor, b: Any, **options: Any) -> Any:
    """An operation of the library with this name. An operand that is misaligned is copied."""
    if torch.compiler.is_dynamo_compiling() or type(a) is not Tensor or _dispatch_modes():
        return projections.call(name, invariant, op, a, b, options)
    if invariant:
        options["batch_invariant"] = True
    return realigning(getattr(library.named(name) if name else library.DEFAULT, op), a, b, **options)


def rows(x: Tensor) -> Tensor:
    """As a matrix that is contiguous in its last dimension."""
    return dense(x if x.dim() == 2 else x.flatten(0, -2) if x.dim() > 2 else x[None])


def weight_gradient(name: str, grad: Tensor, x: Tensor, weight: Tensor, **groups: Any) -> Tensor:
    """From rows of the output's gradient and of the input. It is laid out as the weight is."""
    if weight.stride(-1) != 1 and weight.stride(-2) == 1:
        return multiply(name, False, "gemm", x.mT, grad.mT, **groups).mT
    return multiply(name, False, "gemm", grad.mT, x.mT, **groups)


def expect_first_derivative() -> None:
    # `once_differentiable` is not enough: it is silent after a constant gradient, and under `torch.autograd.grad`.
    if torch.is_grad_enabled():
        raise ArgumentError(
            "create_graph is True, but cubinery's modules have no second derivative. Use torch's own for these layers."
        )


class LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, name: str, invariant: bool) -> Tensor:
        ctx.name = name
        ctx.save_for_backward(x, weight)
        return multiply(name, invariant, "gemm", x, weight, rowvec_bias=bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        expect_first_derivative()
        (x, weight), name, grad = ctx.saved_tensors, ctx.name, rows(grad)
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        return (
            multiply(name, False, "gemm", grad, weight.mT).reshape_as(x) if wants_x else None,
            weight_gradient(name, grad, rows(x), weight) if wants_weight else None,
            grad.sum(0) if wants_bias else None,
            None,
            None,
        )


def gate_and_preact(
    x: Tensor, gate: Tensor, up: Tensor, bias: Tensor | None, activation: str, name: str, invariant: bool
) -> tuple[Tensor, Tensor]:
    preact = new_aligned(x, (*x.shape[:-1], 2 * gate.shape[0]), x.dtype)
    options = {"activation": activation, "rowvec_bias": bias, "preact_out": preact}
    return multiply(name, invariant, "gemm_gated", x, (gate, up), **options), preact


class GateFunction(torch.autograd.Function):
    """`bias` holds the gate's and then the up's."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate: Tensor, up: Tensor, bias: Tensor | None, activation: str, name: str, invariant: bool
    ) -> Tensor:
        out, preact = gate_and_preact(x, gate, up, bias, activation, name, invariant)
        ctx.activation, ctx.name = activation, name
        ctx.save_for_backward(x, gate, up, preact)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        expect_first_derivative()
        (x, gate, up, preact), gemm = ctx.saved_tensors, partial(multiply, ctx.name, False, "gemm")
        grad = rows(grad)
        wants_x, wants_gate, wants_up, wants_bias = ctx.needs_input_grad[:4]
        function, backward = GATES[ctx.activation]
        g, u = rows(preact).chunk(2, -1)
        of_g, of_u = dense(backward(grad * u, g)), dense(grad * function(g))
        return (
            (gemm(of_g, gate.mT) + gemm(of_u, up.mT)).reshape(x.shape) if wants_x else None,
            gemm(of_g.mT, rows(x).mT) if wants_gate else None,
            gemm(of_u.mT, rows(x).mT) if wants_up else None,
            torch.cat((of_g.sum(0), of_u.sum(0))) if wants_bias else None,
            None,
            None,
            None,
        )
