"""Tuning tables: written by `tune`, carried by builds and wheels, and followed by selection."""

import json
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

import cubinery
from build_support import contents, project_fixture  # noqa: F401
from cubinery._spec.variant import Variant
from cubinery._store import tuning
from cubinery._store.artifact import Index, sha256
from cubinery_aot import manifest, pool
from stand_in import Array

ROOT = Path(__file__).parents[1]
PLAIN = Variant.create(op="gemm", dtype="bf16")


def with_table(folder, tmp_path, gpu_name, times):
    index = Index.read(shutil.copytree(folder, tmp_path / gpu_name))
    data, name = tuning.dump(gpu_name, times), tuning.file_name(gpu_name)
    (index.folder / "tuning").mkdir()
    (index.folder / "tuning" / name).write_bytes(data)
    (index.folder / "index.json").write_bytes(replace(index, tuning={name: sha256(data)}).dump())
    return index.folder


def chosen(lib, m):
    return lib.explain("gemm", Array(m, 4096), Array(4096, 4096), out=Array(m, 4096))


def test_a_row_overrules_the_model_for_its_gpu_and_its_rounded_m(folder, gpu, tmp_path):
    (small,) = (it.variant for it in Index.read(folder).kernels if it.variant.tile[0] == 16 and it.variant.op == "gemm")
    times = {tuning.Shape(PLAIN, 1, 4000, 4096, 4096): {"1x1x1 gone": 1.0, tuning.label(small): 2.0}}
    lib = cubinery.load(with_table(folder, tmp_path, gpu.name, times))
    assert ["16x64" in chosen(lib, m).chosen for m in (4000, 4090, 3000)] == [True, True, False]
    assert "against 2.0 measured" in str(chosen(lib, 4000))
    assert "16x64" not in chosen(cubinery.load(with_table(folder, tmp_path, "Other GPU", times)), 4000).chosen
    (table,) = (lib.indexes[0].folder / "tuning").iterdir()
    table.write_text(table.read_text().replace("2.0", "3.0"))
    with pytest.raises(cubinery.ArtifactError, match="checksum"):
        chosen(cubinery.load(lib.indexes[0].folder), 4000)


def test_rounding_keeps_the_number_of_tiles():
    for m in range(1, 5000):
        rounded = tuning.rounded_tokens(m)
        assert -(-m // 128) == -(-rounded // 128) or m > 4096
        assert tuning.Shape(PLAIN, 1, rounded, 8, 8).rounded() == tuning.Shape(PLAIN, 1, m, 8, 8).rounded()
        assert m <= rounded == tuning.rounded_tokens(rounded) <= max(m + 15, 1.25 * m)


def test_a_table_of_the_first_release_is_read(folder, tmp_path):
    data = (ROOT / "tests/fixtures/nvidia-h200.json").read_bytes()
    name, times = tuning.parse(data, Path("table"))
    shape = tuning.Shape(PLAIN, 1, 16, 4096, 4096)
    assert name == "NVIDIA H200" and min(times[shape], key=times[shape].get).startswith("16x64x128 c1x1 swap")
    index = Index.read(with_table(folder, tmp_path, name, times))
    assert tuning.read([index], name)[shape._replace(m=9).as_selected().rounded()] == times[shape]


@pytest.fixture
def measured(project, monkeypatch):
    def run(start, shapes, **options):
        for shape in shapes:
            yield pool.Outcome(
                shape, "Some GPU/9", [{"128x128x64 c1x1": shape.m / 10} if shape.m != 13 else "no kernel"]
            )

    monkeypatch.setattr(pool, "run", run)
    project.run("build")
    project.run("tune", "artifacts", "--shape", "16x64x64", "--shape", "512X64x64")
    return project


def test_tune_keeps_other_rows_and_what_it_could_measure(measured):
    table = Path("tuning/some-gpu-9.json")
    assert "1 measured, 1 failed" in measured.run("tune", "--shape", "13x8x8", "--shape", "500x64x64", status=1).stdout
    rows = json.loads(table.read_text())["problems"]
    assert [(row["m"], row["microseconds"]) for row in rows] == [(m, {"128x128x64 c1x1": m / 10}) for m in (16, 500)]
    assert len(measured.data("tune", "--shapes", table, "-o", "elsewhere")["problems"]) == 2
    assert "is not MxNxK" in measured.run("tune", "--shape", "16x64", status=2).stderr
    assert "`cubinery trace` writes it" in measured.run("tune", status=1).stderr


def test_a_real_worker_starts_and_says_what_it_lacks(project):
    if pytest.importorskip("torch").cuda.is_available():
        pytest.skip("this machine has a GPU")
    assert "found no kernels" in project.run("tune", "--shape", "1x1x1", status=1).stderr
    project.run("build")
    assert "finds no GPU" in project.run("tune", "--shape", "1x1x1", status=1).stderr


def test_builds_shards_and_wheels_carry_the_table(measured):
    name = "tuning/some-gpu-9.json"
    assert measured.counts() == (0, 3) and contents(measured.artifacts)[name] == Path(name).read_bytes()
    for number in (1, 2):
        measured.run("build", "--shard", f"{number}/2", "-o", f"shard{number}")
    measured.run("merge", "shard1", "shard2", "-o", "merged")
    assert contents(Path("merged")) == contents(measured.artifacts)
    (wheel,) = measured.data("wheel")["wheels"]
    assert zipfile.ZipFile(wheel).read(f"cubinery_pkg_acme_kernels/{name}") == Path(name).read_bytes()
    assert "own tuning tables" in measured.run("build", "-o", ".", status=1).stderr
    Path(name).write_text('{"format": 1, "gpu": "x", "problems": [{"m": 1}]}')
    assert "the file is damaged" in measured.run("build", status=1).stderr
    Path(name).unlink()
    measured.run("build")
    assert name not in contents(measured.artifacts)


def test_a_build_skips_other_files_in_the_tuning_folder_but_not_a_garbled_table(measured):
    others = {"best": b'{"lr": 0.1}', "list": b"[1]", "log": b"{}\n{}\n", "empty": b"", "v": b'{"format": 7}'}
    for name, data in others.items():
        Path(f"tuning/{name}.json").write_bytes(data)
    notes = measured.run("build").stderr
    assert all(f"note: tuning/{name}.json is not one of cubinery's tuning tables" in notes for name in others)
    assert [name for name in contents(measured.artifacts) if "tuning" in name] == ["tuning/some-gpu-9.json"]
    table = Path("tuning/some-gpu-9.json")
    table.write_bytes(b"<<<<<<< HEAD\n" + table.read_bytes()[:60])
    assert "the file is damaged" in measured.run("build", status=1).stderr


def test_tune_can_make_a_call_of_every_kind():
    torch = pytest.importorskip("torch")
    from cubinery_aot.tune import operands

    requests = {variant.untiled() for variant in manifest.read(ROOT / "tests/wide.yaml").variants}
    for request in requests:
        shape = tuning.Shape(request, 3 if request.ragged_axis or request.layout[2] == "m" else 1, 40, 96, 64)
        arguments, options = operands.make(shape, torch.device("meta"))
        with cubinery.compile_only() as recorded:
            getattr(cubinery, request.op)(*arguments, **options)
        assert cubinery._gemm.selection.shape_of(recorded[0]._problem) == shape
