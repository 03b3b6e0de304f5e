"""Which of a model's GEMM weights run through cubinery, and why the others do not."""

from __future__ import annotations

import math
import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from torch import nn

from cubinery import library
from cubinery.errors import ArgumentError
from cubinery.torch import _experts
from cubinery.torch._convert import projection_of, stored_weight
from cubinery.torch._extensions import Projection, linear_cases
from cubinery.torch._gradients import Settings
from cubinery.torch._operands import HALVES, PLAIN_TENSORS
from cubinery.torch._served import Cases, Kernels
from cubinery.torch._weights import Form

#: Their matrices are not multiplied by a GEMM.
_OTHERS: tuple[type, ...] = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_OTHERS += (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_NO_KERNEL = "the library lacks a kernel; `cubinery trace` lists what is needed"
_LEFT = "it is not converted: it was skipped, or the library lacks a kernel"


class Row(NamedTuple):
    #: With `*` for each number, so that one row stands for every layer.
    name: str
    kind: str
    #: Why it does not run through cubinery, or `None` if it does.
    reason: str | None
    weights: int


@dataclass(frozen=True)
class Coverage:
    """What `coverage` returns. Print it."""

    rows: tuple[Row, ...]

    @property
    def fraction(self) -> float:
        """The share of the GEMM weights that run through cubinery; 0 for a model without any."""
        return sum(it.weights for it in self.rows if not it.reason) / max(1, sum(it.weights for it in self.rows))

    def __str__(self) -> str:
        table = [("module", "class", "weights", "runs on")]
        table += [
            (it.name, it.kind, f"{it.weights:,}", f"torch: {it.reason}" if it.reason else "cubinery")
            for it in self.rows
        ]
        name, kind, weights = (max(len(row[at]) for row in table) for at in range(3))
        lines = (f"{a:{name}}  {b:{kind}}  {c:>{weights}}  {d}" for a, b, c, d in table)
        return "\n".join([*lines, f"{self.fraction:.1%} of the GEMM weights run through cubinery."])


def coverage(model: nn.Module) -> Coverage:
    """Which of a model's GEMM weights inference runs through cubinery, and why each other is left to torch.

    It counts the parameters of two or three dimensions, but for biases, scales, embeddings, norms and convolutions. It
    judges by the weights' types and the library's kernels, and runs nothing.

    Args:
        model: Any module, on any device, as a rule after `convert`.

    Returns:
        What prints as a table. Each of its `rows` has a `name`, a `kind`, a number of `weights`, and the `reason` why
        they are left to torch, or `None`. Its `fraction` is the share of the weights that run through cubinery.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"model is of type {type(model).__name__}; it must be a torch.nn.Module")
    kernels = cache(lambda *how: Kernels(library.named(how[0]), Settings(*how)))
    counts: Counter[tuple] = Counter()
    for path, module in model.named_modules():
        if weights := _weights(module):
            name = re.sub(r"\b\d+\b", "*", path) or "(the model)"
            counts[name, type(module).__name__, _reason(module, weights[0], kernels)] += sum(
                math.prod(it.shape) for it in weights
            )
    return Coverage(tuple(Row._make((*row, count)) for row, count in counts.items()))


def _weights(module: Any) -> list:
    if isinstance(module, Projection) and (weight := module._weight()):
        return [weight.matrix]
    if _experts.is_experts(module) and not _experts.obstacle(module):
        return [it.matrix for it in _experts.weights_of(module)]
    own = [it for name, it in module.named_parameters(recurse=False) if not re.search("bias$|scale|zero_point", name)]
    # A leading 1 marks what is added to every sample, such as a class token.
    own = [it for it in own if it.dim() in (2, 3) and (isinstance(module, nn.Linear) or len(it) > 1)]
    return [] if isinstance(module, _OTHERS) else own


def _reason(module: Any, weight: Any, kernels: Any) -> str | None:
    served: Cases
    if _experts.is_experts(module):
        if (reason := _experts.obstacle(module)) or not _experts.is_chosen(module):
            return reason or _LEFT
        if not (served := _experts.takeover_of(module).served):
            return _LEFT
        is_quantized = _experts.weights_of(module)[0].is_quantized
    elif projection_of(module):
        if not (stored := stored_weight(module)):
            return "the kernels do not take its format"
        if not isinstance(module, Projection):
            return _LEFT
        served, is_quantized = module._findings.served, stored.is_quantized
    elif isinstance(module, nn.Linear) and hasattr(module, "_library_name"):
        form, is_quantized = Form(biased=module.bias is not None), False
        served = linear_cases(form, kernels(module._library_name, module._batch_invariant))
    else:
        return _LEFT if type(module) is nn.Linear else "its class has a forward of its own"
    if is_quantized:
        return None if served else _NO_KERNEL
    if type(weight) not in PLAIN_TENSORS:
        return f"its weight is a {type(weight).__name__}"
    if weight.dtype not in HALVES:
        return f"its weights are {weight.dtype}, which the kernels take only under autocast"
    return None if (weight.dtype, False) in served else _NO_KERNEL
