"""What the cache is keyed on, and pruning it."""

import ast
import os
import time
from pathlib import Path

import pytest

from build_support import ROOT, TOOLCHAIN, contents, project_fixture  # noqa: F401
from cubinery_aot.building import cache

DAY = 86400


def imported_files(module, found):
    """Our files that a module imports, directly or not, apart from packages' `__init__.py`."""
    for top in (ROOT / "runtime", ROOT / "aot"):
        path = top / f"{module.replace('.', '/')}.py"
        if path.exists() and path not in found:
            found.add(path)
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ImportFrom):
                    for name in (node.module, *(f"{node.module}.{alias.name}" for alias in node.names)):
                        imported_files(name, found)
    return found


def test_the_key_covers_the_files_that_compiling_imports_and_not_the_rest():
    # They lead to every provider, and a variant uses one.
    registry = {ROOT / "aot/cubinery_aot" / name for name in ("providers/registry.py", "capture/workload.py")}
    used = imported_files("cubinery_aot.hopper.host", imported_files("cubinery_aot.compiler.__init__", {*registry}))
    keyed = cache.fingerprint("native", TOOLCHAIN)["sources"].keys()
    # Exception types; checks that accept or refuse and change no byte; what is in the key by its result; and what
    # only other providers use.
    spared = {"errors.py", "rules.py", "oracle.py", "toolchain.py", "packages.py", "user_variant.py"}
    # Epilogue functions ask it whether they were given torch tensors, which a build never gives them.
    spared |= {"frameworks.py", "torch_private.py"}
    assert {path.name for path in used - registry} - keyed == spared
    assert not keyed & {"tilings.py", "oracle.py", "cost.py", "library.py", "wheel.py", "making.py"}


def test_the_key_of_a_kernel_that_is_no_gemm_covers_what_it_imports():
    used = set()
    for path in (ROOT / "aot/cubinery_aot/small").glob("*.py"):
        imported_files(f"cubinery_aot.small.{path.stem}", used)
    assert {path.name for path in used} - cache.fingerprint("user", TOOLCHAIN)["sources"].keys() == {"errors.py"}


def entries(project):
    return sorted(path for path in project.cache.rglob("*") if path.is_file())


def age(path, days):
    os.utime(path, (time.time() - days * DAY,) * 2)


def test_pruning_by_age_spares_what_a_build_has_used(project):
    project.run("build")
    for path in entries(project):
        age(path, 40)
    assert project.data("prune", "--unused-days", 50)["kept"] == 3
    project.edit("[bf16, fp16]", "bf16")
    project.run("build")
    assert "removed 1 kernel (" in project.run("prune", "--unused-days", 30).stdout
    assert project.counts() == (0, 2)


def test_pruning_by_size_drops_the_least_recently_used(project):
    project.run("build")
    paths = entries(project)
    for days, path in enumerate(paths):
        age(path, days)
    budget = sum(path.stat().st_size for path in paths[:2])
    pruned = project.data("prune", "--max-size", budget)
    assert (pruned["removed"], pruned["kept"], pruned["kept_bytes"]) == (1, 2, budget)
    assert entries(project) == paths[:2]
    assert project.counts() == (1, 2)


def test_pruning_removes_abandoned_writes_and_nothing_of_anyone_elses(project):
    project.run("build", "--cache", "mixed")
    theirs = dict.fromkeys(["notes.txt", "ab/notes.txt", "ab/" + "ab" * 32, f"ab/.{'1' * 16}.partial"], b"mine")
    Path("mixed/ab").mkdir(exist_ok=True)
    abandoned = f"ab/.{'0' * 16}.partial"
    for name, data in {**theirs, abandoned: b"half"}.items():
        Path("mixed", name).write_bytes(data)
    age(Path("mixed", abandoned), 1)
    assert project.data("prune", "--cache", "mixed", "--max-size", 0)["removed"] == 3
    assert contents(Path("mixed")) == theirs


@pytest.mark.parametrize("options", [[], ["--max-size", "lots"], ["--max-size", "-1"], ["--unused-days", "-1"]])
def test_pruning_needs_a_sound_limit(project, options):
    project.run("build")
    project.run("prune", *options, status=2)
    assert len(entries(project)) == 3


def test_pruning_an_absent_cache_does_nothing(project):
    assert project.data("prune", "--max-size", "1.5 GiB")["kept"] == 0
    assert not project.cache.exists()
