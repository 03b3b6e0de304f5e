"""`quantize_fp8`: its checks, and the results that it allocates. Dynamo traces this."""

from __future__ import annotations

import math
import sys
from contextlib import nullcontext
from typing import Any

from cubinery import _small
from cubinery._device import allocators, arrays, streams
from cubinery._device.views import padded
from cubinery._gemm.dispatcher import Dispatcher
from cubinery._spec.block_scales import SCALE_BLOCK
from cubinery.errors import ArgumentError, gradient_refusal

_DTYPES = {"torch.bfloat16": "bf16", "torch.float16": "fp16", "torch.float32": "fp32"}


def quantize_fp8(
    library: Dispatcher, x: Any, block: Any, power_of_two: Any, out: Any, out_scale: Any, stream: Any
) -> tuple[Any, Any]:
    if not arrays.is_torch(x):
        raise ArgumentError(f"x is of type {type(x).__name__}; quantize_fp8 takes torch tensors")
    torch = sys.modules["torch"]
    if str(x.dtype) not in _DTYPES or not x.dim():
        raise ArgumentError(
            f"x is {x.dtype} with the shape {tuple(x.shape)}; it must be (..., k) of bf16, fp16 or fp32"
        )
    if block is not None and (type(block) is not int or block != SCALE_BLOCK):
        raise ArgumentError(f"block is {block!r}; it must be {SCALE_BLOCK}, or None for one scale in each row")
    if type(power_of_two) is not bool:
        raise ArgumentError(f"power_of_two is {power_of_two!r}; it must be False or True")
    if x.requires_grad and torch.is_grad_enabled():
        raise gradient_refusal("x")
    *lead, k = x.shape
    rows, blocks = math.prod(lead), (k + SCALE_BLOCK - 1) // SCALE_BLOCK if block else 1
    scale_shape = (*lead, blocks) if block else tuple(lead)

    on_stream = stream is not None and x.is_cuda and not torch.compiler.is_compiling()
    with allocators.of(x).on(streams.handle(stream), x.device.index) if on_stream else nullcontext():
        source = x if len(lead) == 1 else x.reshape(rows, k)
        if k > 1 and source.stride(1) != 1:
            source = source.contiguous()
        if out is None:
            strides = arrays.row_major((*lead, padded(k, 1)))
            out = x.new_empty_strided(x.shape, strides, dtype=torch.float8_e4m3fn)
        if out_scale is None:
            strides = (*arrays.row_major(tuple(lead)), rows)
            out_scale = x.new_empty_strided(scale_shape, strides[: len(scale_shape)], dtype=torch.float32)
    written = (
        _as_matrix("out", out, x, torch.float8_e4m3fn, tuple(x.shape), (rows, k)),
        _as_matrix("out_scale", out_scale, x, torch.float32, scale_shape, (rows, blocks)),
    )
    params = {"dtype": _DTYPES[str(x.dtype)], "block": block}
    _small.launch(library, "quantize_fp8", params, (source,), written, (int(power_of_two),), stream)
    return out, out_scale


def _as_matrix(name: str, given: Any, x: Any, dtype: Any, shape: tuple, matrix: tuple) -> Any:
    if not arrays.is_torch(given) or given.dtype != dtype or given.shape != shape or given.device != x.device:
        raise ArgumentError(f"{name} must be a tensor of {dtype} with the shape {shape}, on {x.device}")
    if shape == matrix:
        return given
    try:
        return given.view(matrix)
    except RuntimeError:
        raise ArgumentError(f"the strides of {name} do not let its leading dimensions merge") from None
