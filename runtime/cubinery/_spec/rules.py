"""What each operation allows, on any GPU. `check` and the calls both refuse with these sentences."""

from __future__ import annotations

from collections.abc import Iterator

from cubinery._spec.variant import ACTIVATIONS, FP8, GATES, HALF, VECTORS, WIDE, Variant

#: The epilogue terms that each operation takes.
_OPERATION_TERMS = {
    "gemm": ("c", *VECTORS, "add_to_output", "stochastic"),
    "gemm_act": ("c", *VECTORS, "preact"),
    "gemm_gated": ("c", *VECTORS, "preact"),
    "gemm_sq_reduce": ("c", "rowvec_scale"),
    "gemm_amax": (),
}


def violation(variant: Variant) -> str | None:
    """The first rule that the variant breaks, or `None`. Tiling is for the provider to judge."""
    operands = _block_scaled if variant.op == "gemm_amax" else _operands
    return next((rule for rules in (operands, _epilogue, _ragged) for rule in rules(variant)), None)


def _operands(v: Variant) -> Iterator[str]:
    if "e2m1" in (v.dtype, v.b_dtype, v.out_dtype):
        yield f"e2m1 needs block scales, which gemm_amax takes and {v.op} does not"
    if v.dtype != v.b_dtype and not (v.dtype in FP8 and v.b_dtype in FP8):
        yield f"A is {v.dtype} and B is {v.b_dtype}, but only e4m3 and e5m2 can be mixed"
    if v.dtype in FP8 and v.layout[:2] != "kk":
        yield f"FP8 operands must both be contiguous in k (layout kkn or kkm), not {v.layout}"
    if v.accumulate == "fast" and v.dtype not in FP8:
        yield f"fast accumulation is for FP8 operands, not {v.dtype}"


def _block_scaled(v: Variant) -> Iterator[str]:
    if v.dtype in HALF or v.b_dtype in HALF:
        yield f"gemm_amax takes e4m3, e5m2 or e2m1 operands, not {v.dtype} and {v.b_dtype}"
    if (v.dtype == "e2m1") != (v.b_dtype == "e2m1"):
        yield f"A is {v.dtype} and B is {v.b_dtype}, but e2m1 cannot be mixed with FP8"
    if v.dtype in FP8 and (v.sf_dtype, v.sf_vec_size) != ("e8m0", 32):
        yield f"FP8 operands take e8m0 scales with sf_vec_size 32, not {v.sf_dtype} with {v.sf_vec_size}"
    if v.dtype in FP8 and v.out_dtype not in WIDE:
        yield f"block-scaled FP8 operands give an fp32, fp16 or bf16 output, not {v.out_dtype}"
    if v.sf_dtype == "e4m3" and v.sf_vec_size != 16:
        yield f"e4m3 scales need sf_vec_size 16, not {v.sf_vec_size}"
    if v.dtype == "e2m1" and v.layout[:2] != "kk":
        yield f"e2m1 operands must both be contiguous in k (layout kkn or kkm), not {v.layout}"
    if v.out_dtype == "e2m1" and v.layout[2] != "n":
        yield "an e2m1 output must be contiguous in n"
    if v.accumulate == "fast":
        yield "gemm_amax has no fast accumulation"
    if v.ragged_axis:
        yield "gemm_amax has no ragged form"


def _epilogue(v: Variant) -> Iterator[str]:
    allowed = _OPERATION_TERMS[v.op]
    for term in v.epilogue:
        if term not in allowed:
            yield f"{v.op} has no {term} term; it takes {', '.join(allowed) or 'none'}"
    if "stochastic" in v.epilogue and v.out_dtype != "bf16":
        yield f"stochastic rounding needs a bf16 output, not {v.out_dtype}"
    if "add_to_output" in v.epilogue and v.out_dtype not in WIDE:
        yield f"add_to_output needs an fp32, fp16 or bf16 output, not {v.out_dtype}"
    if v.op == "gemm_act" and v.activation not in ACTIVATIONS:
        yield f"{v.activation} is a gate, for gemm_gated; gemm_act takes {', '.join(ACTIVATIONS)}"
    if v.op == "gemm_gated":
        if v.activation not in GATES:
            yield f"{v.activation} is not a gate; gemm_gated takes {', '.join(GATES)}"
        if v.out_dtype not in HALF:
            yield f"the gated output is bf16 or fp16, not {v.out_dtype}"
        if "m" in (v.layout[2], v.preact_major):
            yield "the gated output and its pre-activation must be contiguous in n"


def _ragged(v: Variant) -> Iterator[str]:
    if v.ragged_axis == "m":
        if v.layout[0] != "k":
            yield "with ragged m, A must be contiguous in k"
        if "m" in (v.layout[2], v.c_major, v.preact_major):
            yield "with ragged m, the output, C and the pre-activation must be contiguous in n"
        if "add_to_output" in v.epilogue:
            yield "add_to_output does not combine with ragged m"
    if v.ragged_axis == "k":
        if v.op != "gemm":
            yield f"ragged k is for gemm, not {v.op}"
        if v.layout[:2] != "mn":
            yield f"with ragged k, A must be contiguous in m and B in n (layout mnn or mnm), not {v.layout}"
