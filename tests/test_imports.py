"""Imports point one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
AOT = ROOT / "aot/cubinery_aot"

#: Modules that any part of the build side may import. They import only each other and the runtime.
SHARED = {"errors", "files", "folders", "package", "printing", "toolchain"}
#: What a kernel is written against. These lie below the kernels, and the rest of `providers` above them.
KERNEL_INTERFACE = {"providers.arguments", "providers.base"}
#: What else each part imports.
ALLOWED = {
    "shared": set(),
    "kernel interface": set(),
    "hopper": {"kernel interface"},
    "upstream": {"hopper", "kernel interface"},
    "providers": {"hopper", "upstream", "kernel interface"},
    "manifest": {"providers"},
    "compiler": {"providers", "upstream", "kernel interface"},
    "building": {"compiler", "manifest", "providers", "kernel interface"},
    "verify": set(),
    "wheel": {"building", "verify"},
    "bench": {"verify"},
    "tune": {"bench", "verify"},
    "trace": {"providers", "tune"},
    "report": {"verify"},
    "export_c": set(),
    "cli": {"bench", "building", "export_c", "manifest", "report", "trace", "tune", "verify", "wheel"},
    "__main__": {"cli"},
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import, which these tests cannot follow"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def part_of(module):
    top = module.partition(".")[0]
    return "kernel interface" if module in KERNEL_INTERFACE else "shared" if top in {*SHARED, "__init__"} else top


def files_by_part():
    parts = {}
    for path in AOT.rglob("*.py"):
        parts.setdefault(part_of(".".join(path.relative_to(AOT).with_suffix("").parts)), []).append(path)
    return parts


def test_the_runtime_imports_neither_the_build_side_nor_the_compiler():
    found = {name.partition(".")[0] for path in (ROOT / "runtime").rglob("*.py") for name in imported(path)}
    assert "cubinery" in found and not found & {"cubinery_aot", "cutlass", "yaml", "jinja2", "click"}


def test_every_part_of_the_build_side_has_a_place_in_one_order():
    assert files_by_part().keys() == ALLOWED.keys()
    TopologicalSorter(ALLOWED).prepare()  # Raises on a cycle.


@pytest.mark.parametrize("part", ALLOWED)
def test_a_part_of_the_build_side_imports_only_what_comes_before_it(part):
    found = set()
    for path in files_by_part()[part]:
        for top, *inner in (name.split(".") for name in imported(path)):
            module = ".".join(inner[:2])
            if top == "cubinery_aot":
                found.add(part_of(module))
    assert found - {"shared", part} == ALLOWED[part]
