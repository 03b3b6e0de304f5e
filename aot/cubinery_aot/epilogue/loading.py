"""From the name `module:function` to the record of an epilogue function."""

from __future__ import annotations

import importlib
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cubinery._spec.functions import Function
from cubinery._spec.user_variant import FUNCTION
from cubinery_aot.blame import explained
from cubinery_aot.epilogue.definition import Epilogue
from cubinery_aot.epilogue.values import EpilogueError
from cubinery_aot.errors import did_you_mean


def load(name: str, folder: Path) -> Function:
    """Imports the module, from the folder or else installed, and traces the function. Raises `EpilogueError`."""
    if not re.fullmatch(FUNCTION, name):
        raise EpilogueError('it must be "module:function", such as "fusions:soft_cap".')
    module_name, _, attribute = name.partition(":")
    try:
        with _importing_from(folder.absolute(), module_name.partition(".")[0]):
            module = importlib.import_module(module_name)
            if isinstance(found := getattr(module, attribute, None), Epilogue):
                return found._traced(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            raise EpilogueError(f"there is no module {module_name}, beside the manifest or installed.") from None
        raise EpilogueError(explained(error).removeprefix("EpilogueError: ")) from None
    if found is None:
        raise EpilogueError(f"the module {module_name} has no {attribute}.{did_you_mean(attribute, dir(module))}")
    raise EpilogueError(f"{attribute} in {module.__file__} is not an epilogue. Put @epilogue(...) above it.")


@contextmanager
def _importing_from(folder: Path, top: str) -> Iterator[None]:
    """The user's modules are forgotten afterwards: a fork notes what a user's kernel imports only if it is new."""
    before, path, writes = set(sys.modules), list(sys.path), sys.dont_write_bytecode
    # Python trusts a cached file whose source has the same size and second, as after a quick edit.
    sys.path[:], sys.dont_write_bytecode = [str(folder), *path], True
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path[:], sys.dont_write_bytecode = path, writes
        for name in set(sys.modules) - before:
            root = name.partition(".")[0]
            if root not in before and (root == top or (folder / root).is_dir() or (folder / f"{root}.py").is_file()):
                del sys.modules[name]
