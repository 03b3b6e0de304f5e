"""Where kernels are found when no folder is named."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from cubinery._store.artifact import ENTRY_POINT_GROUP
from cubinery.errors import ArtifactError


def folders(*given: str | os.PathLike) -> list[Path]:
    """Those given, else those of `CUBINERY_PATH` in its order, else the installed kernel wheels by package name."""
    listed = given or filter(None, os.environ.get("CUBINERY_PATH", "").split(os.pathsep))
    found = [Path(os.path.expanduser(folder)).absolute() for folder in listed]
    return found or [_package_folder(*entry) for entry in sorted(set(_entry_points()))]


def _entry_points() -> Iterator[tuple[str, str]]:
    # importlib.metadata does this too, but takes 27 ms to import and 4 ms more to parse every distribution.
    for root in sys.path:
        try:
            names = os.listdir(root or ".")
        except OSError:
            continue
        for name in names:
            if not name.endswith(".dist-info"):
                continue
            try:
                with open(os.path.join(root, name, "entry_points.txt"), encoding="utf-8", errors="replace") as file:
                    text = file.read()
            except OSError:
                continue
            section = text.partition(f"[{ENTRY_POINT_GROUP}]")[2].partition("\n[")[0]
            for key, equals, value in (line.partition("=") for line in section.splitlines()):
                if equals:
                    yield key.strip(), value.strip()


def _package_folder(package: str, module: str) -> Path:
    spec = find_spec(module)
    if spec is None or not spec.submodule_search_locations:
        raise ArtifactError(
            f"the kernel wheel {package} is installed, but its package {module} is missing. Reinstall it."
        )
    return Path(next(iter(spec.submodule_search_locations)))
