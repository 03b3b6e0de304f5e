"""Which files a user's kernel imported as it compiled, so that editing any of them rebuilds it."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TYPE_CHECKING

from cubinery._spec.user_variant import UserVariant
from cubinery._store.artifact import sha256

if TYPE_CHECKING:
    from cubinery_aot.manifest import Manifest

#: A checksum for each file. A file is named from its top-level module on, since checkouts and environments move.
Imports = dict[str, str]

#: In place of a checksum, for a file that changed while it was in use. It matches nothing.
_EDITED = "edited"
#: The fingerprint has the DSL's version.
_COVERED = (*sys.stdlib_module_names, "cutlass", "cuda")


def allow_from(folder: Path) -> None:
    """Puts the manifest's folder on the path. For a fork, which never takes it off."""
    sys.path.insert(0, str(folder))
    # Python trusts a cached file whose source has the same size and second, as after a quick edit.
    sys.dont_write_bytecode = True


@contextmanager
def tracked(folder: Path) -> Iterator[Imports]:
    """What is imported inside the block, once it ends."""
    before, began, found = set(sys.modules), time.time(), Imports()
    yield found
    roots = Finder(folder)
    for name, module in list(sys.modules.items()):
        top = name.partition(".")[0]
        file = getattr(module, "__dict__", {}).get("__file__")
        if name in before or top in _COVERED or not isinstance(file, str) or not os.path.isfile(file):
            continue
        path, root = Path(file).absolute(), roots.root(top)
        within = root is not None and path.is_relative_to(root) and path.relative_to(root).parts[0].split(".")[0] == top
        key = path.relative_to(root).as_posix() if root and within else str(path)
        checksum = sha256(path.read_bytes())
        found[key] = _EDITED if began <= path.stat().st_mtime <= time.time() else checksum


def entry_modules(manifest: Manifest) -> dict[str, str | None]:
    """The checksums of the modules that a manifest names, which are known without compiling."""
    finder = Finder(manifest.path.absolute().parent)
    modules = {
        it.function.partition(":")[0].replace(".", "/") for it in manifest.variants if isinstance(it, UserVariant)
    }
    return {name: finder.checksum(f"{name}.py") or finder.checksum(f"{name}/__init__.py") for name in modules}


class Finder:
    """Finds imported files again, as Python would, without importing anything."""

    def __init__(self, folder: Path) -> None:
        self._path = [str(folder), *sys.path]
        self._roots: dict[str, Path | None] = {}
        self._checksums: dict[str, str | None] = {}
        PathFinder.invalidate_caches()

    def root(self, top: str) -> Path | None:
        """The folder from which a top-level module would be imported."""
        if top not in self._roots:
            spec = PathFinder.find_spec(top, self._path)
            place = spec and next(iter(spec.submodule_search_locations or ()), spec.origin)
            self._roots[top] = Path(place).absolute().parent if place else None
        return self._roots[top]

    def unchanged(self, imports: Mapping[str, str]) -> bool:
        return all(self.checksum(name) == checksum for name, checksum in imports.items())

    def checksum(self, name: str) -> str | None:
        if name not in self._checksums:
            root = Path() if os.path.isabs(name) else self.root(name.split("/")[0].split(".")[0])
            path = root and root / name
            self._checksums[name] = sha256(path.read_bytes()) if path and path.is_file() else None
        return self._checksums[name]
