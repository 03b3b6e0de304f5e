"""The checks of `a_scale`, `b_scale` and `out_scale`: fp32, with one for every 128 values along a row."""

from __future__ import annotations

from collections.abc import Mapping

from cubinery._device import views
from cubinery._device.arrays import Array
from cubinery._device.views import View, expect_shape
from cubinery._spec.block_scales import SCALE_BLOCK, blocks
from cubinery.errors import ArgumentError


def _checked(name: str, arrays: Mapping[str, Array], *shapes: tuple) -> Array:
    wanted = f"fp32 with the shape {' or '.join(dict.fromkeys(map(str, shapes)))}"
    if name not in arrays:
        raise ArgumentError(f"block-scaled operands need a_scale and b_scale; pass {name} too, as {wanted}")
    if arrays[name].dtype != "fp32":
        raise ArgumentError(f"{name} is {arrays[name].dtype}; it must be {wanted}")
    expect_shape(name, arrays[name], *shapes)
    return arrays[name]


def expected(arrays: Mapping[str, Array]) -> str:
    """For a call whose scales cannot be read at all."""
    (*lead, k), (*batch, rows, _) = (1, *arrays["a"].shape), (1, 1, *arrays["b"].shape)
    of_a, of_b = (*lead[1:], blocks(k)), (*batch[2:], blocks(rows), blocks(k))
    return f"a_scale must be fp32 with the shape {of_a}, and b_scale with {of_b}, on a's device"


def of_rows(name: str, arrays: Mapping[str, Array], matrix: tuple, lead: tuple) -> View:
    """A's scales or the output's, from that matrix's shape. They are repeated to have the dimensions `lead`."""
    scales = _checked(name, arrays, (*matrix[:-1], blocks(matrix[-1])))
    return views.broadcast(name, scales, (*lead, scales.shape[-1]))


def of_weight(arrays: Mapping[str, Array], concat: bool) -> tuple[str, dict[str, View]]:
    """The variant's `b_scale`, and the kernel's arguments."""
    if (dtype := arrays["a"].dtype) in ("bf16", "fp16"):
        raise ArgumentError(f"a is {dtype}; block scales need e4m3 operands. quantize_fp8(a) gives a and a_scale.")
    *batch, rows, k = arrays["b"].shape
    gate = _checked("b_scale", arrays, (*batch, blocks(rows), blocks(k)), (*batch, rows, blocks(k)))
    if ("b_up" in arrays) != ("b_up_scale" in arrays):
        raise ArgumentError("b and b_scale must both be one tensor, or both be the pair of the gate's and the up's")
    found = {"b_scale": View("b_scale", *gate[:3])}
    if "b_up" in arrays:
        found["b_up_scale"] = View("b_up_scale", *_checked("b_up_scale", arrays, gate.shape)[:3])
    elif concat:
        found["b_up_scale"] = found["b_scale"]
    # An up half that starts inside a block takes the kernel that looks up the scale of each row.
    straddles = concat and "b_up" not in arrays and rows // 2 % SCALE_BLOCK
    return "128x128" if gate.shape[-2] == blocks(rows) and not straddles else "1x128", found
