"""Conversions between fp32 and stored number formats. In a packed pair, the first value is in the low bits."""

from __future__ import annotations

from cutlass import Float32, Int32

from cubinery_aot.hopper import ptx
from cubinery_aot.hopper.control import select

#: The bits of 1.
ONE = {"fp32": 0x3F800000, "bf16": 0x3F80, "fp16": 0x3C00}


def pack(dtype: str, first: Float32, second: Float32) -> Int32:
    """Rounds to nearest even. Formats narrower than 16 bits saturate."""
    if dtype == "e2m1":
        return _to_e2m1(first) | _to_e2m1(second) << 4
    if dtype in ("bf16", "fp16"):
        return ptx.compute(f"cvt.rn.{dtype.replace('fp', 'f')}x2.f32 $0, $2, $1;", Int32, first, second)
    text = f"{{ .reg .b16 pair; cvt.rn.satfinite.{dtype}x2.f32 pair, $2, $1; cvt.u32.u16 $0, pair; }}"
    return ptx.compute(text, Int32, first, second)


def _to_e2m1(value: Float32) -> Int32:
    # Scaled so that e2m1's exponents and subnormals line up with fp32's lowest, where the top mantissa bit is ours.
    # That scaling would round small values twice, so they are first rounded to halves by adding and taking 2^22.
    size = ptx.compute("{ .reg .f32 t; abs.f32 t, $1; min.f32 $0, t, 0f40C00000; }", Float32, value)
    halves = ptx.compute("{ .reg .f32 t; add.rn.f32 t, $1, 0f4A800000; sub.rn.f32 $0, t, 0f4A800000; }", Float32, size)
    bits = ptx.as_bits(select(size < 1.0, halves, size) * 2.0**-126)
    return (bits + 0x1FFFFF + (bits >> 22 & 1)) >> 22 | ptx.shift_right(ptx.as_bits(value), 28) & 8


def unpack(dtype: str, pair: Int32) -> list[Float32]:
    """Two 16-bit values."""
    if dtype == "bf16":
        return [ptx.as_float(pair << 16), ptx.as_float(pair & ptx.word(0xFFFF0000))]
    text = "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }"
    return ptx.asm(text, [Float32, Float32], [pair], pure=True)


def to_float(dtype: str, bits: Int32) -> Float32:
    return ptx.as_float(bits) if dtype == "fp32" else unpack(dtype, bits)[0]


def multiply_bf16(a: Int32, b: Int32) -> Int32:
    return ptx.compute("mul.rn.bf16x2 $0, $1, $2;", Int32, a, b)


def to_bf16_pair(dtype: str, bits: Int32) -> Int32:
    """Exactly, from two FP8 values in the low 16 bits, or two e2m1 values in a word that holds nothing else."""
    if dtype == "e2m1":
        nibbles = bits * 0x1001 & 0x000F000F
        # The magnitude lands on bf16's lowest exponents, subnormals included, and the sign on its sign.
        return multiply_bf16(nibbles * 0x1040 & ptx.word(0x81C081C0), Int32(0x7E807E80))
    return pack("bf16", *unpack("fp16", to_fp16_pair(dtype, bits)))


def to_fp16_pair(dtype: str, bits: Int32) -> Int32:
    """Exactly, from two FP8 values in the low 16 bits."""
    return ptx.compute(f"{{ .reg .b16 pair; cvt.u16.u32 pair, $1; cvt.rn.f16x2.{dtype}x2 $0, pair; }}", Int32, bits)


def scale_pair(sf_dtype: str, first: Int32, second: Int32) -> Int32:
    """Two block scales, each one byte, as bf16."""
    if sf_dtype == "e4m3":
        return to_bf16_pair("e4m3", first | second << 8)

    def widened(exponent: Int32) -> Int32:
        # The mantissa's top bit makes 0 the subnormal 2^-127, and 255 a NaN.
        return exponent << 7 | select((exponent + 1) & 0xFE == 0, 0x40, 0)

    return widened(first) | widened(second) << 16
