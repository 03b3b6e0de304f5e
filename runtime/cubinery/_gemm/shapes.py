"""The shapes of a call's results, from those of its arguments. Nothing is checked, so any size may be a symbol."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from cubinery._device.arrays import item_bytes, row_major
from cubinery._device.views import padded
from cubinery._spec.formats import per_unit

Shapes = Mapping[str, tuple]


def leading(shapes: Shapes) -> tuple:
    """The output's dimensions before n."""
    a, b = shapes["a"], shapes["b"]
    if "cu_seqlens_k" in shapes:
        return shapes["cu_seqlens_k"][0] - 1, a[0]
    if "cu_seqlens_m" in shapes or "m_indices" in shapes:
        return (shapes.get("a_idx", a)[0],)
    return (b[0], a[0]) if len(a) == 2 and len(b) == 3 else a[:-1]


def columns(shapes: Shapes) -> int:
    """n: those of the product."""
    return shapes["b"][-2] * (2 if "b_up" in shapes else 1)


def width(n: Any, columns: float) -> Any:
    """Of an array with so many columns for each of the product's."""
    return n if columns == 1 else n // 2 if columns == 0.5 else n * int(columns)


def results(forms: tuple, shapes: Shapes, out_dtype: str) -> dict[str, tuple[tuple, tuple, str]]:
    """For an operation's `forms`: each one's shape, the strides with which it is allocated, and its type."""
    lead, found = leading(shapes), {}
    for name, axes, for_two, dtype in forms:
        dtype = out_dtype if dtype == "out" else dtype
        shape = allocated = lead if axes else (1,)
        if axes == "mn":
            last = width(columns(shapes), for_two / 2) // per_unit(dtype)
            shape, allocated = (*lead, last), (*lead, padded(last, item_bytes(dtype)))
        found[name] = shape, row_major(allocated), dtype
    return found
