"""`quantize_fp8`: e4m3 values, with an fp32 scale for every 128 of a row or for the whole row.

A thread reads chunks of eight values. It needs no alignment, but reads and writes a chunk at once where it has it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor

from cubinery._spec.block_scales import SCALE_BLOCK
from cubinery._spec.formats import BITS
from cubinery_aot.hopper import formats, ptx
from cubinery_aot.hopper.control import ceil_div, clamp, divide, either, fold, repeat, select, when
from cubinery_aot.hopper.quantize import BlockScale, largest_magnitude
from cubinery_aot.interface.arguments import STORED

_THREADS, _CHUNK = 256, 8
#: Eight lanes share a block, with two chunks each.
_BLOCK_LANES = 8
#: Chunks that a thread has in flight, where the scale is a whole row's.
_ROW_CHUNKS = 4


class _Rows(NamedTuple):
    """Strides are in bytes."""

    address: Int64
    stride: Int64

    def at(self, row: Int32, byte: Int64) -> Int64:
        return self.address + Int64(row) * self.stride + byte


class _Parameters(NamedTuple):
    x: _Rows
    out: _Rows
    scales: _Rows
    block_stride: Int64
    rows: Int32
    k: Int32
    power_of_two: Int32
    #: 1 if every chunk is whole and aligned.
    whole_chunks: Int32


class _Chunks:
    """The loads and stores of one row. Values beyond its end read as 0."""

    def __init__(self, p: _Parameters, dtype: str, row: Int32, whole: bool) -> None:
        self.p, self.dtype, self.row, self.whole = p, dtype, row, whole

    def _exists(self, col: Int32) -> Boolean:
        return (self.row < self.p.rows) & (col < self.p.k)

    def load(self, col: Int32) -> list[Float32]:
        bits = BITS[self.dtype]
        address = self.p.x.at(self.row, Int64(col) * (bits // 8))
        if not self.whole:
            found = (ptx.load_global(address + i * bits // 8, bits, self._exists(col + i), 0) for i in range(_CHUNK))
            return [formats.to_float(self.dtype, it) for it in found]
        text = f"@$9 ld.global.v4.b32 {ptx.registers(0, 4)}, [$8];"
        loads = ([0, 0, 0, 0, address + byte, self._exists(col)] for byte in range(0, bits, 16))
        words = [word for operands in loads for word in ptx.asm(text, [Int32] * 4, operands, tied=4)]
        if bits == 32:
            return list(map(ptx.as_float, words))
        return [value for word in words for value in formats.unpack(self.dtype, word)]

    def store(self, col: Int32, values: list[Float32], scale: BlockScale) -> None:
        address = self.p.out.at(self.row, Int64(col))
        pairs = [formats.pack("e4m3", *map(scale.divide, values[i : i + 2])) for i in range(0, _CHUNK, 2)]
        if self.whole:
            with when(self._exists(col)):
                ptx.store("global", address, *(ptx.permute_bytes(pairs[i], pairs[i + 1], 0x5410) for i in (0, 2)))
            return
        for i in range(_CHUNK):
            with when(self._exists(col + i)):
                ptx.store("global", address + i, pairs[i // 2] >> i % 2 * 8, bits=8)


def _across_lanes(largest: Float32, lanes: int) -> Float32:
    for step in range(lanes.bit_length() - 1):
        largest = largest_magnitude([largest, ptx.shuffle(largest, 1 << step, "bfly")])
    return largest


def _by_blocks(p: _Parameters, dtype: str, whole: bool) -> None:
    """A CTA takes eight rows, one for each warp, by four blocks. So it writes whole sectors of scales in m."""
    thread, across = Int32(cute.arch.thread_idx()[0]), ceil_div(p.k, 4 * SCALE_BLOCK)
    down, along = divide(cute.arch.block_idx()[0], across)
    row, block = 8 * down + (thread >> 5), 4 * along + (thread >> 3 & 3)
    chunks = _Chunks(p, dtype, row, whole)
    cols = [block * SCALE_BLOCK + (thread & 7) * _CHUNK + i for i in range(0, SCALE_BLOCK, _BLOCK_LANES * _CHUNK)]
    values = [chunks.load(col) for col in cols]
    largest = _across_lanes(largest_magnitude(value for it in values for value in it), _BLOCK_LANES)
    scale = BlockScale(largest, p.power_of_two != 0)
    for col, chunk in zip(cols, values, strict=True):
        chunks.store(col, chunk, scale)
    with when((thread & 7 == 0) & (row < p.rows) & (cols[0] < p.k)):
        ptx.store("global", p.scales.at(row, Int64(block) * p.block_stride), scale.scale)


def _by_rows(p: _Parameters, dtype: str, whole: bool) -> None:
    """A CTA takes one row. What its registers do not hold of that, it reads a second time."""
    thread, threads, row = (Int32(it()[0]) for it in (cute.arch.thread_idx, cute.arch.block_dim, cute.arch.block_idx))
    chunks, step = _Chunks(p, dtype, row, whole), threads * _CHUNK
    cols = [thread * _CHUNK + i * step for i in range(_ROW_CHUNKS)]
    held, passes = [chunks.load(col) for col in cols], divide(p.k + step - 1, step)[0]

    def widen(index: Int32, largest: list[Float32]) -> list[Float32]:
        return [largest_magnitude([*largest, *chunks.load(cols[0] + index * step)])]

    (largest,) = fold(_ROW_CHUNKS, passes, [largest_magnitude(value for it in held for value in it)], widen)
    smem = Int32(cute.arch.get_dyn_smem(cutlass.Uint8, alignment=16).toint())
    ptx.store("shared", smem + 4 * (thread >> 5), _across_lanes(largest, 32))
    cute.arch.sync_threads()
    of_warp = ptx.load_shared(smem + 4 * clamp(thread & 31, 0, (threads >> 5) - 1), kind=Float32)
    scale = BlockScale(_across_lanes(of_warp, 32), p.power_of_two != 0)
    for col, chunk in zip(cols, held, strict=True):
        chunks.store(col, chunk, scale)
    repeat(_ROW_CHUNKS, passes, lambda index: chunks.store(col := cols[0] + index * step, chunks.load(col), scale))
    with when(thread == 0):
        ptx.store("global", p.scales.at(row, Int64(0)), scale.scale)


def build(dtype: str, block: int | None) -> tuple[Any, tuple]:
    """`block` is 128, or `None` for one scale in each row."""
    if dtype not in ("bf16", "fp16", "fp32") or block not in (SCALE_BLOCK, None):
        raise ValueError(f"dtype is bf16, fp16 or fp32 and block is 128 or null, not {dtype!r} and {block!r}")
    body = _by_blocks if block else _by_rows

    @cute.kernel(preprocess=False)
    def kernel(p: _Parameters) -> None:
        ptx.griddepcontrol_wait()
        ptx.griddepcontrol_launch_dependents()
        either(p.whole_chunks != 0, lambda: body(p, dtype, True), lambda: body(p, dtype, False))

    name = f"cubinery_quantize_fp8_{dtype}_{block or 'row'}"
    kernel.set_name_prefix(name, remove_cutlass_symbol=True, keep_mangled_name=False)

    def quantize_fp8(x: cute.Tensor, out: cute.Tensor, scale: cute.Tensor, power_of_two: Int32, stream: Any) -> None:
        source, target, scales = (
            _Rows(it.iterator.toint(), Int64(it.stride[0]) * (it.element_type.width // 8)) for it in (x, out, scale)
        )
        rows, k = map(Int32, x.shape)
        excess = (source.address | source.stride) & 15 | (target.address | target.stride | Int64(k)) & 7
        p = _Parameters(
            source, target, scales, Int64(scale.stride[1]) * 4, rows, k, power_of_two, select(excess == 0, 1, 0)
        )
        if block:
            ctas, threads = ceil_div(rows, 8) * ceil_div(k, 4 * SCALE_BLOCK), _THREADS
        else:
            ctas, threads = rows, clamp(32 * ceil_div(k, 32 * _ROW_CHUNKS * _CHUNK), 128, 512)
        kernel(p).launch(grid=[ctas, 1, 1], block=[threads, 1, 1], smem=128, stream=stream, use_pdl=True)

    rows, k, blocks = (cute.sym_int(symbol=it) for it in ("rows", "k", "blocks"))
    x, out = (
        make_fake_tensor(STORED[it], (rows, k), (cute.sym_int64(), 1), assumed_align=BITS[it] // 8)
        for it in (dtype, "e4m3")
    )
    scale = make_fake_tensor(
        Float32, (rows, blocks if block else 1), (cute.sym_int64(), cute.sym_int64()), assumed_align=4
    )
    return cute.jit(quantize_fp8, preprocess=False), (x, out, scale, Int32(0), make_fake_stream())
