"""Calls that an operation allows but an upstream kernel cannot serve, and how far ours cut a tile along k."""

from __future__ import annotations

from cubinery._spec.formats import BITS
from cubinery._spec.variant import Variant

#: Stream-K's scratch memory has room for so many CTAs. A tile has at most so many parts, of at least so many stages.
STREAM_K_CTAS, STREAM_K_PARTS, STREAM_K_STEPS = 144, 16, 8


def multiples(variant: Variant) -> dict[str, int]:
    """What `m`, `n` or `k` must be a multiple of, where a kernel moves lines only in whole pieces of 16 bytes."""
    if variant.provider == "cudnn":
        lines = zip(variant.layout, (variant.dtype, variant.b_dtype, variant.out_dtype), strict=True)
        # Widest first, so that the strictest rule for an axis stays.
        return {axis: 128 // BITS[dtype] for axis, dtype in sorted(lines, key=lambda line: -BITS[line[1]])}
    if variant.provider == "quack" and variant.ragged == "m+gather":
        return {"k": 128 // BITS[variant.dtype]}
    return {}


def least_depth(variant: Variant) -> int:
    if variant.provider != "cudnn":
        return 0
    return 129 if variant.dtype == "e2m1" and variant.tile and variant.tile[1] == 256 else 1


def takes_weight_pair(variant: Variant) -> bool:
    """Whether concatenated gate and up weights may be two tensors."""
    return variant.provider == "native"


def refusal(variant: Variant, m: int, n: int, k: int, weight_pair: bool) -> str | None:
    """Why the variant cannot serve a call of its own kind with these sizes, or `None`."""
    for axis, multiple in multiples(variant).items():
        if (size := {"m": m, "n": n, "k": k}[axis]) % multiple:
            return f"{axis} is {size}, and this {variant.provider} kernel needs a multiple of {multiple}; pad it"
    if k < (least := least_depth(variant)):
        return f"k is {k}, and this cudnn kernel needs at least {least}"
    if weight_pair and not takes_weight_pair(variant):
        return f"b is a pair, and a {variant.provider} kernel needs one tensor: join the gate and up weights once"
    return None
