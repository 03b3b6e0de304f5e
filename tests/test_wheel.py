"""Wheels for a release: verified, split, within a budget, and reproducible."""

import os
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import pytest

from build_support import ROOT, contents, project_fixture  # noqa: F401
from cubinery._store import discovery
from cubinery._store.artifact import Index
from cubinery_aot import building, manifest
from cubinery_aot.verify import record


@pytest.fixture
def built(project):
    project.run("build")
    return Index.read(project.artifacts)


def passed(name, gpu, kernels):
    Path(name).mkdir(exist_ok=True)
    record.update(Path(name), gpu, {(kernel.cubin_sha256, kernel.json_sha256): True for kernel in kernels})
    return Path(name, record.FILE)


def wheel(project, *options):
    (path,) = project.data("wheel", *options)["wheels"]
    return Path(path).read_bytes()


def install(monkeypatch):
    for path in Path("dist").iterdir():
        with zipfile.ZipFile(path) as archive:
            archive.extractall("site")
    monkeypatch.delenv("CUBINERY_PATH", raising=False)
    monkeypatch.syspath_prepend(Path("site").absolute())
    return [folder for folder in discovery.folders() if folder.parent == Path("site").absolute()]


def test_only_the_exact_bytes_that_passed_are_packed(project, built):
    first, second, third = built.kernels
    others = [first, replace(second, json_sha256="0" * 64), replace(third, cubin_sha256="0" * 64)]
    message = project.run("wheel", "--require-verified", passed("gpu", "H100", others), status=1).stderr
    assert "2 of 3 kernels have no pass" in message
    assert [kernel.name in message for kernel in built.kernels] == [False, True, True]
    assert not Path("dist").exists()


def test_an_absent_or_damaged_record_is_refused(project, built):
    project.run("wheel", "--require-verified", "absent.json", status=2)
    assert "verified.json" in project.run("wheel", "--require-verified", "artifacts", status=1).stderr
    Path("cut.json").write_text('{"passed": [')
    assert "cut.json" in project.run("wheel", "--require-verified", "cut.json", status=1).stderr
    assert not Path("dist").exists()


def test_a_record_travels_to_a_rebuild_and_into_the_installed_wheel(project, built, monkeypatch):
    passed("one", "H100", built.kernels[:2]).rename("h100.json")
    passed("two", "H200", built.kernels[1:])
    project.run("build", "-o", "again", "--cache", "empty")
    project.run("wheel", "again", "--require-verified", "h100.json", "--require-verified", "two")
    (folder,) = install(monkeypatch)
    (package,) = project.data("list", folder)["packages"]
    assert [kernel["verified_on"] for kernel in package["kernels"]] == [["H100"], ["H100", "H200"], ["H200"]]


def test_the_wheel_depends_only_on_the_passes_asked_for(project, built):
    plain = wheel(project)
    exact = passed("artifacts", "H100", built.kernels)
    wider = passed("wider", "H100", [replace(built.kernels[0], cubin_sha256="0" * 64), *reversed(built.kernels)])
    assert wheel(project) == plain
    assert wheel(project, "--require-verified", exact) == wheel(project, "--require-verified", wider) != plain


@pytest.fixture
def two_architectures(project):
    read = manifest.read(project.manifest)
    variants = {**read.variants, replace(next(iter(read.variants)), arch="sm_100a"): ("blackwell",)}
    building.build(replace(read, variants=variants), project.artifacts, cache_folder=project.cache, jobs=2, timeout=60)


def test_wheels_split_by_architecture_install_side_by_side(project, two_architectures, monkeypatch):
    assert project.run("wheel", "--split-by-arch").stdout.split() == [
        "dist/acme_kernels_sm100a-1.10-py3-none-any.whl",
        "dist/acme_kernels_sm90a-1.10-py3-none-any.whl",
    ]
    indexes = [Index.read(folder) for folder in install(monkeypatch)]
    assert [[kernel.variant.arch for kernel in index.kernels] for index in indexes] == [["sm_100a"], ["sm_90a"] * 3]
    assert all(index.cubin(kernel) for index in indexes for kernel in index.kernels)
    assert {wheel.name for wheel in metadata.distributions(path=["site"])} == {
        "acme-kernels-sm100a",
        "acme-kernels-sm90a",
    }


def test_the_budget_holds_for_each_wheel_and_a_refusal_writes_none(project, two_architectures):
    project.run("wheel", "--split-by-arch", "-o", "measured")
    budget = max(map(len, contents(Path("measured")).values()))
    message = project.run("wheel", "--max-size", budget, status=1).stderr
    assert f"over the budget of {budget:,}" in message and "linear (" in message and "--split-by-arch" in message
    assert "sm90a" in project.run("wheel", "--split-by-arch", "--max-size", budget - 1, status=1).stderr
    assert not Path("dist").exists()
    project.run("wheel", "--split-by-arch", "--max-size", budget)
    assert contents(Path("dist")) == contents(Path("measured"))


@pytest.mark.parametrize(("typed", "meant"), [("1kB", "1,000"), ("1.5 KiB", "1,536"), ("0.001M", "1,000")])
def test_sizes_as_people_type_them(project, built, typed, meant):
    assert f"budget of {meant}." in project.run("wheel", "--max-size", typed, status=1).stderr


@pytest.mark.skipif(shutil.which("make") is None, reason="needs make")
def test_the_runtime_wheel_does_not_depend_on_the_folder_the_time_or_the_umask(tmp_path):
    # pip reads this 0 as --no-build-isolation.
    offline = {**os.environ, "PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}
    first, second = tmp_path / "first", tmp_path / "elsewhere/second"
    for name in ("aot", "runtime"):
        shutil.copytree(ROOT / name, first / name, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for path in (ROOT / "pyproject.toml", ROOT / "Makefile", *ROOT.glob("*.md")):
        shutil.copy(path, first)
    for path in Path(shutil.copytree(first, second)).rglob("*.*"):
        path.chmod(0o660)
        os.utime(path, (1e9, 1e9))
    for folder, umask in ((first, 0o022), (second, 0o007)):
        command = ["make", "runtime-wheel", f"BIN={Path(sys.executable).parent}"]
        subprocess.run(command, cwd=folder, env=offline, umask=umask, check=True)
    assert len(contents(first / "dist")) == 1 and contents(first / "dist") == contents(second / "dist")


def test_a_name_that_would_replace_another_distribution_gets_a_warning(project, monkeypatch):
    project.run("build")
    (wheel,) = project.data("wheel")["wheels"]
    zipfile.ZipFile(wheel).extractall("installed")
    monkeypatch.syspath_prepend("installed")
    assert "warning" not in project.run("check").stderr
    project.edit("acme-kernels", "PyYAML")
    for command in ("check", "build", "wheel"):
        assert "not a kernel package, so a wheel of that name would replace it" in project.run(command).stderr
