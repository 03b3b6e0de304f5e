"""Imports point one way."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

#: What each part of the build side may import of the others, beside the runtime and the small modules at its top.
ALLOWED = {
    "hopper": {"providers"},
    "upstream": {"hopper", "providers"},
    "providers": {"hopper", "upstream"},
    "manifest": {"providers"},
    "compiler": {"providers", "upstream"},
    "building": {"compiler", "manifest", "providers"},
    "verify": set(),
    "bench": {"verify"},
}
SMALL = {"errors", "files", "folders", "package", "toolchain"}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_runtime_imports_neither_the_build_side_nor_the_compiler():
    found = {name.partition(".")[0] for path in (ROOT / "runtime").rglob("*.py") for name in imported(path)}
    assert "cubinery" in found and not found & {"cubinery_aot", "cutlass", "yaml", "jinja2", "click"}


@pytest.mark.parametrize("part", ALLOWED)
def test_a_part_of_the_build_side_imports_only_what_comes_before_it(part):
    names = [name.split(".") for path in (ROOT / "aot/cubinery_aot" / part).rglob("*.py") for name in imported(path)]
    assert {name[1] for name in names if name[0] == "cubinery_aot"} - SMALL - {part} == ALLOWED[part]
