"""Warpgroup MMA instructions, and the descriptors through which they read a stage."""

from __future__ import annotations

from typing import Any

from cutlass import Float32, Int32

from cubinery._spec.variant import BITS, HALF
from cubinery_aot.hopper import ptx
from cubinery_aot.hopper.geometry import Operand

_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


def mma_depth(operand: Operand) -> int:
    return 256 // BITS[operand.dtype]


def _offset(operand: Operand, first: Any, k: int) -> Any:
    """Of the element at row or column `first`, a multiple of 8 that starts a panel if k is not contiguous."""
    panels = operand.panels
    if operand.k_major:
        return first * panels.span + panels.offset(0, k * panels.bits // 8)
    return first * (panels.bits // 8 * panels.outer) + k * panels.span


class Reader:
    """An operand's descriptors. Their upper word is constant; the lower one counts 16 bytes."""

    def __init__(self, operand: Operand, tile: Int32, first: Any, stage_bytes: int) -> None:
        self.operand = operand
        panels = operand.panels
        self.upper = _SWIZZLE_MODES[panels.span] << 30 | 8 * panels.span >> 4
        between_panels = 1 if operand.k_major else panels.panel_bytes >> 4
        # In a cluster, a shared address has the block's rank in its top bits.
        self._base = ((tile + _offset(operand, first, 0) & 0x3FFFF) >> 4) + (between_panels << 16)
        self._stage = stage_bytes >> 4

    def at(self, slot: Int32, first: int, k: int) -> Int32:
        return self._base + slot * self._stage + (_offset(self.operand, first, k) >> 4)


def mma(acc: list | None, cols: int, left: Reader | None, a: Any, right: Reader, b: Int32) -> list:
    """`acc + A · Bᵀ` for 64 rows, or `A · Bᵀ` if `acc` is None. Without `left`, `a` is four registers of bf16 pairs."""
    count = cols // 2
    kinds = [(reader or right).operand.dtype.replace("fp", "f") for reader in (left, right)]
    first = count + len(acc or ())
    setup = f".reg .b64 b; mov.b64 b, {{${first}, {right.upper:#x}}};"
    if left:
        setup += f" .reg .b64 a; mov.b64 a, {{${first + 1}, {left.upper:#x}}};"
    options = [int(acc is not None), 1, 1]
    if right.operand.dtype in HALF:
        options += [int(not reader.operand.k_major) for reader in (left, right) if reader]
    text = (
        f"{{ {setup} wgmma.mma_async.sync.aligned.m64n{cols}k{mma_depth(right.operand)}.f32.{kinds[0]}.{kinds[1]} "
        f"{ptx.registers(0, count)}, {'a' if left else ptx.registers(first + 1, 4)}, b, {str(options)[1:-1]}; }}"
    )
    return ptx.asm(text, [Float32] * count, [*(acc or ()), b, *([a] if left else a)], tied=len(acc or ()))


def begin() -> None:
    ptx.run("wgmma.fence.sync.aligned;")


def commit() -> None:
    ptx.run("wgmma.commit_group.sync.aligned;")


def wait(pending: int) -> None:
    ptx.run(f"wgmma.wait_group.sync.aligned {pending};")


def pinned(values: list) -> list:
    """The compiler takes an MMA for finished when it is issued. This keeps uses of `values` on their side of a wait."""
    return ptx.asm("", [type(value) for value in values], values, tied=len(values))
