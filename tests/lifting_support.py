"""Compiling a small host function, and reading what its plan passes to a kernel."""

import struct
from itertools import islice

import cutlass
from cutlass import Float32, cute
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor, nullptr

from cubinery_aot.compiler.lowering import compile_source
from cubinery_aot.compiler.oracle import comparisons
from cubinery_aot.evaluation import evaluate
from cubinery_aot.interface.base import KernelSource

ONE = {"grid": (1, 1, 1), "block": (32, 1, 1)}


@cute.kernel
def keep(out: cute.Pointer, values):
    """Stores every value, because the compiler drops a parameter that is not used."""
    slots = cute.make_tensor(out, cute.make_layout(64))
    for i in cutlass.range_constexpr(len(values)):
        slots[i] = values[i].to(Float32)


def pointer():
    return nullptr(Float32, cutlass.AddressSpace.gmem, assumed_align=4)


def matrix():
    shape = (cute.sym_int(symbol="m"), cute.sym_int(divisibility=8))
    return make_fake_tensor(cutlass.BFloat16, shape, stride=(cute.sym_int64(divisibility=8), 1), assumed_align=16)


def check_plan(compiled, trials=1000):
    """How many of so many random sets could be compared. Raises `BuildError` if one differs."""
    return sum(islice(comparisons(compiled), trials))


def build(function, notes=None, arch="sm_90a", **arguments):
    arguments = {"out": pointer(), **arguments, "stream": make_fake_stream()}
    return compile_source(KernelSource(function, arguments, notes or {}), arch)


def stored(compiled, code, **inputs):
    """The values that `keep` receives, in each launch."""
    launches = evaluate(compiled.plan, {"out": 8, **inputs})
    return [struct.unpack_from("<" + code, launch.params, 8) for launch in launches]
