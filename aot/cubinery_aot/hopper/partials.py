"""The second launch of `gemm_sq_reduce`, for every provider: it adds up the tiles' sums in a fixed order."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from cutlass import Float32, Int32, Int64, cute

from cubinery._spec.variant import Variant
from cubinery_aot.hopper import ptx
from cubinery_aot.hopper.control import ceil_div, fold, when
from cubinery_aot.hopper.symbols import named

_THREADS = 128


def add_up(variant: Variant, arguments: Mapping[str, Any], n: Int32, batches: Int32) -> None:
    """`arguments` are the host function's. Launches nothing if `sum_sq` is null."""
    out, sums, offsets = arguments["out"], arguments["sum_sq"].toint(), None
    rows = Int64(out.shape[0]) * Int64(out.shape[1])
    if variant.ragged_axis:
        offsets = (arguments["cu_seqlens"].toint(), arguments["cu_seqlens"].toint() + Int64(batches) * 4)
    mask = (arguments["masked_m"].toint(), Int64(out.shape[1])) if variant.masked else None
    with when(sums != 0):
        kernel = named(_sum_partials, variant, "sum_partials")
        call = kernel(arguments["partials"].toint(), sums, rows, ceil_div(n, variant.block_tile[1]), offsets, mask)
        blocks = Int32((rows + _THREADS - 1) // _THREADS)
        call.launch(grid=[blocks, 1, 1], block=[_THREADS, 1, 1], stream=arguments["stream"], use_pdl=True)


@cute.kernel(preprocess=False)
def _sum_partials(partials: Int64, sums: Int64, rows: Int64, tiles: Int32, offsets: Any, mask: Any) -> None:
    """With ragged m, `offsets` are the addresses of the first and the last. `mask` is `masked_m`'s address, and m."""
    row = Int64(cute.arch.block_idx()[0]) * _THREADS + Int64(cute.arch.thread_idx()[0])
    ptx.griddepcontrol_wait()
    ptx.griddepcontrol_launch_dependents()
    exists = row < rows
    if offsets:
        start, end = (Int64(ptx.load_global(address, 32, True, 0)) for address in offsets)
        exists &= (row >= start) & (row < end)
    if mask:
        batch = row // mask[1]
        exists &= row - batch * mask[1] < Int64(ptx.load_global(mask[0] + 4 * batch, 32, exists, 0))

    def add_eight(first: Int32, total: list[Float32]) -> list[Float32]:
        address = partials + 4 * (row * Int64(tiles) + Int64(first))
        found = [ptx.load_global(address + 4 * i, 32, first + i < tiles, 0) for i in range(8)]
        return [sum(map(ptx.as_float, found), total[0])]

    with when(exists):
        ptx.store("global", sums + 4 * row, *fold(0, tiles, [Float32(0)], add_eight, step=8))
