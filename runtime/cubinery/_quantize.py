"""`quantize_fp8`: its checks, and the results that it allocates. Dynamo traces this."""

from __future__ import annotations

import math
from contextlib import nullcontext
from typing import Any

from cubinery import _small
from cubinery._device import allocators, arrays, streams, views
from cubinery._device.frameworks import is_dynamo_tracing
from cubinery._device.torch_private import imported_torch
from cubinery._device.views import View
from cubinery._gemm.dispatcher import Dispatcher
from cubinery._launch import guards
from cubinery._launch.binding import Binding
from cubinery._launch.call import Call
from cubinery._launch.launcher import Launcher
from cubinery._spec.block_scales import SCALE_BLOCK, blocks
from cubinery._user import small
from cubinery._user.kernels import has_no_memory
from cubinery.errors import ArgumentError, gradient_refusal

_BLOCKS = (SCALE_BLOCK, None)
_DTYPES = {"torch.bfloat16": "bf16", "torch.float16": "fp16", "torch.float32": "fp32"}


def quantize_fp8(
    library: Dispatcher, x: Any, block: Any, power_of_two: Any, out: Any, out_scale: Any, stream: Any
) -> tuple[Any, Any]:
    plain = out is None and out_scale is None and stream is None and not is_dynamo_tracing()
    key = ("quantize_fp8", block, power_of_two) if plain and type(power_of_two) is bool and block in _BLOCKS else None
    for prepared in library._prepared.get(key, ()) if key else ():
        if results := prepared((x,), {}):
            return results
    results = _checked_call(library, x, block, power_of_two, out, out_scale, stream)
    if key and x.is_cuda and x.numel() and not has_no_memory(x) and (made := _prepare(library, x, block, power_of_two)):
        library._prepared[key] = guards.with_newest(made, library._prepared.get(key, ()))
    return results


def _results(shape: tuple, block: int | None) -> dict[str, tuple[tuple, tuple, str]]:
    """Each one's shape, strides and type."""
    *lead, k = shape
    scales = (*lead, blocks(k)) if block else tuple(lead)
    return {
        "out": (shape, arrays.row_major((*lead, views.padded(k, 1))), "e4m3"),
        "out_scale": (scales, (*arrays.row_major(tuple(lead)), math.prod(lead))[: len(scales)], "fp32"),
    }


def _prepare(library: Dispatcher, x: Any, block: int | None, power_of_two: bool) -> guards.PreparedCall | None:
    """What launches later calls like this one, at any number of rows. `None` if `x` has to be copied."""
    call = Call({"x": x}, ["x"], [])
    call.generalise("x", range(x.dim() - 1), x.element_size())
    shape, strides, dtype = call.arrays["x"][:3]
    if not (rows := views.fold(View("x", shape, strides, dtype), 0, 1)) or strides[-1] != 1:
        return None
    count, k = rows.shape[1:]
    matrices = {
        "x": rows._replace(shape=(count, k), strides=rows.strides[1:]),
        "out": View("out", (count, k), (views.padded(k, 1), 1), "e4m3"),
        "scale": View("out_scale", (count, blocks(k) if block else 1), (1, count), "fp32"),
    }
    launcher = Launcher(call, {name: arrays.Array(*it, call.device, 0) for name, it in _results(shape, block).items()})
    loaded = small.loaded(library, "quantize_fp8", {"dtype": dtype, "block": block}, launcher.device)
    scalars = {"power_of_two": int(power_of_two)}
    connected = launcher.connect(loaded, lambda: Binding(loaded.name, loaded.artifact.signature, matrices, scalars))
    launcher.select = lambda: connected
    return guards.prepare(call, launcher, ["x"], [], results=("out", "out_scale"))


def _checked_call(
    library: Dispatcher, x: Any, block: Any, power_of_two: Any, out: Any, out_scale: Any, stream: Any
) -> tuple[Any, Any]:
    if not arrays.is_torch(x):
        raise ArgumentError(f"x is of type {type(x).__name__}; quantize_fp8 takes torch tensors")
    torch = imported_torch()
    if str(x.dtype) not in _DTYPES or not x.dim():
        raise ArgumentError(
            f"x is {x.dtype} with the shape {tuple(x.shape)}; it must be (..., k) of bf16, fp16 or fp32"
        )
    if block is not None and (type(block) is not int or block != SCALE_BLOCK):
        raise ArgumentError(f"block is {block!r}; it must be {SCALE_BLOCK}, or None for one scale in each row")
    if type(power_of_two) is not bool:
        raise ArgumentError(f"power_of_two is {power_of_two!r}; it must be False or True")
    if torch.is_grad_enabled() and x.requires_grad:
        raise gradient_refusal("x")
    *lead, k = x.shape
    rows, results = math.prod(lead), _results(tuple(x.shape), block)

    on_stream = stream is not None and x.is_cuda and not torch.compiler.is_compiling()
    with allocators.of(x).on(streams.handle(stream), x.device.index) if on_stream else nullcontext():
        source = x if len(lead) == 1 else x.reshape(rows, k)
        if k > 1 and source.stride(1) != 1:
            source = source.contiguous()
        if out is None:
            out = x.new_empty_strided(*results["out"][:2], dtype=torch.float8_e4m3fn)
        if out_scale is None:
            out_scale = x.new_empty_strided(*results["out_scale"][:2], dtype=torch.float32)
    written = (
        _as_matrix("out", out, x, torch.float8_e4m3fn, tuple(x.shape), (rows, k)),
        _as_matrix(
            "out_scale", out_scale, x, torch.float32, results["out_scale"][0], (rows, blocks(k) if block else 1)
        ),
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
