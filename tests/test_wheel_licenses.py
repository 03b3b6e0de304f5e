"""A wheel says whose code is in it. The packages here are made up; `test_upstream.py` has the real ones."""

import json
import shutil
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
from packaging.metadata import Metadata

from build_support import ROOT, contents, project_fixture  # noqa: F401
from cubinery_aot import building, manifest
from json_support import FIXTURE

NOTICE = b"Copyright \xa9 Somebody\r\n"
FUSIONS = """
from cubinery_aot.epilogue import epilogue
import unused

@epilogue
def first(x):
    import curves
    return curves.bend(x)

@epilogue
def second(x):
    import slopes
    return slopes.bend(x)
"""


def install(module, files, headers="", editable=False):
    """As pip leaves the distribution `Acme_MODULE` in the folder `site`."""
    info, source = f"Acme_{module}-2.0.dist-info", "def bend(x):\n    return x * x\n"
    written = {f"{info}/{name}": data for name, data in files.items()}
    written[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: Acme_{module}\nVersion: 2.0\n{headers}".encode()
    written[f"../checkout/{module}.py" if editable else f"{module}/__init__.py"] = source.encode()
    if editable:
        written[f"{module}.pth"] = bytes(Path("checkout").absolute())
    written[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in written if ".." not in name).encode()
    for name, data in written.items():
        Path("site", name).parent.mkdir(parents=True, exist_ok=True)
        Path("site", name).write_bytes(data)


@pytest.fixture
def fused(project, monkeypatch):
    """Two kernels that each have a package's code, beside three that have none."""
    install("curves", {"licenses/LICENSE": NOTICE, "licenses/vendor/terms.txt": b"more", "WHEEL": b""})
    install("slopes", {"COPYING": b"copy", "EULA": b"agree"}, "License-File: docs/EULA\n", editable=True)
    install("unused", {"LICENSE": b"only imported"})
    for folder in ("site", "checkout"):
        monkeypatch.syspath_prepend(Path(folder).absolute())
    Path("fusions.py").write_text(FUSIONS)
    project.edit("kernels:\n", "kernels:\n  fused: {function: [fusions:first, fusions:second]}\n")
    yield project
    for module in ("curves", "slopes", "unused"):
        sys.modules.pop(module, None)


def opened(path):
    """A wheel's validated metadata, and its licence files."""
    with zipfile.ZipFile(path) as archive:
        members = {name.partition(".dist-info/")[2]: archive.read(name) for name in archive.namelist()}
    files = {name.removeprefix("licenses/"): data for name, data in members.items() if name.startswith("licenses/")}
    about = Metadata.from_email(members["METADATA"])
    assert (about.license_files or []) == list(files)
    assert all(f"licenses/{name},".encode() in members["RECORD"] for name in files)
    return about, files


def wheel(project, *options):
    (path,) = project.data("wheel", *options)["wheels"]
    return Path(path)


def test_a_wheel_has_the_files_of_what_is_compiled_in_though_that_is_no_longer_installed(fused):
    fused.run("build")
    shutil.rmtree("site")
    assert not fused.run("wheel").stderr
    about, files = opened(wheel(fused))
    assert files == {
        "acme-curves-2.0/LICENSE": NOTICE,
        "acme-curves-2.0/vendor/terms.txt": b"more",
        "acme-slopes-2.0/COPYING": b"copy",
        "acme-slopes-2.0/EULA": b"agree",
    }
    assert about.license_expression is None and about.description.split()[-2:] == ["acme-curves-2.0", "acme-slopes-2.0"]


def test_shards_and_the_cache_give_the_same_wheel(fused):
    fused.edit("1.10}", "1.10, license: MIT}")
    fused.run("build")
    for number in range(1, 5):
        assert fused.counts("--shard", f"{number}/4", "-o", f"shard{number}")[0] == 0
    fused.run("merge", *(f"shard{number}" for number in range(1, 5)), "-o", "merged")
    assert contents(Path("merged")) == contents(fused.artifacts)
    assert wheel(fused, "merged", "-o", "other").read_bytes() == wheel(fused).read_bytes()

    fused.edit("MIT", "0BSD")
    fused.run("build", "--shard", "1/4", "-o", "shard1")
    assert "differ in their licence" in fused.run("merge", "shard1", "shard2", status=1).stderr


def test_each_architecture_has_only_its_own(fused):
    read = manifest.read(fused.manifest)
    first, *others = read.variants
    variants = {**dict.fromkeys(others, ("a",)), replace(first, arch="sm_100a"): ("b",)}
    building.build(replace(read, variants=variants), fused.artifacts, cache_folder=fused.cache, jobs=2, timeout=60)
    wheels = [opened(path)[1] for path in fused.data("wheel", "--split-by-arch")["wheels"]]
    assert [{name.partition("/")[0] for name in files} for files in wheels] == [
        {"acme-curves-2.0"},
        {"acme-slopes-2.0"},
    ]


def test_a_kernel_of_ones_own_has_the_packages_that_the_dsl_ran(fused):
    pytest.importorskip("cutlass")
    from cubinery_aot.compiler import compile_kernel

    fused.compiler = compile_kernel
    source = (ROOT / "examples/own_kernel/scale_add.py").read_text()
    Path("site/curves/kernel.py").write_text(source)
    Path("mine.py").write_text("import unused\nfrom curves.kernel import build\nunused.bend(1)\n")
    fused.manifest.write_text("kernels: {a: {entry: mine:build, params: {dtype: fp32, adds: false, clamps: false}}}")
    for counts in ((1, 0), (0, 1)):
        shutil.rmtree(fused.artifacts, ignore_errors=True)
        assert fused.counts() == counts
        assert {name.partition("/")[0] for name in opened(wheel(fused))[1]} == {"acme-curves-2.0"}


def test_what_is_lacking_is_said(fused):
    Path("site/Acme_curves-2.0.dist-info/RECORD").write_text("curves/__init__.py,,\n")
    fused.run("build")
    assert "acme-curves-2.0 is compiled in, but was installed with no licence file" in fused.run("wheel").stderr
    # As an earlier release left the folder.
    next(fused.artifacts.glob("licenses-*.json")).unlink()
    assert "and 1 more, so the wheel has no licence files for that" in fused.run("wheel").stderr
    assert opened(wheel(fused))[1] == {}


@pytest.mark.parametrize("damage", [{"files": {"../LICENSE": ""}}, {"license": "MIT\nName: x"}, {"packages": {}}])
def test_a_damaged_record_is_refused(fused, damage):
    fused.run("build")
    (path,) = fused.artifacts.glob("licenses-*.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | damage))
    assert f"{path.name}: the file is damaged" in fused.run("wheel", status=1).stderr


def test_the_owners_licence_comes_and_goes_with_the_manifest(project):
    project.run("build")
    before = contents(project.artifacts)
    Path("legal").mkdir()
    Path("legal/TERMS").write_bytes("\ufeff© Acme\r\n".encode())
    stated = "1.10, license: licenseref-Acme or mit, license_files: [legal/TERMS]}"
    project.edit("1.10}", stated)
    assert project.counts() == (0, 3)
    about, files = opened(wheel(project))
    assert (about.license_expression, files) == ("LicenseRef-Acme OR MIT", {"TERMS": "© Acme\n".encode()})
    project.edit(stated, "1.10}")
    project.run("build")
    assert contents(project.artifacts) == before


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("license: Apache 2.0", "not an SPDX licence expression. Write one such as Apache-2.0"),
        ("license: LICENSE", "goes under license_files"),
        ("licence: MIT", "Did you mean license?"),
        ("license_files: LICENSE", "'LICENSE', which is no file"),
        ("license_files: [kernels.yaml, ./kernels.yaml]", "two files named kernels.yaml"),
        ("license_files: wide.txt", "Save it as UTF-8"),
    ],
)
def test_a_bad_licence_is_named(project, keys, message):
    Path("wide.txt").write_text("terms", encoding="utf-16")
    project.edit("1.10}", f"1.10, {keys}}}")
    error = project.run("check", status=2).stderr
    assert "kernels.yaml:1: " in error and message in error


def test_a_package_of_the_first_release_makes_a_wheel_that_states_no_licence(project):
    assert not project.run("wheel", FIXTURE / "artifacts").stderr
    about, files = opened(wheel(project, FIXTURE / "artifacts"))
    assert (about.metadata_version, about.license_expression, about.description, files) == ("2.1", None, None, {})
