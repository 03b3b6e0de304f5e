"""`pack_codes`: a checkpoint's 4-bit weight, in the order of `cubinery._spec.packing`.

A matrix's first CTAs pack its codes, 16 bytes to a thread, and the others its scales (`scales`).
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple

from cutlass import Int32, Int64, Uint8, cute
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor

from cubinery._spec.code_layouts import AWQ, BYTES, GPTQ, ROWS
from cubinery._spec.packing import CHUNK_K
from cubinery_aot.hopper import ptx
from cubinery_aot.hopper.control import ceil_div, divide, either, min_, select, when
from cubinery_aot.small.pack_codes import scales as pack_scales

#: What a CTA covers.
_ROWS, _CHUNKS = 64, 8
_THREADS = _ROWS * _CHUNKS
#: With fewer CTAs on a multiprocessor, too few loads are in flight to fill the memory bus.
_RESIDENT = 4


class _Parameters(NamedTuple):
    """Strides are in bytes."""

    source: Int64
    source_stride: Int64
    #: Of a row of the source, or of what it has for one k or one word along k.
    line_bytes: Int64
    #: Null without activation order.
    order: Int64
    target: Int64
    target_stride: Int64
    n: Int32
    k: Int32
    layout: Int32
    #: 1 if every chunk is whole, aligned and in order.
    whole_chunks: Int32


def _transposed(words: list[Int32]) -> list[Int32]:
    """From four words of eight consecutive codes. Word q takes byte q of each, and then its low nibbles first."""
    pairs = [ptx.permute_bytes(words[i], words[i + 1], selector) for selector in (0x5140, 0x7362) for i in (0, 2)]
    made = [ptx.permute_bytes(pairs[i], pairs[i + 1], selector) for i in (0, 2) for selector in (0x5410, 0x7632)]
    swaps = [(word ^ ptx.shift_right(word, 4)) & 0x00F000F0 for word in made]
    return [ptx.permute_bytes(word ^ swap ^ swap << 4, 0, 0x3120) for word, swap in zip(made, swaps, strict=True)]


class _Chunk:
    """The 32 codes of a row from `first` on."""

    def __init__(self, p: _Parameters, matrix: Int64, row: Int32, first: Int32) -> None:
        self.p, self.row, self.first = p, row, first
        self.source, self.order = p.source + matrix * p.source_stride, p.order + matrix * Int64(p.k) * 4

    def _place(self, layout: int, k: Int32) -> tuple[Int64, Any]:
        """A code's byte, and its shift there."""
        row = self.row
        line, byte, odd = {
            BYTES: (row, k, 0),
            ROWS: (row, k >> 1, k & 1),
            GPTQ: (k >> 3, 4 * row + (k >> 1 & 3), k & 1),
            AWQ: (k, 4 * (row >> 3) + 2 * (row & 1) + (row >> 2 & 1), row >> 1 & 1),
        }[layout]
        return self.source + Int64(line) * self.p.line_bytes + Int64(byte), 4 * odd

    def _words(self, layout: int, column: Callable[[Int32], Int32]) -> list[Int32]:
        """Code by code. Loads keep their order, so a word's are all on their way before one is used."""
        words = []
        for q in range(4):
            ks = [self.first + 8 * (i % 4) + 2 * q + i // 4 for i in range(8)]
            places = [self._place(layout, it) for it in list(map(column, ks))]
            found = [ptx.load_global(it[0], 8, k < self.p.k, 0) for k, it in zip(ks, places, strict=True)]
            words.append(reduce(or_, ((found[i] >> places[i][1] & 15) << 4 * i for i in range(8))))
        return words

    def at_once(self, layout: int) -> list[Int32]:
        if layout == AWQ:
            return self._words(layout, lambda k: k)
        address, _ = self._place(layout, self.first)
        if layout == GPTQ:
            return _transposed([ptx.load_global(address + i * self.p.line_bytes, 32, True, 0) for i in range(4)])
        text = f"ld.global.v4.b32 {ptx.registers(0, 4)}, [$4];"
        words = ptx.asm(text, [Int32] * 4, [address])
        if layout == BYTES:
            joined = [it | it >> 4 for it in (*words, *ptx.asm(text, [Int32] * 4, [address + 16]))]
            words = [ptx.permute_bytes(joined[i], joined[i + 1], 0x6420) for i in range(0, 8, 2)]
        return _transposed(words)

    def one_by_one(self, layout: int) -> list[Int32]:
        def column(k: Int32) -> Int32:
            k = min_(k, self.p.k - 1)
            return ptx.load_global(self.order + Int64(k) * 4, 32, self.p.order != 0, k)

        return self._words(layout, column)


def _pack(p: _Parameters, layout: int, matrix: Int32, cta: Int32) -> None:
    thread, chunks = Int32(cute.arch.thread_idx()[0]), ceil_div(p.k, CHUNK_K)
    down, across = divide(cta, ceil_div(chunks, _CHUNKS))
    # A warp reads along the source's lines, and writes whole sectors.
    row, chunk = divide(thread, _CHUNKS)
    if layout in (GPTQ, AWQ):
        row, chunk = thread >> 1 & _ROWS - 1, (thread & 1) + 2 * divide(thread, 2 * _ROWS)[0]
    row, chunk = down * _ROWS + row, across * _CHUNKS + chunk
    codes = _Chunk(p, Int64(matrix), row, chunk * CHUNK_K)
    target = p.target + Int64(matrix) * p.target_stride + (Int64(row) * Int64(chunks) + Int64(chunk)) * 16

    def write(read: Callable[[int], list[Int32]]) -> None:
        ptx.store("global", target, *read(layout))

    with when((row < p.n) & (chunk < chunks)):
        either(p.whole_chunks != 0, partial(write, codes.at_once), partial(write, codes.one_by_one))


def build() -> tuple[Any, tuple]:
    @cute.kernel(preprocess=False)
    def kernel(p: _Parameters, scales: pack_scales.Parameters, code_ctas: Int32, ctas: Int32) -> None:
        matrix, cta = divide(cute.arch.block_idx()[0], ctas)
        for layout in (BYTES, ROWS, GPTQ, AWQ):
            with when((p.layout == layout) & (cta < code_ctas)):
                _pack(p, layout, matrix, cta)
        with when(cta >= code_ctas):
            thread = (cta - code_ctas) * _THREADS + Int32(cute.arch.thread_idx()[0])
            pack_scales.pack(scales, Int64(matrix), thread)

    kernel.set_name_prefix("cubinery_pack_codes", remove_cutlass_symbol=True, keep_mangled_name=False)

    def pack_codes(
        stored: cute.Tensor,
        order: cute.Tensor,
        scales: cute.Tensor,
        zeros: cute.Tensor,
        data: cute.Tensor,
        layout: Int32,
        zero_layout: Int32,
        k: Int32,
        group: Int32,
        gap: Int32,
        panels: Int32,
        record_bytes: Int32,
        stream: Any,
    ) -> None:
        source, size, n = stored.iterator.toint(), Int64(stored.shape[1]), Int32(scales.shape[1])
        lines = select(layout == GPTQ, k >> 3, select(layout == AWQ, k, n))
        line_bytes = size // Int64(select(lines > 0, lines, 1))
        columns = select(order.shape[0] > 0, order.iterator.toint(), 0)
        excess = columns | Int64(k & CHUNK_K - 1) | source & 15 | select(layout <= ROWS, line_bytes & 15, 0)
        target = data.iterator.toint(), Int64(data.stride[0])
        p = _Parameters(source, size, line_bytes, columns, *target, n, k, layout, select(excess == 0, 1, 0))
        code_bytes = Int64(n) * Int64(ceil_div(k, CHUNK_K)) * (CHUNK_K // 2)
        rest = pack_scales.parameters(scales, zeros, data, code_bytes, zero_layout, group, gap, panels, record_bytes)
        code_ctas = ceil_div(n, _ROWS) * ceil_div(k, _CHUNKS * CHUNK_K)
        ctas = code_ctas + ceil_div(pack_scales.threads(rest), _THREADS)
        grid = [Int32(data.shape[0]) * ctas, 1, 1]
        kernel(p, rest, code_ctas, ctas).launch(
            grid=grid, block=[_THREADS, 1, 1], min_blocks_per_mp=_RESIDENT, stream=stream
        )

    def values(count: Any) -> Any:
        shape, strides = [cute.sym_int() for _ in range(3)], [cute.sym_int64() for _ in range(3)]
        return make_fake_tensor(Uint8, (count, *shape), (*strides, 1), assumed_align=1)

    matrices = cute.sym_int(symbol="matrices")
    stored = make_fake_tensor(Uint8, (matrices, cute.sym_int64()), (cute.sym_int64(), 1), assumed_align=1)
    order = make_fake_tensor(Int32, (cute.sym_int(), cute.sym_int()), (cute.sym_int64(), 1), assumed_align=4)
    data = make_fake_tensor(Uint8, (matrices, cute.sym_int64()), (cute.sym_int64(divisibility=16), 1), assumed_align=16)
    arrays = stored, order, values(matrices), values(cute.sym_int()), data
    return cute.jit(pack_codes, preprocess=False), (*arrays, *(Int32(0) for _ in range(7)), make_fake_stream())
