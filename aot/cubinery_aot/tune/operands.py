"""Random arguments for a call of any kind and size."""

from __future__ import annotations

from typing import Any

import torch

from cubinery._device.allocators import torch_dtype
from cubinery._gemm import shapes
from cubinery._spec.block_scales import SCALE_BLOCK, blocks
from cubinery._spec.formats import per_unit
from cubinery._store.tuning import Shape
from cubinery.torch._four_bit.weight import PackedWeight, placeholder
from cubinery_aot.verify.formats import FORMATS


def _packed(format: str, shape: tuple[int, ...], device: torch.device) -> PackedWeight:
    """Random bytes. Below 0x40, each is a finite scale too."""
    like = placeholder(format, *shape)
    return PackedWeight(torch.randint(0x40, like.data.shape, dtype=torch.uint8, device=device), like.packing)


def make(shape: Shape, device: torch.device) -> tuple[tuple, dict[str, Any]]:
    """The positional and the keyword arguments. The groups of a ragged call are even."""
    (v, l, m, n, k), axis = shape, shape.request.ragged_axis

    def matrix(dtype: Any, *sizes: int, transposed: bool = False) -> torch.Tensor:
        *outer, width = (*sizes[:-2], sizes[-1], sizes[-2]) if transposed else sizes
        padded = (*outer, -(-width // 16) * 16)
        if dtype in ("e2m1", "int32"):
            made = torch.randint(256, padded, dtype=torch.uint8 if dtype == "e2m1" else torch.int32, device=device)
        else:
            made = torch.randn(padded, dtype=torch.bfloat16, device=device).to(FORMATS[dtype].storage)
        return made[..., :width].mT if transposed else made[..., :width]

    batch, depth = (l,) if v.masked or (l > 1 and not axis) else (), k // per_unit(v.dtype)
    a = matrix(v.dtype, *batch, m, depth, transposed=v.layout[0] == "m")
    b_shape = (*((l,) if axis == "m" else batch), n, depth)
    b: Any = (
        _packed(v.b_dtype, b_shape, device) if v.packed else matrix(v.b_dtype, *b_shape, transposed=v.layout[1] == "n")
    )
    options: dict[str, Any] = {}
    if v.indexed:
        options["m_indices"] = (torch.arange(m, device=device) * l // m).int()
    elif axis:
        total = m if axis == "m" else k
        options[f"cu_seqlens_{axis}"] = (torch.arange(l + 1, device=device) * total // l).int()
        if v.gathers:
            options["a_idx"] = torch.randperm(total, device=device).int()
    given = {name: tuple(array.shape) for name, array in {"a": a, "b": b, **options}.items()}
    out = shapes.results(v.operation.forms, given, v.out_dtype).get("out")
    if out:
        options["out"] = matrix(v.out_dtype, *out[0], transposed=v.layout[2] == "m")
    lead = shapes.leading(given)
    for term in v.terms:
        if term.scalar and term.scalar.default is None:
            options[term.scalar.name] = 1.0 if term.scalar.dtype == "fp32" else 1
        elif term.array and (term.nullable or term.role == "input"):
            width = shapes.width(n, term.columns)
            sizes = {"mn": (*lead, width), "m": lead if term.partials else (m,), "n": (width,)}[term.axes]
            made = matrix(v.dtype_of(term.name), *sizes, transposed=v.major_of(term.name) == "m")
            options[term.array] = made if term.strided else made.contiguous()
    if v.b_scale:
        options["a_scale"] = torch.rand(blocks(k), *a.shape[:-1], device=device).movedim(0, -1)
        rows = blocks(n) if v.b_scale == "128x128" else n
        options["b_scale"] = torch.rand(*b.shape[:-2], rows, blocks(k), device=device)
    if v.has("out_scale"):
        options["out_scale"] = torch.empty(blocks(options["out"].shape[-1]), *lead, device=device).movedim(0, -1)
    if v.masked:
        options["masked_m"] = torch.full((l,), m, dtype=torch.int32, device=device)
    if v.b_scale == "128x128" and v.halves_b and n % (2 * SCALE_BLOCK):
        b, options["b_scale"] = b.chunk(2, -2), (options["b_scale"][..., : blocks(n // 2), :],) * 2
    scales = (
        torch.ones(it.scale_shape(l, rows, k), device=device).to(torch_dtype(it.scale_dtype))
        for it, rows in ((v.a_format, m), (v.b_format, n))
        if it.scale_dtype
    )
    return (a, b, *scales), {**options, **v.options()}
