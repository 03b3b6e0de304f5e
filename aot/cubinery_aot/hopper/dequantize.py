"""A packed weight's codes and scales become pairs of the activations' type, with a few logic operations each.

A word holds the four pairs that a thread needs of 32 values along k (`cubinery._spec.packing`).
"""

from __future__ import annotations

from typing import Any

from cutlass import Int32

from cubinery_aot.hopper import formats, ptx
from cubinery_aot.hopper.control import select

_TWICE = 0x10001
#: For the low nibble of a half and, where the mantissa reaches, for the next: the number whose last place it is.
_INTEGER_BASES = {"bf16": (0x4300,), "fp16": (0x6400, 0x5400)}
#: Where an e2m1 magnitude lands on the type's lowest exponents, subnormals included.
_MAGNITUDE_SHIFTS = {"bf16": 6, "fp16": 9}
#: What those must be multiplied by: 2^126 and 2^14.
_E2M1_UNITS = {"bf16": 0x7E80, "fp16": 0x7400}
#: An e4m3 scale takes that unit along, but for this factor, without which it would overflow. The sums get it back.
E4M3_SHORTFALL = 128


def _packed(operation: str, dtype: str, a: Int32, b: Any, half: int | None = None) -> Int32:
    """With `half`, that half of `b` serves both values of `a`, which costs no instruction."""
    instruction = f"{operation}.rn.{dtype.replace('fp', 'f')}x2"
    if half is None:
        return ptx.compute(f"{instruction} $0, $1, $2;", Int32, a, b)
    both = f".reg .b16 h0, h1; .reg .b32 b; mov.b32 {{h0, h1}}, $2; mov.b32 b, {{h{half}, h{half}}};"
    return ptx.compute(f"{{ {both} {instruction} $0, $1, b; }}", Int32, a, b)


def _masked(bits: Int32, mask: int, base: int) -> Int32:
    return ptx.compute("lop3.b32 $0, $1, $2, $3, 0xEA;", Int32, bits, ptx.word(mask), ptx.word(base))


def _e2m1_pairs(dtype: str, word: Int32) -> list[Int32]:
    """In units of `_E2M1_UNITS`. One product shifts the magnitude and the sign, each to its place."""
    shift = _MAGNITUDE_SHIFTS[dtype]
    spread, mask = 1 << 12 | 1 << shift, ptx.word((0x8000 | 7 << shift) * _TWICE)
    halves = (word, ptx.shift_right(word, 8))
    if dtype == "bf16":
        return [(bits & (15 * _TWICE << at)) * (spread >> at) & mask for bits in halves for at in (0, 4)]
    # In fp16 the two copies would overlap.
    signs, sizes = ptx.word(0x8000 * _TWICE), (7 << shift) * _TWICE
    return [bits << 12 - at & signs | bits << shift - at & sizes for bits in halves for at in (0, 4)]


class Int4:
    """`(code - zero) * scale`. The difference is exact, so a weight is rounded once."""

    def __init__(self, dtype: str, scales: list[Int32], zeros: Int32, converts: Any) -> None:
        """Of one row. With `converts`, the scales are of the other 16-bit type."""
        other = "fp16" if dtype == "bf16" else "bf16"
        self.dtype, self.zeros = dtype, zeros
        self.scales = [select(converts, formats.pack(dtype, *formats.unpack(other, it)), it) for it in scales]

    def pairs(self, word: Int32, first: int, group: int) -> list[Int32]:
        """`first` is the word's first k, from where the scales start."""
        dtype, index, bases = self.dtype, first // group, _INTEGER_BASES[self.dtype]
        pairs = []
        for i in range(4):
            place = i % len(bases)
            mask, base = 15 << 4 * place, bases[place]
            codes = _masked(ptx.shift_right(word, 4 * (i - place)), mask * _TWICE, base * _TWICE)
            zero = _masked(ptx.shift_right(self.zeros << 4 * place, 4 * index), mask, base)
            difference = _packed("sub", dtype, codes, zero, 0)
            pairs.append(_packed("mul", dtype, difference, self.scales[index // 2], index % 2))
        return pairs


class Mxfp4:
    def __init__(self, dtype: str, scales: list[Int32], *_: Any) -> None:
        (word,) = scales
        self.dtype = dtype
        #: The even scales and the odd ones. An e8m0 byte is bf16's exponent.
        self.scales = [bits & 0x7F80 * _TWICE for bits in (word << 7, ptx.shift_right(word, 1))]
        if dtype == "fp16":
            self.scales = [formats.pack(dtype, *formats.unpack("bf16", it)) for it in self.scales]

    def pairs(self, word: Int32, first: int, group: int) -> list[Int32]:
        dtype, index = self.dtype, first // group
        values = [_packed("mul", dtype, it, _E2M1_UNITS[dtype] * _TWICE) for it in _e2m1_pairs(dtype, word)]
        return [_packed("mul", dtype, it, self.scales[index % 2], index // 2) for it in values]


class Nvfp4:
    """Exactly the product of a value and its scale, over `E4M3_SHORTFALL`."""

    def __init__(self, dtype: str, scales: list[Int32], *_: Any) -> None:
        self.dtype = dtype
        unit = {"bf16": 0x7B00, "fp16": 0x5800}[dtype] * _TWICE
        halves = (half for word in scales for half in (word, ptx.shift_right(word, 16)))
        widen = formats.to_bf16_pair if dtype == "bf16" else formats.to_fp16_pair
        self.scales = [_packed("mul", dtype, widen("e4m3", half), unit) for half in halves]

    def pairs(self, word: Int32, first: int, group: int) -> list[Int32]:
        scales = self.scales[first // (2 * group)]
        return [_packed("mul", self.dtype, it, scales, i // 2) for i, it in enumerate(_e2m1_pairs(self.dtype, word))]


BY_FORMAT: dict[str, Any] = {"int4": Int4, "mxfp4": Mxfp4, "nvfp4": Nvfp4}
