"""The weighted sum of an expert layer: `out[t] = Σ weights[t, j] · outputs[rows[t, j]]`, in fp32 and in the order of j.

A row outside `outputs` adds nothing, whatever its weight. A thread makes 16 bytes of one token's result.
"""

from __future__ import annotations

from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor

from cubinery._spec.formats import BITS
from cubinery_aot.hopper import formats, ptx
from cubinery_aot.hopper.control import fold, select, when

_THREADS, _COLUMNS, _ROWS_IN_FLIGHT = 128, 8, 4
_ELEMENTS = {"bf16": cutlass.BFloat16, "fp16": cutlass.Float16, "fp32": Float32}


def build(dtype: str, weights_dtype: str) -> tuple[Any, tuple]:
    if dtype not in ("bf16", "fp16") or weights_dtype not in _ELEMENTS:
        raise ValueError(f"dtype is bf16 or fp16, and weights_dtype one of {', '.join(_ELEMENTS)}")
    tokens, choices, count = (cute.sym_int(symbol=it) for it in ("tokens", "choices", "count"))
    width = cute.sym_int(symbol="width", divisibility=_COLUMNS)

    def by_slot(element: Any) -> cute.Tensor:
        return make_fake_tensor(element, (tokens, choices), (cute.sym_int64(), 1), assumed_align=element.width // 8)

    def matrix(lines: Any) -> cute.Tensor:
        strides = cute.sym_int64(divisibility=_COLUMNS), 1
        return make_fake_tensor(_ELEMENTS[dtype], (lines, width), strides, assumed_align=16)

    name = f"cubinery_combine_{dtype}_{weights_dtype}"

    @cute.jit
    def launch(outputs: cute.Tensor, rows: cute.Tensor, weights: cute.Tensor, out: cute.Tensor, stream: Any) -> None:
        lines = [
            (it.iterator.toint(), Int64(it.stride[0]) * (it.element_type.width // 8))
            for it in (outputs, rows, weights, out)
        ]
        sizes = Int32(outputs.shape[0]), Int32(rows.shape[1]), Int32(out.shape[1])
        grid = [out.shape[0], cute.ceil_div(out.shape[1], _THREADS * _COLUMNS), 1]
        _add_up.set_name_prefix(name, remove_cutlass_symbol=True, keep_mangled_name=False)
        call = _add_up(dtype, weights_dtype, *lines, *sizes)
        call.launch(grid=grid, block=[_THREADS, 1, 1], stream=stream, use_pdl=True)

    return launch, (
        matrix(count),
        by_slot(Int32),
        by_slot(_ELEMENTS[weights_dtype]),
        matrix(tokens),
        make_fake_stream(),
    )


@cute.kernel(preprocess=False)
def _add_up(
    dtype: cutlass.Constexpr,
    weights_dtype: cutlass.Constexpr,
    outputs: tuple,
    rows: tuple,
    weights: tuple,
    out: tuple,
    count: Int32,
    choices: Int32,
    width: Int32,
) -> None:
    """Each matrix is its address and the bytes from one line to the next."""
    token, part = (Int32(it) for it in cute.arch.block_idx()[:2])
    column = (part * _THREADS + Int32(cute.arch.thread_idx()[0])) * _COLUMNS

    def at(matrix: tuple, line: Int32, element: Int32, bits: int) -> Int64:
        return matrix[0] + Int64(line) * matrix[1] + Int64(element) * (bits // 8)

    def add(first: Int32, sums: list[Float32]) -> list[Float32]:
        slots, bits = [first + i for i in range(_ROWS_IN_FLIGHT)], BITS[weights_dtype]
        found = [ptx.load_global(at(rows, token, it, 32), 32, it < choices, -1) for it in slots]
        factors = [ptx.load_global(at(weights, token, it, bits), bits, it < choices, 0) for it in slots]
        present = [(it >= 0) & (it < count) for it in found]
        text, zeros = "@$9 ld.global.v4.b32 {$0, $1, $2, $3}, [$8];", [Int32(0)] * 4
        loaded = [
            ptx.asm(text, [Int32] * 4, [*zeros, at(outputs, row, column, 16), exists], tied=4)
            for row, exists in zip(found, present, strict=True)
        ]
        for words, factor, exists in zip(loaded, factors, present, strict=True):
            weight = formats.to_float(weights_dtype, select(exists, factor, 0))
            values = [value for word in words for value in formats.unpack(dtype, word)]
            sums = [ptx.fma(weight, value, total) for value, total in zip(values, sums, strict=True)]
        return sums

    ptx.griddepcontrol_wait()
    ptx.griddepcontrol_launch_dependents()
    with when(column < width):
        sums = fold(0, choices, [Float32(0)] * _COLUMNS, add, step=_ROWS_IN_FLIGHT)
        pairs = (formats.pack(dtype, *sums[i : i + 2]) for i in range(0, _COLUMNS, 2))
        ptx.store("global", at(out, token, column, 16), *pairs)
