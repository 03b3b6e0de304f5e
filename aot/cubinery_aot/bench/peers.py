"""What a torch user writes in place of the fused kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Specialised to each shape, but for dimensions marked dynamic. A graph break is an error, not a slow peer."""
    torch._dynamo.config.automatic_dynamic_shapes = False
    return torch.compile(function, fullgraph=True, options={"compile_threads": 1})


def gate(x: torch.Tensor, gate_layout: str) -> torch.Tensor:
    g, u = x.chunk(2, -1) if gate_layout == "concat" else x.unflatten(-1, (-1, 2)).unbind(-1)
    return F.silu(g) * u


def swiglu(x: torch.Tensor, w: torch.Tensor, gate_layout: str) -> torch.Tensor:
    return gate(x @ w.T, gate_layout)


def bias_gelu(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor, approximate: str) -> torch.Tensor:
    return F.gelu(F.linear(x, w, bias), approximate=approximate)


def sq_reduce(x: torch.Tensor, w: torch.Tensor, c: torch.Tensor, gamma: torch.Tensor) -> tuple[torch.Tensor, ...]:
    y = x @ w.T + c
    return y * gamma, y.float().square().sum(-1)


def as_blocks(values: torch.Tensor, scales: torch.Tensor, dynamic: tuple[int, ...]) -> tuple[torch.Tensor, ...]:
    """Views for `block_scaled`: values as `(rows, blocks, block)`, with e2m1 eight to an int32, and plain scales.

    Dequantising is one flat loop over blocks of a fixed size, so leaving rows and blocks dynamic lets one
    compilation serve every layer.
    """
    blocks = (values.view(torch.int32) if values.dtype == torch.uint8 else values).unflatten(1, (scales.shape[1], -1))
    scales = scales.view(torch.uint8) if scales.dtype == torch.float8_e8m0fnu else scales
    # Detached, or the compiler would also guard on the shape of what they view.
    views = blocks.detach(), scales.detach()
    for view in views:
        for dim in dynamic:
            torch._dynamo.maybe_mark_dynamic(view, dim)
    return views


def block_scaled(a: torch.Tensor, sfa: torch.Tensor, b: torch.Tensor, sfb: torch.Tensor) -> tuple[torch.Tensor, ...]:
    out = _dequantize(a, sfa) @ _dequantize(b, sfb).T
    return out, out.abs().amax()


def _dequantize(blocks: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    if blocks.dtype == torch.int32:
        code = (blocks[..., None] >> torch.arange(0, 32, 4, dtype=torch.int32, device=blocks.device)).flatten(2)
        # From 1 upwards, e2m1's bits are those of an fp32 with another bias.
        index = code & 7
        size = torch.where(index < 2, index * 0.5, ((index + 252) << 22).view(torch.float32))
        values = torch.where((code & 8) == 0, size, -size)
    else:
        values = blocks.float()
    factors = (scales.int() << 23).view(torch.float32) if scales.dtype == torch.uint8 else scales.float()
    return (values * factors[..., None]).bfloat16().flatten(1)
