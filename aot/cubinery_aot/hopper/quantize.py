"""Rounding to e4m3 with a scale for each block, for `out_scale` and for `quantize_fp8`. Both give the same bits."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from cutlass import Float32

from cubinery_aot.hopper import ptx
from cubinery_aot.hopper.control import select

_LARGEST_E4M3, _SMALLEST_NORMAL, _BOOST = 448.0, 2.0**-126, 2.0**64


def largest_magnitude(values: Iterable[Float32]) -> Float32:
    """NaN if any is."""
    text = "{ .reg .f32 a, b; abs.f32 a, $1; abs.f32 b, $2; max.NaN.f32 $0, a, b; }"
    level = list(values)
    while len(level) > 1:
        level = [ptx.compute(text, Float32, *level[:2]), *level[2:]]
    return level[0]


def _quotient(value: Float32, divisor: Float32, reciprocal: Float32) -> Float32:
    """One step of refinement rounds as a division does. It keeps the sign of a zero."""
    estimate = ptx.multiply(value, reciprocal)
    return ptx.fma(-ptx.fma(estimate, divisor, -value), reciprocal, estimate)


class BlockScale:
    """A block of zeros has the scale 0. Any other scale is a normal number, so that it has a reciprocal."""

    def __init__(self, largest: Float32, power_of_two: Any = False) -> None:
        # A tiny block is enlarged first, or the remainders of its divisions would underflow.
        self._boost, undo = (select(largest < 1 / _BOOST, Float32(it), Float32(1)) for it in (_BOOST, 1 / _BOOST))
        scale = _quotient(ptx.multiply(largest, self._boost), Float32(_LARGEST_E4M3), Float32(1 / _LARGEST_E4M3))
        scale = ptx.multiply(scale, undo)
        scale = ptx.compute("max.NaN.f32 $0, $1, $2;", Float32, scale, Float32(_SMALLEST_NORMAL))
        rounded = ptx.as_float(ptx.as_bits(scale) + 0x7FFFFF & 0x7F800000)
        scale = select(power_of_two is not False and power_of_two & (scale == scale), rounded, scale)
        self._divisor = ptx.multiply(scale, self._boost)
        estimate = ptx.compute("rcp.approx.ftz.f32 $0, $1;", Float32, self._divisor)
        self._reciprocal = ptx.fma(ptx.fma(-estimate, self._divisor, Float32(1)), estimate, estimate)
        self.scale = select(largest == 0, Float32(0), scale)

    def divide(self, value: Float32) -> Float32:
        return _quotient(ptx.multiply(value, self._boost), self._divisor, self._reciprocal)
