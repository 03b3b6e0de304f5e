"""Block-scaled formats: the layout of their scales, and a reference quantiser."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F

from cubinery.errors import ArgumentError


class _Format(NamedTuple):
    packed: bool
    largest: float
    scale_dtype: torch.dtype
    block: int


_FORMATS = {
    "mxfp8": _Format(False, 448.0, torch.float8_e8m0fnu, 32),
    "mxfp4": _Format(True, 6.0, torch.float8_e8m0fnu, 32),
    "nvfp4": _Format(True, 6.0, torch.float8_e4m3fn, 16),
}


def pack_scales(scales: torch.Tensor) -> torch.Tensor:
    """Lay block scales out as `gemm_amax` takes them, which is Blackwell's layout.

    Args:
        scales: Plain e8m0 or e4m3 scales `(l, rows, blocks)`, as `quantize` gives them. `(rows, blocks)` has l = 1.

    Returns:
        Contiguous `(l, ceil(rows / 128), ceil(blocks / 4), 32, 4, 4)` of the same type, padded with zeros. The scale of
        row r and block s is at `[l, r // 128, s // 4, r % 32, r % 128 // 32, s % 4]`.
    """
    if scales.dim() not in (2, 3) or scales.element_size() != 1:
        raise ArgumentError(
            f"scales is {scales.dtype} of shape {tuple(scales.shape)}; "
            "pass e8m0 or e4m3 scales of shape (rows, blocks) or (l, rows, blocks)"
        )
    plain = (scales if scales.dim() == 3 else scales[None]).view(torch.uint8)
    l, rows, blocks = plain.shape
    rm, rk = -(-rows // 128), -(-blocks // 4)
    padded = plain.new_zeros(l, rm * 128, rk * 4)
    padded[:, :rows, :blocks] = plain
    return padded.view(l, rm, 4, 32, rk, 4).transpose(2, 4).contiguous().view(scales.dtype)


def quantize(x: torch.Tensor, format: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantise the last dimension for `gemm_amax`. It is a reference: exact, and not fast.

    An MX scale is the least power of two that fits the block. An NVFP4 scale is the nearest e4m3 value, with no second
    scale for the tensor. Values round to nearest even and saturate. A block with a NaN or an infinity gets a NaN scale.

    Args:
        x: Floating-point `(..., k)`, on any device. For 4 bits, k is even.
        format: "mxfp8", "mxfp4" or "nvfp4".

    Returns:
        `(values, scales)`: e4m3, or e2m1 packed two to a uint8, low nibble first; and a plain scale for each block of
        32, or of 16 for NVFP4, which `pack_scales` takes.
    """
    spec = _format(format)
    if x.dim() == 0 or not x.is_floating_point():
        raise ArgumentError(f"x is {x.dtype} of shape {tuple(x.shape)}; pass a floating-point vector or matrix")
    k = x.shape[-1]
    if spec.packed and k % 2:
        raise ArgumentError(f"x's last dimension is {k}, but {format} packs two values to a byte; pad it to be even")
    blocks = F.pad(x.detach().float(), (0, -k % spec.block)).unflatten(-1, (-(-k // spec.block), spec.block))
    ideal = blocks.abs().amax(-1) / spec.largest
    if spec.scale_dtype == torch.float8_e4m3fn:
        codes = ideal.clamp(2.0**-9, 448.0).to(spec.scale_dtype).view(torch.uint8)
    else:
        mantissa, exponent = torch.frexp(ideal)
        codes = (exponent - (mantissa == 0.5).int() + 127).clamp(1, 254).to(torch.uint8)
    scales = codes.masked_fill(~ideal.isfinite(), 0xFF).view(spec.scale_dtype)
    scaled = (blocks / scales.float()[..., None]).flatten(-2)[..., :k].nan_to_num().clamp(-spec.largest, spec.largest)
    return _pack_e2m1(scaled) if spec.packed else scaled.to(torch.float8_e4m3fn).contiguous(), scales


def dequantize(values: torch.Tensor, scales: torch.Tensor, format: str) -> torch.Tensor:
    """The inverse of `quantize`: the fp32 numbers that `values` and their plain `scales` stand for in a `format`."""
    spec = _format(format)
    value_dtypes = (torch.uint8, torch.float4_e2m1fn_x2) if spec.packed else (torch.float8_e4m3fn, torch.float8_e5m2)
    if values.dim() == 0 or values.dtype not in value_dtypes:
        raise ArgumentError(
            f"values is {values.dtype} of shape {tuple(values.shape)}; "
            f"{format} has vectors or matrices of {value_dtypes[0]} or {value_dtypes[1]}"
        )
    numbers = _unpack_e2m1(values.view(torch.uint8)) if spec.packed else values.float()
    k = numbers.shape[-1]
    shape = (*numbers.shape[:-1], -(-k // spec.block))
    if scales.shape != shape or scales.dtype not in (spec.scale_dtype, torch.uint8, torch.int8):
        raise ArgumentError(
            f"scales is {scales.dtype} of shape {tuple(scales.shape)}; "
            f"these {format} values need {spec.scale_dtype} of shape {shape}, not packed"
        )
    return numbers * scales.view(spec.scale_dtype).float().repeat_interleave(spec.block, -1)[..., :k]


def _format(name: str) -> _Format:
    if name not in _FORMATS:
        raise ArgumentError(f"format is {name!r}; choose one of {', '.join(_FORMATS)}")
    return _FORMATS[name]


def _pack_e2m1(x: torch.Tensor) -> torch.Tensor:
    # The codes count 0 to 2 in halves, on to 4 in ones, then 6. `round` breaks ties towards the even code.
    size = x.abs()
    code = torch.where(size < 2, (size * 2).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4))
    code = code.clamp(max=7).to(torch.uint8) + 8 * x.signbit().to(torch.uint8)
    return code[..., 0::2] + 16 * code[..., 1::2]


def _unpack_e2m1(packed: torch.Tensor) -> torch.Tensor:
    code = torch.stack((packed & 15, packed >> 4), -1).flatten(-2)
    index = (code & 7).float()
    size = torch.where(index < 4, index / 2, torch.where(index < 6, index - 2, index * 2 - 8))
    return torch.where(code < 8, size, -size)
