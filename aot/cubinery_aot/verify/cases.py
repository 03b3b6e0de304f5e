"""The problems that each artifact must solve, sized by its own tile."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal

from cubinery._spec import limits
from cubinery._spec.formats import BITS, per_unit
from cubinery._spec.operations import INDEXED_ROWS
from cubinery._spec.variant import NULLABLE_TERMS, Variant


@dataclass(frozen=True, kw_only=True)
class Case:
    name: str
    #: With a ragged variant, `groups` takes the place of `l` and of the ragged extent.
    m: int = 0
    n: int
    k: int = 0
    #: `None`: the matrices have no batch dimension.
    l: int | None = None
    groups: tuple[int, ...] = ()
    #: Rows or columns past the last group.
    tail: int = 0
    #: Groups whose operands are NaN.
    poisoned: tuple[int, ...] = ()
    #: Which of the variant's nullable terms the call passes.
    terms: Literal["all", "none", "odd", "even"] = "all"
    #: How alpha, beta and the seed are passed.
    scalars: Literal["numbers", "tensors", "absent"] = "numbers"
    #: One B and one of each vector serve all batches.
    broadcast: bool = False
    permute: bool = False
    #: Strides have only the padding that alignment demands.
    tight: bool = False
    max_swizzle_size: int | None = None
    #: Which of `packed.INT4_FORMS` a packed weight has.
    form: int = 0
    #: With block scales: those over a wide range, or a negative largest value in the last element.
    scales: Literal["narrow", "wide", "peak"] = "narrow"

    def present(self, variant: Variant) -> list[str]:
        """The epilogue terms of this call."""
        nullable = [term for term in variant.epilogue if term in NULLABLE_TERMS]
        chosen = {"all": nullable, "none": [], "odd": nullable[1::2], "even": nullable[::2]}[self.terms]
        return [term for term in variant.epilogue if term in chosen or term not in nullable]

    def sizes(self, variant: Variant) -> str:
        groups = self.groups if len(self.groups) <= 8 else f"{len(self.groups)} groups, {sum(self.groups)} in all"
        sizes = {"l": self.l, "m": self.m, "n": self.n, "k": self.k}
        return ", ".join(
            f"{axis} {groups if axis == variant.ragged_axis else size}"
            for axis, size in sizes.items()
            if size is not None
        )


def cases(variant: Variant, multiprocessors: int, *, quick: bool = False) -> list[Case]:
    """Small cases come first, so that the simplest failure is the first reported."""
    assert variant.tile and variant.cluster
    tm, tn, tk = variant.tile
    # One more tile than a cluster holds, and partly filled, so that some blocks of a cluster have nothing to store.
    wide_m, wide_n = tm * variant.cluster[0] + 3, tn * variant.cluster[1] + 5
    # The pipeline wraps around in each slice of K.
    deep = ((variant.stages or 1) + 2) * (variant.split_k or 1) * tk + 24
    # Over four tiles to a block, so that both pingpong warpgroups take several; odd, so that swizzle groups are cut.
    side = math.ceil(math.sqrt(2 * multiprocessors)) | 1
    unit = 128 // BITS[variant.dtype]

    def odd(size: int) -> int:
        return (size // unit + 1 | 1) * unit

    if variant.ragged_axis:
        # `t` is the tile's extent along the ragged axis. Of `m` and `k`, the ragged one is ignored.
        t = tm if variant.ragged_axis == "m" else tk
        long = (side * tm + 9, 0, side * tm // 2 + 1, side * tm - 7) if variant.ragged_axis == "m" else (2 * tk + 9, 5)
        small = [
            Case(name="empty groups", groups=(0, t + 1, 0, 0, 3, t - 1, 0), tail=5, m=tm + 1, n=tn + 1, k=tk + 1),
            Case(
                name="NaN neighbours",
                groups=(5, t + 3, 7, 2 * t + 1, 9),
                poisoned=(0, 2, 4),
                m=wide_m,
                n=wide_n,
                k=2 * tk - 1,
                scalars="tensors",
                permute=True,
            ),
        ]
        rest = [
            Case(name="whole tiles", groups=(t, 2 * t), m=tm, n=tn, k=tk, terms="none", scalars="absent", tight=True),
            Case(name="size 1", groups=(1,), m=1, n=1, k=1),
            Case(name="all groups empty", groups=(0, 0, 0), tail=7, m=tm - 1, n=tn - 1, k=tk),
            Case(name="K of 0", groups=(t + 1, 2) if variant.ragged_axis == "m" else (0, 0), m=tm + 1, n=tn - 1),
            Case(
                name="deep",
                groups=(3, wide_m if variant.ragged_axis == "m" else deep),
                m=odd(tm),
                n=odd(tn),
                k=deep,
                terms="even",
                tight=True,
            ),
            Case(
                name="many groups",
                groups=tuple(index * 7 % 11 for index in range(70)),
                m=24,
                n=40,
                k=tk + unit,
                terms="odd",
                max_swizzle_size=3,
            ),
            Case(name="many tiles", groups=long, m=(side + 2) * tm - 5, n=side * tn - 3, k=2 * tk + unit),
        ]
    else:
        small = [
            Case(name="above a tile", m=tm + 1, n=tn + 1, k=tk + 1, scales="peak"),
            Case(name="batches", l=3, m=wide_m, n=wide_n, k=3 * tk - 1, scalars="tensors", permute=True, scales="wide"),
        ]
        rest = [
            Case(name="whole tile", m=tm, n=tn, k=tk, terms="none", scalars="absent", tight=True),
            Case(name="below a tile", l=2, m=tm - 1, n=tn - 1, k=tk - 1, terms="odd", broadcast=True),
            Case(name="size 1", m=1, n=1, k=1),
            Case(name="one row", m=1, n=2 * tn + 7, k=2 * tk + 3, terms="even", scalars="absent"),
            Case(name="K of 0", l=2, m=tm + 1, n=tn - 1, k=0),
            Case(
                name="odd multiples",
                l=2,
                m=odd(3 * tm),
                n=odd(3 * tn),
                k=odd(2 * tk),
                broadcast=True,
                tight=True,
                max_swizzle_size=3,
            ),
            Case(name="deep", m=wide_m, n=wide_n, k=deep, terms="none", scales="wide"),
            Case(name="many tiles", l=2, m=(side + 2) * tm - 5, n=side * tn - 3, k=2 * tk + unit),
        ]
    if variant.scheduler == "stream_k":
        part = limits.STREAM_K_STEPS * (variant.split_k or 1) * tk
        # Whichever of these sizes a wave has, one of the batches leaves a short tail after it.
        waves = [multiprocessors // (math.prod(variant.cluster) * (variant.split_k or 1)) + 1, multiprocessors + 1]
        small += [Case(name="parts", l=2, m=wide_m, n=wide_n, k=2 * part + 24, permute=True)]
        rest += [
            Case(name="many parts", m=tm - 1, n=tn + 1, k=(limits.STREAM_K_PARTS + 1) * part + 8, terms="none"),
            *(Case(name=f"a tail of {l} tiles", l=l, m=tm - 1, n=tn, k=3 * part, broadcast=True) for l in {*waves}),
        ]
    return [_fit(replace(it, form=at), variant) for at, it in enumerate(small if quick else small + rest)]


def _fit(case: Case, variant: Variant) -> Case:
    """Round up the extents that come in pairs, and drop what the operation does not have."""
    if variant.operation.paired or per_unit(variant.out_dtype) == 2:
        # Twice an odd number, so that the narrower output also ends inside 16 bytes.
        case = replace(case, n=case.n if case.n % 2 == 0 else 2 * (case.n // 2 | 1))
    if variant.b_dtype in ("e2m1", "mxfp4", "nvfp4"):
        case = replace(case, k=case.k + case.k % 2)
    if variant.block_scaled:
        case = replace(case, broadcast=False, permute=False, scalars="absent")
    if variant.indexed:
        # Only the last rows can be fewer than a run.
        runs = [-(-size // INDEXED_ROWS) * INDEXED_ROWS for size in case.groups]
        case = replace(case, groups=tuple(runs if case.tail else (*runs[:-1], case.groups[-1])), permute=False)
    if variant.masked:
        case = replace(case, l=max(case.l or 0, 4 if case.m < 1000 else 2))
    if variant.b_scale == "1x128":
        # A single row would count as a block.
        case = replace(case, n=max(case.n, 2 * variant.operation.merges))
    if variant.b_scale == "128x128" and variant.halves_b and case.tight:
        # Only then can the gate and the up be one tensor.
        case = replace(case, n=-(-case.n // 256) * 256)
    # An upstream kernel refuses other sizes.
    case = replace(case, k=max(case.k, limits.least_depth(variant)))
    for axis, multiple in limits.multiples(variant).items():
        case = replace(case, **{axis: -(-getattr(case, axis) // multiple) * multiple})
    return case
