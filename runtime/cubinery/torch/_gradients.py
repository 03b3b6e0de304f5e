"""The forward and backward GEMMs of the dense modules. They need the layouts `kkn`, `knn` and `mnn`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cubinery import library
from cubinery._device import torch_private
from cubinery._gemm.dispatcher import entry_point
from cubinery._traced.alignment import new_aligned, realigning
from cubinery._traced.projections import traced_call
from cubinery.errors import ArgumentError, NoKernelError
from cubinery.torch._bias import sum_by_product
from cubinery.torch._bound_backward import INPUT_GRADIENT, WEIGHT_GRADIENT, bound_gradients
from cubinery.torch._gates import GATES
from cubinery.torch._operands import dense, is_transposed

_dispatch_modes = torch_private.dispatch_modes()
_input_gradient, _weight_gradient = entry_point(INPUT_GRADIENT), entry_point(WEIGHT_GRADIENT)


class Settings(NamedTuple):
    """How a module's calls run."""

    library_name: str
    batch_invariant: bool

    @classmethod
    def of(cls, given: library.Library | None, batch_invariant: bool) -> Settings:
        if not isinstance(batch_invariant, bool):
            raise ArgumentError(f"batch_invariant is {batch_invariant!r}; it must be False or True")
        library.expect_library(given)
        return cls("" if given is None else given._name, batch_invariant)

    @property
    def attributes(self) -> dict[str, Any]:
        """As the modules hold them, and their pickles."""
        return {"_library_name": self.library_name, "_batch_invariant": self.batch_invariant}


def multiply(name: str, invariant: bool, op: str, a: Tensor, b: Any, **options: Any) -> Any:
    """An operation of the library with this name. An operand that is misaligned is copied."""
    if is_dynamo_compiling() or type(a) is not Tensor or _dispatch_modes():
        return traced_call(name, invariant, op, a, b, options)
    if invariant:
        options["batch_invariant"] = True
    return realigning(getattr(library.named(name) if name else library.DEFAULT, op), a, b, **options)


def library_of(name: str) -> Any:
    """For our small kernels. Dynamo cannot follow the look-up, and their operator needs only the name."""
    return _Named(name) if is_dynamo_compiling() else library.named(name)


class _Named:
    def __init__(self, name: str) -> None:
        self._name = name


def rows(x: Tensor) -> Tensor:
    """As a matrix that is contiguous in its last dimension."""
    rank = x.dim()
    return dense(x if rank == 2 else x.flatten(0, -2) if rank > 2 else x[None])


def _without_views(call: Any, name: str, *operands: Tensor) -> Tensor | None:
    """One of the backward calls, if it can take these as they are. In a model, five views cost as much as a launch."""
    a = operands[0]
    if is_dynamo_compiling() or type(a) is not Tensor or not a.is_cuda or _dispatch_modes() or a.stride(-1) != 1:
        return None
    try:
        return call(library.named(name) if name else library.DEFAULT, *operands)
    except (ArgumentError, NoKernelError):
        return None


def input_gradient(name: str, grad: Tensor, weight: Tensor) -> Tensor:
    """From the output's gradient, with its leading dimensions."""
    if (found := _without_views(_input_gradient, name, grad, weight)) is not None:
        return found
    return multiply(name, False, "gemm", rows(grad), weight.mT).view(*grad.shape[:-1], weight.shape[-1])


def weight_gradient(name: str, grad: Tensor, x: Tensor, weight: Tensor, **groups: Any) -> Tensor:
    """From the output's gradient and the input. It is laid out as the weight is."""
    a, b = (x, grad) if (swaps := is_transposed(weight)) else (grad, x)
    if groups or (found := _without_views(_weight_gradient, name, a, b)) is None:
        found = multiply(name, False, "gemm", rows(a).mT, rows(b).mT, **groups)
    return found.mT if swaps else found


def linear_gradients(name: str, grad: Tensor, x: Any, weight: Tensor, wants: tuple[bool, ...]) -> tuple:
    """Those that are wanted of a layer's input, weight and bias. `x` is needed only for the weight's."""
    if not is_dynamo_compiling() and (found := bound_gradients(name, grad, x, weight, wants)):
        return found
    return (
        input_gradient(name, grad, weight) if wants[0] else None,
        weight_gradient(name, grad, x, weight) if wants[1] else None,
        _bias_gradient(name, grad) if wants[2] else None,
    )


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
        x, weight = ctx.saved_tensors
        return *linear_gradients(ctx.name, grad.contiguous(), x, weight, ctx.needs_input_grad[:3]), None, None


def activated(
    x: Tensor, first: Tensor, up: Tensor | None, bias: Tensor | None, activation: str, name: str, invariant: bool
) -> tuple[Tensor, Tensor]:
    """An MLP's hidden values, and those before the activation. Without `up`, a gate has both halves in `first`."""
    preact = new_aligned(x, (*x.shape[:-1], first.shape[0] * (1 if up is None else 2)), x.dtype)
    options = {"activation": activation, "rowvec_bias": bias, "preact_out": preact}
    if activation not in GATES:
        return multiply(name, invariant, "gemm_act", x, first, **options), preact
    b = first if up is None else (first, up)
    return multiply(name, invariant, "gemm_gated", x, b, gate_layout="concat", **options), preact


class GateFunction(torch.autograd.Function):
    """A gated MLP up to its down projection. `bias` holds the gate's and then the up's."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate: Tensor, up: Tensor, bias: Tensor | None, activation: str, name: str, invariant: bool
    ) -> Tensor:
        out, preact = activated(x, gate, up, bias, activation, name, invariant)
        ctx.activation, ctx.name = activation, name
        ctx.save_for_backward(x, gate, up, preact)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        expect_first_derivative()
        (x, gate, up, preact), (function, backward) = ctx.saved_tensors, GATES[ctx.activation]
        g, u = preact.chunk(2, -1)
        both = torch.cat((backward(grad * u, g), grad * function(g)), -1)
        return *_first_gradients(ctx, x, gate, up, both), None, None, None


class MLPFunction(torch.autograd.Function):
    """A whole MLP, as `activated` takes it. The activation's derivative is in the epilogue of a backward GEMM."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        first: Tensor,
        up: Tensor | None,
        bias: Tensor | None,
        down: Tensor,
        down_bias: Tensor | None,
        activation: str,
        name: str,
        invariant: bool,
    ) -> Tensor:
        hidden, preact = activated(x, first, up, bias, activation, name, invariant)
        ctx.activation, ctx.name = activation, name
        ctx.save_for_backward(x, first, up, down, preact, hidden if down.requires_grad else None)
        return multiply(name, invariant, "gemm", hidden, down, rowvec_bias=down_bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        expect_first_derivative()
        (x, first, up, down, preact, hidden), name, wants = ctx.saved_tensors, ctx.name, ctx.needs_input_grad
        grad, before = grad.contiguous(), (None,) * 4
        if any(wants[:4]):
            op, layout = ("gemm_dgated", {"gate_layout": "concat"}) if ctx.activation in GATES else ("gemm_dact", {})
            both = multiply(name, False, op, dense(grad), down.mT, preact=preact, activation=ctx.activation, **layout)
            before = _first_gradients(ctx, x, first, up, both)
        return *before, *linear_gradients(name, grad, hidden, down, (False, *wants[4:6]))[1:], None, None, None


def _first_gradients(ctx: Any, x: Tensor, first: Tensor, up: Tensor | None, grad: Tensor) -> tuple:
    """Of x, the first weight, the up weight and their bias, from the gradient before the activation."""
    name, wants = ctx.name, ctx.needs_input_grad
    asked = wants[0] and up is None, wants[1] or wants[2], wants[3]
    (of_x, of_first, of_bias), of_up = linear_gradients(name, grad, x, first, asked), None
    if up is not None and wants[0]:
        halves = grad.chunk(2, -1)
        of_x = input_gradient(name, halves[0], first).add_(input_gradient(name, halves[1], up))
    if up is not None and of_first is not None:
        of_first, of_up = of_first.chunk(2)
    return of_x, of_first, of_up, of_bias


def _bias_gradient(name: str, grad: Tensor) -> Tensor:
    if (found := _without_views(sum_by_product, name, grad)) is not None:
        return found
    return grad.sum(tuple(range(grad.dim() - 1))) if grad.dim() > 1 else grad
