"""Users' own kernels: from a manifest entry, through the cache, to a launch."""

import shutil
import struct
import subprocess

import pytest

import cubinery
from command_support import run
from cubinery import ArgumentError, NoKernelError
from cubinery_aot.errors import ManifestError
from own_kernel_support import MODULE, build, read, write_sources
from stand_in import MULTIPROCESSORS, Array

MANIFEST = """
package: {name: mine, version: 1}
defaults: {dtype: bf16}
kernels:
  fill: {entry: "mine:build", params: {width: [8, 16]}}
  wide: {extends: fill, params: {width: 8, threads: [64, 128]}}
  scale_add: {entry: "scale_add:build", params: {dtype: bf16, adds: [false, true], clamps: [false, true]}}
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("user")
    write_sources(root, MANIFEST)
    assert build(root, "--check-plans", "--trials", "200")["compiled"] == 8
    return root


@pytest.fixture
def mine(project, gpu):
    return cubinery.load(project / "artifacts")


def fp32(*shape, **keys):
    return Array(*shape, dtype="fp32", **keys)


def test_the_signature_chooses_and_the_runtime_supplies_the_rest(mine, gpu):
    x, out, y = Array(500, 9), Array(500, 9), Array(500, 9)
    mine["scale_add"](x, out, scale=0.25, clamps=False, stream=5)
    mine["mine:scale_add"](x, out, y, 0.75, clamps=False)
    without, with_y = gpu.launches
    assert (without.grid, without.stream) == ((MULTIPROCESSORS, 1, 1), 5) and without.holds("<f", 0.25)
    assert with_y.holds("<Q", y.address) and with_y.holds("<f", 0.75) and len(gpu.modules) == 2


def test_params_settle_what_the_signature_leaves_open(mine, gpu):
    x = Array(4, 8)
    with pytest.raises(ArgumentError, match=r"2 variants of scale_add fit.*\n  clamps=False\n  clamps=True"):
        mine["scale_add"](x, x, scale=1)
    with pytest.raises(NoKernelError, match="no variant with dtype='fp32'"):
        mine["scale_add"](x, x, scale=1, dtype="fp32")
    mine["scale_add"].select(clamps=True)(x, x, scale=1)
    for threads in (64, 128, 64):
        mine["wide"](fp32(2, 8), fp32(1), (1, 1.0), threads)
    assert [launch.block[0] for launch in gpu.launches] == [256, 64, 128, 64]


def test_tuples_pointers_defaults_and_scalars_that_decide_the_launch(mine, gpu):
    x, out = fp32(4, 16), fp32(1)
    mine["fill"](x, out, (3, 0.5))
    mine["fill"](x, out, {"scale": 1.5, "count": 7}, seed=-5)
    mine["fill"](x, out, (0, 0.5))
    mine["fill"](x, 4096, (3, 2.5), seed=6)
    assert [launch.grid[0] for launch in gpu.launches] == [3, 7, 3]
    assert [struct.unpack("<if", launch.params[-8:]) for launch in gpu.launches] == [(11, 0.5), (-5, 1.5), (6, 2.5)]
    assert gpu.launches[0].holds("<Q", out.address) and gpu.launches[2].holds("<Q", 4096)
    call = mine["fill"].bind(x, out, (3, 0.5))
    call()
    assert gpu.launches[-1] == gpu.launches[0]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": Array(4, 8)}, ArgumentError, "x is bf16; fill needs fp32"),
        ({"x": fp32(4, 12)}, NoKernelError, r"width=8: x.shape.1 is 12; fill needs 8\n  width=16"),
        ({"x": fp32(3, 8)}, ArgumentError, "x.shape.0 is 3; fill needs an int32 multiple of 2"),
        ({"x": fp32(4, 8, strides=(10, 1))}, ArgumentError, "multiple of 4"),
        ({"x": fp32(4, 8, offset=4)}, ArgumentError, "x is misaligned"),
        ({"x": fp32(8)}, ArgumentError, "needs 2 dimensions"),
        ({"x": 1.0}, ArgumentError, "x is a number"),
        ({"x": None}, ArgumentError, "needs the argument x"),
        ({"out": fp32(1, device=1)}, ArgumentError, "use one device"),
        ({"out": 4097}, ArgumentError, "multiple of 4"),
        ({"seed": 2**31}, ArgumentError, "seed is 2147483648; it must be of type int32"),
        ({"seed": 0.5}, ArgumentError, "seed is 0.5"),
        ({"seed": fp32(1)}, ArgumentError, "seed is an array"),
        ({"threads": 64}, ArgumentError, "threads is not 32"),
        ({"options": 3}, ArgumentError, "options must be a tuple of count, scale"),
        ({"options": {"cont": 3}}, ArgumentError, "no argument options.cont"),
        ({"sead": 1}, ArgumentError, "no argument sead; it has x, out, options, threads, seed"),
    ],
)
def test_a_bad_call_is_named_even_after_a_good_one(mine, gpu, changes, error, message):
    good = {"x": fp32(4, 8), "out": fp32(1), "options": (1, 1.0), "seed": 1}
    mine["fill"](**good)
    with pytest.raises(error, match=message):
        mine["fill"](**{**good, **changes})
    assert len(gpu.launches) == 1


def test_shared_extents_names_and_architectures(mine, gpu, project, tmp_path):
    with pytest.raises(ArgumentError, match=r"out\.shape\.0 is 5; scale_add needs 4, as x\.shape\.0 is"):
        mine["scale_add"](Array(4, 8), Array(5, 8), scale=1, clamps=True, adds=False)
    with pytest.raises(NoKernelError, match="mine:fill, mine:wide, mine:scale_add"):
        mine["fil"]
    other = shutil.copytree(project / "artifacts", tmp_path / "other") / "index.json"
    other.write_text(other.read_text().replace('"package":"mine"', '"package":"other"'))
    both = cubinery.load(project / "artifacts", other.parent)
    with pytest.raises(ArgumentError, match="Name one: mine:fill, other:fill"):
        both["fill"]
    gpu.capability = (10, 0)
    with pytest.raises(NoKernelError, match="built for sm_90a, and the GPU is sm_100"):
        both["other:fill"](fp32(4, 8, device=1), 4096, (1, 1.0))


def test_options_are_in_the_cache_key_and_a_gpu_gets_the_newest_cubin_that_it_runs(project, gpu, tmp_path):
    root = shutil.copytree(project, tmp_path / "copy")
    entry = 'kernels: {fill: {entry: "mine:build", params: {width: 8}, %s}}'
    (root / "src/kernels.yaml").write_text(entry % "options: --opt-level 2")
    assert build(root)["compiled"] == 1 and build(root)["compiled"] == 0
    (root / "src/kernels.yaml").write_text(entry % "arch: [sm_80, sm_86, sm_120]")
    assert build(root)["compiled"] == 3
    fill = cubinery.load(root / "artifacts")["fill"]
    for device, (capability, arch) in enumerate({(8, 0): "sm_80", (8, 9): "sm_86", (12, 1): "sm_120"}.items()):
        gpu.capability = capability
        x = fp32(4, 8, device=device)
        fill(x, 4096, (1, 1.0))
        assert gpu.modules[-1] == next(root.glob(f"artifacts/{arch}/*.cubin")).read_bytes()
        assert gpu.launches[-1].holds("<Q", x.address)


def test_editing_the_source_or_what_it_imports_rebuilds_just_that(project, tmp_path):
    root = shutil.copytree(project, tmp_path / "moved")
    before = {path.name for path in root.glob("artifacts/*/*")}
    assert build(root)["compiled"] == 0
    (root / "src/settings.py").write_text("OFFSET = 2\n")
    assert build(root)["compiled"] == 4
    assert len(before & {path.name for path in root.glob("artifacts/*/*")}) == 8
    with (root / "src/scale_add.py").open("a") as file:
        file.write("# edited\n")
    assert build(root)["compiled"] == 4 and build(root)["compiled"] == 0


def test_the_other_commands_take_users_kernels(project, tmp_path):
    assert "scale_add_build-adds_True" in run(project, "list").stdout
    assert "options.count" in run(project, "show", "fill").stdout
    run(project, "report", "-o", tmp_path / "report.html")
    run(project, "wheel", "-o", tmp_path)
    run(project, "export-c", "-o", tmp_path)
    subprocess.run(["gcc", "-Wall", "-Wextra", "-Werror", "-c", "kernels.c"], cwd=tmp_path, check=True)
    assert "int32_t options_count;" in (tmp_path / "kernels.h").read_text()


def test_what_cannot_be_built_fails_with_its_cause(project, tmp_path):
    root = shutil.copytree(project, tmp_path / "copy")
    causes = {
        "mine:reads_on_the_host": "reads or writes a tensor's contents",
        "mine:has_a_typo": f'mine.py", line {MODULE[: MODULE.index("x.shap[")].count(chr(10)) + 1}, in misspells',
        "mine:asks_the_gpu": "a build has no GPU. Pass the answer as an Int32",
        "mine:returns_nothing": "must return a @cute.jit callable",
        "mine:raises": "raised ZeroDivisionError",
        "mine:biuld": "Did you mean build?",
        "absent:build": "there is no module absent",
    }
    entries = "".join(f'  k{i}: {{entry: "{entry}"}}\n' for i, entry in enumerate(causes))
    (root / "src/kernels.yaml").write_text(f"kernels:\n{entries}")
    failed = {it["variant"]["entry"]: it["reason"] for it in build(root, status=1)["failed"]}
    assert all(cause in failed[entry] for entry, cause in causes.items()), failed


def test_params_keep_their_types_and_can_be_paired_or_excluded(tmp_path):
    typed = read(tmp_path, '{entry: "m:f", arch: sm_90a, params: {p: [1, 1.0, true, "1", x, null, [2, 3], 1_000]}}')
    assert [repr(it.params["p"]) for it in typed.variants] == [
        "1",
        "1.0",
        "True",
        "'1'",
        "'x'",
        "None",
        "(2, 3)",
        "1000",
    ]
    paired = read(
        tmp_path, '{entry: "m:f", configs: [{a: 1, b: [1, 2]}, {a: 2, b: 3}], exclude: [{arch: sm_100a, b: 2}]}'
    )
    assert len(paired.variants) == 5 and paired.dropped == {"k": {"excluded by line 3": 1}}
    for variant in typed.variants:
        listed = ", ".join(f"{key}: {value}" for key, value in variant.entry().items())
        assert list(read(tmp_path, f"{{{listed}}}").variants) == [variant]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ('{entry: "../m:f"}', 'Write "module:function"'),
        ('{entry: "m:f", dtype: bf16}', "Put your kernel's own under params"),
        ('{entry: "m:f", parms: {}}', "Did you mean params?"),
        ('{entry: "m:f", params: {a b: 1}}', "cannot name a param"),
        ('{entry: "m:f", params: {a: {b: 1}}}', "cannot be a mapping"),
        ('{entry: "m:f", params: {a: 1}, exclude: [{b: 1}]}', "no param b"),
        ('{entry: "m:f", options: [--opt-level, 2]}', "options is one text"),
        ('{entry: "m:f", options: --gpu-arch sm_80}', "Use the key arch"),
        ("{op: gemm, dtype: bf16, arch: sm_80}", "sm_80 is only for your own kernels"),
        ('{entry: "m:f", writes: []}', "lists the arguments that the kernel changes"),
        ("{op: gemm, dtype: bf16, params: {a: 1}}", "params is for an entry of your own kernel"),
    ],
)
def test_a_bad_entry_gets_its_line_and_the_fix(tmp_path, entry, message):
    with pytest.raises(ManifestError) as raised:
        read(tmp_path, entry)
    assert "kernels.yaml:3: " in str(raised.value) and message in str(raised.value)
