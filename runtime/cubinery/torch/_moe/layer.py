"""A mixture-of-experts layer from two grouped GEMMs. Nothing is read by the host, and every sum has a fixed order.

The rows of the slots that have no expert are never written, so whatever reads them must keep the rows apart.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cubinery import tracing
from cubinery._device.torch_private import is_exporting
from cubinery._traced.alignment import new_aligned
from cubinery.errors import ArgumentError
from cubinery.library import Library
from cubinery.torch import _gradients
from cubinery.torch._four_bit.weight import PackedWeight
from cubinery.torch._gates import EXPERT_GATES, Gate, expect_gate
from cubinery.torch._gradients import Settings, expect_first_derivative, weight_gradient
from cubinery.torch._moe.routing import Routing, combine, route
from cubinery.torch._operands import HALVES, dense, expect_on_device, group_of_each_row, is_transposed
from cubinery.torch._served import has_kernel
from cubinery.torch._weights import FP8, Weight, prepare_layer, project, quantized

_ID_TYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
#: From so many rows for each expert on, a copy of their tokens costs less than a GEMM loses by gathering them.
MANY_ROWS = 64
#: In block-scaled FP8 it takes twice the rows, and a first weight with so many of its own.
_WIDE_FP8 = 2048


def expand(how: Settings, x: Any, up: Weight, routing: Routing, gate: Gate | None, **more: Any) -> Any:
    """Gathers each row's token, and applies its expert's first weight and the gate."""
    if gate is not None and _copies_fp8(how, up, gate, more.get("then"), routing.tokens.shape[0]):
        if tracing.recordings:
            # Fewer tokens need this kernel, so a trace lists it even if it sees only many.
            project(
                how, "gemm_gated", x, up, cu_seqlens_m=routing.offsets, a_idx=routing.tokens, **gate.options, **more
            )
        x = quantized(how, x, up).rows(routing.tokens)
    elif up.scale is not None or _gathers(how, x, up, gate, "preact_out" in more, routing.tokens.shape[0]):
        more["a_idx"] = routing.tokens
    else:
        x = _gathered(x.detach(), routing)
    if gate is None:
        return project(how, "gemm", x, up, cu_seqlens_m=routing.offsets, **more)
    return project(how, "gemm_gated", x, up, cu_seqlens_m=routing.offsets, **gate.options, **more)


def _are_few(rows: int, many: int) -> bool:
    """An exported program must serve every number of tokens with one graph."""
    return is_exporting() or rows < many


def _copies_fp8(how: Settings, up: Weight, gate: Gate, down: Weight | None, rows: int) -> bool:
    if not (up.has_blocks and down is not None and down.has_blocks) or how.batch_invariant or up.bias is not None:
        return False
    if up.matrix.shape[1] < _WIDE_FP8 or _are_few(rows, 2 * MANY_ROWS * up.matrix.shape[0]):
        return False
    keys = ("op", "gemm_gated"), *gate.keys, ("ragged", "m"), ("b_scale", "128x128")
    return has_kernel(how[0], False, FP8, *keys, ("epilogue", (*gate.terms, "out_scale")))


def _gathers(how: Settings, x: Tensor, up: Weight, gate: Gate | None, trains: bool, rows: int) -> bool:
    """Whether the GEMM does. A library that has only one of the two forms uses it for any number of rows."""
    # A packed gate has its large tiles among the kernels that gather.
    if how.batch_invariant or _are_few(rows, MANY_ROWS * up.matrix.shape[0]) or (up.is_quantized and gate is not None):
        return _has(how, x, up, gate, trains, "m+gather") or not _has(how, x, up, gate, trains, "m")
    return not _has(how, x, up, gate, trains, "m") and _has(how, x, up, gate, trains, "m+gather")


def _has(how: Settings, x: Tensor, up: Weight, gate: Gate | None, trains: bool, ragged: str) -> bool:
    keys = (("op", "gemm"),) if gate is None else (("op", "gemm_gated"), *gate.keys)
    terms = (*(() if gate is None else gate.terms), *("rowvec_bias",) * (up.bias is not None), *("preact",) * trains)
    if isinstance(up.matrix, PackedWeight):
        stored = "b_dtype", up.matrix.format
    else:
        stored = "layout", "knn" if is_transposed(up.matrix) else "kkn"
    return has_kernel(how[0], how[1], x.dtype, *keys, ("ragged", ragged), stored, ("epilogue", terms))


def contract(how: Settings, hidden: Any, down: Weight, routing: Routing, weights: Tensor) -> Tensor:
    """Applies each row's second weight, and adds up each token's rows."""
    return combine(how[0], project(how, "gemm", hidden, down, cu_seqlens_m=routing.offsets), routing.rows, weights)


def _grouped(name: str, a: Tensor, b: Tensor, routing: Routing) -> Tensor:
    return _gradients.multiply(name, False, "gemm", a, b, cu_seqlens_m=routing.offsets)


def _gathered(x: Tensor, routing: Routing) -> Tensor:
    return dense(x.index_select(0, routing.tokens))


def _group_sums(name: str, grad: Tensor, factors: Tensor, routing: Routing) -> Tensor:
    """Of each group's rows, times their factors."""
    columns = factors.to(grad.dtype)[:, None].repeat(1, 8)
    return _gradients.multiply(name, False, "gemm", grad.mT, columns.mT, cu_seqlens_k=routing.offsets)[..., 0]


def _expand_gradients(name: str, wants: tuple, grad: Tensor, x: Tensor, up: Weight, routing: Routing) -> tuple:
    """Of x, the first weight and its bias, from that of the rows before the gate."""
    of_x = of_matrix = of_bias = None
    if wants[0]:
        by_row = _grouped(name, grad, up.widened(x.dtype).mT, routing)
        of_x = combine(name, by_row, routing.rows, torch.ones_like(routing.rows, dtype=x.dtype))
    if wants[1]:
        of_matrix = weight_gradient(name, grad, _gathered(x, routing), up.matrix, cu_seqlens_k=routing.offsets)
    if wants[2]:
        of_bias = _group_sums(name, grad, torch.ones_like(routing.tokens), routing)
    return of_x, of_matrix, of_bias


def _contract_gradients(
    name: str, wants: tuple, by_row: Any, weighted: Any, dots: Tensor, factors: Tensor, down: Weight, routing: Routing
) -> tuple:
    """Of the second weight, its bias and the routing weights.

    For each row, `by_row` has its token's gradient, `weighted` its hidden values times its routing weight in `factors`,
    and `dots` what these add to that weight's gradient. `dots` ends with a zero.
    """
    of_matrix = weight_gradient(name, by_row, weighted, down.matrix, cu_seqlens_k=routing.offsets) if wants[0] else None
    of_bias = _group_sums(name, by_row, factors, routing) if wants[1] else None
    if wants[2] and down.bias is not None:
        experts = group_of_each_row(routing.offsets, factors.shape[0])
        dots = dots + torch.nn.functional.pad((by_row * down.bias[experts]).sum(-1, dtype=torch.float32), (0, 1))
    return of_matrix, of_bias, dots[routing.rows] if wants[2] else None


class _Layer(torch.autograd.Function):
    """With the gate and its derivative in epilogues. Of the rows, it keeps only those before the gate."""

    @staticmethod
    def forward(ctx: Any, gate: Gate, how: Settings, *tensors: Any) -> Tensor:
        x, w_up, up_bias, w_down, down_bias, weights, *routed = tensors
        routing, ctx.gate, ctx.name = Routing(*routed), gate, how[0]
        preact = new_aligned(x, (routing.tokens.shape[0], w_up.shape[1]), x.dtype)
        hidden = expand(how, x, Weight(w_up, up_bias), routing, gate, preact_out=preact)
        ctx.save_for_backward(preact, x, w_up, w_down, down_bias, weights, *routed)
        return contract(how, dense(hidden), Weight(w_down, down_bias), routing, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        expect_first_derivative()
        preact, x, w_up, w_down, down_bias, weights, *routed = ctx.saved_tensors
        routing, name, wants = Routing(*routed), ctx.name, ctx.needs_input_grad[2:]
        by_row, factors = _gathered(grad, routing), routing.by_row(weights)
        weighted = new_aligned(x, (len(factors), w_down.shape[2]), x.dtype) if wants[3] else None
        dots = factors.new_zeros(len(factors) + 1)
        terms = {"colvec_scale": factors, "postact_out": weighted, "colvec_reduce_out": dots[:-1] if wants[5] else None}
        groups = {"cu_seqlens_m": routing.offsets, **ctx.gate.options}
        of_preact = _gradients.multiply(name, False, "gemm_dgated", by_row, w_down.mT, preact=preact, **terms, **groups)
        later = _contract_gradients(
            name, wants[3:], by_row, weighted, dots, factors, Weight(w_down, down_bias), routing
        )
        del by_row, weighted, terms
        return None, None, *_expand_gradients(name, wants, of_preact, x, Weight(w_up), routing), *later, *[None] * 3


class _Expand(torch.autograd.Function):
    """Up to a gate that torch applies."""

    @staticmethod
    def forward(ctx: Any, how: Settings, x: Tensor, matrix: Tensor, bias: Any, scale: Any, *routed: Tensor) -> Tensor:
        ctx.name = how[0]
        ctx.save_for_backward(x, matrix, scale, *routed)
        return expand(how, x, Weight(matrix, bias, scale), Routing(*routed), None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        expect_first_derivative()
        (x, matrix, scale, *routed), wants = ctx.saved_tensors, ctx.needs_input_grad[1:]
        found = _expand_gradients(ctx.name, wants, dense(grad), x, Weight(matrix, None, scale), Routing(*routed))
        return None, *found, *[None] * 4


class _Contract(torch.autograd.Function):
    """From there on."""

    @staticmethod
    def forward(ctx: Any, how: Settings, *tensors: Any) -> Tensor:
        (hidden, scale, matrix, bias, weights, *routed), ctx.name = tensors, how[0]
        ctx.save_for_backward(*tensors)
        return contract(how, hidden, Weight(matrix, bias, scale), Routing(*routed), weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        expect_first_derivative()
        hidden, scale, matrix, bias, weights, *routed = ctx.saved_tensors
        routing, down, wants = Routing(*routed), Weight(matrix, bias, scale), ctx.needs_input_grad[3:]
        by_row, factors = _gathered(grad, routing), routing.by_row(weights)
        of_hidden = _grouped(ctx.name, by_row, down.widened(grad.dtype).mT, routing)
        dots = torch.nn.functional.pad((of_hidden.float() * hidden).sum(-1), (0, 1))
        weighted = dense((hidden * factors[:, None]).to(hidden.dtype)) if wants[0] else None
        later = _contract_gradients(ctx.name, wants, by_row, weighted, dots, factors, down, routing)
        return None, (of_hidden * factors[:, None]).to(hidden.dtype), None, *later, *[None] * 3


def layer(
    x: Tensor,
    up: Weight,
    down: Weight,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate: Gate | Callable[[Tensor], Tensor],
    differentiates: bool,
    how: Settings,
) -> Tensor:
    """A `Gate` runs in an epilogue, and a function of rows in torch."""
    routing = route(how[0], expert_ids, up.matrix.shape[0])
    if isinstance(gate, Gate) and not differentiates:
        hidden = expand(how, x, up, routing, gate, then=down)
        return contract(how, dense(hidden) if isinstance(hidden, Tensor) else hidden, down, routing, expert_weights)
    if isinstance(gate, Gate) and not up.is_quantized:
        return _Layer.apply(gate, how, x, *up[:2], *down[:2], expert_weights, *routing)
    function = gate.in_torch if isinstance(gate, Gate) else gate
    if not differentiates:
        return contract(
            how, dense(function(expand(how, x, up, routing, None)).to(x.dtype)), down, routing, expert_weights
        )
    up, down = up.frozen_if_quantized(), down.frozen_if_quantized()
    hidden = dense(function(_Expand.apply(how, x, *up, *routing)).to(x.dtype))
    return _Contract.apply(how, hidden, down.scale, *down[:2], expert_weights, *routing)


def can_fuse(how: Settings, x: Tensor, up: Weight, down: Weight, gate: Gate, differentiates: bool) -> bool:
    """Whether the library has the kernels with this gate in their epilogues. Those for FP8 weights, it must."""
    if up.scale is not None:
        return True
    if not (_has(how, x, up, gate, differentiates, "m+gather") or _has(how, x, up, gate, differentiates, "m")):
        return False
    if not differentiates:
        return True
    terms = "epilogue", (*gate.terms, "colvec_scale", "postact", "colvec_reduce")
    keys = ("op", "gemm_dgated"), ("ragged", "m"), ("layout", "kkn" if is_transposed(down.matrix) else "knn")
    return has_kernel(how[0], False, x.dtype, *keys, *gate.keys, terms)


def moe(
    x: Tensor,
    w_gate_up: Tensor | PackedWeight,
    w_down: Tensor | PackedWeight,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: str = "swiglu",
    gate_layout: str = "concat",
    limit: float | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    library: Library | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """A mixture-of-experts layer: for each token, the weighted sum of its experts' gated MLPs, by grouped GEMMs.

    Every float tensor has a gradient, except with packed weights and in an exported program: there, call it under
    `torch.no_grad()`. The host reads nothing, so it can be captured in a graph. Every run gives the same bits.

    Args:
        x: The tokens, `(..., hidden)` of bf16 or fp16.
        w_gate_up: `(experts, 2 · inner, hidden)`.
        w_down: `(experts, hidden, inner)`. Both weights are tensors, or both are `PackedWeight`s.
        expert_ids: Integers `(..., choices)`. An id outside the range, as of an expert on another GPU, adds nothing.
        expert_weights: The routing weights, `(..., choices)`.
        activation, gate_layout, limit: As in `cubinery.gemm_gated`. Torch applies a gate that has no kernel.
        gate_up_bias, down_bias: `(experts, 2 · inner)` and `(experts, hidden)`.
        library: From `cubinery.load`. By default the installed kernels.
        batch_invariant: Make each token's bits in the forward pass independent of the other tokens.

    Returns:
        `(..., hidden)`.

    Example:
        weights, ids = router(x).softmax(-1).topk(8)
        y = cubinery.torch.moe(x, w_gate_up, w_down, ids, weights)
    """
    given: dict[str, Any] = {"x": x, "w_gate_up": w_gate_up, "w_down": w_down, "expert_ids": expert_ids}
    biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
    given |= {"expert_weights": expert_weights, **{name: it for name, it in biases.items() if it is not None}}
    for name, value in given.items():
        is_matrix = isinstance(value, Tensor) or (name[0] == "w" and isinstance(value, PackedWeight))
        if not is_matrix or len(value.shape) < (3 if name[0] == "w" else 1):
            wanted = "a tensor of three dimensions" if name[0] == "w" else "a tensor of at least one dimension"
            raise ArgumentError(
                f"{name} is {tuple(value.shape) if isinstance(value, Tensor) else value!r}; it must be {wanted}"
            )
        if value.device != x.device:
            raise ArgumentError(f"x is on {x.device} and {name} on {value.device}; use one device")
    (experts, hidden, inner), slots = (
        (w_down.shape[0], x.shape[-1], w_down.shape[-1]),
        (*x.shape[:-1], expert_ids.shape[-1]),
    )
    shapes = {"w_down": (experts, hidden, inner), "w_gate_up": (experts, 2 * inner, hidden), "expert_ids": slots}
    shapes |= {"expert_weights": slots, "gate_up_bias": (experts, 2 * inner), "down_bias": (experts, hidden)}
    for name, shape in shapes.items():
        if name in given and given[name].shape != shape:
            raise ArgumentError(f"{name} has the shape {tuple(given[name].shape)}; with the others it must be {shape}")
    if expert_ids.dtype not in _ID_TYPES:
        raise ArgumentError(f"expert_ids is {expert_ids.dtype}; it must be of an integer type")
    if not expert_weights.is_floating_point():
        raise ArgumentError(f"expert_weights is {expert_weights.dtype}; it must be of a floating-point type")
    expect_gate(activation, EXPERT_GATES)
    if gate_layout not in ("concat", "interleaved"):
        raise ArgumentError(f"gate_layout is {gate_layout!r}; it must be one of concat, interleaved")
    if limit is not None and not (isinstance(limit, (int, float)) and 0 < limit < math.inf):
        raise ArgumentError(f"limit is {limit!r}; it must be a positive number, or None")

    if isinstance(w_gate_up, Tensor) != isinstance(w_down, Tensor):
        raise ArgumentError("only one of w_gate_up and w_down is packed; pack both or neither")
    stored = Weight(w_gate_up, gate_up_bias), Weight(w_down, down_bias)
    prepared = prepare_layer(x.flatten(0, -2) if x.dim() > 1 else x[None], stored, False)
    assert prepared is not None
    differentiates, tokens, (up, down) = prepared
    dtypes = {"x": tokens.dtype}
    dtypes |= {} if up.is_quantized else {"w_gate_up": up.matrix.dtype, "w_down": down.matrix.dtype}
    if tokens.dtype not in HALVES or len(set(dtypes.values())) > 1:
        found = ", ".join(f"{name} is {it}" for name, it in dtypes.items())
        raise ArgumentError(f"{found}; they must be all bf16 or all fp16, or use autocast")
    differentiates = differentiates or (expert_weights.requires_grad and torch.is_grad_enabled())
    if differentiates and up.is_quantized:
        raise ArgumentError("moe has no gradients with packed weights. Call it under torch.no_grad().")
    if differentiates and is_exporting():
        raise ArgumentError("an exported program would lose the gradients of moe. Export under torch.no_grad().")
    ids, weights = (it.reshape(tokens.shape[0], slots[-1]) for it in (expert_ids, expert_weights))
    how, gate = Settings.of(library, batch_invariant), Gate(activation, gate_layout, limit and float(limit))
    expect_on_device(x)
    chosen = gate if can_fuse(how, tokens, up, down, gate, differentiates) else gate.in_torch
    return layer(tokens, up, down, ids, weights, chosen, differentiates, how).reshape(x.shape)
