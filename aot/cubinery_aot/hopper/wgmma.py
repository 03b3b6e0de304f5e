"""Warpgroup MMA instructions, and the descriptors through which they read a stage."""

from __future__ import annotations

from typing import Any

from cutlass import Float32, Int32

from cubinery._spec.formats import BITS, HALF
from cubinery_aot.hopper import ptx
from cubinery_aot.hopper.geometry import Operand

_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


def mma_k(operand: Operand) -> int:
    return 256 // BITS[operand.dtype]


def _offset(operand: Operand, first: Any, k: int) -> Any:
    """Of the element at row or column `first`, a multiple of 8 that starts a panel if k is not contiguous."""
    layout = operand.layout
    if operand.k_major:
        return first * layout.swizzle_bytes + layout.offset(0, k * layout.bits // 8)
    return first * (layout.bits // 8 * layout.outer) + k * layout.swizzle_bytes


class SmemDescriptor:
    """An operand's descriptors. Their upper word is constant; the lower one counts 16 bytes."""

    def __init__(self, operand: Operand, tile: Int32, first: Any, stage_bytes: int) -> None:
        self.operand = operand
        layout = operand.layout
        self.upper = _SWIZZLE_MODES[layout.swizzle_bytes] << 30 | 8 * layout.swizzle_bytes >> 4
        between_panels = 1 if operand.k_major else layout.panel_bytes >> 4
        # In a cluster, a shared address has the CTA's rank in its top bits.
        self._base = ((tile + _offset(operand, first, 0) & 0x3FFFF) >> 4) + (between_panels << 16)
        self._stage = stage_bytes >> 4

    def at(self, slot: Int32, first: int, k: int) -> Int32:
        return self._base + slot * self._stage + (_offset(self.operand, first, k) >> 4)


def mma(
    acc: list | None, n: int, a_desc: SmemDescriptor | None, a: Any, b_desc: SmemDescriptor, b: Int32, adds: Any = None
) -> list:
    """`acc + A · Bᵀ` for 64 rows, or `A · Bᵀ` if `acc` is None. Without `a_desc`, `a` is four registers of bf16.

    If `adds` is given, it decides at run time whether `acc` is added or only overwritten.
    """
    count = n // 2
    kinds = [(desc or b_desc).operand.dtype.replace("fp", "f") for desc in (a_desc, b_desc)]
    first = count + len(acc or ())
    setup = f".reg .b64 b; mov.b64 b, {{${first}, {b_desc.upper:#x}}};"
    if a_desc:
        setup += f" .reg .b64 a; mov.b64 a, {{${first + 1}, {a_desc.upper:#x}}};"
    operands = [*(acc or ()), b, *([a] if a_desc else a), *[adds] * (adds is not None)]
    options = [int(acc is not None) if adds is None else f"${count + len(operands) - 1}", 1, 1]
    if b_desc.operand.dtype in HALF:
        options += [int(not desc.operand.k_major) for desc in (a_desc, b_desc) if desc]
    flags = ", ".join(map(str, options))
    text = (
        f"{{ {setup} wgmma.mma_async.sync.aligned.m64n{n}k{mma_k(b_desc.operand)}.f32.{kinds[0]}.{kinds[1]} "
        f"{ptx.registers(0, count)}, {'a' if a_desc else ptx.registers(first + 1, 4)}, b, {flags}; }}"
    )
    return ptx.asm(text, [Float32] * count, operands, tied=len(acc or ()))


def fence() -> None:
    ptx.run("wgmma.fence.sync.aligned;")


def commit() -> None:
    ptx.run("wgmma.commit_group.sync.aligned;")


def wait(pending: int) -> None:
    ptx.run(f"wgmma.wait_group.sync.aligned {pending};")


def fence_operands(values: list) -> list:
    """Stops the compiler from moving uses of `values` across this point: it does not know that MMAs are async."""
    return ptx.asm("", [type(value) for value in values], values, tied=len(values))
