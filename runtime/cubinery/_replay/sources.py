"""Where code comes from, and the checksums of its source."""

from __future__ import annotations

import dis
import hashlib
import linecache
import os
import sys
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import CodeType

#: A key names what it uses of these, and does not look inside. It has the DSL's version.
_TRUSTED = {*sys.stdlib_module_names, "cubinery", "cubinery_aot", "cutlass", "cuda", "tvm_ffi"}
_TRUSTED |= {"torch", "numpy", "triton", "typing_extensions"}
_IMPORT = dis.opmap["IMPORT_NAME"]


def is_trusted(module: str) -> bool:
    return module.partition(".")[0] in _TRUSTED


def home(kind: type) -> str:
    """Its module; or none for a class that was made by a call, to which each Python gives another."""
    is_heap_type = kind.__flags__ & 1 << 9
    top = kind.__qualname__.partition(".")[0]
    return "" if is_heap_type and not hasattr(sys.modules.get(kind.__module__), top) else kind.__module__


def imported_name(module: str) -> str:
    """A script has the name under which a capture imports it."""
    main = sys.modules[module] if module == "__main__" else None
    return getattr(getattr(main, "__spec__", None), "name", None) or Path(getattr(main, "__file__", "")).stem or module


def checksum(text: str | bytes) -> str:
    return hashlib.sha256(text.encode() if isinstance(text, str) else text).hexdigest()[:32]


@cache
def package_checksum(package: str) -> str:
    """Of every Python file in a top-level package or module."""
    found = sys.modules.get(package) or (package.isidentifier() and find_spec(package))
    folders = getattr(found, "__path__", None) or getattr(found, "submodule_search_locations", None)
    if not folders:
        file = getattr(found, "__file__", None) or getattr(found, "origin", None)
        return checksum(Path(file).read_bytes()) if file and os.path.isfile(file) else "none"
    files = sorted((str(path.relative_to(it)), path) for it in folders for path in Path(it).rglob("*.py"))
    return checksum("".join(f"{name}\0{checksum(path.read_bytes())}" for name, path in files if path.is_file()))


def place(code: CodeType) -> str:
    """What tells this code from the rest of its package. Bytecode differs between Pythons, so it comes last."""
    line = linecache.getline(code.co_filename, code.co_firstlineno) if code.co_name == "<lambda>" else ""
    if os.path.isfile(code.co_filename) and line.count("lambda") < 2:
        return f"line {code.co_firstlineno}"
    parts = ((it.co_code, it.co_names, [_constant(value) for value in it.co_consts]) for it in _nested(code))
    return f"bytecode {checksum(repr(list(parts)))}"


def _constant(value: object) -> object:
    return sorted(map(repr, value)) if isinstance(value, frozenset) else isinstance(value, CodeType) or value


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for value in code.co_consts:
        if isinstance(value, CodeType):
            yield from _nested(value)


def names(code: CodeType) -> set[str]:
    """Of the globals and attributes that it may read."""
    return {name for it in _nested(code) for name in it.co_names if not name.startswith("__")}


def strings(code: CodeType) -> set[str]:
    return {value for it in _nested(code) for value in it.co_consts if isinstance(value, str)}


def packages_imported(code: CodeType) -> Iterator[str]:
    """By absolute `import` statements inside it."""
    for inner in _nested(code):
        if _IMPORT in inner.co_code[::2]:
            steps = [it for it in dis.get_instructions(inner) if it.opname != "EXTENDED_ARG"]
            # The statement's level of dots is loaded two steps earlier.
            pairs = zip(steps, steps[2:], strict=False)
            yield from (it.argval.partition(".")[0] for level, it in pairs if it.opcode == _IMPORT and not level.argval)
