import base64
import csv
import hashlib
import os
import shutil
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from build_support import contents, project_fixture, run_without  # noqa: F401
from cubinery._store import discovery
from cubinery._store.artifact import Index
from cubinery_aot.verify import record

COMPILER = ["cutlass", "elftools"]
EXTRAS = [*COMPILER, "yaml", "jinja2", "rich", "packaging", "torch", "numpy"]


@pytest.fixture
def built(project, monkeypatch):
    monkeypatch.setattr(metadata, "version", {"cubinery": "0.3.1"}.__getitem__)
    project.run("build")
    return Index.read(project.artifacts)


def test_check_counts_and_explains(project):
    project.edit("[bf16, fp16]", "[bf16, fp16], epilogue: [none, stochastic]")
    reason = "stochastic rounding needs a bf16 output, not fp16"
    assert project.run("check").stdout.splitlines() == [
        "linear: 3 variants",
        f"  1 dropped: {reason}",
        "wgrad: 1 variant",
        "acme-kernels 1.10: 4 distinct variants, 1 dropped",
    ]
    data = project.data("check", "kernels.yaml")
    assert [variant["variant"]["dtype"] for variant in data["variants"]] == ["bf16", "bf16", "fp16", "bf16"]
    assert data["dropped"] == [{"entry": "linear", "count": 1, "reason": reason}]


@pytest.mark.parametrize("command", ["check", "build"])
def test_a_bad_or_absent_manifest_is_status_2(project, command):
    project.edit("layout", "layuot")
    message = "Error: kernels.yaml:6: entry 'wgrad' has no key 'layuot'. Did you mean layout?\n"
    assert project.run(command, status=2).stderr == message
    assert "absent.yaml: cannot read" in project.run(command, "absent.yaml", status=2).stderr


@pytest.mark.parametrize("command", [["list"], ["show", "linear"], ["wheel"], ["verify"], ["bench"]])
def test_a_folder_with_no_build_is_one_line_and_status_1(project, command):
    (line,) = project.run(*command, "absent", status=1).stderr.splitlines()
    assert "absent/index.json" in line and "cubinery build" in line


def test_list_shows_resources_and_which_bytes_passed(project, built):
    first, second, _ = built.kernels
    passes = {(first.cubin_sha256, first.json_sha256): True, (second.cubin_sha256, "another plan"): True}
    record.update(project.artifacts, "NVIDIA H100", passes)
    title, header, *rows = project.run("list").stdout.splitlines()
    assert title == "acme-kernels 1.10: 3 kernels in artifacts"
    assert header.split() == ["name", "arch", "registers", "spills", "shared", "size", "hardware"]
    assert rows[0].split()[:6] == [first.name, "sm_90a", "168", "0", "4096", str(first.cubin_bytes)]
    assert [row.rpartition("  ")[2] for row in rows] == ["passed on NVIDIA H100", "not run", "not run"]
    (package,) = project.data("list")["packages"]
    assert [kernel["verified_on"] for kernel in package["kernels"]] == [["NVIDIA H100"], [], []]


def test_list_falls_back_to_what_the_runtime_finds(project, built, monkeypatch):
    moved = project.artifacts.rename(project.artifacts.with_name("moved"))
    monkeypatch.setenv("CUBINERY_PATH", str(moved))
    assert project.data("list")["packages"][0]["folder"] == str(moved)
    monkeypatch.setattr(discovery, "folders", list)
    assert "found no kernels" in project.run("list", status=1).stderr


def test_show_takes_a_name_an_entry_or_a_part(project, built):
    names = [kernel.name for kernel in built.kernels]
    for typed, expected in [(names[1], names[1:2]), ("linear", names[:2]), (names[2][-12:], names[2:])]:
        assert [kernel["name"] for kernel in project.data("show", typed)["kernels"]] == expected
    assert "Did you mean wgrad?" in project.run("show", "wgard", status=1).stderr
    assert "shape (8, 16), stride (16, 1), align 16" in project.run("show", "wgrad").stdout


def test_show_prints_an_entry_that_builds_the_same_kernel(project, built):
    (line,) = (line for line in project.run("show", "wgrad").stdout.splitlines() if line.startswith("  variant"))
    project.manifest.write_text(f"kernels:\n  again: {line.removeprefix('  variant')}")
    assert project.counts() == (0, 1)
    assert Index.read(project.artifacts).kernels[0].name == built.kernels[2].name


@pytest.mark.parametrize("suffix", [".cubin", ".json"])
@pytest.mark.parametrize("command", [["show", "wgrad"], ["wheel"]])
def test_an_altered_file_is_neither_shown_nor_packed(project, built, command, suffix):
    with (project.artifacts / f"{built.kernels[2].stem}{suffix}").open("ab") as file:
        file.write(b" ")
    assert "does not match its checksum" in project.run(*command, status=1).stderr
    assert not Path("dist").exists()


def test_list_and_show_need_no_extra_and_check_no_compiler(project, built):
    for missing, command in [(EXTRAS, ["list"]), (EXTRAS, ["show", "wgrad"]), (COMPILER, ["check"])]:
        result = run_without(missing, *command)
        assert (result.returncode, result.stdout) == (0, project.run(*command).stdout), result.stderr


@pytest.mark.parametrize("command", ["check", "build", "wheel"])
def test_a_missing_extra_is_named(built, command):
    result = run_without(EXTRAS, command)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and "cubinery[build]" in line


def test_the_wheel_holds_the_package_and_nothing_else(project, built):
    expected = {f"cubinery_pkg_acme_kernels/{name}": data for name, data in contents(project.artifacts).items()}
    (project.artifacts / "notes.txt").write_text("private")
    assert project.run("wheel").stdout == "dist/acme_kernels-1.10-py3-none-any.whl\n"
    with zipfile.ZipFile("dist/acme_kernels-1.10-py3-none-any.whl") as archive:
        archive.extractall("site")
    files = contents(Path("site"))
    assert {name: files[name] for name in files if "dist-info" not in name and "__init__" not in name} == expected

    (wheel,) = metadata.distributions(path=["site"])
    assert (wheel.name, wheel.version, wheel.requires) == ("acme-kernels", "1.10", ["cubinery>=0.3.1"])
    (point,) = wheel.entry_points
    assert (point.group, point.name, point.value) == ("cubinery.kernels", "acme-kernels", "cubinery_pkg_acme_kernels")
    *rows, last = csv.reader(wheel.read_text("RECORD").splitlines())
    assert {row[0] for row in [*rows, last]} == files.keys()
    for name, digest, size in rows:
        assert base64.urlsafe_b64decode(digest.removeprefix("sha256=") + "=") == hashlib.sha256(files[name]).digest()
        assert int(size) == len(files[name])


def test_the_wheel_does_not_depend_on_the_folder_or_the_time(project, built, monkeypatch):
    first = Path(project.data("wheel")["wheels"][0])
    for path in Path(shutil.copytree(project.artifacts, "copy")).rglob("*"):
        os.utime(path, (1e9, 1e9))
    monkeypatch.setattr("time.time", lambda: 2e9)
    assert Path(project.data("wheel", "copy", "-o", "other")["wheels"][0]).read_bytes() == first.read_bytes()


@pytest.mark.parametrize(
    ("old", "new"), [("acme-kernels", "../up"), ("acme-kernels", "cubinery"), ('"1.10"', '"1\\nRequires-Dist: x"')]
)
def test_names_in_an_edited_index_do_not_reach_a_wheel(project, built, old, new):
    index = project.artifacts / "index.json"
    index.write_text(index.read_text().replace(old, new))
    assert "index.json: " in project.run("wheel", status=1).stderr
    assert not list(Path().rglob("*.whl"))
