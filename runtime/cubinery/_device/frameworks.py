"""Whose array a value is. No framework is imported first here: whoever has one of its arrays already has.

Dynamo must never meet `sys.modules`. It iterates over every dict that it sees, and fails if that imports a module.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from cubinery._device.torch_private import constant_for_dynamo, imported_torch, traced_as


@constant_for_dynamo
def _is_imported(module: str) -> bool:
    return sys.modules.get(module) is not None


def is_torch(value: Any) -> bool:
    return _is_imported("torch") and isinstance(value, imported_torch().Tensor)


def _is(module: str, kind: str) -> Callable[[Any], bool]:
    return traced_as(lambda value: False)(lambda value: isinstance(value, getattr(sys.modules.get(module), kind, ())))


is_cupy, is_jax = _is("cupy", "ndarray"), _is("jax", "Array")


@traced_as(lambda: True)
def is_dynamo_tracing() -> bool:
    return False
