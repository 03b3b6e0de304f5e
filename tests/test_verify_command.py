"""Workers, the report and the record, with real processes and a stand-in library."""

import json
import multiprocessing
import subprocess
import sys

import click
import pytest

pytest.importorskip("torch")

import torch_twin
from cubinery._spec.variant import Variant
from cubinery._store.artifact import Index, IndexEntry, Resources
from cubinery.errors import ArtifactError, Error
from cubinery_aot.verify import record, report


def index(folder, *names):
    """The stand-in takes an artifact's name as the fault to show."""

    def entry(name):
        arch = "sm_100a" if name == "blackwell" else "sm_90a"
        return IndexEntry(
            stem=f"{arch}/{name}",
            entries=("entry",),
            variant=Variant.create(op="gemm", dtype="bf16", arch=arch, tile=(64, 32, 32), cluster=(1, 1)),
            resources=Resources(registers=1, spill_bytes=0, shared_bytes=0),
            cubin_bytes=1,
            cubin_sha256=f"cubin of {name}",
            json_sha256="json",
        )

    return Index(folder=folder, package="test", version="1", kernels=tuple(map(entry, names)), tuning={})


def run(built, *patterns, start=torch_twin.start, **options):
    defaults = {"jobs": 1, "timeout": 60, "record_passes": True, "as_json": False}
    return report.run([built], start, patterns, **{**defaults, **options})


def test_a_hang_a_fault_and_a_wrong_result_are_named_and_the_rest_pass(tmp_path, capsys):
    record.update(tmp_path, "Twin GPU", {("cubin of dies", "json"): True})
    built = index(tmp_path, "hangs", "first", "dies", "raises", "one bad element", "blackwell", "last")
    assert not run(built, jobs=2, timeout=5, as_json=True)
    printed = capsys.readouterr()
    rows = {row["name"]: row for row in json.loads(printed.out)["artifacts"]}
    assert rows["hangs"]["crash"] == "case 'above a tile' (m 65, n 33, k 33): hung: no answer in 5 s"
    assert rows["dies"]["crash"].endswith("the process ended with status 7")
    assert len(rows["raises"]["passed_cases"]) == 1
    assert "RuntimeError: planted" in rows["raises"]["failed_cases"][0]["problems"][0]
    assert "out: 1 of 2145 elements wrong in [64, 32]" in printed.err
    assert "2 passed, 4 failed, 1 for other architectures on Twin GPU" in printed.err
    assert record.read(tmp_path) == {(f"cubin of {name}", "json"): ["Twin GPU"] for name in ("first", "last")}
    for process in multiprocessing.active_children():
        process.join(20)
    assert not multiprocessing.active_children()


def test_a_filtered_quick_run_records_nothing(tmp_path, capsys):
    assert run(index(tmp_path, "good", "dies"), "goo", record_passes=False)
    assert "1 passed, 0 failed" in capsys.readouterr().out
    assert record.read(tmp_path) == {}


def test_a_folder_that_cannot_be_written_does_not_fail_the_run(tmp_path, capsys):
    (tmp_path / "a file").touch()
    assert run(index(tmp_path / "a file", "good"))
    assert "not recorded" in capsys.readouterr().err


def test_checking_nothing_is_not_a_pass(tmp_path):
    with pytest.raises(click.UsageError, match="holds typo"):
        run(index(tmp_path, "good"), "typo")
    with pytest.raises(Error, match="for sm_100a, and none runs on the Twin GPU"):
        run(index(tmp_path, "blackwell"))
    with pytest.raises(Error, match="cannot start a worker: RuntimeError: no context"):
        run(index(tmp_path, "good"), start=torch_twin.cannot_start)


def test_the_record_keeps_other_gpus(tmp_path):
    key = ("cubin", "json")
    for gpu in ("H200", "H100", "H100"):
        record.update(tmp_path, gpu, {key: True})
    assert record.read(tmp_path) == {key: ["H100", "H200"]}
    record.update(tmp_path, "H200", {key: False})
    assert record.read(tmp_path) == {key: ["H100"]}
    (tmp_path / record.FILE).write_text("[")
    with pytest.raises(ArtifactError, match="Delete it"):
        record.read(tmp_path)


def test_the_parent_process_needs_no_torch():
    modules = ", ".join(f"cubinery_aot.{name}.{part}" for name in ("verify", "bench") for part in ("command", "report"))
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True)
