"""For each of our kernels that is no GEMM, a module of its name.

`twin(*arguments, **params)` does in torch what the kernel does. `check(kernel, **params)` raises if that is wrong.
"""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any


def module(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


def run_twin(name: str, params: Mapping[str, Any], arguments: tuple) -> None:
    module(name).twin(*arguments, **params)
