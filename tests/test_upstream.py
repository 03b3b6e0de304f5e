"""quack's and cuDNN's kernels: what `check` says of them anywhere, and real builds where `[upstream]` is installed."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import pytest

import cubinery
from command_support import run
from cubinery import NoKernelError
from cubinery._spec import architectures
from cubinery._spec.variant import CHOICES, Variant
from cubinery_aot import manifest
from cubinery_aot.providers.registry import resolve
from stand_in import Array

ROOT = Path(__file__).parents[1]
BLACKWELL = ("sm_100a", "sm_100f", "sm_103a", "sm_110a")
AMAX = {"op": "gemm_amax", "dtype": "e2m1"}

SAMPLE = """
defaults: {dtype: bf16, tile: 128x128}
kernels:
  linear: {op: gemm, arch: [sm_90a, sm_100a, sm_100f, sm_110a], provider: quack, epilogue: c+rowvec_bias}
  paired: {op: gemm, arch: sm_103a, dtype: e4m3, tile: 256x256, scheduler: dynamic, epilogue: stochastic}
  activated: {op: gemm_act, arch: sm_100f, activation: relu}
  gated: {op: gemm_gated, arch: sm_100f, gate_layout: concat, ragged: m+gather}
  squares: {op: gemm_sq_reduce, arch: sm_100f}
  scaled: {op: gemm_amax, arch: [sm_100f, sm_110a], dtype: e2m1, sf_dtype: e4m3}
"""


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"pingpong": True}, "neither pingpong"),
        ({"dtype": "e4m3", "b_dtype": "e5m2"}, "does not mix"),
        ({"tile": (256, 128), "cluster": (1, 1)}, "two blocks share"),
        ({"tile": (192, 128)}, "tile M is one of 64, 128, 256"),
        ({"ragged": "m+gather", "tile": (128, 128), "cluster": (1, 2)}, "to gather"),
        ({"ragged": "m", "split_k": 2}, "splits K only"),
        ({"epilogue": ("add_to_output", "stochastic")}, "cannot round the sum"),
        ({"op": "gemm_gated", "gate_layout": "concat", "epilogue": ("c",)}, "takes no C"),
        ({"op": "gemm_dact"}, "has no dact term"),
        ({"op": "gemm_dgated"}, "has no dgate term"),
        ({"provider": "cudnn"}, "has no gemm; on sm_100a, use quack"),
        ({**AMAX, "provider": "quack"}, "has no gemm_amax"),
        ({**AMAX, "provider": "cudnn", "arch": "sm_90a"}, "not sm_90a; on sm_90a, use native"),
        ({**AMAX, "tile": (256, 128)}, "128x128 and 128x256"),
        ({**AMAX, "tile": (128, 256), "sf_vec_size": 16}, "8 bits or fewer"),
    ],
)
def test_what_upstream_lacks_is_refused_with_the_reason(keys, reason):
    (result,) = resolve(Variant.create(**{"op": "gemm", "dtype": "bf16", "arch": "sm_100a", **keys}))
    assert reason in result


def test_the_example_has_every_upstream_operation_for_every_architecture():
    example = manifest.read(ROOT / "examples/blackwell.yaml")
    assert not any(example.dropped.values())
    ops = set(CHOICES["op"]) - {"gemm_dact", "gemm_dgated"}
    assert {(it.arch, it.op) for it in example.variants} == {(arch, op) for arch in BLACKWELL for op in ops}
    for path in ("tests/quack.yaml", "benchmarks/quack.yaml"):
        assert not any(manifest.read(ROOT / path).dropped.values())


def test_a_family_runs_on_later_minors_and_nothing_else_leaves_its_own():
    gpus = [(8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (10, 3), (11, 0), (12, 0), (12, 1)]
    runs = {arch: [gpu for gpu in gpus if architectures.runs_on(arch, gpu)] for arch in CHOICES["arch"]}
    assert runs == {
        "sm_80": [(8, 0), (8, 6), (8, 9)],
        "sm_86": [(8, 6), (8, 9)],
        "sm_89": [(8, 9)],
        "sm_90a": [(9, 0)],
        "sm_100a": [(10, 0)],
        "sm_100f": [(10, 0), (10, 3)],
        "sm_103a": [(10, 3)],
        "sm_110a": [(11, 0)],
        "sm_120": [(12, 0), (12, 1)],
        "sm_120a": [(12, 0)],
        "sm_121a": [(12, 1)],
    }


def build(path, root, *arguments):
    if not find_spec("quack"):
        assert not os.environ.get("CUBINERY_TEST_NEEDS_UPSTREAM")
        pytest.skip("needs cubinery[upstream]: `make test-upstream`")
    run(root, "build", path, "--cache", "cache", "--check-plans", *arguments)
    return root / "artifacts"


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    root = tmp_path_factory.mktemp("upstream")
    (root / "kernels.yaml").write_text(SAMPLE)
    return build("kernels.yaml", root)


def test_each_cubin_states_its_architecture(sample):
    from cubinery_aot.compiler.elf import read_cubin

    (index,) = cubinery.load(sample).indexes
    assert len(index.kernels) == 10
    for it in index.kernels:
        # A header has no flag for a family. The assembler's note of its options has the whole name.
        cubin, arch = index.cubin(it), it.variant.arch
        assert read_cubin(cubin).arch == arch.removesuffix("f") and f"-arch {arch} ".encode() in cubin


def packages_in_wheel(folder):
    """Those whose licence files it has, which must be all of each one's, as they are installed."""
    assert not run(folder.parent, "wheel").stderr
    with zipfile.ZipFile(next(folder.parent.glob("dist/*.whl"))) as wheel:
        files = {name.partition("/licenses/")[2]: wheel.read(name) for name in wheel.namelist() if "/licenses/" in name}
    names = {name.partition("/")[0].rpartition("-")[0] for name in files}
    assert files == {
        f"{name}-{metadata.version(name)}/{path.name}": path.read_binary()
        for name in names
        for path in metadata.files(name)
        if path.match("*.dist-info/licenses/*")
    }
    return names


def test_the_wheel_has_their_licences(sample):
    assert packages_in_wheel(sample) == {"quack-kernels", "nvidia-cudnn-frontend"}


def public_calls():
    """For each: the operation, its arguments, and the architecture that serves it on each GPU that has one."""
    a, b, out, bias = Array(300, 64), Array(512, 64), Array(300, 512), Array(512)
    space, family = Array(1 << 20, dtype="uint8"), {(10, 0): "sm_100f", (10, 3): "sm_100f"}
    everywhere = {(9, 0): "sm_90a", (10, 0): "sm_100a", (10, 3): "sm_100f", (11, 0): "sm_110a"}
    yield "gemm", {"a": a, "b": b, "out": out, "rowvec_bias": bias, "alpha": 0.375}, everywhere
    fp8 = {"a": Array(300, 64, dtype="e4m3"), "b": Array(512, 64, dtype="e4m3"), "out": out}
    yield "gemm", {**fp8, "rounding": "stochastic", "alpha": 0.375}, {(10, 3): "sm_103a"}
    yield "gemm_act", {"a": a, "b": b, "out": out, "activation": "relu"}, family
    groups = {"cu_seqlens_m": Array(4, dtype="int32"), "a_idx": Array(300, dtype="int32")}
    yield "gemm_gated", {"a": a, "b": Array(3, 1024, 64), "out": out, "gate_layout": "concat", **groups}, family
    yield (
        "gemm_sq_reduce",
        {"a": a, "b": b, "out": out, "sum_sq_out": Array(300, dtype="fp32"), "workspace": space},
        family,
    )
    fp4 = {"a": Array(300, 32, dtype="uint8"), "b": Array(512, 32, dtype="uint8"), "out": Array(300, 512, dtype="fp32")}
    scales = {name: Array(1, rows, 1, 32, 4, 4, dtype="e4m3") for name, rows in (("sfa", 3), ("sfb", 4))}
    yield "gemm_amax", {**fp4, **scales, "amax_out": Array(1, dtype="fp32")}, {**family, (11, 0): "sm_110a"}


@pytest.mark.parametrize("capability", [(9, 0), (10, 0), (10, 3), (11, 0), (12, 0)])
def test_each_call_gets_the_artifact_for_its_gpu_or_a_list_of_what_there_is(sample, gpu, capability):
    gpu.capability, lib = capability, cubinery.load(sample)
    (index,) = lib.indexes
    for op, given, served in public_calls():
        gpu.launches.clear(), gpu.modules.clear()
        gpu.modules += [None] * len(gpu.functions)
        if capability not in served:
            with pytest.raises(NoKernelError, match="There are kernels for sm_100a, sm_100f, sm_103a, sm_110a, sm_90a"):
                getattr(lib, op)(**given)
            assert not gpu.launches and not any(gpu.modules)
            continue
        getattr(lib, op)(**given, stream=9)
        (entry,) = (it for it in index.kernels if index.cubin(it) == gpu.modules[-1])
        assert (entry.variant.op, entry.variant.arch) == (op, served[capability])
        for name, value in given.items():
            if isinstance(value, Array) and not (name == "out" and op == "gemm_gated"):
                assert any(launch.holds("<Q", value.address) for launch in gpu.launches), name
        assert gpu.launches[0].holds("<f", 0.375) == ("alpha" in given) and gpu.launches[0].stream == 9
    assert [it[2] for it in gpu.memsets] == [4] * (capability in served)


def test_a_call_beyond_an_upstream_kernel_is_refused_with_the_fix(sample, gpu):
    gpu.capability, lib = (10, 0), cubinery.load(sample)
    groups = {"cu_seqlens_m": Array(2, dtype="int32"), "a_idx": Array(8, dtype="int32"), "out": Array(8, 8)}
    with pytest.raises(NoKernelError, match="join the gate and up weights"):
        lib.gemm_gated(Array(8, 64), (Array(1, 8, 64), Array(1, 8, 64)), **groups)
    a, b = Array(8, 60, strides=(64, 1)), Array(1, 16, 60, strides=(0, 64, 1))
    with pytest.raises(NoKernelError, match="k is 60, and this quack kernel needs a multiple of 8"):
        lib.gemm_gated(a, b, gate_layout="concat", **groups)


@pytest.mark.parametrize(
    ("example", "params", "count"),
    [("quack", "{op: [rotary, linear]}", 5), ("flash_attention", "{group: 4, causal: true}", 1)],
)
def test_an_example_captures_an_installed_library_and_replays_it(example, params, count, tmp_path):
    home = shutil.copytree(ROOT / "examples" / example, tmp_path / "source")
    (home / "kernels.yaml").write_text(
        re.sub("params: {.*?}", f"params: {params}", (home / "kernels.yaml").read_text())
    )
    folder = build(home / "kernels.yaml", tmp_path, "--trials", "200")
    assert len(json.loads((folder / "index.json").read_text())["kernels"]) == count
    assert packages_in_wheel(folder) == {"quack-kernels", *["flash-attn-4"] * (example == "flash_attention")}
    # With no compiler to be had, as these examples are tested on a GPU.
    subprocess.run([sys.executable, ROOT / "tests/dsl_stand_in.py", tmp_path / "dsl"], check=True)
    path = os.pathsep.join(filter(None, (str(ROOT / "tests"), os.environ.get("PYTHONPATH"))))
    # A script's own folder is the only one ahead of the installed DSL.
    command = [sys.executable, shutil.copy(ROOT / "tests/replay_example.py", tmp_path / "dsl"), folder, home]
    assert int(subprocess.check_output(command, env={**os.environ, "PYTHONPATH": path})) == count
