"""Shared memory: how it is divided, and how a tile lies in it."""

from __future__ import annotations

from dataclasses import dataclass
from math import gcd
from typing import Any


class SmemAllocator:
    """Hands out offsets into a CTA's dynamic shared memory, at build time."""

    def __init__(self) -> None:
        self.used = 0

    def allocate(self, size: int, align: int = 16) -> int:
        offset = -(-self.used // align) * align
        self.used = offset + size
        return offset


@dataclass(frozen=True)
class SmemLayout:
    """`outer` lines of `inner` contiguous elements, cut into panels of `outer` lines by `swizzle_bytes`.

    A panel is a column of swizzle atoms, and what one TMA box fills. Within it the 16-byte chunks of a line are
    swizzled as TMA and WGMMA expect. The tile must start at a multiple of 1024 bytes.
    """

    inner: int
    outer: int
    bits: int
    #: The inner dimension is filled from this many tensors, and no panel may straddle two.
    inner_parts: int = 1

    @property
    def line_bytes(self) -> int:
        return self.inner * self.bits // 8

    @property
    def swizzle_bytes(self) -> int:
        return gcd(self.line_bytes // self.inner_parts, 128)

    @property
    def panels(self) -> int:
        return self.line_bytes // self.swizzle_bytes

    @property
    def panel_bytes(self) -> int:
        return self.outer * self.swizzle_bytes

    @property
    def bytes(self) -> int:
        return self.outer * self.line_bytes

    @property
    def footprint(self) -> int:
        return -(-self.bytes // 1024) * 1024

    def offset(self, line: Any, byte: Any) -> Any:
        """Where a byte of a line is. Takes Python's integers or the DSL's."""
        flat = line * self.swizzle_bytes + (byte & self.swizzle_bytes - 1)
        panel = byte >> self.swizzle_bytes.bit_length() - 1
        return panel * self.panel_bytes + (flat ^ (flat >> 3 & self.swizzle_bytes - 16))

    def moved(self, offset: Any, line: int, byte: int) -> Any:
        """A thread's `offset`, moved by a constant whose line and byte share no set bit with the thread's own.

        The swizzle is linear, so all but three bits of the move become an instruction's immediate offset.
        """
        move = self.offset(line, byte)
        return (offset ^ move & 0x70) + (move & ~0x70)
