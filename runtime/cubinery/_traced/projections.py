"""The modules' calls as one operator with few arguments, for compiled graphs.

Torch converts every argument of an operator on every call. For `gemm`'s thirty that costs more than the launch does.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from cubinery._device import torch_private
from cubinery._device.torch_private import is_exporting
from cubinery._gemm.api import Operations
from cubinery._spec.operations import GATES, OPERATIONS
from cubinery._spec.packing import unpacked
from cubinery._traced import operators
from cubinery._traced.alignment import realigning
from cubinery.errors import ArgumentError

_dispatch_modes, _transforms = torch_private.dispatch_modes(), torch_private.transforms_are_active()
_jit_tracer = torch_private.jit_tracer()


def traced_call(library: str, invariant: bool, op: str, a: Tensor, b: Any, options: dict[str, Any]) -> Any:
    """Dynamo traces this. An exported program gets the full operators, whose schemas are kept between releases."""
    first, up = b if type(b) is tuple else (b, None)
    bias, activation = options.get("rowvec_bias"), options.get("activation")
    small_op, _, small_options = _expanded(first, up, bias, activation, False)
    is_small = op == small_op and all(key in small_options or it is None for key, it in options.items())
    is_small = is_small and options.get("gate_layout") == small_options.get("gate_layout")
    if is_exporting() or not is_small:
        return operators.call(library, OPERATIONS[op], (a, b), {**options, "batch_invariant": invariant}, realign=True)
    if plain := unpacked((a, b), {}):
        (a, b), packing = plain[0], plain[1]["packing"]
        first, up = b if type(b) is tuple else (b, None)
        return torch.ops.cubinery.project(a, first, up, bias, activation, library, invariant, packing)
    return torch.ops.cubinery.project(a, first, up, bias, activation, library, invariant)


def _expanded(
    b: Tensor, up: Any, bias: Any, activation: Any, invariant: bool, packing: str | None = None
) -> tuple[str, Any, dict[str, Any]]:
    """The call that the operator's arguments stand for: its operation, its B and its options."""
    options = {} if bias is None else {"rowvec_bias": bias}
    if invariant:
        options["batch_invariant"] = True
    if packing:
        options["packing"] = packing
    if activation is None:
        return "gemm", b, options
    options["activation"] = activation
    if activation not in GATES:
        return "gemm_act", b, options
    return "gemm_gated", b if up is None else (b, up), {**options, "gate_layout": "concat"}


def _run(
    a: Tensor, b: Tensor, up: Any, bias: Any, activation: Any, library: str, invariant: bool, packing: Any = None
) -> Tensor:
    op, b, options = _expanded(b, up, bias, activation, invariant, packing)
    return realigning(getattr(Operations.named(library), op), a, b, **options)


def _fake(a: Tensor, b: Tensor, up: Any, bias: Any, activation: Any, library: str, *rest: Any) -> Tensor:
    op, b, options = _expanded(b, up, bias, activation, *rest)
    with torch.no_grad():
        return operators.call(library, OPERATIONS[op], (a, b), options, realign=True)


def _shortcut(dispatch: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Inductor's code calls the operator from Python. If nothing watches, the dispatcher would only call back."""

    def project(
        a: Tensor, b: Tensor, up: Any, bias: Any, activation: Any, library: str, invariant: bool, packing: Any = None
    ) -> Tensor:
        is_real = type(a) is Tensor and a.is_cuda
        if not is_real or has_torch_function_unary(a) or _dispatch_modes() or _transforms() or _jit_tracer():
            return dispatch(a, b, up, bias, activation, library, invariant, packing)
        if bias is None and activation is None and not (invariant or packing):
            try:
                return Operations.named(library).gemm(a, b)
            except ArgumentError:
                pass
        return _run(a, b, up, bias, activation, library, invariant, packing)

    return project


operators.define(
    "project(Tensor a, Tensor b, Tensor? up, Tensor? bias, str? activation, str library, bool invariant, "
    "str? packing=None) -> Tensor",
    _run,
    _fake,
    _shortcut,
)
