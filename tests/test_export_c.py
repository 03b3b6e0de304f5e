"""Exported C, compiled and run against a recording libcuda, beside the Python runtime."""

import json
import random
import re
import subprocess

import jinja2
import pytest

from cubinery._plan.ops import OPS
from cubinery._plan.records import INPUTS
from cubinery._store.artifact import Index
from cubinery_aot.evaluation import node_values
from cubinery_aot.export_c import names, plan
from export_support import STRICT, Tensor, c_fixture, export, exported_fixture, tensor  # noqa: F401
from plan_support import random_inputs, random_nodes, storing
from stand_in import Array


def test_it_compiles_as_cpp_with_no_warning(exported):
    subprocess.run(["g++", "-std=c++11", *STRICT, "-x", "c++", "-c", "k.c", "-o", "k.o"], cwd=exported, check=True)
    symbols = subprocess.run(["nm", "-u", "k.o"], cwd=exported, capture_output=True, text=True, check=True).stdout
    assert all(re.match("cu|mem|_GLOBAL|__stack", line.split()[-1]) for line in symbols.splitlines())


@pytest.mark.parametrize("seed", range(12))
def test_the_parameter_bytes_are_those_of_the_python_runtime(lib, gpu, c, seed):
    rng = random.Random(seed)
    l, m, n, k = rng.choice((2, 3)), rng.choice((1, 7, 70000)), 16 * rng.randint(1, 900), 8 * rng.randint(0, 3) ** 4
    a, b, out, added, bias = Array(l, m, k), Array(l, n, k), Array(l, m, n), Array(l, m, n), Array(n)
    plain = {"a": tensor(a, l, m, k), "b": tensor(b, l, n, k), "out": tensor(out, l, m, n)}
    space = Array(1 << 33, dtype="uint8")
    scratch, room = {"workspace": space, "stream": 7}, {"workspace": space.address, "workspace_bytes": 1 << 33}

    lib.gemm(a, b, out=out, rowvec_bias=bias, alpha=0.3, stream=7)
    assert not c.launch("biased", **plain, rowvec_bias=tensor(bias, l, n, strides=(0, 1)), alpha=0.3)
    lib.gemm(a, b, out=out, c=added, beta=-2.5, stream=7)
    assert not c.launch("biased", **plain, c=tensor(added, l, m, n), beta=-2.5)
    sums = Array(l, m, dtype="fp32")
    lib.gemm_sq_reduce(a, b, out=out, sum_sq_out=sums, **scratch)
    assert not c.launch("squares", **plain, sum_sq=sums.address, **room)
    up = Array(l, n, k)
    lib.gemm_gated(a, (b, up), out=out, stream=7)
    assert not c.launch("gated", **plain, b_up=tensor(up, l, n, k))
    x, rows, offsets, picks = Array(9, k), Array(m, n), Array(l + 1, dtype="int32"), Array(m, dtype="int32")
    lib.gemm(x, b, out=rows, cu_seqlens_m=offsets, a_idx=picks, **scratch)
    ragged = {"a": tensor(x, 1, 9, k), "b": plain["b"], "out": tensor(rows, 1, m, n)}
    assert not c.launch("groups", **ragged, cu_seqlens=offsets.address, a_idx=picks.address, **room)
    fp4, wide, amax = Array(m, 32, dtype="uint8"), Array(m, m + -m % 4, dtype="fp32"), Array(1, dtype="fp32")
    weights, scales = Array(m + -m % 4, 32, dtype="uint8"), Array(1, -(-m // 128), 1, 32, 4, 4, dtype="e4m3")
    lib.gemm_amax(fp4, weights, scales, scales, out=wide, amax_out=amax, **scratch)
    packed = {
        "a": tensor(fp4, 1, m, 32),
        "b": tensor(weights, 1, m + -m % 4, 32),
        "out": tensor(wide, 1, m, m + -m % 4),
    }
    assert not c.launch("scaled", **packed, sfa=scales.address, sfb=scales.address, amax=amax.address, **room)

    assert len(c.launches) == 8 and c.launches == gpu.launches
    assert c.memsets == [(address, size) for address, _, size, *_ in gpu.memsets] and len(c.memsets) == 2


A, B, OUT = Array(8, 64), Array(16, 64), Array(8, 16)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": Tensor(0, (1, 8, 64), (0, 64, 1))}, "a is null"),
        ({"a": tensor(A, 1, 8, 64, offset=2)}, "a must be aligned to 16 bytes"),
        ({"a": tensor(A, 1, -8, 64)}, "a.shape[1] is negative"),
        ({"a": tensor(A, 1, 8, 64, strides=(0, 68, 1))}, "a.stride[1] must be an int64 multiple of 8"),
        ({"a": tensor(A, 1, 8, 64, strides=(0, -64, 1))}, "out of range"),
        ({"a": tensor(A, 1, 8, 64, strides=(0, 128, 2))}, "a.stride[2] must be 1"),
        ({"b": tensor(B, 1, 16, 56)}, "b.shape[2] must be an int32, and agree on k"),
        ({"out": tensor(OUT, 1, 8, 16, strides=(0, 8, 1))}, "the strides of out overlap"),
        ({"max_swizzle_size": 0}, "max_swizzle_size must be at least 1"),
        ({"workspace_bytes": 31}, "workspace is smaller"),
    ],
)
def test_bad_arguments_are_refused_before_any_launch(c, changes, message):
    good = {"a": tensor(A, 1, 8, 64), "b": tensor(B, 1, 16, 64), "out": tensor(OUT, 1, 8, 16)}
    assert message in c.launch("squares", **{**good, "workspace": 4096, "workspace_bytes": 32, **changes})
    assert not c.launches


def test_an_empty_output_launches_nothing_and_another_gpu_loads_nothing(c):
    empty = {"a": tensor(A, 1, 8, 64), "b": tensor(B, 1, 0, 64), "out": tensor(OUT, 1, 8, 0)}
    assert not c.launch("squares", **empty, sum_sq=4096)
    assert not c.launches and c.memsets == [(4096, 32)]
    c.capability[:] = (10, 0)
    assert "another architecture" in c.launch("squares", **empty)


def test_every_operation_of_a_plan_gives_the_same_bits_in_c(tmp_path):
    rng, lines, expected, used = random.Random(0), [], [], set()
    for _ in range(40):
        made = storing(random_nodes(rng, 150), [0])
        inputs = random_inputs(rng)
        bits = {
            node[2]: (node, value)
            for node, value in zip(made.nodes, node_values(made, inputs), strict=True)
            if node[0] in INPUTS
        }
        texts = {
            name: f"float{node[1]}({value}u)" if node[0] == "float_input" else f"UINT64_C({value})"
            for name, (node, value) in bits.items()
        }
        lines += [*plan.statements(made, texts), f"show(v, {len(made.nodes)});"]
        expected.append((made, node_values(made, inputs)))
        used.update(node[0] for node in made.nodes)
    assert used >= OPS.keys()
    helpers = jinja2.PackageLoader("cubinery_aot", "templates/c").get_source(jinja2.Environment(), "arithmetic.c.j2")[0]
    show = 'static void show(uint64_t *v, int n) { while (n--) printf("%lu ", *v++); puts(""); }'
    includes = "".join(f"#include <{name}.h>\n" for name in ("stdint", "stdio", "string"))
    body = "\n".join(lines)
    source = f"{includes}#define HELPER static\n{helpers}\n{show}\nuint64_t v[9999];\nint main(void) {{\n{body}\n}}"
    (tmp_path / "plans.c").write_text(source)
    subprocess.run(["gcc", "-fsanitize=undefined", "-fno-sanitize-recover", "plans.c"], cwd=tmp_path, check=True)
    printed = subprocess.run(["./a.out"], cwd=tmp_path, capture_output=True, text=True, check=True).stdout.splitlines()
    for line, (made, values) in zip(printed, expected, strict=True):
        # Only a NaN's payload may differ, and with it whatever is computed from its bits.
        got, doubtful = list(map(int, line.split())), set()
        for index, (op, bits, *operands) in enumerate(made.nodes):
            if op in OPS and doubtful.intersection(operands):
                doubtful.add(index)
            elif got[index] != values[index]:
                infinity = 0xFF << 23 if bits == 32 else 0x7FF << 52
                assert op[0] == "f" and all(it % 2 ** (bits - 1) > infinity for it in (got[index], values[index]))
                doubtful.add(index)


def test_names_from_a_manifest_stay_text(folder, tmp_path):
    index = json.loads((folder / "index.json").read_text())
    for kernel, name in zip(index["kernels"], ('a"; */ #x ??/', "int", "é", "a x", "9"), strict=False):
        kernel["entries"] = [name]
    copy = tmp_path / "copy"
    subprocess.run(["cp", "-r", folder, copy], check=True)
    (copy / "index.json").write_text(json.dumps(index))
    functions = json.loads(export(copy, "-o", tmp_path, "--json").stdout)["kernels"]
    assert list(functions)[:5] == ["kernels_a_x", "kernels_int_", "kernels_k", "kernels_a_x_2", "kernels_k9"]
    assert len(functions) == len(Index.read(copy).kernels)
    subprocess.run(["gcc", *STRICT, "-O0", "-c", "kernels.c"], cwd=tmp_path, check=True)
    assert names.literal('*/ "\\ é\n') == r'"\052\057 \042\134 \303\251\012"'


def test_a_file_of_the_users_is_not_replaced(folder, tmp_path):
    (tmp_path / "kernels.c").write_text("mine")
    assert "was not written by this command" in export(folder, "-o", tmp_path, status=1).output
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    assert "cannot begin a name in C" in export(folder, "--name", "../x", status=2).output
    assert "no kernel or entry is named 'nope'" in export(folder, "-k", "nope", status=1).output
