"""Random data for a case, in one dense form for every kind of call.

Each batch or group is drawn with its rows and columns rounded up to whole blocks of the error bound. The call gets
the top left corner; the baseline gets it all, so that its largest error in a block is always a maximum over 4096
elements of like data, even when the call has a single one.
"""

from __future__ import annotations

import itertools
import math
import zlib
from dataclasses import dataclass, field
from typing import Any

import torch

from cubinery._spec.formats import FP8
from cubinery._spec.operations import Term
from cubinery._spec.variant import Variant
from cubinery_aot.verify import block_scales, formats, packed
from cubinery_aot.verify.cases import Case

BLOCK = 64
#: A variant's float scalars take these in turn.
_FACTORS = (1.375, -0.625, 0.875, -1.125)
#: The top bit is set, so that a seed taken as signed somewhere shows.
_SEED = 0x9E37_79B9


@dataclass
class Data:
    """fp32 tensors that hold values of the variant's dtypes."""

    #: `(l, M, k)` and `(l, N, k)`. With ragged k, zero past each group's length.
    a: torch.Tensor
    b: torch.Tensor
    scalars: dict[str, Any] = field(default_factory=dict)
    #: `c` and `add_to_output` are `(l, M, N)`, row vectors `(l, 1, N)` and column vectors `(l, M, 1)`.
    terms: dict[str, torch.Tensor] = field(default_factory=dict)
    #: What the operation's function reads, by keyword: numbers, and tensors of those forms.
    inputs: dict[str, Any] = field(default_factory=dict)
    #: Block scales, `(l, M, blocks)` and `(l, N, blocks)`.
    sfa: torch.Tensor | None = None
    sfb: torch.Tensor | None = None
    #: With gather, `a` is made of the lines of `source` that `picks` names. Line 0 is NaN.
    source: torch.Tensor | None = None
    source_scales: torch.Tensor | None = None
    picks: torch.Tensor | None = None
    #: What a packed `b` is made from.
    weight: packed.Quantized | None = None


class _Random:
    def __init__(self, case: Case, device: torch.device) -> None:
        self.options = {"device": device, "generator": torch.Generator(device)}
        self.options["generator"].manual_seed(zlib.crc32(case.name.encode()))

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, **self.options)

    def integers(self, low: int, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(low, high + 1, shape, **self.options)

    def near_one(self, *shape: int) -> torch.Tensor:
        """Either sign, and never so small or large that one element decides a block's bound."""
        return (torch.rand(shape, **self.options) + 0.5) * (self.integers(0, 1, *shape) * 2 - 1)


def draw(variant: Variant, case: Case, device: torch.device) -> Data:
    random = _Random(case, device)
    l = len(case.groups) or case.l or 1
    m = _whole(max(case.groups) if variant.ragged_axis == "m" else case.m, BLOCK)
    n = _whole(case.n, BLOCK * (1 + variant.operation.paired))
    k = max(case.groups) if variant.ragged_axis == "k" else case.k
    if variant.block_scaled:
        return _block_scaled(variant, case, random, l, m, n, k)

    # Products of about 1 keep every term of the epilogue visible, and activations in their curved range.
    size = max(k, 1) ** -0.25
    own = 1 if case.broadcast else l
    source = picks = None
    if variant.gathers:
        lines = sum(case.groups) // 2 + 3
        along_m = variant.ragged_axis == "m"
        source = formats.rounded(random.normal(lines, k if along_m else m) * size, variant.dtype)
        source[0] = math.nan
        picks = random.integers(1, lines - 1, l, m if along_m else k)
        for group in case.poisoned:
            picks[group] = 0
        a = source[picks] if along_m else source[picks].mT
    else:
        a = formats.rounded(random.normal(l, m, k) * size, variant.dtype)
    weight = packed.draw(variant, case.form, own, n, k, size, random.options["generator"]) if variant.packed else None
    b = weight.dense(variant.dtype) if weight else _operand_b(random.normal(own, n, k) * size, variant)
    b = b.expand(l, n, k)
    for group in case.poisoned:
        a[group] = b[group] = math.nan
    if variant.ragged_axis == "k":
        inside = torch.arange(k, device=device) < torch.tensor(case.groups, device=device)[:, None, None]
        a, b = torch.where(inside, a, 0.0), torch.where(inside, b, 0.0)

    data = Data(a, b, source=source, picks=picks, weight=weight)
    if variant.b_scale:
        data.sfa, data.sfb = block_scales.draw(
            variant, case, a if source is None else source, b, random.options["generator"]
        )
        if source is not None:
            data.source_scales, data.sfa = data.sfa, data.sfa[picks]
    factors = itertools.cycle(_FACTORS)
    for term in variant.terms:
        if term.of_function:
            if term.role == "input" and (term.implied or term.name in case.present(variant)):
                data.inputs[term.keyword] = _input(variant, term, case, random, (l, m, n), abs(next(factors)))
        elif scalar := term.scalar:
            drawn = next(factors) if scalar.dtype == "fp32" else _SEED
            data.scalars[scalar.name] = scalar.default if case.scalars == "absent" else drawn
    for name in case.present(variant):
        term = next(it for it in variant.terms if it.name == name)
        if term.of_function:
            continue
        if term.reads_out or (term.axes, term.role) == ("mn", "input"):
            values = random.normal(l, m, n)
        elif term.array and term.role == "input":
            shape = (1, n) if term.axes == "n" else (m, 1)
            values = (random.near_one if name.endswith("scale") else random.normal)(own, *shape).expand(l, *shape)
        else:
            continue
        data.terms[name] = formats.rounded(values, variant.dtype_of(name) or variant.out_dtype)
    return data


def _input(variant: Variant, term: Term, case: Case, random: _Random, sizes: tuple[int, ...], factor: float) -> Any:
    """An integer is a column, as a label or a boundary would be, and can be a divisor."""
    if term.scalar:
        return factor if term.scalar.dtype == "fp32" else case.n // 2 + 1
    l, m, n = sizes
    own = 1 if case.broadcast and term.axes != "mn" else l
    shape = (own, m if "m" in term.axes else 1, int(n * term.columns) if "n" in term.axes else 1)
    values = random.integers(1, max(1, case.n - 1), *shape) if term.dtype == "int32" else random.normal(*shape)
    return formats.rounded(values, variant.dtype_of(term.name)).expand(l, -1, -1)


def _operand_b(values: torch.Tensor, variant: Variant) -> torch.Tensor:
    values = formats.rounded(values, variant.b_dtype)
    # The baseline cannot multiply e5m2 by e5m2, so B keeps to values that e4m3 has too.
    return formats.rounded(values, "e4m3") if variant.dtype == variant.b_dtype == "e5m2" else values


def _block_scaled(variant: Variant, case: Case, random: _Random, l: int, m: int, n: int, k: int) -> Data:
    assert variant.sf_vec_size
    spread = 1.0 if variant.dtype in FP8 else 3.0
    a = formats.rounded(random.normal(l, m, k) * spread, variant.dtype)
    b = _operand_b(random.normal(l, n, k) * spread, variant)
    if case.scales == "peak":
        b[-1, case.n - 1] = 6 * random.near_one(k).sign()
        a[-1, case.m - 1] = -b[-1, case.n - 1]
    blocks = math.ceil(k / variant.sf_vec_size)
    # Results of about 1 fit even an e2m1 output.
    centre = -round(math.log2(spread * max(k, 1) ** 0.25))
    # A's scale rises where B's falls, so that every block still counts in every result.
    reach = 0 if case.scales != "wide" else 100 if variant.sf_dtype == "e8m0" else 7
    shift = random.integers(-reach, reach, l, 1, blocks)

    def scales(rows: int, sign: int) -> torch.Tensor:
        exponent = centre + sign * shift + random.integers(-1, 1, l, rows, blocks)
        powers = ((exponent + 127).int() << 23).view(torch.float32)
        if variant.sf_dtype == "e8m0":
            return powers
        return formats.rounded((powers * random.near_one(l, rows, blocks).abs()).clamp(min=2.0**-9), "e4m3")

    return Data(a, b, sfa=scales(m, 1), sfb=scales(n, -1))


def _whole(size: int, block: int) -> int:
    return max(1, math.ceil(size / block)) * block
