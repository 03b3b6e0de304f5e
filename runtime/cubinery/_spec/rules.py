"""Which variants are valid, on any GPU. `check` and the calls both refuse with these sentences."""

from __future__ import annotations

from collections.abc import Iterator

from cubinery._spec.formats import BITS, FORMATS, FP8, HALF, WIDE
from cubinery._spec.operations import having
from cubinery._spec.variant import LISTED_TERMS, Variant


def violation(variant: Variant) -> str | None:
    """The first rule that the variant breaks, or `None`. Tiling is for the provider to judge."""
    return next(
        (rule for rules in (_packed, _formats, _block_scales, _terms, _ragged) for rule in rules(variant)), None
    )


def _packed(v: Variant) -> Iterator[str]:
    if not v.packed:
        return
    if v.block_scaled or v.dtype not in HALF:
        yield f"a packed {v.b_dtype} weight takes bf16 or fp16 activations without scales, not {v.dtype} in {v.op}"
    if v.layout[1] != "k" or v.ragged_axis == "k":
        yield "a packed weight is contiguous in k (the layout's second letter), and has no ragged k"
    if v.provider != "native":
        yield f"packed weights are for our own Hopper kernels; the {v.provider} provider has none"


def _formats(v: Variant) -> Iterator[str]:
    scaled = v.block_scaled
    if not scaled and "e2m1" in (v.dtype, v.b_dtype, v.out_dtype):
        yield f"e2m1 needs block scales, which {having('sfa')} takes and {v.op} does not"
    for operand in (v.a_format, v.b_format)[: 2 - v.packed]:
        usable = [it for it in FORMATS if it.scale_layout == operand.scale_layout]
        alike = [it.scales for it in usable if it.dtype == operand.dtype]
        if not alike:
            *dtypes, last = dict.fromkeys(it.dtype for it in usable)
            yield f"{v.op} takes {', '.join(dtypes)} or {last} operands, not {v.dtype} and {v.b_dtype}"
        if v.dtype != v.b_dtype and not v.packed and not (v.dtype in FP8 and v.b_dtype in FP8):
            why = "e2m1 cannot be mixed with FP8" if scaled else "only e4m3 and e5m2 can be mixed"
            yield f"A is {v.dtype} and B is {v.b_dtype}, but {why}"
        if operand not in FORMATS and len(alike) > 1:
            sizes = {str(it.scale_block[1]) for it in usable if it.scale_block and it.scale_dtype == v.sf_dtype}
            yield f"{v.sf_dtype} scales need sf_vec_size {' or '.join(sorted(sizes))}, not {v.sf_vec_size}"
        if operand not in FORMATS:
            yield f"{operand.dtype} operands take {' or '.join(alike)}, not {operand.scales}"
    # Tensor cores transpose only 16-bit operands, to which block-scaled FP8 is widened.
    if BITS[v.dtype] < (8 if scaled else 16) and v.layout[:2] != "kk":
        kind = "FP8" if v.dtype in FP8 else v.dtype
        yield f"{kind} operands must both be contiguous in k (layout kkn or kkm), not {v.layout}"
    if scaled and v.dtype in FP8 and v.out_dtype not in WIDE:
        yield f"block-scaled FP8 operands give an fp32, fp16 or bf16 output, not {v.out_dtype}"
    if v.out_dtype == "e2m1" and v.layout[2] != "n":
        yield "an e2m1 output must be contiguous in n"
    if v.accumulate == "fast" and scaled:
        yield "block-scaled operands have no fast accumulation"
    if v.accumulate == "fast" and v.dtype not in FP8:
        yield f"fast accumulation is for FP8 operands, not {v.dtype}"


def _block_scales(v: Variant) -> Iterator[str]:
    if v.b_scale and "b_scale" not in v.operation.keywords:
        yield f"b_scale is for {having('b_scale')}, not {v.op}"
    if v.b_scale and not (v.dtype in FP8 and v.b_dtype in FP8):
        yield f"a_scale and b_scale are for FP8 operands, not {v.dtype} and {v.b_dtype}"
    if v.b_scale and v.accumulate == "fast":
        yield "block-scaled operands have no fast accumulation"
    if (v.b_scale or v.masked or v.indexed or v.has("out_scale")) and v.provider != "native":
        yield f"the {v.provider} provider has no b_scale, out_scale, masked_m or m_indices"


def _terms(v: Variant) -> Iterator[str]:
    if v.function and v.op != "gemm":
        yield f"a function is for op gemm, not {v.op}"
    own = {term.name for term in v.operation.terms}
    allowed = [name for name in LISTED_TERMS if name in own]
    for name in v.epilogue:
        if name not in allowed:
            yield f"{v.operation.label} has no {name} term; it takes {', '.join(allowed) or 'none'}"
    yield from (rule.message.format(v=v) for term in v.terms for rule in term.rules if not rule.holds(v))


def _ragged(v: Variant) -> Iterator[str]:
    if v.grouped and not v.operation.ragged:
        yield f"{v.op} has no ragged form"
    if v.ragged_axis and v.ragged_axis not in v.operation.ragged:
        yield f"ragged {v.ragged_axis} is for {having(f'cu_seqlens_{v.ragged_axis}')}, not {v.operation.label}"
    if v.indexed and "m_indices" not in v.operation.keywords:
        yield f"m_indices is for {having('m_indices')}, not {v.op}"
    if v.ragged_rows and v.layout[0] != "k":
        yield f"with ragged {v.ragged_axis or 'masked'}, A must be contiguous in k"
    if v.ragged_rows and "m" in (v.layout[2], *map(v.major_of, v.epilogue)):
        yield f"with ragged {v.ragged_axis or 'masked'}, the output, C and the pre-activation must be contiguous in n"
    if v.ragged_axis == "k" and v.layout[:2] != "mn":
        yield f"with ragged k, A must be contiguous in m and B in n (layout mnn or mnm), not {v.layout}"
