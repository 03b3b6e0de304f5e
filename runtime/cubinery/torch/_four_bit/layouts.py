"""The checkpoints' layouts of a 4-bit weight: each is checked, and described in one form. No code is read here."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cubinery._device.arrays import dtype_name
from cubinery._spec import code_layouts
from cubinery._spec.packing import PACKED, Packing
from cubinery.errors import ArgumentError
from cubinery.torch._four_bit.packer import Codes
from cubinery.torch._operands import HALVES

_BYTES = (torch.uint8,)
_E2M1 = (torch.uint8, torch.float4_e2m1fn_x2)
_GPTQ_ZEROS = {"gptq": code_layouts.GPTQ_ZERO_WORDS, "gptq_v2": code_layouts.ZERO_WORDS}


class Source(NamedTuple):
    packing: Packing
    lead: tuple[int, ...]
    codes: Codes
    #: `(..., n, groups)`.
    scales: Tensor
    zeros: Codes | None = None
    #: `(..., k)`: with activation order, the columns sorted by group.
    order: Tensor | None = None
    factor: Tensor | None = None


def _expect(
    name: str, value: Any, dtypes: tuple, form: str, shape: tuple | None = None, beside: Tensor | None = None
) -> None:
    """`form` names the dimensions. `None` in `shape` is any extent; without `shape`, any matrices will do."""
    wanted = f"{' or '.join(str(it).removeprefix('torch.') for it in dtypes)} of shape {form}"
    if not isinstance(value, Tensor):
        raise ArgumentError(f"{name} is of type {type(value).__name__}; it must be a tensor, {wanted}")
    if shape is None:
        fits = value.dim() >= 2
    else:
        fits = value.dim() == len(shape) and all(it in (None, has) for it, has in zip(shape, value.shape, strict=True))
        wanted += f", here ({', '.join('any' if it is None else str(it) for it in shape)})"
    if value.dtype not in dtypes or not fits:
        raise ArgumentError(f"{name} is {value.dtype} of shape {tuple(value.shape)}; it must be {wanted}")
    if beside is not None and value.device != beside.device:
        raise ArgumentError(f"{name} is on {value.device} and the codes are on {beside.device}; use one device")


def _has_values(tensor: Tensor) -> bool:
    return tensor.numel() > 0 and tensor.untyped_storage().device.type != "meta"


def _expect_nibbles(name: str, values: Tensor) -> None:
    if _has_values(values) and (largest := int(values.max())) > 15:
        raise ArgumentError(f"{name} holds {largest}; its values must be from 0 to 15, one in each byte")


def _group(name: str, k: int, groups: int, stated: int | None) -> int:
    """The last group can be short, unless the same scales would also fit even groups of another size."""
    sizes = PACKED["int4"].groups
    if stated is not None and stated not in (*sizes, -1, k):
        raise ArgumentError(f"group_size is {stated!r}; it must be 32, 64, 128, or -1 for all of k")
    if groups == 1 and (stated in (None, -1) or k <= stated):
        return 0
    for size in sizes:
        if groups == -(-k // size) and (size == stated if stated else k % size == 0 or k % groups):
            return size
    counts = ", ".join(str(-(-k // size)) for size in sizes[::-1])
    raise ArgumentError(
        f"{name} has {groups} groups along k = {k}{f', and group_size is {stated}' * bool(stated)}; groups of 32, 64, "
        f"128 or all of k would give {counts} or 1. If the last group is short, pass group_size."
    )


def _order(name: str, groups: Tensor | None, source: Source) -> Tensor | None:
    """From each column's group. `None` if the columns are in order already."""
    if groups is None or not getattr(groups, "numel", lambda: 1)():
        return None
    k, size = source.packing.k, source.packing.group or max(source.packing.k, 1)
    _expect(name, groups, (torch.int32, torch.int64), "(..., k)", (*source.lead, k), source.scales)
    if not _has_values(groups):
        return None
    plain = (torch.arange(k, device=groups.device, dtype=groups.dtype) // size).expand_as(groups)
    if torch.equal(groups, plain):
        return None
    values, order = groups.sort(stable=True)
    if not torch.equal(values, plain):
        last = (k - 1) // size
        raise ArgumentError(f"{name} must name each of the groups 0 to {last} for {size} columns, and does not")
    return order.int()


def _int4(codes: Codes, shape: tuple, name: str, scales: Tensor, zeros: Codes | None, group: int | None) -> Source:
    *lead, n, k = shape
    packing = Packing(
        "int4", n, k, _group(name, k, scales.shape[-1], group), dtype_name(scales.dtype), zeros is not None
    )
    return Source(packing, tuple(lead), codes, scales, zeros)


def of_codes(codes: Tensor, scales: Tensor, zeros: Tensor | None, group: int | None) -> Source:
    _expect("codes", codes, _BYTES, "(..., n, k)")
    _expect("scales", scales, HALVES, "(..., n, k / group)", (*codes.shape[:-1], None), codes)
    if zeros is not None:
        _expect("zeros", zeros, _BYTES, "(..., n, k / group)", scales.shape, codes)
        _expect_nibbles("zeros", zeros)
    _expect_nibbles("codes", codes)
    points = None if zeros is None else Codes(zeros, code_layouts.ZERO_BYTES)
    return _int4(Codes(codes, code_layouts.BYTES), codes.shape, "scales", scales, points, group)


def _by_columns(qweight: Tensor, qzeros: Tensor, scales: Tensor, n: int, layout: int) -> Codes:
    """GPTQ and AWQ store scales and zero points alike, but for the order within a word."""
    lead = qweight.shape[:-2]
    _expect("scales", scales, HALVES, "(..., k / group, n)", (*lead, None, n), qweight)
    _expect("qzeros", qzeros, (torch.int32,), "(..., k / group, n / 8)", (*scales.shape[:-1], -(-n // 8)), qweight)
    return Codes(qzeros.mT, layout)


def of_gptq(
    qweight: Tensor, qzeros: Tensor, scales: Tensor, g_idx: Tensor | None, format: str, group: int | None
) -> Source:
    if format not in _GPTQ_ZEROS:
        raise ArgumentError(f"checkpoint_format is {format!r}; it must be 'gptq' or 'gptq_v2'")
    _expect("qweight", qweight, (torch.int32,), "(..., k / 8, n)")
    *lead, words, n = qweight.shape
    zeros = _by_columns(qweight, qzeros, scales, n, _GPTQ_ZEROS[format])
    source = _int4(Codes(qweight, code_layouts.GPTQ), (*lead, n, 8 * words), "scales", scales.mT, zeros, group)
    return source._replace(order=_order("g_idx", g_idx, source))


def of_awq(qweight: Tensor, qzeros: Tensor, scales: Tensor, group: int | None) -> Source:
    _expect("qweight", qweight, (torch.int32,), "(..., k, n / 8)")
    *lead, k, words = qweight.shape
    zeros = _by_columns(qweight, qzeros, scales, 8 * words, code_layouts.AWQ_ZERO_WORDS)
    return _int4(Codes(qweight, code_layouts.AWQ), (*lead, 8 * words, k), "scales", scales.mT, zeros, group)


def of_compressed_tensors(
    packed: Tensor, scale: Tensor, zero_point: Any, g_idx: Any, shape: Any, global_scale: Any, group: int | None
) -> Source:
    _expect("weight_packed", packed, (torch.int32, torch.uint8), "(..., n, k / 8) or (..., n, k / 2)")
    if packed.dtype == torch.uint8:
        if zero_point is not None or g_idx is not None:
            raise ArgumentError("weight_packed is uint8, so it holds FP4 values, which have no zero points or g_idx")
        if global_scale is None and getattr(scale, "dtype", None) != torch.float8_e4m3fn:
            return of_mxfp4(packed, scale, ("weight_packed", "weight_scale"))
        source = of_nvfp4(packed, scale, global_scale, ("weight_packed", "weight_scale", "weight_global_scale"))
        assert source.factor is not None
        return source._replace(factor=1 / source.factor)
    if global_scale is not None:
        raise ArgumentError("weight_packed is int32, so it holds int4 values, which have no weight_global_scale")
    *lead, n, words = packed.shape
    _expect("weight_scale", scale, HALVES, "(..., n, k / group)", (*lead, n, None), packed)
    is_unknown = shape is None or (isinstance(shape, Tensor) and not _has_values(shape))
    stated = [n, 8 * words] if is_unknown else torch.as_tensor(shape).flatten().tolist()
    if len(stated) < 2 or stated[-2] != n or -(-stated[-1] // 8) != words:
        raise ArgumentError(f"weight_shape is {stated}, but weight_packed holds {n} rows of {words} words of 8 codes")
    zeros = None
    if getattr(zero_point, "dtype", None) == torch.int8:
        # Early releases left them unpacked, and signed.
        _expect("weight_zero_point", zero_point, (torch.int8,), "(..., n, k / group)", scale.shape, packed)
        zeros = Codes((zero_point + 8).view(torch.uint8), code_layouts.ZERO_BYTES)
        _expect_nibbles("weight_zero_point + 8", zeros.values)
    elif zero_point is not None:
        packed_shape = (*lead, -(-n // 8), scale.shape[-1])
        _expect("weight_zero_point", zero_point, (torch.int32,), "(..., n / 8, k / group)", packed_shape, packed)
        zeros = Codes(zero_point, code_layouts.ZERO_WORDS)
    source = _int4(Codes(packed, code_layouts.ROWS), (*lead, n, stated[-1]), "weight_scale", scale, zeros, group)
    return source._replace(order=_order("weight_g_idx", g_idx, source))


def _fp4(format: str, values: Tensor, scales: Tensor, dtype: torch.dtype, names: tuple[str, ...]) -> Source:
    (group,), (*lead, n, pairs) = PACKED[format].groups, values.shape
    shape = (*lead, n, -(-2 * pairs // group))
    _expect(names[1], scales, (dtype, torch.uint8), f"(..., n, k / {group})", shape, values)
    packing = Packing(format, n, 2 * pairs, group, dtype_name(dtype), False)
    return Source(packing, tuple(lead), Codes(values, code_layouts.ROWS), scales)


def of_mxfp4(blocks: Tensor, scales: Tensor, names: tuple[str, ...] = ("blocks", "scales")) -> Source:
    _expect(names[0], blocks, _E2M1, "(..., n, k / 32, 16) or (..., n, k / 2)")
    if blocks.dim() > max(2, getattr(scales, "ndim", 0)) and blocks.shape[-1] == 16:
        blocks = blocks.view(torch.uint8).flatten(-2)
    return _fp4("mxfp4", blocks, scales, torch.float8_e8m0fnu, names)


def of_nvfp4(
    values: Tensor, scales: Tensor, factor: Any, names: tuple[str, ...] = ("values", "scales", "global_scale")
) -> Source:
    _expect(names[0], values, _E2M1, "(..., n, k / 2)")
    source = _fp4("nvfp4", values, scales, torch.float8_e4m3fn, names)
    count = math.prod(source.lead)
    if not isinstance(factor, (int, float)) and not (isinstance(factor, Tensor) and factor.numel() in (1, count)):
        found = f"has the shape {tuple(factor.shape)}" if isinstance(factor, Tensor) else f"is {factor!r}"
        raise ArgumentError(f"{names[2]} {found}; it must be a number, or a tensor with one for each matrix")
    return source._replace(factor=torch.as_tensor(factor).detach().to(values.device, torch.float32).reshape(-1, 1))
