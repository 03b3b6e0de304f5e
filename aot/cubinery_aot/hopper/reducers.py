"""The ways to reduce a row. Each keeps a few registers of state, and gives the same bits for values in one order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from cutlass import Float32

from cubinery_aot.hopper import ptx
from cubinery_aot.hopper.arithmetic import LOG2_E, exp2, maximum

_LARGEST = 3.4028234663852886e38


class Reducer:
    """A sum. The others change what they must."""

    #: A value that changes nothing.
    neutral = 0.0

    def start(self) -> list[Float32]:
        return [Float32(self.neutral)]

    def fold(self, state: list[Float32], values: Sequence[Float32]) -> list[Float32]:
        return [reduce(self.combine, values, state[0])]

    def combine(self, total: Float32, value: Float32) -> Float32:
        return total + value

    def total(self, state: list[Float32]) -> Float32:
        return state[0]

    def across_lanes(self, total: Float32, lanes: int) -> Float32:
        """Of so many neighbouring lanes' totals."""
        for step in range(lanes.bit_length() - 1):
            total = self.combine(total, ptx.shuffle(total, 1 << step, "bfly"))
        return total


class Squares(Reducer):
    def fold(self, state: list[Float32], values: Sequence[Float32]) -> list[Float32]:
        return [reduce(lambda total, value: ptx.fma(value, value, total), values, state[0])]


class Magnitude(Reducer):
    def combine(self, total: Float32, value: Float32) -> Float32:
        return ptx.compute("{ .reg .f32 t; abs.f32 t, $2; max.NaN.f32 $0, $1, t; }", Float32, total, value)


class Max(Reducer):
    neutral = -math.inf

    def combine(self, total: Float32, value: Float32) -> Float32:
        return maximum(total, value)


class LogSumExp(Reducer):
    """The state is a shift, and the sum of the exponentials below it. The shift is finite, so infinities stay so."""

    neutral = -math.inf

    def start(self) -> list[Float32]:
        return [Float32(-_LARGEST), Float32(0)]

    def fold(self, state: list[Float32], values: Sequence[Float32]) -> list[Float32]:
        shift = ptx.compute("min.f32 $0, $1, $2;", Float32, reduce(maximum, values, state[0]), Float32(_LARGEST))
        before, *powers = (exp2(ptx.multiply(it - shift, Float32(LOG2_E))) for it in (state[0], *values))
        return [shift, ptx.fma(state[1], before, sum(powers[1:], powers[0]))]

    def combine(self, total: Float32, value: Float32) -> Float32:
        return self.total(self.fold(self.start(), [total, value]))

    def total(self, state: list[Float32]) -> Float32:
        return ptx.fma(ptx.compute("lg2.approx.ftz.f32 $0, $1;", Float32, state[1]), Float32(math.log(2)), state[0])


#: By a term's `reduces`.
REDUCERS = {"sum": Reducer(), "max": Max(), "logsumexp": LogSumExp()}
