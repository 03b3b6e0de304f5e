"""Random arguments for a call of any kind and size."""

from __future__ import annotations

from typing import Any

import torch

from cubinery._spec.variant import VECTORS
from cubinery._store.tuning import Shape
from cubinery_aot.verify.formats import FORMATS


def make(shape: Shape, device: torch.device) -> tuple[tuple, dict[str, Any]]:
    """The positional and the keyword arguments. The groups of a ragged call are even."""
    (v, l, m, n, k), axis = shape, shape.request.ragged_axis

    def matrix(dtype: Any, *sizes: int, transposed: bool = False) -> torch.Tensor:
        *outer, width = (*sizes[:-2], sizes[-1], sizes[-2]) if transposed else sizes
        width //= 2 if dtype == "e2m1" else 1
        padded = (*outer, -(-width // 16) * 16)
        if dtype == "e2m1":
            made = torch.randint(256, padded, dtype=torch.uint8, device=device)
        else:
            made = torch.randn(padded, dtype=torch.bfloat16, device=device).to(FORMATS[dtype].storage)
        return made[..., :width].mT if transposed else made[..., :width]

    batch = (l,) if l > 1 else ()
    lead = (m,) if axis == "m" else (l, m) if axis else (*batch, m)
    a = matrix(v.dtype, *(() if axis else batch), m, k, transposed=v.layout[0] == "m")
    b = matrix(v.b_dtype, *((l,) if axis == "m" else () if axis else batch), n, k, transposed=v.layout[1] == "n")
    width = n // 2 if v.op == "gemm_gated" else n
    options: dict[str, Any] = {"out": matrix(v.out_dtype, *lead, width, transposed=v.layout[2] == "m")}
    for term in v.epilogue:
        dtype = getattr(v, f"{term}_dtype", None)
        if term in VECTORS:
            options[term] = matrix(dtype, n if term.startswith("row") else m)
        elif dtype:
            name = "preact_out" if term == "preact" else term
            options[name] = matrix(dtype, *lead, n, transposed=getattr(v, f"{term}_major") == "m")
        else:
            options.update({"rounding": term} if term == "stochastic" else {term: True})
    if axis:
        total = m if axis == "m" else k
        options[f"cu_seqlens_{axis}"] = (torch.arange(l + 1, device=device) * total // l).int()
        if v.gathers:
            options["a_idx"] = torch.randperm(total, device=device).int()
    options.update({key: value for key in ("activation", "gate_layout", "sf_vec_size") if (value := getattr(v, key))})
    if not v.sf_vec_size:
        return (a, b), {**options, "accumulate": v.accumulate}
    kind = torch.float8_e8m0fnu if v.sf_dtype == "e8m0" else torch.float8_e4m3fn
    blocks = -(-k // (4 * v.sf_vec_size))
    scales = (torch.ones(l, -(-rows // 128), blocks, 32, 4, 4, device=device).to(kind) for rows in (m, n))
    return (a, b, *scales), options
