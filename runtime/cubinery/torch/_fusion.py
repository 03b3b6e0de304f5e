"""Runs an MLP by its formula, with its activation in the epilogue of the projection before it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from cubinery._device.torch_private import has_global_hooks, is_exporting, is_unhooked
from cubinery._spec.block_scales import SCALE_BLOCK
from cubinery.torch._exported import differentiable_gate, differentiable_mlp
from cubinery.torch._four_bit.weight import is_pair
from cubinery.torch._gates import GATES
from cubinery.torch._gradients import Settings
from cubinery.torch._linear import Linear
from cubinery.torch._operands import PLAIN_TENSORS, is_transposed, prepare
from cubinery.torch._proof.formulas import Formula
from cubinery.torch._served import Cases, Kernels, has_kernel
from cubinery.torch._weights import Form, Weight, linear, prepare_layer, project

_KNN = "layout", "knn"


def weight_of(module: Any) -> Weight | None:
    """None unless a product with it is all that a call of the module does."""
    if (kind := type(module)) is Linear or kind is nn.Linear:
        held = module._parameters
        is_bare = is_unhooked(module) and "weight" in held and "bias" in held
        return Weight(held["weight"], held["bias"]) if is_bare else None
    # A subclass of that, such as a parametrization makes, has a meaning of its own.
    return module._weight() if "_weight" in vars(kind) and is_unhooked(module) else None


def run_fused(module: Any, formulas: tuple, x: Any, served: Cases | None, form: Form | None = None) -> Tensor | None:
    """The MLP's output, or None if its children must be called as modules.

    `served` has the cases that the kernels take, for a first weight of this `form`. Without it, any other is an error.
    """
    for formula in formulas:
        if formula.guard(module, formula.constants):
            break
    else:
        return None
    children = module._modules
    if has_global_hooks(torch_module) or (first := _first_weights(children, formula)) is None:
        return None
    if form is not None and not form.serves(first[0]):
        return None
    if (prepared := prepare_layer(x, first, served is not None)) is None:
        return None
    (differentiates, x, first), activation = prepared, formula.activation
    if served is not None and (x.dtype, differentiates) not in served:
        return None
    how, last = Settings(module._library_name, module._batch_invariant), children.get(formula.down)
    if first[0].has_blocks:
        # The hidden values stay in FP8, so only a layer of that format can take them.
        down = None if differentiates or not _has_settings(last, how) else weight_of(last)
        return _in_blocks(how, x, first, down, activation) if down is not None and down.has_blocks else None
    if differentiates and (out := _whole(how, x, first, last, activation)) is not None:
        return out if served is None else out.contiguous()
    if differentiates and (activation not in GATES or first[0].is_quantized):
        return None
    hidden = _hidden(how, x, first, activation, differentiates)
    return hidden.contiguous() if formula.down is None else children[formula.down](hidden)


def _first_weights(children: dict, formula: Formula) -> tuple | None:
    """The gate's and the up's; or one, for a plain activation or with the gate's rows and then the up's."""
    if (first := weight_of(children.get(formula.gate))) is None:
        return None
    if formula.up is None:
        return (first,)
    if formula.gate_half is None:
        up = weight_of(children.get(formula.up))
        if up is None or first.matrix.shape != up.matrix.shape or (first.bias is None) != (up.bias is None):
            return None
        alike = first.is_quantized == up.is_quantized and first.has_blocks == up.has_blocks
        alike = alike and (
            (isinstance(first.matrix, Tensor) and isinstance(up.matrix, Tensor)) or is_pair(first.matrix, up.matrix)
        )
        return (first, up) if alike and (not first.has_blocks or first.matrix.shape[0] % SCALE_BLOCK == 0) else None
    if first.matrix.shape[0] % (2 * SCALE_BLOCK if first.has_blocks else 2):
        return None
    if formula.gate_half == 0:
        return (first,)
    return _halves(first)[::-1] if type(first.matrix) in PLAIN_TENSORS else None


def _halves(weight: Weight) -> tuple:
    parts = [(None, None) if it is None else it.chunk(2) for it in weight]
    return tuple([Weight(*[it[half] for it in parts]) for half in (0, 1)])


def _has_settings(module: Any, how: Settings) -> bool:
    return getattr(module, "_library_name", None) == how[0] and module._batch_invariant == how[1]


def _joined_bias(first: tuple) -> Tensor | None:
    return first[0].bias if len(first) == 1 or first[0].bias is None else torch.cat((first[0].bias, first[1].bias))


def _hidden(how: Settings, x: Tensor, first: tuple, activation: str, differentiates: bool, **more: Any) -> Any:
    if activation not in GATES:
        return project(how, "gemm_act", x, *first, activation=activation, **more)
    if not differentiates:
        return project(how, "gemm_gated", x, *first, activation=activation, gate_layout="concat", **more)
    gate, up = first if len(first) == 2 else _halves(first[0])
    return differentiable_gate(x, gate.matrix, up.matrix, _joined_bias(first), activation, *how)


def _in_blocks(how: Settings, x: Tensor, first: tuple, down: Weight, activation: str) -> Tensor:
    return linear(how, _hidden(how, x, first, activation, False, then=down), down, False).contiguous()


def _whole(how: Settings, x: Tensor, first: tuple, last: Any, activation: str) -> Tensor | None:
    """The output, from one function for autograd, if the library has the kernel with the activation's derivative."""
    if not _has_settings(last, how) or is_exporting() or (down := weight_of(last)) is None:
        return None
    if down.is_quantized or first[0].is_quantized or (prepared := prepare((x, down.matrix, down.bias), True)) is None:
        return None
    (_, matrix, bias), key = prepared[1], ("activation", activation)
    if matrix.shape[-1] % 8 or matrix.shape[-1] == 0 or is_transposed(matrix) or is_transposed(first[0].matrix):
        return None
    if activation in GATES:
        served = has_kernel(how[0], False, x.dtype, ("op", "gemm_dgated"), _KNN, key, ("gate_layout", "concat"))
    else:
        terms = "epilogue", ("preact",) if first[0].bias is None else ("preact", "rowvec_bias")
        served = has_kernel(how[0], False, x.dtype, ("op", "gemm_dact"), _KNN, key)
        served = served and has_kernel(*how, x.dtype, ("op", "gemm_act"), key, terms)
    if not served:
        return None
    up = first[1].matrix if len(first) == 2 else None
    return differentiable_mlp(x, first[0].matrix, up, _joined_bias(first), matrix, bias, activation, *how)


def _probe(empty: Callable[..., Tensor], differentiates: bool, how: Settings, activation: str, form: Form) -> Tensor:
    x, weight = empty(8, SCALE_BLOCK), form.example(empty, SCALE_BLOCK, SCALE_BLOCK)
    if differentiates and (activation not in GATES or form.scales):
        return linear(how, x, weight, True)
    first = (weight,) * (2 if activation in GATES else 1)
    if weight.has_blocks:
        return _in_blocks(how, x, first, weight, activation)
    return _hidden(how, x, first, activation, differentiates)


def fusion_cases(formula: Formula, form: Form, kernels: Kernels) -> Cases:
    return kernels.cases(_probe, formula.activation, form)
