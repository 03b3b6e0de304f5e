import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import build_process
from build_support import ROOT, contents, project_fixture, substitute  # noqa: F401
from cubinery._store.artifact import Index
from cubinery_aot.providers import native


@pytest.fixture
def shards(project):
    project.edit("[bf16, fp16]", "[bf16, fp16], layout: [kkn, knn, mkn], tile: [64x64, 128x64]")
    assert sum(project.counts("--shard", f"{number}/2", "-o", number)[0] for number in (1, 2)) == 13
    assert all(Index.read(Path(name)).kernels for name in "12")


def refusal(project, *folders):
    message = project.run("merge", *folders, status=1).stderr
    assert not project.artifacts.exists()
    return message


def test_merged_shards_are_the_bytes_of_one_build(project, shards):
    assert project.run("merge", 2, 1).stdout == "13 kernels in artifacts, from 2 shards\n"
    assert project.counts("-o", "whole", "--cache", "empty") == (13, 0)
    assert contents(project.artifacts) == contents(Path("whole"))
    assert project.data("merge", 1, 2, "-o", 1)["kernels"] == 13
    assert contents(Path("1")) == contents(Path("whole"))


def test_more_shards_than_variants(project):
    for number in range(1, 6):
        project.run("build", "--shard", f"{number}/5", "-o", number)
    assert project.data("merge", *range(1, 6))["kernels"] == 3


def test_a_variant_stays_in_its_shard_when_the_manifest_grows(project, shards):
    project.edit("kernels:\n", "kernels:\n  first: {layout: mnm}\n")
    assert sum(project.counts("--shard", f"{n}/2", "-o", n)[0] for n in (1, 2)) == 1
    before = {kernel.name for kernel in Index.read(Path("1")).kernels if "first" not in kernel.entries}
    project.edit("  first: {layout: mnm}\n", "")
    project.run("build", "--shard", "1/2", "-o", 1)
    assert {kernel.name for kernel in Index.read(Path("1")).kernels} == before


def test_missing_repeated_and_unsharded_folders_are_refused(project, shards):
    assert "shards are missing: 1/2." in refusal(project, 2)
    assert "both hold shard 2/2" in refusal(project, 1, 2, 2)
    project.run("build", "-o", 2)
    assert "2 is not a shard" in refusal(project, 1, 2)
    project.run("build", "--shard", "1/999999999", "-o", 1)
    assert "11/999999999 and more" in refusal(project, 1)


@pytest.mark.parametrize("part", ["manifest", "sources", "toolchain", "environment", "number of shards"])
def test_shards_of_different_builds_are_refused(project, shards, monkeypatch, part):
    {
        "manifest": lambda: project.edit("wgrad", "renamed"),
        "sources": lambda: monkeypatch.setattr(native, "files", list),
        "toolchain": lambda: project.toolchain.update(dsl="4.9.1"),
        "environment": lambda: monkeypatch.setenv("CUTE_DSL_LINEINFO", "1"),
    }.get(part, lambda: None)()
    project.run("build", "--shard", "2/3" if part == "number of shards" else "2/2", "-o", 2)
    assert f"differ in their {part}." in refusal(project, 1, 2)


def test_a_shard_with_a_failed_variant_is_refused(project, shards):
    failing = Index.read(Path("2")).kernels[0].variant
    project.compiler = lambda variant: 1 / 0 if variant == failing else substitute(variant)
    project.run("build", "--shard", "2/2", "-o", 2, "--cache", "empty", status=1)
    assert "Build it again, and fix or exclude" in refusal(project, 1, 2)


def test_a_damaged_shard_is_refused(project, shards):
    (marker,) = Path("2").glob("shard-*.json")
    good = json.loads(marker.read_text())
    for change in ({"of": "2"}, {"number": 3}, {"inputs": []}, {"positions": None}, {"more": 1}):
        marker.write_text(json.dumps(good | change))
        assert "is damaged" in refusal(project, 1, 2)
    marker.write_text(json.dumps(good | {"positions": [0] * len(good["positions"])}))
    assert "overlap or leave gaps" in refusal(project, 1, 2)
    marker.write_text(json.dumps(good))
    next(Path("2").rglob("*.cubin")).write_bytes(b"cut")
    assert "does not match its checksum" in refusal(project, 1, 2)


def test_a_shard_is_not_packed_as_if_it_were_whole(project, shards):
    assert "holds only shard 1/2" in project.run("wheel", 1, status=1).stderr


@pytest.mark.parametrize("shard", ["0/4", "5/4", "1/0", "2", "a/b", ""])
def test_a_bad_shard_is_bad_usage(project, shard):
    assert "from 1 to N" in project.run("build", "--shard", shard, status=2).stderr


def test_the_example_workflow_s_actions_run_on_node_24():
    first = {"checkout": 5, "setup-python": 6, "cache": 5, "upload-artifact": 6, "download-artifact": 7}
    used = re.findall(r"uses: actions/(.+)@v(\d+)", (ROOT / "examples/github-actions.yml").read_text())
    assert used and all(int(version) >= first[action] for action, version in used)


def test_the_commands_of_the_example_workflow_make_a_wheel(project):
    jobs = yaml.safe_load((ROOT / "examples/github-actions.yml").read_text())["jobs"]
    command = f'cubinery() {{ "{sys.executable}" "{build_process.__file__}" "$@"; }}\n'

    def run(job, folder, **variables):
        Path(folder).mkdir()
        shutil.copy(project.manifest, folder)
        for step in jobs[job]["steps"]:
            action = step.get("uses", "")
            if step.get("run", "").startswith("cubinery"):
                environment = build_process.environment(**variables)
                subprocess.run(["sh", "-c", command + step["run"]], cwd=folder, env=environment, check=True)
            elif "upload-artifact" in action:
                shutil.copytree(Path(folder, step["with"]["path"]), f"{job}-uploads", dirs_exist_ok=True)
            elif "download-artifact" in action:
                shutil.copytree("build-uploads", Path(folder, step["with"]["path"]))

    for shard in "12":
        run("build", shard, SHARD=shard, SHARDS="2")
    run("package", "package")
    assert os.listdir("package-uploads") == ["acme_kernels_sm90a-1.10-py3-none-any.whl"]
