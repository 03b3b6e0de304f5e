"""The modules' two calls as operators with few arguments, for compiled graphs.

Torch converts every argument of an operator on every call. For `gemm`'s thirty that costs more than the launch does.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cubinery._gemm.api import Operations
from cubinery._spec.operations import OPERATIONS
from cubinery._traced import operators
from cubinery._traced.alignment import realigning

#: What they take beside A and B.
_OPTIONS = {"gemm": {"rowvec_bias"}, "gemm_gated": {"rowvec_bias", "activation"}}
_operators = torch.library.Library("cubinery", "FRAGMENT")


def call(library: str, invariant: bool, op: str, a: Tensor, b: Any, options: dict[str, Any]) -> Any:
    """Dynamo traces this. An exported program gets the full operators, whose schemas are kept between releases."""
    is_small = op in _OPTIONS and all(key in _OPTIONS[op] for key in options) and (op == "gemm") != (type(b) is tuple)
    if operators.is_exporting() or not is_small:
        return operators.call(library, OPERATIONS[op], (a, b), {**options, "batch_invariant": invariant}, realign=True)
    b, up = (b, None) if op == "gemm" else b
    return torch.ops.cubinery.project(
        a, b, up, options.get("rowvec_bias"), options.get("activation"), library, invariant
    )


def _run(a: Tensor, b: Tensor, up: Any, bias: Any, activation: Any, library: str, invariant: bool) -> Tensor:
    found = Operations.named(library)
    if up is None:
        return realigning(found.gemm, a, b, rowvec_bias=bias, batch_invariant=invariant)
    return realigning(found.gemm_gated, a, (b, up), rowvec_bias=bias, activation=activation, batch_invariant=invariant)


def _fake(a: Tensor, b: Tensor, up: Any, bias: Any, activation: Any, library: str, invariant: bool) -> Tensor:
    options = {"rowvec_bias": bias, "batch_invariant": invariant}
    with torch.no_grad():
        if up is None:
            return operators.call(library, OPERATIONS["gemm"], (a, b), options, realign=True)
        options["activation"] = activation
        return operators.call(library, OPERATIONS["gemm_gated"], (a, (b, up)), options, realign=True)


_operators.define(
    "project(Tensor a, Tensor b, Tensor? up, Tensor? bias, str? activation, str library, bool invariant) -> Tensor",
    tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
)
_operators.impl("project", _run, "CompositeExplicitAutograd")
# So a tensor that requires a gradient reaches the call, which refuses it.
_operators.impl("project", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("cubinery::project", _fake, lib=_operators)
