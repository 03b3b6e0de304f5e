"""Estimated run time of a variant, for ranking the ones that can serve a call."""

from __future__ import annotations

from cubinery.variant import BITS, FP8, Variant


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def estimate(variant: Variant, l: int, m: int, n: int, k: int, multiprocessors: int) -> float:
    """Microseconds, roughly. With a ragged variant, `l` is the number of groups and `m` or `k` is their total."""
    assert variant.tile and variant.cluster
    tm, tn = variant.tile[:2]
    cm, cn = variant.cluster
    if variant.ragged_axis == "m":
        rows = min(m, m // (tm * cm) + l / 2 if m > l * tm * cm else l)
    else:
        rows = l * _ceil_div(m, tm * cm)
    k = k // max(l, 1) if variant.ragged_axis == "k" else k
    waves = _ceil_div(int(rows * _ceil_div(n, tn * cn)), multiprocessors // (cm * cn))
    size = BITS[variant.dtype] / 8
    return waves * max(tm * tn / (2 if variant.dtype in FP8 else 1) / 2048, (tm + tn) * size / 50) * (k + 256) / 1600
