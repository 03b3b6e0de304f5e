"""A mixture-of-experts layer from two grouped GEMMs. Nothing is read by the host, and every sum has a fixed order."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cubinery._traced.alignment import new_aligned
from cubinery._traced.operators import is_exporting
from cubinery.errors import ArgumentError
from cubinery.library import Library
from cubinery.torch import _gradients
from cubinery.torch._gradients import GATES, Settings, expect_first_derivative, expect_gate, weight_gradient
from cubinery.torch._operands import dense, prepare

_ID_TYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class Routing(NamedTuple):
    """A *slot* is one of a token's choices. Sorted by expert, each is a row; those with no expert come last."""

    offsets: Tensor
    #: For each row, its slot and its token.
    slots: Tensor
    tokens: Tensor
    #: `(tokens, choices)`: each slot's row, or one past the last if it has no expert.
    rows: Tensor


def route(expert_ids: Tensor, experts: int) -> Routing:
    ids = expert_ids.flatten().long()
    absent, count = (ids < 0) | (ids >= experts), len(ids)
    by_expert, slots = ids.masked_fill(absent, experts).int().sort(stable=True)
    bounds = torch.arange(experts + 1, dtype=torch.int32, device=ids.device)
    rows = torch.empty_like(slots).scatter_(0, slots, torch.arange(count, device=ids.device))
    return Routing(
        offsets=torch.searchsorted(by_expert, bounds, out_int32=True),
        slots=slots,
        tokens=(slots // expert_ids.shape[1]).int(),
        rows=rows.masked_fill_(absent, count).view(expert_ids.shape),
    )


def _by_slot(how: Settings, a: Tensor, w: Tensor, bias: Tensor | None, offsets: Tensor, rows: Tensor) -> Tensor:
    """The grouped product as `(tokens, choices, n)`, with zeros for the slots that have no expert."""
    out = new_aligned(a, (len(a) + 1, w.shape[1]), a.dtype)
    out[-1].zero_()
    _gradients.multiply(*how, "gemm", a, w, out=out[:-1], rowvec_bias=bias, cu_seqlens_m=offsets)
    return out[rows]


def _group_sums(name: str, grad: Tensor, offsets: Tensor) -> Tensor:
    ones = grad.new_ones(len(grad), 8)
    return _gradients.multiply(name, False, "gemm", grad.mT, ones.mT, cu_seqlens_k=offsets)[..., 0]


def _expand(
    x: Tensor, w: Tensor, bias: Tensor | None, routing: Routing, gate: tuple | None, how: Settings, **more: Any
) -> Tensor:
    multiply = partial(_gradients.multiply, *how, rowvec_bias=bias, cu_seqlens_m=routing.offsets, a_idx=routing.tokens)
    if gate is None:
        return multiply("gemm", x, w)
    return multiply("gemm_gated", x, w, activation=gate[0], gate_layout=gate[1], **more)


class _Expand(torch.autograd.Function):
    """Gathers each row's token, and applies its expert's first weight and the gate."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w: Tensor, bias: Any, gate: tuple | None, how: Settings, *routed: Tensor
    ) -> Tensor:
        routing = Routing(*routed)
        preact = None if gate is None else new_aligned(x, (len(routing.tokens), w.shape[1]), x.dtype)
        out = _expand(x, w, bias, routing, gate, how, preact_out=preact)
        ctx.gate, ctx.name = gate, how[0]
        ctx.save_for_backward(x, w, preact, *routed)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        expect_first_derivative()
        x, w, preact, offsets, _, tokens, rows = ctx.saved_tensors
        if ctx.gate is not None:
            (function, backward), concat = GATES[ctx.gate[0]], ctx.gate[1] == "concat"
            g, u = preact.chunk(2, -1) if concat else (preact[:, ::2], preact[:, 1::2])
            grad = torch.stack((backward(grad * u, g), grad * function(g)), 1 if concat else 2).flatten(1)
        grad, (wants_x, wants_w, wants_bias) = dense(grad), ctx.needs_input_grad[:3]
        return (
            _by_slot(Settings(ctx.name, False), grad, w.mT, None, offsets, rows).sum(1) if wants_x else None,
            weight_gradient(ctx.name, grad, dense(x[tokens]), w, cu_seqlens_k=offsets) if wants_w else None,
            _group_sums(ctx.name, grad, offsets) if wants_bias else None,
            *[None] * 6,
        )


class _Contract(torch.autograd.Function):
    """Applies each row's second weight, and puts the rows back in the order of the slots."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, w: Tensor, bias: Any, how: Settings, *routed: Tensor) -> Tensor:
        offsets, slots, _, rows = routed
        ctx.name = how[0]
        ctx.save_for_backward(hidden, w, offsets, slots)
        return _by_slot(how, hidden, w, bias, offsets, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        expect_first_derivative()
        (hidden, w, offsets, slots), name = ctx.saved_tensors, ctx.name
        grad, (wants_hidden, wants_w, wants_bias) = dense(grad.flatten(0, 1)[slots]), ctx.needs_input_grad[:3]
        return (
            _gradients.multiply(name, False, "gemm", grad, w.mT, cu_seqlens_m=offsets) if wants_hidden else None,
            weight_gradient(name, grad, hidden, w, cu_seqlens_k=offsets) if wants_w else None,
            _group_sums(name, grad, offsets) if wants_bias else None,
            *[None] * 5,
        )


def layer(
    operands: tuple,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate: tuple[str, str] | Callable[[Tensor], Tensor],
    differentiates: bool,
    how: Settings,
) -> Tensor:
    """`operands` are x, both weights and both biases. `gate` is an activation and a layout, or a function of rows.

    The rows of the slots that have no expert are never written, so whatever reads them must keep the rows apart.
    """
    x, w_up, w_down, up_bias, down_bias = operands
    routing, fused = route(expert_ids, len(w_up)), gate if isinstance(gate, tuple) else None
    if differentiates:
        hidden = _Expand.apply(x, w_up, up_bias, fused, how, *routing)
    else:
        hidden = _expand(x, w_up, up_bias, routing, fused, how)
    hidden = dense(hidden if isinstance(gate, tuple) else gate(hidden).to(x.dtype))
    if differentiates:
        outputs = _Contract.apply(hidden, w_down, down_bias, how, *routing)
    else:
        outputs = _by_slot(how, hidden, w_down, down_bias, routing.offsets, routing.rows)
    weights = expert_weights.masked_fill(routing.rows == len(hidden), 0)
    return (outputs * weights[..., None]).sum(1).to(x.dtype)


def moe(
    x: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: str = "swiglu",
    gate_layout: str = "concat",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    library: Library | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """For each token, the weighted sum of its experts' gated MLPs.

    `x` is `(..., hidden)`, `w_gate_up` `(experts, 2 · inner, hidden)` and `w_down` `(experts, hidden, inner)`; the
    biases are `(experts, 2 · inner)` and `(experts, hidden)`. `expert_ids` and `expert_weights` are `(..., choices)`.
    An id outside the range, as for an expert on another GPU, adds nothing. Every float tensor has a gradient.
    """
    given = {"x": x, "w_gate_up": w_gate_up, "w_down": w_down, "expert_ids": expert_ids}
    biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
    given |= {"expert_weights": expert_weights, **{name: it for name, it in biases.items() if it is not None}}
    for name, value in given.items():
        if not isinstance(value, Tensor) or value.dim() < (3 if name[0] == "w" else 1):
            wanted = "a tensor of three dimensions" if name[0] == "w" else "a tensor of at least one dimension"
            raise ArgumentError(
                f"{name} is {tuple(value.shape) if isinstance(value, Tensor) else value!r}; it must be {wanted}"
            )
        if value.device != x.device:
            raise ArgumentError(f"x is on {x.device} and {name} on {value.device}; use one device")
    (experts, hidden, inner), slots = (
        (len(w_down), x.shape[-1], w_down.shape[-1]),
        (*x.shape[:-1], expert_ids.shape[-1]),
    )
    shapes = {"w_down": (experts, hidden, inner), "w_gate_up": (experts, 2 * inner, hidden), "expert_ids": slots}
    shapes |= {"expert_weights": slots, "gate_up_bias": (experts, 2 * inner), "down_bias": (experts, hidden)}
    for name, shape in shapes.items():
        if name in given and given[name].shape != shape:
            raise ArgumentError(f"{name} has the shape {tuple(given[name].shape)}; with the others it must be {shape}")
    if expert_ids.dtype not in _ID_TYPES:
        raise ArgumentError(f"expert_ids is {expert_ids.dtype}; it must be of an integer type")
    expect_gate(activation)

    prepared = prepare((x.flatten(0, -2) if x.dim() > 1 else x[None], w_gate_up, w_down, *biases.values()), False)
    assert prepared is not None
    differentiates, operands = prepared
    if differentiates and is_exporting():
        raise ArgumentError("an exported program would lose the gradients of moe. Export under torch.no_grad().")
    ids, weights = (it.reshape(len(operands[0]), slots[-1]) for it in (expert_ids, expert_weights))
    how = Settings.of(library, batch_invariant)
    return layer(operands, ids, weights, (activation, gate_layout), differentiates, how).reshape(x.shape)
