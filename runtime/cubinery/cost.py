"""Estimated run time of a variant, for ranking the ones that can serve a call.

A block is bound by its tensor cores or by what it can load, and the whole launch by L2 and by memory. The rates are
estimates from an H100's published ones; only their ratios matter.
"""

from __future__ import annotations

from cubinery.driver import Device
from cubinery.variant import BITS, FP8, Variant

#: For each microsecond.
_BLOCK_PRODUCTS = 3.2e6
_BLOCK_LOAD_BYTES = 9e4
_BLOCK_STORE_BYTES = 4e4
_BLOCK_WIDENED_VALUES = 3e4
_L2_BYTES = 5.5e6
_MEMORY_BYTES = 3e6
#: At the power limit, traffic slows the clock. So a share of every lesser bound adds to the greatest.
_OVERLAP_LOSS = 0.15
_STAGE_MICROSECONDS = 0.03


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def estimate(variant: Variant, l: int, m: int, n: int, k: int, device: Device) -> float:
    """Microseconds, roughly. With a ragged variant, `l` is the number of groups and `m` or `k` is their total."""
    assert variant.tile and variant.cluster
    (tile_m, tile_n, depth), (cluster_m, cluster_n) = variant.tile, variant.cluster
    tile_rows = _ceil_div(m, tile_m * cluster_m)
    if variant.ragged_axis == "m":
        # The sizes are on the device. Take the groups as about even, each ending halfway through a tile.
        l = max(1, min(l, m))
        m = _ceil_div(m, l)
        tile_rows = max(l, l * m // (tile_m * cluster_m) + l // 2)
    else:
        tile_rows *= l
    if variant.ragged_axis == "k":
        k = _ceil_div(k, max(l, 1))
    clusters = tile_rows * _ceil_div(n, tile_n * cluster_n)
    waves = _ceil_div(clusters, max(1, device.multiprocessors // (cluster_m * cluster_n)))

    a_size = b_size = BITS[variant.dtype] / 8
    multiplying = tile_m * tile_n * k / _BLOCK_PRODUCTS
    widening = 0.0
    if variant.op == "gemm_amax" and variant.swap_ab:
        a_size, multiplying = 2, multiplying + tile_n * k / _BLOCK_WIDENED_VALUES
    elif variant.op == "gemm_amax":
        a_size, b_size, widening = 2, 2, l * n * k * (b_size + 2) / _MEMORY_BYTES
    elif variant.dtype in FP8:
        multiplying /= 2

    cluster_bytes = (min(m, tile_m * cluster_m) * a_size + min(n, tile_n * cluster_n) * b_size) * k
    bounds = (
        waves * (multiplying + _ceil_div(k, depth) * _STAGE_MICROSECONDS),
        waves * (tile_m * a_size + tile_n * b_size) * k / _BLOCK_LOAD_BYTES,
        clusters * cluster_bytes / _L2_BYTES,
        l * (m * a_size + n * b_size) * k / _MEMORY_BYTES,
    )
    # With pingpong, only the last epilogue is not hidden.
    storing = (1 if variant.pingpong else waves) * tile_m * tile_n * BITS[variant.out_dtype] / 8 / _BLOCK_STORE_BYTES
    return widening + max(bounds) + _OVERLAP_LOSS * (sum(bounds) - max(bounds)) + storing
