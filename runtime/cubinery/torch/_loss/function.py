"""`linear_cross_entropy`: its checks, its place in autograd, and its operator for compiled graphs."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cubinery._device import torch_private
from cubinery._device.torch_private import is_exporting
from cubinery._traced import operators
from cubinery.errors import ArgumentError
from cubinery.library import Library
from cubinery.torch._gradients import Settings, expect_first_derivative
from cubinery.torch._loss.gradients import Gradients, Head, statistics
from cubinery.torch._operands import HALVES, expect_on_device, prepare

_REDUCTIONS = ("mean", "sum", "none")
_LABEL_TYPES = (torch.int64, torch.int32)


def _run(*arguments: Any) -> tuple[Tensor, ...]:
    """The losses, the log-sum-exp and both gradients. One that is not wanted is empty."""
    head, (weights, wants_x, wants_weight, lse) = Head(*arguments[:5]), arguments[5:]
    if not (wants_x or wants_weight):
        return *statistics(head), head.x.new_empty(0), head.x.new_empty(0)
    found = Gradients(head, weights, wants_x, wants_weight, lse)
    return found.losses, found.lse, *(head.x.new_empty(0) if it is None else it for it in found.finish())


def _fake(x: Tensor, weight: Tensor, labels: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    gradients = (x.new_empty(it.shape if wants else 0) for it, wants in zip((x, weight), arguments[3:5], strict=True))
    return *(x.new_empty(x.shape[0], dtype=torch.float32) for _ in range(2)), *gradients


operators.define(
    "linear_cross_entropy(Tensor x, Tensor weight, Tensor labels, float? softcap, str library, Tensor weights, "
    "bool wants_x, bool wants_weight, Tensor? lse) -> (Tensor, Tensor, Tensor, Tensor)",
    _run,
    _fake,
)


def _compute(*arguments: Any) -> tuple[Tensor, ...]:
    return (torch.ops.cubinery.linear_cross_entropy if _is_traced(arguments[0]) else _run)(*arguments)


def _is_traced(x: Tensor) -> bool:
    return torch.compiler.is_compiling() or torch_private.is_fake(x)


def _weighted(losses: Tensor, weights: Tensor, sums: bool) -> Tensor:
    losses = torch.where(weights != 0, losses * weights, 0.0)
    return losses.sum() if sums else losses


class _Loss(torch.autograd.Function):
    """A sum's gradients are known in the forward pass, but for a factor. Others cost the first GEMM a second time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, labels: Tensor, weights: Tensor, how: tuple, sums: bool) -> Tensor:
        head, wants = Head(x, weight, labels, *how), ctx.needs_input_grad[:2]
        ctx.how, ctx.started, early = how, None, sums and not head.needs_lse
        gradients: list[Tensor] = []
        if early and not _is_traced(x):
            ctx.started = Gradients(head, weights, wants[0], wants[1], None)
            losses, lse = ctx.started.losses, ctx.started.lse
        else:
            losses, lse, *gradients = _compute(*head, weights, early and wants[0], early and wants[1], None)
        ctx.save_for_backward(x, weight, labels, weights, lse, *(gradients if early else ()))
        return _weighted(losses, weights, sums)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        expect_first_derivative()
        (x, weight, labels, weights, lse, *gradients), wants = ctx.saved_tensors, ctx.needs_input_grad[:2]
        if ctx.started is not None:
            gradients, ctx.started = ctx.started.finish(grad), None
        elif gradients:
            gradients = [(it * grad[None]).to(it.dtype) for it in gradients]
        else:
            gradients = list(_compute(x, weight, labels, *ctx.how, weights * grad, *wants, lse)[2:])
        return gradients[0] if wants[0] else None, gradients[1] if wants[1] else None, None, None, None, None


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    softcap: float | None = None,
    library: Library | None = None,
) -> Tensor:
    """`F.cross_entropy(x @ weight.T, labels)` in fp32, with at most 800 MB of logits held at a time.

    `x` and `weight` have gradients, with the same bits on every run. The forward pass may already compute most of them,
    so call it under `torch.no_grad()` if you want none. Nothing waits for the GPU, and it runs under `torch.compile`
    and in a graph.

    Args:
        x: `(..., hidden)`, bf16 or fp16 after autocast.
        weight: `(vocabulary, hidden)`, of the same type.
        labels: `(...)`, int64 or int32, already shifted. One out of range is a device-side assertion, as in torch.
        ignore_index: A token with this label adds nothing, and does not count in the mean.
        reduction: "mean", "sum" or "none".
        softcap: With it, each logit z first becomes `softcap · tanh(z / softcap)`.
        library: From `cubinery.load`. By default the installed kernels.

    Returns:
        The fp32 loss: one number, or `(...)` with "none".

    Example:
        cubinery.torch.linear_cross_entropy(hidden[:, :-1], model.lm_head.weight, ids[:, 1:]).backward()
    """
    _check(x, weight, labels, ignore_index, reduction, softcap)
    prepared = prepare((x.reshape(-1, x.shape[-1]), weight), False)
    assert prepared is not None
    differentiates, (x, weight) = prepared
    if x.dtype not in HALVES or weight.dtype != x.dtype:
        raise ArgumentError(f"x is {x.dtype} and weight {weight.dtype}; both must be bf16 or fp16, or use autocast")
    if differentiates and is_exporting():
        raise ArgumentError("an exported program would lose the loss's gradients. Export under torch.no_grad().")
    how, sums = (None if softcap is None else float(softcap), Settings.of(library, False)[0]), reduction != "none"
    expect_on_device(x)
    if padding := -x.shape[1] % 8:
        x, weight = F.pad(x, (0, padding)), F.pad(weight, (0, padding))
    counts, shape = labels.flatten() != ignore_index, labels.shape
    # An ignored token has no weight. Its label is any, and they are spread so that no row's sum is long.
    labels = torch.where(counts, labels.flatten(), torch.arange(x.shape[0], device=x.device) % weight.shape[0])
    # A label that int32 cannot hold stays out of range.
    labels = labels.clamp(-1, weight.shape[0]).int()
    weights = counts / counts.sum().clamp(min=1) if reduction == "mean" else counts
    x, weight, weights = x.contiguous(), weight.contiguous(), weights.float()
    if x.shape[0] == 0:
        loss = _weighted(x.sum(1) + weight[:0].sum(1), weights, sums)
    elif differentiates:
        loss = _Loss.apply(x, weight, labels, weights, how, sums)
    else:
        loss = _weighted(_compute(x, weight, labels, *how, weights, False, False, None)[0], weights, sums)
    return torch.where(counts.any(), loss, math.nan) if reduction == "mean" else loss if sums else loss.view(shape)


def _check(x: Any, weight: Any, labels: Any, ignore_index: Any, reduction: Any, softcap: Any) -> None:
    for name, value in (("x", x), ("weight", weight), ("labels", labels)):
        if not isinstance(value, Tensor):
            raise ArgumentError(f"{name} is of type {type(value).__name__}; it must be a tensor")
        if value.device != x.device:
            raise ArgumentError(f"x is on {x.device} and {name} on {value.device}; use one device")
    if not x.dim() or weight.dim() != 2 or x.shape[-1] != weight.shape[1] or not weight.numel():
        raise ArgumentError(
            f"x has the shape {tuple(x.shape)} and weight {tuple(weight.shape)}; they must be (..., hidden) and "
            "(vocabulary, hidden), with neither of those 0"
        )
    if labels.shape != x.shape[:-1]:
        raise ArgumentError(f"labels has the shape {tuple(labels.shape)}; with this x it must be {tuple(x.shape[:-1])}")
    if labels.dtype not in _LABEL_TYPES:
        raise ArgumentError(f"labels is {labels.dtype}; it must be torch.int64 or torch.int32")
    if not isinstance(ignore_index, int) or isinstance(ignore_index, bool):
        raise ArgumentError(f"ignore_index is {ignore_index!r}; it must be an int")
    if reduction not in _REDUCTIONS:
        raise ArgumentError(f"reduction is {reduction!r}; it must be one of {', '.join(_REDUCTIONS)}")
    if softcap is not None and not (isinstance(softcap, (int, float)) and 0 < softcap < math.inf):
        raise ArgumentError(f"softcap is {softcap!r}; it must be a positive number, or None")
