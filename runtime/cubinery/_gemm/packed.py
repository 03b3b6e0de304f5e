"""A packed weight's bytes, seen as the arguments of a kernel."""

from __future__ import annotations

from typing import Any

from cubinery._device.arrays import Array
from cubinery._device.views import View
from cubinery._spec.packing import PANEL_K, VERSION, Packing
from cubinery.errors import ArgumentError


def expect_current(packing: Packing) -> None:
    if packing.version != VERSION:
        raise ArgumentError(
            f"the weight was packed in order {packing.version}, and this release reads order {VERSION}. "
            "Pack it again from its checkpoint."
        )


class PackedOperand:
    """B, or a pair of gate and up weights that are packed alike."""

    def __init__(self, text: Any, arrays: dict[str, Array]) -> None:
        """In `arrays`, the matrices that the bytes stand for take their place."""
        self.packing = packing = Packing.parse(text)
        expect_current(packing)
        self._bytes = {name: arrays[name] for name in ("b", "b_up") if name in arrays}
        for name, it in self._bytes.items():
            if it.dtype != "uint8" or it.shape[-1:] != (packing.nbytes,) or it.strides[-1] != 1:
                raise ArgumentError(
                    f"{name}'s data is {it.dtype} of shape {it.shape}; its packing needs rows of {packing.nbytes} bytes"
                )
            shape, strides = (*it.shape[:-1], packing.n, packing.k), (*it.strides[:-1], packing.row_bytes, 1)
            arrays[name] = it._replace(shape=shape, strides=strides, dtype=packing.format)

    def add_arguments(self, views: dict[str, View], numbers: dict[str, Any]) -> None:
        """The views of B and of any up half become those of their codes, and get their scales beside them."""
        packing = self.packing
        for name, view in [(name, views[name]) for name in ("b", "b_up") if name in views]:
            views[name] = view._replace(shape=(*view.shape[:2], packing.row_bytes), dtype="uint8")
            shape, strides = (packing.panels, packing.panel_bytes), (packing.panel_bytes, 1)
            views[f"{name}_scales"] = View(
                view.source, (view.shape[0], *shape), (view.strides[0], *strides), "uint8", packing.scales_offset
            )
        numbers |= {
            "b_group": packing.group or PANEL_K,
            "b_zeros": int(packing.zeros),
            "b_fp16_scales": int(packing.scale_dtype == "fp16"),
            "b_up_row": 0 if "b_up" in self._bytes else packing.n // 2,
        }
