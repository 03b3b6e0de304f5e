"""A scatter-add with the same bits on every run: `out[key] += Σ scales[t] · x[t]` over the tokens t with that key.

`runs` is int32 `(3, tokens)`: the keys in order, each one's token, and where its run of equal keys ends. The thread
that has 16 bytes of a run's first token adds up the whole run in fp32, so a row of `out` is rounded once.
"""

from __future__ import annotations

from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor

from cubinery._spec.formats import HALF
from cubinery_aot.hopper import formats, ptx
from cubinery_aot.hopper.control import fold, min_, when
from cubinery_aot.interface.arguments import STORED

_THREADS, _IN_FLIGHT = 128, 8


def build(dtype: str) -> tuple[Any, tuple]:
    if dtype not in HALF:
        raise ValueError("dtype is bf16 or fp16")

    @cute.jit
    def launch(x: cute.Tensor, scales: cute.Tensor, runs: cute.Tensor, out: cute.Tensor, stream: Any) -> None:
        addresses = [it.iterator.toint() for it in (x, scales, runs, out)]
        call = cubinery_add_rows(dtype, *addresses, Int32(x.shape[0]), Int32(out.shape[0]), Int32(x.shape[1]))
        grid = [x.shape[0], cute.ceil_div(x.shape[1], 8 * _THREADS), 1]
        call.launch(grid=grid, block=[_THREADS, 1, 1], stream=stream, use_pdl=True)

    tokens, width = cute.sym_int(symbol="tokens"), cute.sym_int(symbol="width", divisibility=8)
    x, out = (
        make_fake_tensor(STORED[dtype], (rows, width), (width, 1), assumed_align=16)
        for rows in (tokens, cute.sym_int(symbol="keys"))
    )
    scales = make_fake_tensor(Float32, (tokens,), (1,), assumed_align=4)
    return launch, (
        x,
        scales,
        make_fake_tensor(Int32, (3, tokens), (tokens, 1), assumed_align=4),
        out,
        make_fake_stream(),
    )


@cute.kernel(preprocess=False)
def cubinery_add_rows(
    dtype: cutlass.Constexpr, x: Int64, scales: Int64, runs: Int64, out: Int64, tokens: Int32, keys: Int32, width: Int32
) -> None:
    place, part = (Int32(it) for it in cute.arch.block_idx()[:2])
    column = (part * _THREADS + Int32(cute.arch.thread_idx()[0])) * 8

    def entry(line: int, at: Int32, exists: Any = True) -> Int32:
        return ptx.load_global(runs + 4 * (Int64(tokens) * line + Int64(at)), 32, exists, -1)

    def address(matrix: Int64, row: Int32) -> Int64:
        return matrix + 2 * (Int64(row) * Int64(width) + Int64(column))

    def load(matrix: Int64, row: Int32, exists: Any) -> list[Int32]:
        operands = [0, 0, 0, 0, address(matrix, row), cutlass.Boolean(exists)]
        return ptx.asm("@$9 ld.global.v4.b32 {$0, $1, $2, $3}, [$8];", [Int32] * 4, operands, tied=4)

    def numbers(words: list[Int32]) -> list[Float32]:
        return [value for word in words for value in formats.unpack(dtype, word)]

    def add(first: Int32, sums: list[Float32]) -> list[Float32]:
        rows = [entry(1, first + i, first + i < end) for i in range(_IN_FLIGHT)]
        present = [(row, (row >= 0) & (row < tokens)) for row in rows]
        loaded = [(ptx.load_global(scales + 4 * Int64(row), 32, it, 0), load(x, row, it)) for row, it in present]
        for scale, words in loaded:
            sums = [ptx.fma(ptx.as_float(scale), *pair) for pair in zip(numbers(words), sums, strict=True)]
        return sums

    ptx.griddepcontrol_wait()
    ptx.griddepcontrol_launch_dependents()
    key, before, end = entry(0, place), entry(0, place - 1, place > 0), min_(entry(2, place), tokens)
    with when((key != before) & (key >= 0) & (key < keys) & (column < width)):
        sums = fold(place, end, numbers(load(out, key, True)), add, step=_IN_FLIGHT)
        ptx.store("global", address(out, key), *(formats.pack(dtype, *sums[i : i + 2]) for i in range(0, 8, 2)))
