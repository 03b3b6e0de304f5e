"""The order of `cubinery._spec.packing` in torch, on any device. Bytes are `(matrices, packing.nbytes)`."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cubinery._spec import code_layouts
from cubinery._spec.packing import CHUNK_K, FACTOR_BYTES, PACKED, PANEL_K, RECORD_ROWS, Packing

#: So many codes at a time are spread out to a byte each.
_SLAB = 2**24


class Codes(NamedTuple):
    values: Tensor
    #: One of `code_layouts`, for codes or for zero points.
    layout: int


def joined(nibbles: Tensor) -> Tensor:
    """Two to a byte along the last dimension, the first in the low half."""
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def split(data: Tensor) -> Tensor:
    return torch.stack((data & 15, data >> 4), -1).flatten(-2)


def unshuffled(nibbles: Tensor) -> Tensor:
    """From AWQ's order within a word, along the last dimension."""
    return nibbles.unflatten(-1, (nibbles.shape[-1] // 8, 2, 4)).mT.flatten(-3)


def code_rows(data: Tensor, packing: Packing) -> Tensor:
    """A view, `(matrices, n, row_bytes)`."""
    return data[:, : packing.n * packing.row_bytes].unflatten(1, (packing.n, packing.row_bytes))


def pack_codes(codes: Tensor) -> Tensor:
    """From `(..., k)` to a row's bytes."""
    chunks = -(-codes.shape[-1] // CHUNK_K)
    padded = F.pad(codes, (0, -codes.shape[-1] % CHUNK_K))
    return joined(padded.unflatten(-1, (chunks, 4, 4, 2)).movedim(-3, -1).flatten(-4))


def unpack_codes(rows: Tensor, k: int) -> Tensor:
    chunks = 2 * rows.shape[-1] // CHUNK_K
    return split(rows).unflatten(-1, (chunks, 4, 2, 4)).movedim(-1, -3).flatten(-4)[..., :k]


def kernel_numbers(packing: Packing) -> tuple[int, ...]:
    """What the packing kernel needs to know of the order."""
    gap = packing.scales_offset - packing.n * packing.row_bytes
    return packing.k, packing.group, gap, packing.panels, packing.record_bytes


def write(data: Tensor, packing: Packing, codes: Codes, order: Tensor, scales: Tensor, zeros: Codes) -> None:
    """What the packing kernel does, with its arguments.

    `codes` has each matrix's bytes, and `order` its columns or no rows. `scales` and `zeros` have the bytes of each
    value in a last dimension of their own, and `zeros` can have no rows.
    """
    _write_codes(codes.values, order, code_rows(data, packing), codes.layout, packing.k)
    bits = scales.view(torch.int16 if scales.shape[-1] == 2 else torch.uint8)[..., 0]
    _write_scales(data, packing, bits, _zero_points(*zeros)[:, : packing.n] if packing.zeros else None)


def _zero_points(stored: Tensor, layout: int) -> Tensor:
    if layout == code_layouts.ZERO_BYTES:
        return stored[..., 0]
    if layout == code_layouts.GPTQ_ZERO_WORDS:
        stored = (stored.view(torch.int32)[..., 0] + code_layouts.GPTQ_OFFSET)[..., None].view(torch.uint8)
    nibbles = unshuffled(split(stored)) if layout == code_layouts.AWQ_ZERO_WORDS else split(stored)
    return nibbles.mT.flatten(1, 2)


def _write_codes(stored: Tensor, order: Tensor, rows: Tensor, layout: int, k: int) -> None:
    n, step = rows.shape[1], max(1, _SLAB // max(8 * k, 1)) * 8
    for matrix in range(len(rows) if rows.numel() and not rows.is_meta else 0):
        for first in range(0, n, step):
            if layout == code_layouts.GPTQ:
                codes = split(stored[matrix].view(-1, n, 4)[:, first : first + step].transpose(0, 1).flatten(1))
            elif layout == code_layouts.AWQ:
                codes = unshuffled(split(stored[matrix].view(k, -1)[:, first // 2 : (first + step) // 2])).T
            else:
                codes = stored[matrix].view(n, -1)[first : first + step]
                codes = split(codes)[:, :k] if layout == code_layouts.ROWS else codes
            rows[matrix, first : first + step] = pack_codes(codes[:, order[matrix]] if len(order) else codes)


def factors(data: Tensor, packing: Packing) -> Tensor:
    """A view, `(matrices, 1)` in fp32."""
    return data[:, packing.scales_offset - FACTOR_BYTES :][:, :4].view(torch.float32)


def _records(data: Tensor, packing: Packing) -> tuple[Tensor, Tensor, int]:
    """Views of each record's scales and zero points, and the number of groups in a panel."""
    panels = data[:, packing.scales_offset :][:, : packing.panels * packing.panel_bytes]
    records = panels.unflatten(1, (packing.panels, packing.records, packing.record_bytes))
    groups = PANEL_K // (packing.group or PANEL_K)
    size = RECORD_ROWS * groups * PACKED[packing.format].scale_bytes
    return records[..., :size], records[..., size:], groups


def _write_scales(data: Tensor, packing: Packing, scales: Tensor, zeros: Tensor | None) -> None:
    """Both are integers `(matrices, n, groups)`, of the stored width. All that follows the codes is written."""
    data[:, packing.n * packing.row_bytes :].zero_()
    scale_bytes, zero_bytes, groups = _records(data, packing)

    def by_record(values: Tensor) -> Tensor:
        padding = (0, packing.panels * groups - values.shape[2], 0, packing.records * RECORD_ROWS - packing.n)
        values = F.pad(values, padding) if any(padding) else values
        return values.unflatten(2, (packing.panels, groups)).unflatten(1, (packing.records, RECORD_ROWS)).movedim(3, 1)

    scale_bytes.view(scales.dtype).unflatten(3, (RECORD_ROWS, groups)).copy_(by_record(scales))
    if zeros is not None:
        zero_bytes.copy_(joined(by_record(zeros).flatten(3)))


def read_scales(data: Tensor, packing: Packing, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The inverse of `_write_scales`, with the groups that pad the last panel."""
    scale_bytes, zero_bytes, groups = _records(data, packing)

    def by_row(values: Tensor) -> Tensor:
        return values.unflatten(3, (RECORD_ROWS, groups)).movedim(1, 3).flatten(3).flatten(1, 2)[:, : packing.n]

    return by_row(scale_bytes.view(dtype)), by_row(split(zero_bytes)) if packing.zeros else None
