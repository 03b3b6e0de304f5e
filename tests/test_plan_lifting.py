"""Small kernels for each thing that the lifter handles or refuses, checked against the compiler's own host code."""

import os
import random
import subprocess
import sys
from dataclasses import dataclass, replace
from typing import NamedTuple

import cutlass
import pytest
from cutlass import BFloat16, Boolean, Float16, Float32, Float64, Int32, Int64, Uint32, cute
from cutlass.cute.nvgpu import cpasync
from cutlass.cute.runtime import make_fake_stream

from cubinery._plan.ops import OPS
from cubinery._spec.signature import Argument, Symbol
from cubinery.errors import ArgumentError
from cubinery_aot.compiler.graph import Graph
from cubinery_aot.compiler.lowering import compile_source
from cubinery_aot.compiler.oracle import draw_inputs
from cubinery_aot.errors import BuildError
from cubinery_aot.evaluation import evaluate
from cubinery_aot.interface.base import KernelSource
from cubinery_aot.toolchain import toolchain
from lifting_support import ONE, build, check_plan, keep, matrix, pointer, stored
from plan_support import launched, patched, random_inputs, random_nodes, storing


class Pair(NamedTuple):
    count: Int32
    scale: Float32


@cute.kernel
def prefetch(atom: cute.CopyAtom, out: cute.Pointer, divisor, m: Int32):
    cpasync.prefetch_descriptor(atom)
    shared = cutlass.memory.SmemAllocator().allocate_tensor(Float32, cute.make_layout(256))
    shared[m] = Float32(1)
    cute.arch.barrier()
    cute.make_tensor(out, cute.make_layout(64))[divmod(m, divisor)[0]] = shared[0]


@cute.jit
def tma(out: cute.Pointer, a: cute.Tensor, absent, clusters: Int32, stream):
    shifted = cute.make_tensor(a.iterator + 8, a.layout)
    tile = cute.make_layout((64, 64), stride=(64, 1))
    blocks = cutlass.min(cute.ceil_div(a.shape[0], 64), clusters) * 2
    divisor = cute.fast_divmod_create_divisor(cutlass.max(a.shape[1], 1))
    for source in (a, shifted):
        atom, _ = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), source, tile, (64, 64))
        prefetch(atom, out, divisor, a.shape[0]).launch(
            grid=(blocks, 1, 1), block=(128, 1, 1), cluster=(2, 1, 1), use_pdl=True, stream=stream
        )


def build_tma(arch="sm_90a"):
    notes = {
        "out": {"kind": "scratch", "unit": 4, "factors": (("m", 64),)},
        "absent": {"nullable": True},
        "clusters": {"kind": "resident_clusters"},
    }
    return build(tma, notes, arch, a=matrix(), absent=None, clusters=Int32(1))


@pytest.fixture(scope="module")
def compiled():
    return build_tma()


def test_signature(compiled):
    assert compiled.signature.arguments == (
        Argument(name="out", kind="scratch", dtype="fp32", align=4, unit=4, factors=(("m", 64),)),
        Argument(name="a", kind="tensor", dtype="bf16", shape=("m", "a.shape.1"), stride=("a.stride.0", 1), align=16),
        Argument(name="clusters", kind="resident_clusters", dtype="int32"),
        Argument(name="stream", kind="stream"),
    )
    assert compiled.signature.symbols == (
        Symbol(name="m", bits=32),
        Symbol(name="a.shape.1", bits=32, divisibility=8),
        Symbol(name="a.stride.0", bits=64, divisibility=8),
    )


def test_cubin_and_resources(compiled):
    assert compiled.cubin.data.startswith(b"\x7fELF")
    assert (compiled.cubin.arch, compiled.cubin.cuda) == ("sm_90a", toolchain()["cuda"])
    assert [launch[1:] for launch in compiled.plan.launches] == [((2, 1, 1), (128, 1, 1), 1024)] * 2
    assert (compiled.resources.spill_bytes, compiled.resources.shared_bytes) == (0, 1024)
    assert 0 < compiled.resources.registers <= 32


def test_tma_and_fast_division(compiled):
    assert check_plan(compiled) == 1000
    # The loop that finds the divisor's logarithm is one node, not 32 turns.
    assert len(compiled.plan.nodes) < 120


def test_a_descriptor_is_patched_with_one_mask(compiled):
    nodes = compiled.plan.nodes
    op, _, address, mask = nodes[compiled.plan.steps[0].fields[0][1]]
    assert (op, nodes[address], nodes[mask][0]) == ("and", ("input", 64, "a.ptr"), "const")
    rng = random.Random(0)
    for _ in range(200):
        inputs = draw_inputs(compiled.signature, rng)
        assert patched(compiled.plan, inputs, ["a.ptr", "out"], ["a.ptr", "out"]) == launched(compiled.plan, inputs)


@pytest.mark.parametrize("part", ["fields", "grid", "attributes", "condition"])
def test_the_oracle_notices_a_wrong_plan(compiled, part):
    plan, step = compiled.plan, compiled.plan.steps[1]
    false, three = len(plan.nodes), len(plan.nodes) + 1
    wrong = {
        "fields": (*step.fields[:-1], (step.fields[-1][0], three)),
        "grid": (three, *step.grid[1:]),
        "attributes": tuple((key, ((0, three), *value[1:])) for key, value in step.attributes),
        "condition": false,
    }
    steps = (plan.steps[0], step._replace(**{part: wrong[part]}))
    plan = replace(plan, nodes=(*plan.nodes, ("const", 1, 0), ("const", 32, 3)), steps=steps)
    with pytest.raises(BuildError, match="differs from the compiler's host code"):
        check_plan(replace(compiled, plan=plan), trials=20)


@pytest.mark.parametrize("arch", ["sm_100a", "sm_100f"])
def test_blackwell(arch):
    assert check_plan(build_tma(arch), trials=100) == 100


@pytest.mark.skipif(toolchain()["cuda"][:2] != "12", reason="CUDA 13 has a real sm_110a")
def test_another_architecture_than_asked_for_is_refused():
    with pytest.raises(BuildError, match=r"asked for sm_110a.*sm_101a"):
        build_tma("sm_110a")


def test_builds_are_reproducible_and_leave_no_files(tmp_path):
    script = "import test_plan_lifting as t; c = t.build_tma(); print(c.cubin.data.hex(), c.plan, c.signature)"
    outputs = set()
    for seed in "12":
        folder = tmp_path / seed
        folder.mkdir()
        names = {"PYTHONHASHSEED": seed, "PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(folder)}
        outputs.add(subprocess.check_output([sys.executable, "-c", script], cwd=folder, env=names))
        assert [path for path in folder.rglob("*") if path.is_file()] == []
    assert len(outputs) == 1


def test_toolchain_does_not_import_the_dsl():
    script = "import sys, cubinery_aot.toolchain as t; print(t.toolchain()['dsl'], 'cutlass' in sys.modules)"
    imports = toolchain()["cuda"][:2] != "12"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["4.9.0", str(imports)]


def test_integers():
    @cute.jit
    def host(out: cute.Pointer, x: Int32, y: Int32, u: Uint32, w: Int64, flag: Boolean, stream):
        values = (x // y, x % y, u // Uint32(y), u % 10, w * x - y, w >> 7, u >> 3, x << 5, x ^ y | 3, abs(x))
        compared = (x < y, x <= y, x > y, x >= y, u < 9, u <= 9, u > Uint32(x), u >= Uint32(x), w == x, x != y)
        more = (cutlass.min(x, y), cutlass.max(u, Uint32(y)), w.to(cutlass.Int16), flag, flag & (x > 2))
        keep(out, values + compared + more).launch(**ONE, stream=stream)

    compiled = build(host, x=Int32(0), y=Int32(0), u=Uint32(0), w=Int64(0), flag=Boolean(False))
    assert check_plan(compiled) > 900
    # In the DSL's legacy semantics, `//` rounds down but `%` takes the dividend's sign.
    assert stored(compiled, "ii", x=-7, y=2, u=0, w=0, flag=0) == [(-4, -1)]
    for x, y in ((1, 0), (-(2**31), -1)):
        with pytest.raises(ArgumentError, match="divides by zero, or overflows"):
            stored(compiled, "i", x=x, y=y, u=0, w=0, flag=0)

    # Without its guards, the plan lets the native code divide by zero, which the oracle survives and reports.
    with pytest.raises(BuildError, match="the host code fails"):
        check_plan(replace(compiled, plan=replace(compiled.plan, guards=())))


def test_floats_and_tuples():
    @cute.jit
    def host(out: cute.Pointer, pair: Pair, rest, stream):
        x, (y, w) = pair.scale, rest
        values = (x * 1.44, x + 0.1, 2.0 - x, -x, x / pair.count.to(Float32), w.to(Float32), y.to(Float32))
        compared = (x < y, x <= 1.0, x > y, x >= 1.0, x == 1.0, x != 1.0)
        keep(out, (*values, y * 3.0, (pair.count.to(Float64) / 7.0).to(Int32), *compared)).launch(**ONE, stream=stream)

    compiled = build(host, pair=Pair(Int32(0), Float32(0)), rest=(Float64(0), Int64(0)))
    described = [(argument.name, argument.dtype) for argument in compiled.signature.arguments[1:-1]]
    assert described == [("pair.count", "int32"), ("pair.scale", "fp32"), ("rest.0", "fp64"), ("rest.1", "int64")]
    assert check_plan(compiled) == 1000


def test_16_bit_floats():
    @cute.jit
    def host(out: cute.Pointer, x: Float32, h: Float16, b: BFloat16, stream):
        values = (x.to(Float16), x.to(BFloat16), h, b, h.to(Float32), b.to(Float32), Float16(0.3), BFloat16(0.3))
        keep(out, values).launch(**ONE, stream=stream)

    compiled = build(host, x=Float32(0), h=Float16(0), b=BFloat16(0))
    assert check_plan(compiled) > 950
    assert stored(compiled, "e", x=2049.0, h=0, b=0) == [(2048.0,)]


def test_floor_and_ceiling():
    @cute.jit
    def host(out: cute.Pointer, x: Float32, y: Float64, stream):
        keep(out, (cute.math.floor(x), cute.math.ceil(x), cute.math.floor(y), x // 3.0)).launch(**ONE, stream=stream)

    compiled = build(host, x=Float32(0), y=Float64(0))
    assert check_plan(compiled) > 950
    assert stored(compiled, "ffd", x=-1.5, y=1e300) == [(-2.0, -1.0, 1e300)]


def test_shapes_dataclasses_and_constants():
    @dataclass(frozen=True)
    class Options:
        count: Int32
        scale: Float32

    class Mixed(Pair):
        def __new_from_mlir_values__(self, values):
            return Mixed(self.count, Float32(values[0]))

    @cute.jit
    def host(out: cute.Pointer, shape: cute.Shape, n, options, pair, absent, width: cutlass.Constexpr, *, stream):
        values = (shape[0] * shape[1] + n, options.count + width, options.scale, pair.count * pair.scale)
        keep(out, values).launch(**ONE, stream=stream)

    arguments = {"shape": (Int32(0), 8), "n": cute.sym_int(divisibility=4), "options": Options(Int32(0), Float32(0))}
    arguments |= {"out": pointer(), "pair": Mixed(3, Float32(0)), "absent": None, "width": 5}
    source = KernelSource(host, {**arguments, "stream": make_fake_stream()}, passed=("shape", "pair", "absent"))
    compiled = compile_source(source, "sm_90a")
    assert compiled.signature.arguments[1:-1] == (
        Argument(name="shape.0", kind="scalar", dtype="int32"),
        Argument(name="shape.1", kind="constant", value=8),
        Argument(name="n", kind="scalar", dtype="int32", divisibility=4),
        Argument(name="options.count", kind="scalar", dtype="int32"),
        Argument(name="options.scale", kind="scalar", dtype="fp32"),
        Argument(name="pair.count", kind="constant", value=3),
        Argument(name="pair.scale", kind="scalar", dtype="fp32"),
        Argument(name="absent", kind="constant"),
    )
    assert check_plan(compiled, trials=200) > 190


def test_a_host_function_that_takes_no_stream_is_launched_on_the_callers():
    @cute.jit
    def host(out: cute.Pointer):
        keep(out, (Int32(1),)).launch(**ONE)

    compiled = compile_source(KernelSource(host, {"out": pointer()}), "sm_90a")
    assert check_plan(compiled, trials=10) == 10
    assert evaluate(compiled.plan, {"out": 8, "stream": 5})[0].stream == 5


def test_a_side_that_is_not_taken_may_divide_by_zero():
    @cute.jit
    def host(out: cute.Pointer, x: Int32, y: Int32, stream):
        quotient, other = Int32(-1), x
        if y != 0:
            quotient = x // y
            if quotient > 5:
                other = x % (y + 1)
        elif x > 100:
            other = 1000 // x
        keep(out, Pair(quotient, other.to(Float32))).launch(**ONE, stream=stream)

    compiled = build(host, x=Int32(0), y=Int32(0))
    assert check_plan(compiled) > 950
    assert stored(compiled, "if", x=0, y=0) == [(-1, 0.0)]
    assert stored(compiled, "if", x=200, y=0) == [(-1, 5.0)]


def test_loops():
    @cute.jit
    def host(out: cute.Pointer, x: Uint32, turns: Int32, stream):
        ones, total = Uint32(0), Int32(0)
        while x != 0:
            if x & 1 == 1:
                ones += 1
            x = x >> 1
        for i in range(turns % 100):
            total += i * i
        keep(out, (ones, total)).launch(**ONE, stream=stream)

    compiled = build(host, x=Uint32(0), turns=Int32(0))
    assert check_plan(compiled, trials=300) > 150
    assert stored(compiled, "ii", x=2**32 - 2, turns=64) == [(31, sum(i * i for i in range(64)))]
    with pytest.raises(ArgumentError, match="a loop"):
        stored(compiled, "ii", x=0, turns=99)


def test_conditional_launches():
    @cute.jit
    def host(out: cute.Pointer, extra: cute.Pointer, n: Int32, stream):
        if extra.toint() != 0:
            keep(extra, (n,)).launch(**ONE, stream=stream)
        if n > 10:
            keep(out, (n + 1,)).launch(grid=(n, 2, 3), block=(32, 1, 1), smem=n % 1024 * 4, stream=stream)
        else:
            keep(out, (n + 2,)).launch(**ONE, stream=stream)
        keep(out + n, (n + 3,)).launch(**ONE, stream=stream)

    compiled = build(host, {"extra": {"nullable": True}}, extra=pointer(), n=Int32(0))
    assert len(compiled.plan.launches) == 4
    assert check_plan(compiled) == 1000
    assert stored(compiled, "i", extra=0, n=11) == [(12,), (14,)]
    assert stored(compiled, "i", extra=4, n=1) == [(1,), (3,), (4,)]
    inputs = {"out": 8, "extra": 4, "n": 20}
    assert patched(compiled.plan, inputs, ["out", "extra"], ["extra"]) == launched(compiled.plan, inputs)


def test_too_much_shared_memory_is_a_guard():
    @cute.jit
    def host(out: cute.Pointer, n: Int32, stream):
        keep(out, (n,)).launch(**ONE, smem=n, stream=stream)

    compiled = build(host, n=Int32(0))
    assert stored(compiled, "i", n=232448) == [(232448,)]
    with pytest.raises(ArgumentError, match="shared memory"):
        stored(compiled, "i", n=232449)


def test_a_failed_assertion_is_a_guard():
    @cute.jit
    def host(out: cute.Pointer, n: Int32, stream):
        if n < 0:
            cutlass._mlir.dialects.llvm.intr_trap()
        keep(out, (n,)).launch(**ONE, stream=stream)

    compiled = build(host, n=Int32(0))
    assert stored(compiled, "i", n=3) == [(3,)]
    with pytest.raises(ArgumentError, match="rejects the call"):
        stored(compiled, "i", n=-3)


@cute.jit
def reads_memory(out: cute.Pointer, x: Float32, stream):
    keep(out, (cute.make_tensor(out, cute.make_layout(1))[0],)).launch(**ONE, stream=stream)


@cute.jit
def prints(out: cute.Pointer, x: Float32, stream):
    cute.printf("{}", x)
    keep(out, (x,)).launch(**ONE, stream=stream)


@cute.jit
def takes_a_sine(out: cute.Pointer, x: Float32, stream):
    keep(out, (cute.math.sin(x),)).launch(**ONE, stream=stream)


@cute.jit
def halves(out: cute.Pointer, x: Float32, stream):
    keep(out, (x.to(cutlass.Float16) * x.to(cutlass.Float16),)).launch(**ONE, stream=stream)


@cute.jit
def ignores_the_stream(out: cute.Pointer, x: Float32, stream):
    keep(out, (x,)).launch(**ONE)


@cute.jit
def launches_nothing(out: cute.Pointer, x: Float32, stream):
    pass


@cute.jit
def nests_loops(out: cute.Pointer, x: Float32, stream):
    n, total = x.to(Int32), Int32(0)
    for i in range(n):
        for j in range(n):
            for k in range(n):
                total += i * j * k
    keep(out, (total,)).launch(**ONE, stream=stream)


@pytest.mark.parametrize(
    ("host", "notes", "cause"),
    [
        (reads_memory, {}, "a tensor's contents"),
        (prints, {}, "calls printf"),
        (takes_a_sine, {}, "sin"),
        (halves, {}, "the type f16"),
        (ignores_the_stream, {}, "stream=stream"),
        (launches_nothing, {}, "must launch a kernel"),
        (nests_loops, {}, "loops that unroll"),
        (prints, {"y": {"nullable": True}}, r"notes for \['y'\]"),
        (prints, {"out": {"kind": "scratch", "factors": (("m", 1),)}}, "no tensor has such a symbol"),
    ],
)
def test_refusals(host, notes, cause):
    with pytest.raises(BuildError, match=cause):
        build(host, notes, x=Float32(0))


@pytest.mark.parametrize(
    "ops",
    [tuple(OPS), ("and", "shl", "lshr", "mul", "udiv", "or"), ("select", "ult", "slt", "eq", "xor", "smax", "zext")],
)
def test_simplifying_changes_no_value(ops):
    rng = random.Random(0)
    for _ in range(100):
        nodes, graph, new = random_nodes(rng, 100, ops), Graph(), []
        for op, bits, *rest in nodes:
            new.append(
                graph.apply(op, *(new[i] for i in rest), bits=bits) if op in OPS else graph.intern(op, bits, *rest)
            )
        before, after = storing(nodes, range(len(nodes))), storing(graph.nodes, new)
        for _ in range(8):
            inputs = random_inputs(rng)
            assert evaluate(after, inputs) == evaluate(before, inputs)
