"""Which tilings our kernel can run, and the ones that `auto` stands for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from cubinery._spec.block_scales import SCALE_BLOCK
from cubinery._spec.formats import FP8, HALF
from cubinery._spec.variant import CHOICES, Variant, spell
from cubinery_aot.hopper.geometry import SPARE_REGISTERS, Geometry
from cubinery_aot.interface.base import Tiling, settle_auto

AUTO_SETS = Path(__file__).with_name("auto_sets.yaml")
_TERM_REGISTERS = 4
#: As fast as the largest cooperative tiles, which would leave the tensor cores idle during an epilogue function.
_HIDES_A_FUNCTION = Tiling((128, 192, 64), (2, 1), pingpong=True)


@cache
def auto_sets() -> dict[str, list[str]]:
    import yaml  # A deployment lacks it, and its commands import this module.

    return yaml.safe_load(AUTO_SETS.read_bytes())


def family(v: Variant) -> str:
    """The name of the set that `tile: auto` stands for. `resolve` leaves out those of its tilings that cannot run."""
    if v.block_scaled:
        return "block-scaled"
    if v.packed:
        return "packed" + " ragged" * bool(v.ragged_axis) + " gated" * (v.operation.merges == 2)
    if v.b_scale:
        return "FP8 blocks" + " grouped" * v.grouped + " gated" * (v.operation.merges == 2)
    if v.grouped:
        return "ragged k" if v.ragged_axis == "k" else "gathered m" if v.gathers else "ragged m"
    if v.dtype in FP8:
        return "FP8"
    if v.layout[0] == "m":
        return "weight gradient" + " with terms" * bool(v.epilogue)
    if v.layout[1] == "n" and not (v.function or v.has("saved_preact")):
        return "input gradient"
    if not _swaps_plainly(v):
        return "unswapped"
    if v.operation.merges == 2:
        return "gated"
    return "forward" + " with terms" * bool(v.epilogue or v.activation or v.function)


def tiling_of(label: str) -> Tiling:
    """The inverse of `tuning.label`, but for the stages."""
    tile, cluster, *words = label.split()
    down, across = map(int, cluster[1:].split("x"))
    return Tiling(
        tuple(map(int, tile.split("x"))),
        (down, across),
        pingpong="pingpong" in words,
        swap_ab="swap" in words,
        split_k=next((int(word[5:]) for word in words if word.startswith("split")), 1),
        scheduler=next((word for word in words if word in CHOICES["scheduler"]), "static"),
    )


def resolve(variant: Variant) -> list[Variant | str]:
    if variant.tile:
        return [_settle(variant)]
    auto = [*map(tiling_of, auto_sets()[family(variant)])]
    if variant.grouped and variant.dtype in FP8 and not variant.b_scale:
        # The ragged sets were chosen for 16 bits. Twice the depth keeps the bytes of a stage.
        auto = [it._replace(tile=(*it.tile[:2], min(256, 2 * it.tile[2]))) for it in auto]
    if variant.function and family(variant) == "forward with terms":
        auto.append(_HIDES_A_FUNCTION)
    results = settle_auto(variant, auto, _settle)
    return [it for it in results if isinstance(it, str) or has_room(it)] or results


def has_room(v: Variant) -> bool:
    """Whether the epilogue is unlikely to spill, which would fail a build that never asked for this very tile."""
    g = Geometry(v)
    temporaries = min(16, v.function.steps // 12 * 4) if v.function else 0
    # `out_scale` holds nothing during the main loop.
    terms = _TERM_REGISTERS * (len(v.epilogue) - v.has("out_scale")) + g.function_registers + temporaries
    return g.accumulator_registers + SPARE_REGISTERS + terms <= g.consumer_registers


def _swaps_plainly(v: Variant) -> bool:
    reduces = v.has("out_scale") or any(term.partials for term in v.terms)
    return not v.grouped and v.gate_layout != "interleaved" and not reduces and not _why_not_swapped(v)


def _why_not_swapped(v: Variant) -> str | None:
    if v.ragged_axis == "k" or (v.operation.paired and any(term.partials for term in v.terms)):
        return "swap_ab does not combine with ragged k, or with a reduction over pairs of columns"
    matrices = [term for term in v.terms if term.axes == "mn" and term.strided]
    # A gate's value and its up's then move as one word.
    as_pairs = all(not it.of_function and v.dtype_of(it.name) in HALF and v.major_of(it.name) == "n" for it in matrices)
    if v.gate_layout == "interleaved" and v.operation.merges == 2 and (v.layout[1] != "k" or not as_pairs):
        return "with swap_ab, interleaved pairs need B contiguous in k, and no matrix but a 16-bit c or preact along n"
    if v.operation.merges == 1 and any(term.columns < 1 for term in matrices):
        return "with swap_ab, a matrix can have a column for each pair only if out does"
    return None


def _swaps_few_rows(v: Variant) -> bool:
    return _swaps_plainly(v) and v.operation.merges == 1


def _settle(v: Variant) -> Variant | str:
    """Give every `auto` key beside the tile a value."""
    assert v.tile
    m, n = v.tile[:2]
    swap_ab = v.packed or (m < 64 and _swaps_few_rows(v)) if v.swap_ab is None else v.swap_ab
    depth = 256 if v.block_scaled and swap_ab else 128 if v.dtype in FP8 and not v.block_scaled else 64
    large = m >= 128 and n >= 128 and m * n > 128 * 128 and not v.grouped and (v.split_k or 1) == 1
    v = replace(
        v,
        tile=(*v.tile, depth)[:3],
        cluster=v.cluster or ((1, 1) if not large else (1, 2) if m > n else (2, 1)),
        pingpong=bool(v.pingpong),
        swap_ab=swap_ab,
        split_k=v.split_k or 1,
        scheduler=v.scheduler or "static",
    )
    reason = next(_faults(v), None)
    if reason:
        return f"tile {spell('tile', (m, n))}{' with pingpong' * bool(v.pingpong)}: {reason}"
    return replace(v, stages=Geometry(v).stages)


def _spare_registers(g: Geometry) -> int:
    """What a consumer needs beside its accumulators. The cases that need more were found by building them."""
    many_blocks = len(g.mma_rows) == (2 if g.promotes else 4) and g.accumulator_registers > 192
    reduces_at_the_limit = g.reduces_rows and g.variant.epilogue and len(g.mma_widths) > 1
    return SPARE_REGISTERS + g.operand_registers // 2 + (8 if many_blocks or reduces_at_the_limit else 0)


def _faults(v: Variant) -> Iterator[str]:
    """Each check may rely on those before it."""
    assert v.tile and v.cluster
    rows, cols = v.tile[:2][:: -1 if v.swap_ab else 1]
    rows_name, cols_name = ("N", "M") if v.swap_ab else ("M", "N")
    depth = v.tile[2]
    assert v.split_k
    if v.split_k > 1 and v.pingpong:
        yield "split_k does not combine with pingpong"
    if v.scheduler == "stream_k" and (v.pingpong or v.grouped):
        yield "the stream_k scheduler is for dense calls, without pingpong"
    if v.packed and not (v.swap_ab and depth >= 64):
        yield "a packed weight needs swap_ab, and a tile K of at least 64"
    if v.swap_ab and (reason := _why_not_swapped(v)):
        yield reason
    if v.swap_ab and v.operation.merges == 2 and rows not in (128, 256):
        yield "with swap_ab, gemm_gated needs tile N 128 or 256"
    heights = (64, 128, 192, 256) if v.swap_ab else (16, 32, 64, 128, 192, 256)
    if rows not in heights:
        yield f"tile {rows_name} must be {', '.join(map(str, heights[:-1]))} or 256"
    if rows < 64 and "m" in (v.layout[0], v.layout[2], v.major_of("c"), v.major_of("preact")):
        yield "without swap_ab, a tile M below 64 needs A contiguous in k, and the results and C in n"
    halved = v.operation.merges == 2 or any(term.axes == "mn" and term.columns < 1 for term in v.terms)
    multiple = 32 if (halved or v.out_dtype == "e2m1") and not v.swap_ab else 8
    if cols % multiple or not 0 < cols <= 256:
        yield f"tile {cols_name} must be a multiple of {multiple}, up to 256"
    if depth not in (16, 32, 64, 128, 256):
        yield "tile K must be 16, 32, 64, 128 or 256"
    if depth == 16 and v.dtype not in HALF:
        yield "tile K 16 needs 16-bit operands"
    if v.b_scale and depth < SCALE_BLOCK:
        yield "with b_scale, tile K must be 128 or 256"
    if v.b_scale and v.swap_ab and v.has("gate") and not v.halves_b:
        yield "with b_scale and swap_ab, the gate must be concatenated"
    if v.has("out_scale") and (v.swap_ab or cols % (SCALE_BLOCK * v.operation.merges)):
        yield "out_scale needs whole blocks in a tile: no swap_ab, and tile N 256, or 128 without a gate"
    if min(v.cluster) < 1 or v.cluster[0] * v.cluster[1] > 8:
        yield f"a cluster has 1 to 8 blocks, not {spell('cluster', v.cluster)}"
    if v.cluster[0] * v.cluster[1] * v.split_k > 16:
        yield f"split_k {v.split_k} times cluster {spell('cluster', v.cluster)} is more than a cluster's 16 blocks"
    g = Geometry(v)
    if cols % 16 and not (g.stores_columns and g.operand_b.k_major):
        name, along = ("A", "n") if v.swap_ab else ("B", "m")
        exception = f"{name} is contiguous in k and the results in {along}"
        yield f"tile {cols_name} must be a multiple of 16, unless {exception}"
    if g.promotes and g.promotion_n % 8:
        yield f"exact FP8 accumulation takes this tile in halves, so tile {cols_name} must be a multiple of 16"
    if g.widens and (rows > 128 or g.m_blocks > 1 or depth < 128):
        yield "with swap_ab, gemm_amax needs tile N 64 (or 128 without pingpong) and tile K 128 or 256"
    if v.gathers and g.tokens.layout.swizzle_bytes < 128:
        yield "gathering needs 128 bytes of tile K"
    for operand in (g.operand_a, g.operand_b):
        lines = operand.layout.outer // (len(operand.names) if operand.k_major else 1)
        # TMA writes to multiples of 128 bytes.
        unit = 128 // operand.layout.swizzle_bytes
        if lines % (unit * operand.multicast):
            yield f"cluster {spell('cluster', v.cluster)} cannot share {lines} lines of an operand in equal slices"
    if g.accumulator_registers + _spare_registers(g) > g.consumer_registers:
        yield f"its {g.accumulator_registers} accumulators for each thread would spill"
    if not g.steps_per_stage:
        yield "a stage is too small to carry C; make tile K deeper"
    if g.max_stages < 2:
        yield "shared memory does not hold two stages"
    if not 2 <= g.stages <= g.max_stages:
        yield f"stages must be from 2 to {g.max_stages}, not {g.stages}"
