"""Whose array a value is. No framework is imported here: whoever has one of its arrays already has."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any


def _is(module: str, kind: str) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, getattr(sys.modules.get(module), kind, ()))


is_torch, is_cupy, is_jax = _is("torch", "Tensor"), _is("cupy", "ndarray"), _is("jax", "Array")


def is_dynamo_tracing() -> bool:
    return "torch.compiler" in sys.modules and sys.modules["torch.compiler"].is_dynamo_compiling()
