"""Moving a thread's share of a 64-row subtile between registers and shared memory.

Of every eight columns, a thread holds four values, as the MMA leaves them: two neighbours in one row, then the same
columns eight rows below.
"""

from __future__ import annotations

from typing import Any

from cutlass import Boolean, Float32, Int32

from cubinery_aot.hopper import formats, ptx
from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import select, when
from cubinery_aot.hopper.geometry import Subtile


def own_row(ctx: Context) -> Int32:
    return ctx.warp * 16 + (ctx.lane >> 2)


def own_col(ctx: Context) -> Int32:
    return (ctx.lane & 3) * 2


def position(index: int) -> tuple[int, int]:
    """The row and column of a thread's value, from `own_row` and `own_col`."""
    return (index & 2) * 4, index // 4 * 8 + (index & 1)


def _place(subtile: Subtile, row: Any, col: Any) -> tuple[Any, Any]:
    """An element's line and byte."""
    line, inner = (row, col) if subtile.cols_contiguous else (col, row)
    return line, inner * subtile.layout.bits >> 3


def _addresses(ctx: Context, subtile: Subtile, tile: Int32) -> list[Int32]:
    """Of each of the thread's values."""
    own = subtile.layout.offset(*_place(subtile, own_row(ctx), own_col(ctx)))
    return [tile + subtile.layout.moved(own, *_place(subtile, *position(i))) for i in range(subtile.width // 2)]


def _matrix_addresses(ctx: Context, subtile: Subtile, tile: Int32) -> list[Int32]:
    """For every 16 columns of 16-bit values, the line of an 8x8 matrix that this lane names in `stmatrix`."""
    row, col = ctx.warp * 16 + (ctx.lane & 8), ctx.lane >> 4 << 3
    row, col = (row + (ctx.lane & 7), col) if subtile.cols_contiguous else (row, col + (ctx.lane & 7))
    own = subtile.layout.offset(*_place(subtile, row, col))
    return [tile + subtile.layout.moved(own, *_place(subtile, 0, first)) for first in range(0, subtile.width, 16)]


def _matrix_form(subtile: Subtile) -> str:
    return f"sync.aligned.m8n8.x4{'' if subtile.cols_contiguous else '.trans'}.shared.b16"


def read(ctx: Context, subtile: Subtile, tile: Int32, present: Any) -> list[Float32]:
    """Zeros unless `present`, which is the same for the whole warp."""

    def load(text: str, count: int, address: Int32) -> list[Int32]:
        text = f"@${2 * count + 1} {text} {ptx.registers(0, count)}, [${2 * count}];"
        return ptx.asm(text, [Int32] * count, [*[0] * count, address, Boolean(present)], tied=count)

    if subtile.dtype != "fp32":
        form = f"ldmatrix.{_matrix_form(subtile)}"
        pairs = [pair for address in _matrix_addresses(ctx, subtile, tile) for pair in load(form, 4, address)]
        return [value for pair in pairs for value in formats.unpack(subtile.dtype, pair)]
    form, count = ("ld.shared.v2.b32", 2) if subtile.cols_contiguous else ("ld.shared.b32", 1)
    return [
        ptx.as_float(bits) for address in _addresses(ctx, subtile, tile)[::count] for bits in load(form, count, address)
    ]


def read_for_pairs(ctx: Context, subtile: Subtile, tile: Int32) -> list[Float32]:
    """From a subtile of half the width: a value for each pair of the thread's own."""
    layout = subtile.layout
    own = layout.offset(*_place(subtile, own_row(ctx), ctx.lane & 3))
    places = ((down, col) for col in range(0, subtile.width, 4) for down in (0, 8))
    found = (ptx.load_shared(tile + layout.moved(own, *_place(subtile, *it)), layout.bits) for it in places)
    return [formats.to_float(subtile.dtype, bits) for bits in found]


def encode(subtile: Subtile, values: list[Float32]) -> list[Int32]:
    """A word for each fp32 value, or for each pair of narrower ones."""
    if subtile.dtype == "fp32":
        return [ptx.as_bits(value) for value in values]
    return [formats.pack(subtile.dtype, *values[i : i + 2]) for i in range(0, len(values), 2)]


def write(ctx: Context, subtile: Subtile, tile: Int32, words: list[Int32]) -> None:
    bits = subtile.layout.bits
    if bits == 32:
        count = 2 if subtile.cols_contiguous else 1
        for i, address in list(enumerate(_addresses(ctx, subtile, tile)))[::count]:
            ptx.store("shared", address, *words[i : i + count])
        return
    if bits == 16:
        for i, address in enumerate(_matrix_addresses(ctx, subtile, tile)):
            ptx.run(
                f"stmatrix.{_matrix_form(subtile)} [$0], {ptx.registers(1, 4)};", address, *words[4 * i : 4 * i + 4]
            )
        return
    addresses = _addresses(ctx, subtile, tile)
    if subtile.cols_contiguous:
        for address, pair in zip(addresses[::2], words, strict=True):
            ptx.store("shared", address, pair, bits=2 * bits)
        return
    singles = [pair >> shift & (1 << bits) - 1 for pair in words for shift in (0, bits)]
    if bits == 4:
        # The other half of the byte is the next row's, four lanes on.
        singles = [single | ptx.shuffle(single, 4, "bfly") << 4 for single in singles]
    with when(bits == 8 or ctx.lane & 4 == 0):
        for address, single in zip(addresses, singles, strict=True):
            ptx.store("shared", address, single, bits=8)


def compact_columns(ctx: Context, values: list[Float32]) -> list[Float32]:
    """Restores the usual order after each two neighbouring columns were merged into one.

    Of every eight merged columns, lane q of a quad has q and 4 + q, and needs 2q and 2q + 1.
    """
    quad = ctx.lane & 3
    odd, upper = quad & 1 == 1, quad >= 2
    source = (ctx.lane & 28) + (quad & 1) * 2 + (quad >> 1)
    result = []
    for first in range(0, len(values), 4):
        for row in range(2):
            low, high = values[first + row], values[first + 2 + row]
            one = ptx.shuffle(select(odd, high, low), source)
            other = ptx.shuffle(select(odd, low, high), source ^ 1)
            result += [select(upper, other, one), select(upper, one, other)]
    return result
