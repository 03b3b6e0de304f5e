"""Tensors with something around them that gives away a stray read or write."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from cubinery_aot.verify import formats

#: All bits set is a NaN in every float format that has one, and not the NaN that a GPU computes.
POISON = 0xFF
GUARD = 0xA5
#: An odd multiple of 16, the least alignment that a kernel may count on.
MARGIN = 4096 + 16


class Buffer:
    """`tensor` is a view of `raw`, with a margin at both ends and a gap after each line and each matrix.

    A line is a row, or a column if `transposed`. With `tight`, the gaps are only what alignment demands. The view
    starts as `POISON`; all else holds `surround`.
    """

    def __init__(
        self,
        shape: Sequence[int],
        dtype: str,
        device: torch.device,
        *,
        surround: int,
        transposed: bool = False,
        tight: bool = False,
    ) -> None:
        storage = formats.FORMATS[dtype].storage
        *outer, width = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
        self.dtype, self.surround = dtype, surround
        self.line_bytes = width // 2 if dtype == "e2m1" else width * storage.itemsize
        self.pitch = max(16, math.ceil(self.line_bytes / 16) * 16 + (0 if tight else 16))
        self.lines = outer[-1] if outer else 1
        self.batch_lines = max(1, self.lines + (0 if tight else 2))
        batches = outer[0] if len(outer) == 2 else 1
        size = batches * self.batch_lines * self.pitch
        self.raw = torch.full((MARGIN + size + MARGIN,), surround, dtype=torch.uint8, device=device)
        self._inside = self._window(self.raw, batches)
        if surround != POISON:
            self._inside.fill_(POISON)
        typed = self.raw.view(storage)
        extents = (*outer, self.line_bytes // storage.itemsize)
        strides = (self.batch_lines * self.pitch // storage.itemsize, self.pitch // storage.itemsize, 1)
        view = typed.as_strided(extents, strides[-len(extents) :], MARGIN // storage.itemsize)
        self.tensor = view.mT if transposed else view

    def write(self, values: torch.Tensor) -> torch.Tensor:
        return self.tensor.copy_(formats.encode(values, self.dtype))

    def read(self) -> torch.Tensor:
        return formats.decode(self.tensor, self.dtype)

    def unwritten(self) -> torch.Tensor:
        """Which elements still hold `POISON`."""
        integer = {1: torch.int8, 2: torch.int16, 4: torch.int32}[self.tensor.element_size()]
        poisoned = self.tensor.view(integer) == -1
        return poisoned.repeat_interleave(2, -1) if self.dtype == "e2m1" else poisoned

    def damage(self) -> str | None:
        """Where bytes outside the view have changed."""
        changed = self.raw != self.surround
        self._window(changed, len(self._inside)).fill_(False)
        if not changed.any():
            return None
        offsets = changed.nonzero()[:, 0] - MARGIN
        line = offsets.div(self.pitch, rounding_mode="floor")
        batch = line.div(self.batch_lines, rounding_mode="floor").clamp(0, len(self._inside) - 1)
        places = torch.stack((batch, line - batch * self.batch_lines, offsets - line * self.pitch), 1)
        first = int(offsets[0]) + MARGIN
        return (
            f"{len(offsets)} guard bytes overwritten, at (batch, line, byte) {box(places)}, starting with "
            f"{bytes(self.raw[first : first + 8].tolist()).hex(' ')} at {tuple(places[0].tolist())}; the tensor has "
            f"{self.lines} lines of {self.line_bytes} bytes, {self.pitch} apart"
        )

    def _window(self, flat: torch.Tensor, batches: int) -> torch.Tensor:
        strides = (self.batch_lines * self.pitch, self.pitch, 1)
        return flat.as_strided((batches, self.lines, self.line_bytes), strides, MARGIN)


def box(indices: torch.Tensor) -> str:
    """The least and the greatest of each column."""
    ranges = zip(indices.amin(0).tolist(), indices.amax(0).tolist(), strict=True)
    return "[" + ", ".join(f"{low}..{high}" if low < high else str(low) for low, high in ranges) + "]"
