"""Estimated run time of a variant, for ranking the ones that can serve a call.

Tiles run in waves. A wave is bound by a block's tensor cores or shared memory, or by what all its blocks share: L2 and
memory. The whole launch is bound by power. The rates are fitted to bf16 GEMMs on an H100, as docs/performance.md
describes.
"""

from __future__ import annotations

from cubinery._device.driver import Device
from cubinery._spec.formats import BITS, FP8
from cubinery._spec.variant import Variant

#: For each microsecond, in one block.
_PRODUCTS = 3e6
_SHARED_BYTES = 3.5e5
_WIDENED_VALUES = 2.6e4
_GATHERED_BYTES = 3e4
_EXCHANGED_VALUES = 1e4
_STORED_VALUES = 3.3e4
_ACTIVATED_VALUES = 2e4
#: For each microsecond, in the whole GPU.
_L2_BYTES = 9.8e6
_MEMORY_EFFICIENCY = 0.87
#: At the power limit, the GPU affords this many products on real data, or on a tile's padding, or bytes from L2.
_POWER_PRODUCTS, _POWER_PADDED_PRODUCTS, _POWER_L2_BYTES = 1.4e9, 6.9e8, 5e7
#: Bounds that are close slow each other. They add up as a norm of this order.
_NORM = 6
_LAUNCH, _CLUSTER_LAUNCH = 2.3, 0.3


def estimate(variant: Variant, l: int, m: int, n: int, k: int, device: Device) -> float:
    """Microseconds, roughly. With a ragged variant, `l` is the number of groups and `m` or `k` is their total."""
    assert variant.tile and variant.cluster
    (tile_m, tile_n), (down, across), splits = variant.block_tile, variant.cluster, variant.split_k or 1
    size, l, m, n = down * across * splits, max(l, 1), max(m, 1), max(n, 1)
    tile_rows = l * -(-m // (tile_m * down))
    if variant.ragged_axis == "m":
        # The sizes are on the device. Take the groups as about even, each ending halfway through a tile.
        l = min(l, m)
        tile_rows, m = max(l, m // (tile_m * down) + l // 2), -(-m // l)
    elif variant.ragged_axis:
        k = -(-k // l)
    tile_cols = -(-n // (tile_n * across))
    clusters, cluster_m, cluster_n = tile_rows * tile_cols, l * m / tile_rows, n / tile_cols
    # Larger clusters do not divide the GPU's groups of multiprocessors.
    resident = max(1, device.multiprocessors * (11 if size <= 2 else 10) // 11 // size)
    full_waves = (clusters - 1) // resident

    memory_rate = _MEMORY_EFFICIENCY * device.memory_bytes
    depth = -(-k // (variant.tile[2] * splits)) * variant.tile[2]
    rows, cols = (tile_n, tile_m) if variant.swap_ab else (max(tile_m, 64), tile_n)
    a_size = b_size = BITS[variant.dtype] / 8
    products, speed, widening, before = depth * rows * cols, 1, 0.0, 0.0
    if variant.block_scaled and variant.swap_ab:
        a_size, widening = 2, depth * tile_n / _WIDENED_VALUES
    elif variant.block_scaled:
        a_size, b_size, before = 2, 2, l * n * k * (b_size + 2) / memory_rate
    elif variant.dtype in FP8:
        speed = 2

    own = (products / (speed * _PRODUCTS) + widening) ** _NORM
    own += (depth * a_size * (rows // 64 * (64 + cols) + tile_m + tile_n) / _SHARED_BYTES) ** _NORM
    if variant.gathers:
        own += (depth * a_size * min(tile_m, cluster_m) / _GATHERED_BYTES) ** _NORM
    loaded = (cluster_m * a_size + cluster_n * b_size) * k
    moved = l * ((m * a_size + n * b_size) * k + m * n * BITS[variant.out_dtype] / 8) / clusters
    shared = (loaded / _L2_BYTES) ** _NORM + (moved / memory_rate) ** _NORM
    power = (cluster_m * cluster_n * k / _POWER_PRODUCTS + products * size / _POWER_PADDED_PRODUCTS) / speed
    energy = clusters * (power + loaded / _POWER_L2_BYTES)

    def wave(count: int) -> float:
        return (own + shared * count**_NORM) ** (1 / _NORM) + tile_m * tile_n * (splits - 1) / _EXCHANGED_VALUES

    # With pingpong, an epilogue hides behind the next tile.
    exposed = 0 if variant.pingpong else full_waves * tile_m * tile_n
    waves = full_waves * wave(resident) + wave(clusters - full_waves * resident) + exposed / _STORED_VALUES
    activating = exposed / _ACTIVATED_VALUES if variant.activation not in (None, "none") else 0
    fixed = _LAUNCH + _CLUSTER_LAUNCH * (size > 1) + before
    return fixed + activating + (waves**_NORM + energy**_NORM) ** (1 / _NORM)
