"""Activations and gates, each a function of one element. All pass a NaN on."""

from __future__ import annotations

import math
from collections.abc import Callable

from cutlass import Float32, cute

from cubinery_aot.hopper import ptx


def sigmoid(x: Float32, slope: float = 1.0) -> Float32:
    # Two approximate instructions are good to fp32's last bits; the single tanh.approx is not good to fp16's.
    exponential = ptx.compute("ex2.approx.ftz.f32 $0, $1;", Float32, x * (-slope * math.log2(math.e)))
    return ptx.compute("rcp.approx.ftz.f32 $0, $1;", Float32, exponential + 1.0)


def relu(x: Float32) -> Float32:
    return ptx.compute("max.NaN.f32 $0, $1, 0f00000000;", Float32, x)


def gelu_tanh_approx(x: Float32) -> Float32:
    # (1 + tanh(u)) / 2 is the sigmoid of 2u.
    return x * sigmoid(x * ptx.fma(x * x, Float32(0.044715), Float32(1)), 2 * math.sqrt(2 / math.pi))


def gelu_erf(x: Float32) -> Float32:
    half = x * 0.5
    return ptx.fma(half, Float32(cute.math.erf(x * math.sqrt(0.5))), half)


ACTIVATIONS: dict[str, Callable[[Float32], Float32]] = {
    "none": lambda x: x,
    "relu": relu,
    "relu_sq": lambda x: relu(x) * relu(x),
    "silu": lambda x: x * sigmoid(x),
    "gelu_tanh_approx": gelu_tanh_approx,
    "gelu_erf": gelu_erf,
    "quick_gelu": lambda x: x * sigmoid(x, 1.702),
    "tanh": lambda x: Float32(cute.math.tanh(x)),
}

GATES: dict[str, Callable[[Float32, Float32], Float32]] = {
    "swiglu": lambda gate, up: gate * sigmoid(gate) * up,
    "swiglu_oai": lambda gate, up: gate * sigmoid(gate, 1.702) * (up + 1.0),
    "reglu": lambda gate, up: relu(gate) * up,
    "geglu": lambda gate, up: gelu_tanh_approx(gate) * up,
    "glu": lambda gate, up: sigmoid(gate) * up,
}
