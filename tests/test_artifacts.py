"""Damaged and edited packages give an `ArtifactError`, and nothing is launched."""

import gc
import json
import os
import random
import re
import time

import pytest
from click.testing import CliRunner

import cubinery
from cubinery import ArtifactError
from cubinery._spec.variant import Variant
from cubinery._store import artifact, tuning
from cubinery._store.artifact import INDEX, Index, sha256
from cubinery_aot.cli import main
from cubinery_aot.verify import record
from json_support import ABSENT, Package, paths
from stand_in import Array

#: One of each JSON type, and values that are nearly right.
JUNK = (ABSENT, None, True, -1, 0, 1, 3, 32.0, 2**70, "", "a", "m", "\ud800", "a\n", [], [[]], ["a"], {}, {"a": 1})


@pytest.fixture
def package(tmp_path):
    return Package(tmp_path / "package")


def call(folder, number):
    """Launches the fixture's kernel with this number."""
    lib, a, b, out = cubinery.load(folder), Array(200, 96), Array(136, 96), Array(200, 136)
    if number == 0:
        lib.gemm(a, b, out=out, rowvec_bias=Array(136), alpha=0.5)
    else:
        lib.gemm_sq_reduce(a, b, out=out, sum_sq_out=Array(200, dtype="fp32"), workspace=Array(4096, dtype="uint8"))


@pytest.fixture
def refused(package, gpu):
    def refused(message, number=0):
        with pytest.raises(ArtifactError, match=message):
            call(package.folder, number)
        assert not gpu.launches and not gpu.memsets

    return refused


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("format",), 2, "has format 2; this cubinery reads 1. Upgrade"),
        (("format",), True, "format of the index is True"),
        (("package",), "a\nRequires-Dist: b", "package of the index"),
        (("version",), 1.1, "version of the index is 1.1"),
        (("kernels",), {}, "must be a list"),
        *(
            (("kernels", 0, "stem"), stem, "in kernel 1, stem .* never leaves the folder")
            for stem in ("../a", "/a", "sm_90a/../../a", "sm_90a/..", "sm_90a/a\0", "sm_90a\\..\\a", "sm_90a/a\n", "")
        ),
        (("kernels", 0, "stem"), "sm_100a/a", "not in the folder sm_90a"),
        (("kernels", 0, "entries"), "linear", "must be a list"),
        (("kernels", 0, "entries", 0), "\x1b[2J", "printable text"),
        (("kernels", 0, "cubin_sha256"), None, "must be a SHA-256"),
        (("kernels", 0, "cubin_bytes"), 5, "not an ELF file of 5 bytes"),
        (("kernels", 0, "resources", "registers"), "67", "must be a whole number"),
        (("kernels", 0, "resources", "registers"), 1, "disagree about its resources"),
        (("kernels", 0, "variant", "tile"), ABSENT, "has no tile"),
        (("kernels", 0, "variant", "tile", 0), 0, "tile of a variant"),
        (("kernels", 0, "variant", "tile", 0), 128, "disagree about its variant"),
        (("kernels", 0, "variant", "dtype"), 4, "in kernel 1, dtype .* one of bf16"),
        (("kernels", 0, "variant", "pingpong"), 0, "true or false"),
        (("kernels", 0, "variant", "activation"), "relu", "does not apply"),
        (("kernels", 0, "variant", "b_dtype"), "fp16", "breaks a rule"),
    ],
)
def test_a_bad_field_of_the_index_is_named(package, refused, path, value, message):
    package.edit_index(path, value)
    refused(message)


NEWER = [("op", "gemm_loss"), ("arch", "sm_130a"), ("dtype", "int4"), ("epilogue", ["rope"]), ("colour", "red")]


@pytest.mark.parametrize(("key", "value"), NEWER)
def test_a_kernel_of_a_newer_release_leaves_the_others_served(package, gpu, key, value):
    package.edit_index(("kernels", 1, "variant", key), value)
    call(package.folder, 0)
    assert len(gpu.launches) == 1
    needed = f"gemm_sq_reduce.*a newer cubinery is needed: .*({key}|rope)"
    with pytest.raises(cubinery.NoKernelError, match=needed):
        call(package.folder, 1)
    found = CliRunner().invoke(main, ["doctor", str(package.folder)])
    assert found.exit_code == 1 and re.search(needed, found.output) and "damaged" not in found.output
    # To write the index again would lose that kernel.
    with pytest.raises(ArtifactError, match=needed):
        Index.read(package.folder).dump()


@pytest.mark.parametrize(("key", "value"), [it for it in NEWER if it[0] != "arch"])
def test_a_tuning_row_of_a_newer_release_is_passed_over_but_never_dropped(key, value, tmp_path):
    known = {"op": "gemm", "dtype": "bf16"}
    rows = [{"variant": it, **dict.fromkeys("lmnk", 1)} for it in (known, {**known, key: value})]
    data = json.dumps({"format": 1, "problems": rows}).encode()
    assert len(tuning.parse(data, tmp_path, skips_unknown=True)[1]) == 1
    with pytest.raises(ArtifactError, match="a newer cubinery is needed"):
        tuning.parse(data, tmp_path)


def test_a_folder_that_was_rebuilt_after_it_was_loaded_says_so(package, gpu):
    lib = cubinery.load(package.folder)
    package.file(0, "cubin").unlink()
    package.edit_index(("kernels", 0), ABSENT)
    with pytest.raises(ArtifactError, match=r"the folder changed since it was loaded.*load"):
        lib.gemm(Array(200, 96), Array(136, 96), out=Array(200, 136))


def test_a_call_reads_only_the_entries_that_could_serve_it_and_preload_reads_all(package, gpu):
    package.edit_index(("kernels", 1, "cubin_bytes"), "many")
    call(package.folder, 0)
    for read in (lambda: call(package.folder, 1), cubinery.load(package.folder).preload):
        with pytest.raises(ArtifactError, match="in kernel 2, cubin_bytes"):
            read()


def test_a_kernel_is_listed_once(package, refused):
    package.edit_index(("kernels", 1), package.index["kernels"][0])
    refused("listed twice")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("a", {"kind": "matrix"}, "one of tensor"),
        ("a", {"align": 0}, "power of two"),
        ("a", {"stride": [1]}, "3 extents and 1 strides"),
        ("a", {"shape": ["l", "m", "q"]}, "symbol q"),
        ("a", {"shape": ["l", "m", 96]}, "'a.shape.2', which the signature does not give"),
        ("a", {"shape": ["l", "m", "k", 1], "stride": ["a.stride.0", "a.stride.1", 1, 1]}, "not the tensor that"),
        ("a", {"zeroed": True}, "zeroed does not apply"),
        ("a", {"name": "b"}, "has b twice"),
        ("alpha", {"dtype": "int32"}, "float_input 'alpha', which the signature does not give"),
        ("alpha_ptr", {"name": "a.ptr"}, "two arguments give"),
        ("partials", {"factors": [["m", 0]]}, "positive divisor"),
        ("partials", {"factors": [["a.stride.0", 1]]}, "no extent of a tensor"),
        ("stream", {"name": "other"}, "one stream"),
    ],
)
def test_a_signature_must_fit_its_plan_and_the_call(package, refused, name, changes, message):
    arguments = package.artifacts[1]["signature"]["arguments"]
    number = [argument["name"] for argument in arguments].index(name)
    package.edit_artifact(1, ("signature", "arguments", number), {**arguments[number], **changes})
    refused(message, 1)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("format",), 2, "Upgrade"),
        (("cubin_sha256",), "0" * 64, "disagree about its cubin_sha256"),
        (("toolchain", "cuda"), 12.9, "toolchain"),
        (("signature", "symbols", 0, "bits"), 64, "32-bit input"),
        (("plan", "nodes", 0), ["add", 64, 1, 1], "earlier node"),
        (("plan", "steps", 0, "fields", -1, 0), 30000, "outside the parameters"),
        (("plan", "steps"), [], "launches nothing"),
    ],
)
def test_a_bad_field_of_an_artifact_is_named(package, refused, path, value, message):
    package.edit_artifact(0, path, value)
    refused(message)


@pytest.mark.parametrize(
    ("part", "node", "message"),
    [
        ("grid", ["float_input", 32, "alpha"], "'alpha' cannot vary"),
        ("block", ["input", 32, "a.shape.1"], "varies"),
        ("block", ["const", 32, 0], "no GPU can launch"),
    ],
)
def test_a_launch_must_be_one_that_the_runtime_can_prepare(package, refused, part, node, message):
    package.edit_artifact(0, ("plan", "steps", 0, part, 0), package.artifacts[0]["plan"]["nodes"].index(node))
    refused(message)


@pytest.mark.parametrize("data", [b"", b'{"format":1,', b"[]", b"null", b"\xff\xfe\xfd", b"[" * 100_000], ids=range(6))
def test_what_is_not_an_object_is_refused(package, refused, data):
    package.file(0, "json").write_bytes(data)
    package.edit_index(("kernels", 0, "json_sha256"), sha256(data))
    refused(r"-[0-9a-f]+\.json: the file is damaged")
    (package.folder / INDEX).write_bytes(data)
    refused(r"index\.json: the file is damaged")


def test_a_cubin_is_whole_and_is_not_text(package, refused, gpu):
    cubin = package.file(0, "cubin")
    cubin.write_bytes(cubin.read_bytes()[:1000])
    refused("checksum")
    cubin.write_bytes(b".version 8.0".ljust(package.index["kernels"][0]["cubin_bytes"]))
    package.index["kernels"][0]["cubin_sha256"] = sha256(cubin.read_bytes())
    package.edit_artifact(0, ("cubin_sha256",), sha256(cubin.read_bytes()))
    refused("not an ELF file")
    assert not gpu.modules


@pytest.mark.parametrize("part", ["cubin", "json", "folder"])
def test_a_link_may_not_leave_the_folder(package, refused, tmp_path, part):
    path = package.folder / "sm_90a" if part == "folder" else package.file(0, part)
    path.symlink_to(path.rename(tmp_path / "package-outside"))
    refused("link that leaves the folder")


def test_a_linked_folder_and_a_folder_of_links_open(package, gpu, tmp_path):
    (tmp_path / "current").symlink_to(package.folder)
    call(tmp_path / "current", 0)
    (tmp_path / "links/sm_90a").mkdir(parents=True)
    for path in package.folder.rglob("*.*"):
        (tmp_path / "links" / path.relative_to(package.folder)).symlink_to(path)
    call(tmp_path / "links", 1)
    assert len(gpu.modules) == 2


def test_a_pipe_a_loop_or_a_huge_file_is_not_read(package, refused):
    path = package.file(0, "cubin")
    os.truncate(path, artifact.MAX_BYTES + 1)
    refused("not a plain file of at most")
    path.unlink(), os.mkfifo(path)
    refused("not a plain file")
    path.unlink(), path.symlink_to(path)
    refused("cannot read")


def test_any_edit_of_the_index_is_refused_or_harmless(package, gpu):
    accepted = 0
    for path in (path for path in paths(package.index) if path[:2] != ("kernels", 1)):
        for value in JUNK:
            package.edit_index(path, value)
            try:
                index = Index.read(package.folder)
            except ArtifactError:
                continue
            accepted += 1
            for kernel in index.kernels:
                assert kernel.variant == Variant.create(**kernel.variant.keys())
            try:
                call(package.folder, 0)
            except cubinery.Error as error:
                assert isinstance(error, ArtifactError | cubinery.NoKernelError), (path, value)
    assert accepted and gpu.launches


@pytest.mark.parametrize("number", range(2))
def test_any_edit_of_an_artifact_is_refused_or_launches(package, gpu, monkeypatch, number):
    # An edited plan may name no kernel of the cubin, or fewer parameters, and the stand-in reads both.
    monkeypatch.setattr("cuda.bindings.driver.cuModuleGetFunction", lambda module, name: (0, 0))
    monkeypatch.setattr("cuda.bindings.driver.cuLaunchKernelEx", lambda *arguments: (0,))
    monkeypatch.setattr("cuda.bindings.driver.cuOccupancyMaxActiveClusters", lambda *arguments: (0, 1))
    rng, outcomes = random.Random(number), set()
    every = list(paths(package.artifacts[number]))
    groups = [[path for path in every if (path[0] == "plan") == in_plan] for in_plan in (False, True)]
    for _ in range(300):
        path = rng.choice(rng.choice(groups))
        value = rng.choice([*JUNK, *rng.sample(range(200), 6), "scratch", "pointer", "scalar", "fp64", "alpha"])
        package.edit_artifact(number, path, value)
        cubinery._launch.kernel._kernels.clear()
        try:
            call(package.folder, number)
            outcomes.add(None)
        except cubinery.Error as error:
            outcomes.add(ArtifactError if isinstance(error, ArtifactError) else type(error))
    # A sound artifact may ask what this call lacks, such as a wider alignment.
    assert {None, ArtifactError} <= outcomes <= {None, ArtifactError, cubinery.ArgumentError}


def test_reading_an_index_is_linear_and_opens_no_other_file(package):
    def seconds(count):
        first = package.index["kernels"][0]
        variants = ({**first["variant"], "stages": 1 + i} for i in range(count))
        kernels = [{**first, "stem": f"sm_90a/absent-{i}", "variant": variant} for i, variant in enumerate(variants)]
        package.edit_index(("kernels",), kernels)
        start = time.process_time()
        assert len(cubinery.load(package.folder).indexes[0].kernels) == count
        return time.process_time() - start

    # A full collection takes as long as there are objects from other tests.
    gc.disable()
    try:
        small, large = (min(seconds(count) for _ in range(3)) for count in (500, 5000))
    finally:
        gc.enable()
    assert large < 20 * small and large < 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": 2}, "Upgrade"),
        ({"passed": {}}, "must be a list"),
        ({"passed": [{"cubin_sha256": "c", "json_sha256": "j", "gpus": "H100"}]}, "gpus of a pass"),
        ({"passed": [{"cubin_sha256": "c", "gpus": ["H100"]}]}, "has no json_sha256"),
    ],
)
def test_a_bad_record_of_passes_is_refused(tmp_path, changes, message):
    (tmp_path / record.FILE).write_text(json.dumps({"format": 1, "passed": [], **changes}))
    with pytest.raises(ArtifactError, match=message):
        record.read(tmp_path)
