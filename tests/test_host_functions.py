"""What the host functions of real libraries do, in small kernels, checked against the compiler's own host code."""

import enum
import math
import random
import struct
from typing import NamedTuple

import cutlass
import pytest
import torch
from cutlass import Float32, Float64, Int32, cute
from cutlass.cute.nvgpu import cpasync
from cutlass.cute.runtime import from_dlpack, make_fake_stream, make_fake_tensor
from cutlass.experimental import cuda, primitives

from cubinery.errors import ArgumentError
from cubinery_aot.compiler.lowering import compile_source
from cubinery_aot.compiler.oracle import NativeHost, _differences
from cubinery_aot.evaluation import evaluate
from cubinery_aot.interface.base import KernelSource
from lifting_support import ONE, build, check_plan, keep, matrix, pointer, stored


@cute.kernel
def coordinates(out: cute.Pointer, tiles: cute.Tensor):
    row, column = tiles[cute.arch.thread_idx()[0], cute.arch.block_idx()[0]]
    cute.make_tensor(out, cute.make_layout(1))[0] = Float32(row + column)


def test_an_identity_tensor_is_right_for_every_extent():
    @cute.jit
    def host(out: cute.Pointer, a: cute.Tensor, stream):
        coordinates(out, cute.zipped_divide(cute.make_identity_tensor(a.shape), (1, 8))).launch(**ONE, stream=stream)

    compiled = build(host, a=matrix())
    assert check_plan(compiled, 300) > 250
    native = NativeHost(compiled)
    for rows in sorted({min(2**power + step, 2**31 - 1) for power in range(32) for step in (-1, 0, 1)} - {0}):
        inputs = {"out": 8, "a.ptr": 16, "a.shape.0": rows, "a.shape.1": 8, "a.stride.0": 8, "stream": 0}
        assert not list(_differences(compiled.plan, evaluate(compiled.plan, inputs), native.run(inputs))), rows
    # The DSL's own code would end the process here.
    with pytest.raises(ArgumentError, match="divides by zero"):
        evaluate(compiled.plan, inputs | {"a.shape.0": 0})


def test_an_enum_in_a_named_tuple_is_compiled_in():
    class Mode(enum.IntEnum):
        UP = 3

    class Options(NamedTuple):
        mode: Mode
        count: Int32

        # As in quack's argument tuples, only the DSL's numbers are passed at run time.
        def __get_mlir_types__(self):
            return self.count.__get_mlir_types__()

        def __c_pointers__(self):
            return self.count.__c_pointers__()

        def __new_from_mlir_values__(self, values):
            return self._replace(count=Int32(values[0]))

    @cute.jit
    def host(out: cute.Pointer, options: Options, stream):
        keep(out, (options.count + int(options.mode),)).launch(**ONE, stream=stream)

    assert stored(build(host, options=Options(Mode.UP, Int32(0))), "i", **{"options.count": 4}) == [(7,)]


@cute.jit
def measures(out: cute.Pointer, a: cute.Tensor, stream):
    keep(out, (Int32(a.shape[0]), Int32(a.shape[1]))).launch(**ONE, stream=stream)


@pytest.mark.parametrize(
    ("mark", "shape", "stride", "align"),
    [
        (from_dlpack, (4, 16), (16, 1), 2),
        (lambda a: a, (1, 1), (1, "one"), 2),
        (lambda a: from_dlpack(a.T, assumed_align=16).mark_layout_dynamic(), (1, 1), ("one", 1), 16),
        (lambda a: from_dlpack(a).mark_compact_shape_dynamic(1, divisibility=8), (4, 8), (8, "one"), 2),
    ],
)
def test_a_real_tensor_gives_the_signature_that_it_was_marked_with(mark, shape, stride, align):
    compiled = build(measures, a=mark(torch.zeros(4, 16, dtype=torch.bfloat16)))
    a, multiples = compiled.signature.arguments[1], {it.name: it.divisibility for it in compiled.signature.symbols}
    assert tuple(multiples.get(it, it) for it in a.shape) == shape
    assert tuple(multiples.get(it, it) for it in a.stride) == tuple(1 if it == "one" else it for it in stride)
    assert all(a.stride[axis] == 1 for axis, it in enumerate(stride) if it == "one")
    assert (a.dtype, a.align) == ("bf16", align) and check_plan(compiled, 50) == 50


def test_square_roots_are_correctly_rounded():
    @cute.jit
    def host(out: cute.Pointer, wide: Float64, x: Float32, n: Int32, stream):
        roots = cute.math.sqrt(wide), cute.math.sqrt(x), cute.math.rsqrt(Float32(n), fastmath=True)
        keep(out, roots).launch(**ONE, stream=stream)

    compiled, rng = build(host, wide=Float64(0), x=Float32(0), n=Int32(0)), random.Random(0)
    assert check_plan(compiled, 300) > 50
    assert stored(compiled, "dff", wide=9, x=6.25, n=64) == [(3, 2.5, 0.125)]
    doubles = [struct.unpack("<d", struct.pack("<Q", rng.randrange(0x7FF << 52)))[0] for _ in range(300)]
    near_squares = [math.nextafter(float(n * n), side) for n in (1, 2, 3, 94906265) for side in (0, math.inf)]
    for value in (*doubles, *near_squares, 0.0, 5e-324, 3e-310, math.inf, 1.7976931348623157e308):
        assert stored(compiled, "d", wide=value, x=1, n=1) == [(math.sqrt(value),)], value
    assert all(math.isnan(stored(compiled, "d", wide=value, x=1, n=1)[0][0]) for value in (-1, -5e-324, math.nan))


@cute.kernel
def prefetch_map(tensor_map: cutlass.GridConstant[cuda.TensorMap]):
    primitives.prefetch_tensormap(tensor_map.get_ptr())


@cute.kernel
def prefetch_atom(atom: cute.CopyAtom):
    cpasync.prefetch_descriptor(atom)


@pytest.mark.parametrize("dtype", [cutlass.BFloat16, cutlass.Float16, Float32, cutlass.Uint8])
def test_a_tensor_map_has_the_bytes_that_the_dsl_gives_a_tma_atom(dtype):
    @cute.jit
    def host(out: cute.Pointer, a: cute.Tensor, stream):
        promotion = cuda.TensorMapL2Promotion(2)
        made = cuda.create_tensor_map_tiled_from_view(a, (8, 32), stride_order=(1, 0), l2_promotion=promotion)
        prefetch_map(made).launch(**ONE, stream=stream)
        tile = cute.make_layout((8, 32), stride=(32, 1))
        atom, _ = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), a, tile, (8, 32))
        prefetch_atom(atom).launch(**ONE, stream=stream)

    shape, stride = (cute.sym_int(), cute.sym_int()), (cute.sym_int64(divisibility=16), 1)
    compiled = build(host, a=make_fake_tensor(dtype, shape, stride, assumed_align=16))
    assert check_plan(compiled, 100) > 50
    inputs = {"out": 8, "a.ptr": 0x7F12_3456_7890}
    for rows, columns in ((2, 16), (100, 48), (1000, 4096), (2**31 - 1, 64)):
        inputs |= {"a.shape.0": rows, "a.shape.1": columns, "a.stride.0": columns + 16}
        ours, theirs = evaluate(compiled.plan, inputs)
        assert ours.params[:128].hex() == theirs.params[:128].hex()
    with pytest.raises(ArgumentError):
        evaluate(compiled.plan, inputs | {"a.shape.0": 0})


@pytest.mark.parametrize(("options", "remainder"), [("", -1), ("--divmod-semantics=python --opt-level 2", 2)])
def test_options_reach_the_compiler(options, remainder):
    @cute.jit
    def host(out: cute.Pointer, n: Int32, stream):
        keep(out, (n % 3,)).launch(**ONE, stream=stream)

    source = KernelSource(host, {"out": pointer(), "n": Int32(0), "stream": make_fake_stream()}, options=options)
    assert stored(compile_source(source, "sm_90a"), "i", n=-7) == [(remainder,)]


@cute.kernel
def shares(out: cute.Pointer):
    shared = cute.make_tensor(cute.arch.alloc_smem(Float32, 512), cute.make_layout(512))
    shared[cute.arch.thread_idx()[0]] = Float32(1)
    cute.arch.barrier()
    cute.make_tensor(out, cute.make_layout(1))[0] = shared[3]


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_90a", "sm_120", "sm_120a", "sm_121a"])
def test_other_architectures(arch):
    @cute.jit
    def host(out: cute.Pointer, stream):
        shares(out).launch(**ONE, stream=stream)

    compiled = build(host, arch=arch)
    assert compiled.cubin.arch == arch and compiled.resources.shared_bytes == 2048 and check_plan(compiled, 5) == 5
