"""The second launch of a row reduction, for every provider: it reduces the tiles' results in a fixed order."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from cutlass import Float32, Int32, Int64, cute

from cubinery._spec.operations import Term
from cubinery._spec.variant import Variant
from cubinery_aot.hopper import ptx
from cubinery_aot.hopper.control import fold, when
from cubinery_aot.hopper.reducers import REDUCERS, Reducer
from cubinery_aot.hopper.symbols import named

_THREADS = 128
#: Threads that share a row in a user's function, whose n may be a vocabulary's.
_WIDE_LANES = 8


def add_up(variant: Variant, arguments: Mapping[str, Any], tiles: Int32, batches: Int32) -> None:
    """`arguments` are the host function's, and a row has `tiles` partials. Launches nothing for a null result."""
    for term in variant.terms:
        if term.partials:
            _launch(variant, term, arguments, tiles, batches)


def _launch(variant: Variant, term: Term, arguments: Mapping[str, Any], tiles: Int32, batches: Int32) -> None:
    out, results, offsets = arguments["out"], arguments[term.name].toint(), None
    rows, lanes = Int64(out.shape[0]) * Int64(out.shape[1]), _WIDE_LANES if variant.function else 1
    if variant.ragged_axis:
        offsets = (arguments["cu_seqlens"].toint(), arguments["cu_seqlens"].toint() + Int64(batches) * 4)
    mask = (arguments["masked_m"].toint(), Int64(out.shape[1])) if variant.masked else None

    @cute.kernel(preprocess=False)
    def reduce_rows(partials: Int64, results: Int64, rows: Int64, tiles: Int32, offsets: Any, mask: Any) -> None:
        _reduce_rows(REDUCERS[term.reduces], lanes, partials, results, rows, tiles, offsets, mask)

    with when(results != 0):
        kernel = named(reduce_rows, variant, f"{term.reduces}_{term.partials}")
        call = kernel(arguments[str(term.partials)].toint(), results, rows, tiles, offsets, mask)
        blocks = Int32((rows * lanes + _THREADS - 1) // _THREADS)
        call.launch(grid=[blocks, 1, 1], block=[_THREADS, 1, 1], stream=arguments["stream"], use_pdl=True)


def _reduce_rows(
    reducer: Reducer, lanes: int, partials: Int64, results: Int64, rows: Int64, tiles: Int32, offsets: Any, mask: Any
) -> None:
    """With ragged m, `offsets` are the addresses of the first and the last. `mask` is `masked_m`'s address, and m."""
    thread = Int32(cute.arch.thread_idx()[0])
    row = Int64(cute.arch.block_idx()[0]) * (_THREADS // lanes) + Int64(thread >> lanes.bit_length() - 1)
    lane = thread & lanes - 1
    ptx.griddepcontrol_wait()
    ptx.griddepcontrol_launch_dependents()
    exists = row < rows
    if offsets:
        start, end = (Int64(ptx.load_global(address, 32, True, 0)) for address in offsets)
        exists &= (row >= start) & (row < end)
    if mask:
        batch = row // mask[1]
        exists &= row - batch * mask[1] < Int64(ptx.load_global(mask[0] + 4 * batch, 32, exists, 0))
    neutral = ptx.as_bits(Float32(reducer.neutral))

    def take_eight(first: Int32, state: list[Float32]) -> list[Float32]:
        address = partials + 4 * (row * Int64(tiles) + Int64(first + lane))
        places = range(0, 8 * lanes, lanes)
        found = [ptx.load_global(address + 4 * i, 32, exists & (first + lane + i < tiles), neutral) for i in places]
        return reducer.fold(state, list(map(ptx.as_float, found)))

    total = reducer.across_lanes(reducer.total(fold(0, tiles, reducer.start(), take_eight, step=8 * lanes)), lanes)
    with when(exists & (lane == 0)):
        ptx.store("global", results + 4 * row, total)
