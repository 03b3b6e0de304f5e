"""The shapes of a call's results, from those of its arguments. Nothing is checked, so any size may be a symbol."""

from __future__ import annotations

from collections.abc import Mapping

from cubinery._device.arrays import item_bytes, row_major
from cubinery._device.views import padded
from cubinery._spec.formats import per_unit
from cubinery._spec.operations import Operation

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


def results(operation: Operation, shapes: Shapes, out_dtype: str) -> dict[str, tuple[tuple, tuple, str]]:
    """Each one's shape, the strides with which it is allocated, and its type."""
    lead, width = leading(shapes), columns(shapes) // (operation.merges * per_unit(out_dtype))
    found = {"out": ((*lead, width), row_major((*lead, padded(width, item_bytes(out_dtype)))), out_dtype)}
    for term in operation.terms:
        if term.array and term.array in operation.results:
            shape = lead if term.axes else (1,)
            found[term.array] = shape, row_major(shape), "fp32"
    return found
