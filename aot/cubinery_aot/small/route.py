"""Sorts the slots of an expert layer by expert, stably and in one launch. A slot is one of a token's choices.

It is a counting sort. Each warp places one run of slots. Every CTA counts all the slots itself, which takes less time
than a second launch, so no CTA waits for another. A slot whose id is outside the range counts as of one more expert.
"""

from __future__ import annotations

from typing import Any

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor

from cubinery_aot.hopper import ptx
from cubinery_aot.hopper.control import ceil_div, clamp, divide, max_, min_, repeat, select, when

#: A thread adds up one expert's counts, so there are fewer experts than this.
THREADS = 1024
_WARPS, _MOST_CTAS, _LOADS_IN_FLIGHT = THREADS // 32, 128, 4
#: The table has each expert's count in the slots before this CTA's, in each warp's run, and in the slots after.
_LINES = _WARPS + 2
_SMEM_WORDS = _LINES * THREADS + _WARPS


def build() -> tuple[Any, tuple]:
    slots = cute.sym_int(symbol="slots")

    def vector(dtype: Any, extent: Any) -> cute.Tensor:
        return make_fake_tensor(dtype, (extent,), (1,), assumed_align=dtype.width // 8)

    results = vector(Int32, cute.sym_int(symbol="bounds")), vector(Int32, slots), vector(Int32, slots)
    return _launch, (vector(Int64, slots), *results, Int32(1), make_fake_stream())


@cute.jit
def _launch(
    ids: cute.Tensor, offsets: cute.Tensor, tokens: cute.Tensor, rows: cute.Tensor, choices: Int32, stream: Any
) -> None:
    """Writes the groups' `offsets`, each row's token, and each slot's row (the number of slots if absent)."""
    slots = Int32(ids.shape[0])
    addresses = [it.iterator.toint() for it in (ids, offsets, tokens, rows)]
    _sort.set_name_prefix("cubinery_route", remove_cutlass_symbol=True, keep_mangled_name=False)
    call = _sort(*addresses, slots, Int32(offsets.shape[0]) - 1, choices)
    ctas = cutlass.min(slots // THREADS + 1, _MOST_CTAS)
    call.launch(grid=[ctas, 1, 1], block=[THREADS, 1, 1], smem=4 * _SMEM_WORDS, stream=stream, use_pdl=True)


@cute.kernel(preprocess=False)
def _sort(ids: Int64, offsets: Int64, tokens: Int64, rows: Int64, slots: Int32, experts: Int32, choices: Int32) -> None:
    thread, cta = Int32(cute.arch.thread_idx()[0]), Int32(cute.arch.block_idx()[0])
    warp, lane, table = thread >> 5, thread & 31, Int32(cute.arch.get_dyn_smem(Int32).toint())
    # A run's length is the least power of two with which the CTAs cover the slots.
    length = max_(ceil_div(slots, _MOST_CTAS * _WARPS), 32)
    shift = 32 - ptx.compute("clz.b32 $0, $1;", Int32, length - 1)
    first = cta * _WARPS << shift

    def cell(line: Any, expert: Int32) -> Int32:
        return table + 4 * (line * THREADS + expert)

    def expert_of(slot: Int32) -> Int32:
        text = "@$3 ld.global.u64 $0, [$2];"
        [found] = ptx.asm(text, [Int64], [Int64(-1), ids + 8 * Int64(slot), slot < slots], tied=1)
        return select((found >= 0) & (found < Int64(experts)), Int32(found), experts)

    def count(start: Int32) -> None:
        batch = [start + i * THREADS for i in range(_LOADS_IN_FLIGHT)]
        for slot, expert in [(it, expert_of(it)) for it in batch]:
            with when(slot < slots):
                ptx.run("red.shared.add.u32 [$0], 1;", cell(clamp(slot - first >> shift, -1, _WARPS) + 1, expert))

    def place(start: Int32) -> None:
        slot = start + lane
        expert = expert_of(slot)
        [alike] = ptx.asm("match.any.sync.b32 $0, $1, 0xffffffff;", [Int32], [expert])
        rank, total = (ptx.compute("popc.b32 $0, $1;", Int32, it) for it in (alike & (1 << lane) - 1, alike))
        row = ptx.load_shared(cell(warp + 1, expert)) + rank
        cute.arch.sync_warp()
        with when(rank == 0):
            ptx.store("shared", cell(warp + 1, expert), row + total)
        cute.arch.sync_warp()
        with when(slot < slots):
            ptx.store("global", tokens + 4 * Int64(row), divide(slot, choices)[0])
            ptx.store("global", rows + 4 * Int64(slot), select(expert < experts, row, slots))

    owns_expert = thread <= experts
    with when(owns_expert):
        for line in range(_LINES):
            ptx.store("shared", cell(line, thread), Int32(0))
    ptx.griddepcontrol_wait()
    ptx.griddepcontrol_launch_dependents()
    ptx.barrier_sync(0, THREADS)
    repeat(thread, slots, count, step=_LOADS_IN_FLIGHT * THREADS)
    ptx.barrier_sync(0, THREADS)

    # Each count becomes the row at which its slots start.
    total = cutlass.if_generate(
        owns_expert,
        lambda: sum((ptx.load_shared(cell(line, thread)) for line in range(_LINES)), Int32(0)),
        lambda: Int32(0),
        return_types=[Int32],
    )
    row = _sum_before(total, warp, lane, cell(_LINES, Int32(0)))
    with when(owns_expert):
        with when(cta == 0):
            ptx.store("global", offsets + 4 * Int64(thread), row)
        for line, counted in enumerate([ptx.load_shared(cell(line, thread)) for line in range(_LINES - 1)]):
            ptx.store("shared", cell(line, thread), row)
            row += counted
    ptx.barrier_sync(0, THREADS)
    start = first + (warp << shift)
    repeat(start, min_(start + (1 << shift), slots), place, step=32)


def _sum_before(value: Int32, warp: Int32, lane: Int32, scratch: Int32) -> Int32:
    """Of the values of the CTA's lower threads. `scratch` has a word for each warp."""
    inclusive = value
    for distance in (1, 2, 4, 8, 16):
        inclusive += select(lane >= distance, ptx.shuffle(inclusive, distance, "up"), 0)
    with when(lane == 31):
        ptx.store("shared", scratch + 4 * warp, inclusive)
    ptx.barrier_sync(0, THREADS)
    lower = select(lane < warp, ptx.load_shared(scratch + 4 * lane), 0)
    return inclusive - value + ptx.asm("redux.sync.add.s32 $0, $1, 0xffffffff;", [Int32], [lower])[0]
