"""Users' kernels have no reference of ours, so `verify` runs the functions of a file that the user gives."""

from __future__ import annotations

import runpy
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

#: What a worker answers for a user's kernel that has no check.
UNCHECKED = "unchecked"


@cache
def _functions(path: Path) -> dict[str, Any]:
    sys.path.insert(0, str(path.resolve().parent))
    return runpy.run_path(str(path))


def find(path: Path | None, entries: tuple[str, ...]) -> tuple[str, Callable[..., None]] | None:
    """An entry's name and its function, `check_ENTRY(kernel, **params)`, which raises if the kernel is wrong."""
    functions = _functions(path) if path else {}
    named = ((entry, functions.get(f"check_{entry.replace('-', '_')}")) for entry in entries)
    return next(((entry, function) for entry, function in named if function), None)
