"""The numbers that the cost model knows of a tiling.

They start from round figures for its geometry. Each of its `traits`, from pingpong to the very tile, then multiplies
them by factors that benchmarks/fit.py has fitted. A trait that was never measured has no factors, so every tiling gets
an estimate.
"""

import json
import math
import os
from functools import cache
from typing import NamedTuple

from cubinery._device.driver import Device
from cubinery._spec.formats import BITS
from cubinery._spec.variant import VECTORS, Variant

FACTORS = os.path.join(os.path.dirname(__file__), "rates.json")


class Rough(NamedTuple):
    """Microseconds for the launch; in each wave, for each step along k and between tiles; for each tile's step."""

    launch: float
    step: float
    gap: float
    traffic: float


class Fine(NamedTuple):
    """Microseconds, unless a comment says otherwise."""

    launch: float
    #: What filling and draining the pipeline adds, where k is long enough to fill it.
    ramp: float
    #: For each value of B that a launch of its own widens first.
    prepare: float
    #: For each step along k: the MMAs, the loads apart from their bytes, and more where a tile crosses an edge.
    multiply: float
    issue: float
    edge_m: float
    edge_n: float
    #: For a step that lies wholly beyond k.
    edge_k: float
    #: For each value of A and of B that a cluster loads: in that cluster, and in the L2 that all share.
    feed_a: float
    feed_b: float
    l2_a: float
    l2_b: float
    #: For each value of A, of B and of the product that passes through memory.
    memory_a: float
    memory_b: float
    memory_out: float
    #: How much longer a cluster waits for its loads, for each microsecond that memory spends on them.
    cold: float
    #: The share by which loads slow down when their rows do not start on a cache line.
    misaligned: float
    #: The share by which each cluster that multiplies slows the clock.
    droop: float
    #: Between two of a CTA's tiles.
    gap: float
    #: For each value of the last wave's product: in its cluster, and in what all share.
    drain: float
    shared_drain: float
    #: Bounds that are close slow each other. They add up as a norm of this order.
    order: float
    #: With stream-K: for bringing a tile's parts together, and for each part beside the first.
    join: float
    join_part: float
    #: A last wave that follows others does not fill the memory bus. This share of its idle clusters counts as loading.
    straggle: float


class Grid(NamedTuple):
    """What one cluster covers, in one step along k, and how many clusters run at once."""

    m: int
    n: int
    k: int
    resident: int


def grid(variant: Variant, device: Device) -> Grid:
    assert variant.tile and variant.cluster
    (tile_m, tile_n), (down, across), splits = variant.block_tile, variant.cluster, variant.split_k or 1
    size = down * across * splits
    # Larger clusters do not divide the GPU's groups of multiprocessors, whose sizes differ from card to card.
    usable = device.multiprocessors * (1 if size <= 2 else 0.91 if size in (4, 8) else 0.89 if size == 3 else 0.8)
    resident = max(1, int(usable * resident_ctas(variant) / size))
    return Grid(tile_m * down, tile_n * across, variant.tile[2] * splits, resident)


def resident_ctas(variant: Variant) -> int:
    """On a multiprocessor. A small packed tile has only the stages that leave room for a second CTA."""
    if not (variant.packed and variant.tile and variant.stages):
        return 1
    tokens, weights, depth = variant.tile
    return 2 if variant.stages * depth * (2 * tokens + weights // 2) <= variant.architecture.shared_bytes // 2 else 1


def _mma_sides(variant: Variant) -> tuple[int, int]:
    tile_m, tile_n = variant.block_tile
    return (tile_n, tile_m) if variant.swap_ab else (max(tile_m, 64), tile_n)


def _pace(variant: Variant) -> tuple[float, float]:
    """The nominal microseconds for one step's MMAs, and between two tiles."""
    assert variant.tile
    (tile_m, tile_n), depth = variant.block_tile, variant.tile[2]
    rows, cols = _mma_sides(variant)
    # An MMA reads both operands from shared memory, which bounds a narrow one.
    multiply = depth * rows * max(cols, (cols + 64) / 2) / 3.5e6
    if variant.packed:
        # Dequantising takes issue slots from the MMAs, which bounds a narrow one.
        multiply = depth * rows * math.hypot(cols + 12, 64) / 3.7e6
    elif variant.b_scale:
        # A warpgroup waits for each sum and adds it up, which only other warpgroups can hide.
        alone = variant.pingpong or rows < 128
        multiply = multiply / 2 + depth / 128 * (0.06 if alone else 0.02) * max(1, rows * cols / 16384)
    elif not variant.block_scaled:
        multiply *= BITS[variant.dtype] / 16
    elif variant.swap_ab:
        multiply += depth * tile_n / 2.6e4
    # Pingpong hides an epilogue function behind the other tile's MMAs.
    function = variant.function.steps * tile_m * tile_n / 7e4 if variant.function and not variant.pingpong else 0
    return multiply, function + 0.5 + (variant.scheduler == "grid") + tile_m * tile_n / (
        1e5 if variant.pingpong else 2.5e4
    )


def nominal_rough(variant: Variant, request: Variant, device: Device) -> Rough:
    (multiply, gap), (span_m, span_n, span_k, _) = _pace(variant), grid(variant, device)
    (tile_m, tile_n), (a, b) = variant.block_tile, (BITS[it] / 8 for it in (variant.dtype, variant.b_dtype))
    feed = (tile_m * a + tile_n * b) * span_k / (variant.split_k or 1) / 1.5e5
    return Rough(5, math.hypot(multiply, feed), gap, (span_m * a + span_n * b) * span_k / 3e7)


def nominal_fine(variant: Variant, request: Variant, device: Device) -> Fine:
    """Round figures for Hopper, which only start the fit. Rates are for each microsecond."""
    assert variant.tile and variant.cluster
    (down, across), splits, (multiply, gap) = variant.cluster, variant.split_k or 1, _pace(variant)
    size, memory = down * across * splits, 0.9 * device.memory_bytes
    a, b = BITS[variant.dtype] / 8, BITS[variant.b_dtype] / 8
    out = BITS[variant.out_dtype] / 8 / (2 if variant.gate_layout else 1) * (1 + ("add_to_output" in request.epilogue))
    out += sum(BITS[dtype] / 8 for dtype in map(request.dtype_of, ("c", "preact")) if dtype)
    prepare = 0.0
    if variant.block_scaled and variant.swap_ab:
        a = 2
    elif variant.block_scaled:
        a, b, prepare = 2, 2, (b + 2) / memory
    return Fine(
        # The dynamic scheduler's counter is cleared by a memset.
        launch=3.5 + 2 * (variant.scheduler == "dynamic"),
        ramp=0.6,
        prepare=prepare,
        multiply=multiply,
        issue=0.03 + 0.2 / (variant.stages or 4),
        edge_m=0.03,
        edge_n=0.03,
        edge_k=0.5,
        feed_a=a / (3e4 if variant.gathers else 1.5e5) / (down * splits),
        feed_b=b / 1.5e5 / (across * splits),
        l2_a=a / 8e6,
        l2_b=b / 8e6,
        memory_a=a / memory,
        memory_b=b / memory,
        memory_out=out / memory,
        cold=6 / size,
        misaligned=0.2,
        # Two CTAs on a multiprocessor also share its issue slots.
        droop=(0.08 if resident_ctas(variant) == 1 else 0.4) * size / device.multiprocessors,
        gap=gap * (1 + out / 2) / 2,
        drain=out / 1e5 / (down * across),
        shared_drain=out / 8e6,
        order=4,
        join=2.5,
        join_part=0.1 + math.prod(variant.block_tile) / splits / 3e4,
        straggle=0.2,
    )


def traits(variant: Variant, request: Variant) -> list[str]:
    """From the general to the particular. `request` has the epilogue terms that the call uses."""
    assert variant.tile and variant.cluster
    style = "pingpong" if variant.pingpong else "cooperative"
    side = "swapped" if variant.swap_ab else "unswapped"
    cluster, split = "cluster {}x{}".format(*variant.cluster), f"split {variant.split_k or 1}"
    found = ["all", style, side, cluster, split, f"{side} {style} of {variant.tile[bool(variant.swap_ab)]}"]
    ragged = "m" if variant.masked or variant.indexed else variant.ragged
    kinds = [it for it in (variant.op, variant.layout, ragged) if it not in ("gemm", "kkn", "none")]
    if BITS[variant.dtype] < 16 and not variant.block_scaled and not variant.b_scale:
        kinds.append(f"{BITS[variant.dtype]} bits {variant.accumulate}")
    if {"c", "add_to_output"} & set(request.epilogue):
        kinds.append("with C")
    if any(term in VECTORS for term in variant.epilogue):
        kinds.append("with vectors")
    if resident_ctas(variant) > 1:
        kinds.append("two CTAs")
    if "preact" in request.epilogue:
        kinds.append("with preact")
    for kind in kinds:
        found += kind, f"{kind}, {style}", f"{kind}, {side}", f"{kind}, {split}"
    if variant.provider == "native":
        tiling = "tile {}x{}x{}".format(*variant.tile) + f" {cluster} {split} {side} {style}"
        found += [tiling, f"{tiling}, {' '.join(kinds)}"][: 1 + bool(kinds)]
    # Its main loop is another, so its factors are too, and a sweep of it alone can fit them.
    format = "packed" if variant.packed else variant.b_scale and "FP8 blocks"
    return [f"{it} in format {format}" for it in found] if format else found


def rough(variant: Variant, request: Variant, device: Device, regime: str) -> tuple[float, ...]:
    return _fitted(f"rough, {regime}", nominal_rough(variant, request, device), traits(variant, request))


def fine(variant: Variant, request: Variant, device: Device, regime: str) -> tuple[float, ...]:
    """A regime's factors correct those of all shapes."""
    found = traits(variant, request)
    return _fitted(f"fine, {regime}", _fitted("fine", nominal_fine(variant, request, device), found), found)


def _fitted(model: str, nominal: tuple[float, ...], traits: list[str]) -> tuple[float, ...]:
    factors = filter(None, [_factors(model, trait) for trait in traits])
    return tuple(map(math.prod, zip(nominal, *factors, strict=True)))


@cache
def _factors(model: str, trait: str) -> tuple[float, ...]:
    # They are stored as text, so that a process parses only those that it needs.
    return tuple(map(float, stored().get(model, {}).get(trait, "").split()))


@cache
def stored() -> dict:
    with open(FACTORS, "rb") as file:
        return json.load(file)
