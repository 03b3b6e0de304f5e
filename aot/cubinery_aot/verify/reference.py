"""Each operation's formula in torch: in float64 as the reference, and on tensor cores and in fp32 as the baseline."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F

from cubinery._spec.block_scales import SCALE_BLOCK
from cubinery._spec.formats import FP8
from cubinery._spec.variant import Variant
from cubinery_aot.verify.data import Data
from cubinery_aot.verify.formats import FORMATS

#: With this many rows and columns cuBLAS takes its tensor-core kernels and sums K in one pass. On a small problem it
#: may use fp32 units or split K, and is then several times more exact than a tensor core.
FULL_SIZE = 2048

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "none": lambda x: x,
    "relu": torch.relu,
    "relu_sq": lambda x: torch.relu(x) ** 2,
    "silu": lambda x: x * torch.sigmoid(x),
    "gelu_tanh_approx": lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "gelu_erf": lambda x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2))),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "tanh": torch.tanh,
}
GATES: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "swiglu": lambda g, u: ACTIVATIONS["silu"](g) * u,
    "swiglu_oai": lambda g, u: ACTIVATIONS["quick_gelu"](g) * (u + 1),
    "reglu": lambda g, u: torch.relu(g) * u,
    "geglu": lambda g, u: ACTIVATIONS["gelu_tanh_approx"](g) * u,
    "glu": lambda g, u: torch.sigmoid(g) * u,
}


def exact_product(variant: Variant, data: Data) -> torch.Tensor:
    a, b = _dequantized(variant, data, torch.float64)
    return a @ b.mT


def baseline_product(variant: Variant, data: Data) -> torch.Tensor:
    if variant.dtype in FP8 and data.sfa is not None:
        assert data.sfb is not None
        size = variant.sf_vec_size or SCALE_BLOCK
        total = data.a.new_zeros(*data.a.shape[:2], data.b.shape[1])
        for block in range(data.sfa.shape[2]):
            columns = slice(block * size, (block + 1) * size)
            product = _tensor_core(data.a[..., columns], data.b[..., columns], variant)
            total.addcmul_(product, data.sfa[:, :, block, None] * data.sfb[:, None, :, block])
        return total
    return _tensor_core(*_dequantized(variant, data), variant)


def epilogue(variant: Variant, data: Data, acc: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`x` and the output, in `acc`'s precision. A gate's columns are always interleaved here."""
    terms = data.terms
    scale_last = variant.op == "gemm_sq_reduce"
    x = data.scalars.get("alpha", 1.0) * acc
    for name in ("colvec_scale", "rowvec_scale"):
        if name in terms and not scale_last:
            x *= terms[name]
    for name, factor in (("c", data.scalars.get("beta")), ("rowvec_bias", 1), ("colvec_bias", 1), ("add_to_output", 1)):
        if name in terms:
            x += factor * terms[name].to(acc.dtype)
    if variant.has("gate"):
        return x, activated(variant, x, data.inputs.get("limit"))
    if scale_last and "rowvec_scale" in terms:
        return x, x * terms["rowvec_scale"]
    return x, activated(variant, x) if variant.has("activation") else x


def activated(variant: Variant, x: torch.Tensor, limit: float | None = None) -> torch.Tensor:
    if variant.activation not in GATES:
        return ACTIVATIONS[str(variant.activation)](x)
    gate, up = x[..., 0::2], x[..., 1::2]
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return GATES[variant.activation](gate, up)


def derivative(variant: Variant, inputs: Mapping[str, Any], dy: torch.Tensor) -> dict[str, torch.Tensor]:
    """The results of `gemm_dact` and `gemm_dgated` by autograd, and the terms of their row sum."""
    scale = inputs.get("colvec_scale", 1.0)
    with torch.inference_mode(False), torch.enable_grad():
        preact = inputs["preact"].to(dy.dtype, copy=True).requires_grad_()
        value = activated(variant, preact, inputs.get("limit"))
        (gradient,), value = torch.autograd.grad(value, preact, dy * scale), value.detach()
    return {"out": gradient, "postact_out": value * scale, "colvec_reduce_out": value * dy}


def _dequantized(variant: Variant, data: Data, dtype: torch.dtype = torch.float32) -> tuple[torch.Tensor, torch.Tensor]:
    a, b = data.a.to(dtype), data.b.to(dtype)
    if data.sfa is None or data.sfb is None:
        return a, b
    k, v = data.a.shape[2], variant.sf_vec_size or SCALE_BLOCK
    return a * data.sfa.repeat_interleave(v, 2)[..., :k], b * data.sfb.repeat_interleave(v, 2)[..., :k]


def _tensor_core(a: torch.Tensor, b: torch.Tensor, variant: Variant) -> torch.Tensor:
    (l, m, k), n = a.shape, b.shape[1]
    result = a.new_zeros(l, m, n)
    if k == 0:
        return result
    # An e2m1 value times its scale is exact in bf16.
    a_dtype, b_dtype = ("bf16", "bf16") if variant.dtype == "e2m1" else (variant.dtype, variant.b_dtype)
    b_dtype = a_dtype if variant.packed else b_dtype
    if a_dtype == b_dtype == "e5m2":
        b_dtype = "e4m3"
    # Batches are stacked, and a window of full size starts at each. What else it takes in is cut off afterwards.
    a, b = (
        F.pad(operand.flatten(0, 1), (0, -k % 32, 0, FULL_SIZE)).contiguous().to(FORMATS[dtype].storage)
        for operand, dtype in ((a, a_dtype), (b, b_dtype))
    )
    one = torch.ones((), device=a.device)
    for batch in range(l):
        left, right = a[batch * m :][: max(m, FULL_SIZE)], b[batch * n :][: max(n, FULL_SIZE)].T
        if a.is_cpu:  # The CPU has no product with a wider output.
            product = left.float() @ right.float()
        elif a_dtype in FP8:
            fast = variant.accumulate == "fast"
            product = torch._scaled_mm(left, right, one, one, out_dtype=torch.float32, use_fast_accum=fast)
        else:
            product = torch.mm(left, right, out_dtype=torch.float32)
        result[batch] = product[:m, :n]
    return result
