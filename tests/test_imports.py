"""Imports point one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = {"cubinery": ROOT / "runtime", "cubinery_aot": ROOT / "aot"}

#: Each part of the runtime imports only those before it.
LAYERS = (
    *("errors", "_spec", "config", "_plan", "_store", "_device", "tracing", "_launch", "_gemm", "_user"),
    *("_replay", "_traced", "_small", "_quantize", "library", "torch", "compat", ""),
)
#: Modules that any part of the build side may import. They import only each other and the runtime.
SHARED = {"", *(path.stem for path in (ROOT / "aot/cubinery_aot").glob("*.py"))} - {"wheel", "__main__"}
#: What else each part of the build side imports.
ALLOWED = {
    "shared": set(),
    "interface": set(),
    "epilogue": set(),
    "hopper": {"epilogue", "interface"},
    "upstream": {"epilogue", "hopper", "interface"},
    "small": {"hopper", "interface"},
    "providers": {"hopper", "small", "upstream", "interface"},
    "manifest": {"epilogue", "providers"},
    "capture": {"providers", "interface"},
    "compiler": {"capture", "providers", "upstream", "interface"},
    "building": {"compiler", "epilogue", "manifest", "providers", "interface"},
    "verify": {"epilogue"},
    "wheel": {"building", "verify"},
    "bench": {"verify"},
    "tune": {"bench", "verify"},
    "trace": {"epilogue", "providers", "tune", "verify"},
    "report": {"verify"},
    "export_c": set(),
    "cli": {"bench", "building", "export_c", "manifest", "report", "trace", "tune", "verify", "wheel"},
    "__main__": {"cli"},
}
MODULES = {
    ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
    for package, root in PACKAGES.items()
    for path in (root / package).rglob("*.py")
}


def imported(path):
    """Also inside functions, and for type checkers."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import, which these tests cannot follow"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


IMPORTS = {module: set(imported(path)) for module, path in MODULES.items()}


def part_of(module):
    package, part, *_ = *module.split("."), ""
    return "shared" if package == "cubinery_aot" and part in SHARED else part


def parts_imported(package):
    found = {}
    for module, names in IMPORTS.items():
        if module.partition(".")[0] == package:
            own = (part_of(name) for name in names if name.partition(".")[0] == package)
            found.setdefault(part_of(module), set()).update(own)
    return found


def test_no_module_is_part_of_a_cycle():
    TopologicalSorter(IMPORTS).prepare()
    assert len(IMPORTS) > 100


def test_the_runtime_imports_neither_the_build_side_nor_the_compiler():
    # `replay` is for libraries that import the DSL themselves.
    modules = {module: names for module, names in IMPORTS.items() if module.partition(".")[0] == "cubinery"}
    pairs = ((module, name.partition(".")[0]) for module, names in modules.items() for name in names)
    found = {name for module, name in pairs if (part_of(module), name) != ("_replay", "cutlass")}
    assert "cubinery" in found and not found & {"cubinery_aot", "cutlass", "yaml", "jinja2", "click"}


def test_a_part_of_the_runtime_imports_only_what_comes_before_it():
    found = parts_imported("cubinery")
    assert found.keys() == set(LAYERS)
    for at, part in enumerate(LAYERS):
        assert found[part] <= set(LAYERS[: at + 1]), part


def test_every_part_of_the_build_side_has_a_place_in_one_order():
    assert parts_imported("cubinery_aot").keys() == ALLOWED.keys()
    TopologicalSorter(ALLOWED).prepare()  # Raises on a cycle.


@pytest.mark.parametrize("part", ALLOWED)
def test_a_part_of_the_build_side_imports_only_what_comes_before_it(part):
    assert parts_imported("cubinery_aot")[part] - {"shared", part} == ALLOWED[part]
