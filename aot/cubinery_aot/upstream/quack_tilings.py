"""Which variants quack's kernels can serve, and the tilings that `auto` stands for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from cubinery._spec.formats import FP8, HALF
from cubinery._spec.variant import Variant, spell
from cubinery_aot.interface.base import Tiling, settle_auto

#: The widest tile N for each tile M, and what it must be a multiple of.
_COOPERATIVE = {64: (256, 16), 128: (256, 16), 192: (256, 32), 256: (208, 16), 320: (160, 32)}
_PINGPONG = {64: (256, 16), 128: (208, 16), 192: (128, 16)}
_TERMS = (
    *("alpha", "c", "rowvec_bias", "colvec_bias", "rowvec_scale", "colvec_scale"),
    *("add_to_output", "stochastic", "preact", "activation", "gate", "sum_sq"),
)
_BLACKWELL = dict.fromkeys((64, 128, 256), (256, 32))


def _auto_set(v: Variant) -> list[Tiling]:
    if v.architecture.generation == "Blackwell":
        return [Tiling((256, 256), (2, 1)), Tiling((128, 128))]
    if v.dtype in FP8 and v.accumulate == "exact":
        return [Tiling((128, 128), (2, 1)), Tiling((64, 128), pingpong=True)]
    return [Tiling((128, 256), (2, 1)), Tiling((128, 192), (2, 1), pingpong=True), Tiling((64, 128), pingpong=True)]


def resolve(variant: Variant) -> list[Variant | str]:
    reason = next(_lacks(variant), None)
    return [reason] if reason else settle_auto(variant, _auto_set(variant), _settle)


def _lacks(v: Variant) -> Iterator[str]:
    blackwell = v.architecture.generation == "Blackwell"
    if lacking := [term.name for term in v.terms[::-1] if term.name not in _TERMS]:
        yield f"the quack provider has no {lacking[0]} term"
    if v.scheduler == "stream_k":
        yield "quack has no stream_k scheduler"
    if v.stages:
        yield "quack chooses its own number of stages"
    if blackwell and v.dtype != v.b_dtype:
        yield f"quack's Blackwell kernel does not mix {v.dtype} with {v.b_dtype}"
    if blackwell and (v.pingpong or v.scheduler == "grid"):
        yield "quack's Blackwell kernel has neither pingpong nor the grid scheduler"
    if v.scheduler == "grid" and (v.pingpong or v.ragged_axis):
        yield "quack's pingpong and ragged kernels need a persistent scheduler"
    if v.gathers and v.scheduler == "dynamic" and not blackwell:
        yield "quack's Hopper kernel does not gather under the dynamic scheduler"
    if v.gate_layout == "concat" and (v.layout[1] == "n" or "c" in v.epilogue):
        yield "with gate_layout concat, quack needs B contiguous in k, and takes no C"
    if {"add_to_output", "stochastic"} <= set(v.epilogue):
        yield "quack adds to the output after rounding, so it cannot round the sum stochastically"
    if "preact" in v.epilogue and not (v.out_dtype in HALF and v.layout[2] == v.major_of("preact")):
        yield "beside a pre-activation, quack needs a 16-bit output with the same layout"
    if "preact" in v.epilogue and v.gate_layout == "concat" and v.dtype_of("preact") != v.out_dtype:
        yield "with gate_layout concat, quack needs the pre-activation in the output's dtype"
    if v.swap_ab and (v.ragged_axis or v.has("gate") or v.has("sum_sq")):
        yield "swap_ab is for dense gemm and gemm_act"
    if (v.split_k or 1) > 1 and (v.ragged_axis or v.has("gate") or v.has("sum_sq") or "preact" in v.epilogue):
        yield "quack splits K only for dense gemm and gemm_act, with no pre-activation"


def _settle(v: Variant) -> Variant | str:
    assert v.tile
    m, n = v.tile[:2]
    swap_ab = m < 64 if v.swap_ab is None else v.swap_ab
    paired = (
        (n if swap_ab else m) == 256
        if v.architecture.generation == "Blackwell"
        else m >= 128 and n >= 128 and m * n > 128 * 128
    )
    v = replace(
        v,
        tile=(*v.tile, 128 if v.dtype in FP8 else 64)[:3],
        cluster=v.cluster or (((1, 2) if swap_ab else (2, 1)) if paired else (1, 1)),
        pingpong=bool(v.pingpong),
        swap_ab=swap_ab,
        split_k=v.split_k or 1,
        scheduler=v.scheduler or "static",
    )
    reason = next(_lacks(v), None) or next(_faults(v), None)
    return f"tile {spell('tile', (m, n))}{' with pingpong' * bool(v.pingpong)}: {reason}" if reason else v


def _faults(v: Variant) -> Iterator[str]:
    """Each check may rely on those before it."""
    assert v.tile and v.cluster
    order = -1 if v.swap_ab else 1
    (rows, cols), (down, across), (rows_name, cols_name) = v.tile[:2][::order], v.cluster[::order], ("M", "N")[::order]
    blackwell = v.architecture.generation == "Blackwell"
    shapes = _BLACKWELL if blackwell else _PINGPONG if v.pingpong else _COOPERATIVE
    if rows not in shapes:
        yield f"quack's tile {rows_name} is one of {', '.join(map(str, shapes))}"
    widest, multiple = shapes[rows]
    multiple = 32 if v.has("gate") else multiple
    if cols % multiple or cols > widest:
        yield f"quack's tile {cols_name} is a multiple of {multiple}, up to {widest}"
    if v.has("gate") and not v.pingpong and rows in (192, 320):
        yield "quack's gates need tile M 64, 128 or 256"
    if v.tile[2] * (1 if v.dtype in FP8 else 2) not in (64, 128, 256):
        yield "quack's tile K holds 64, 128 or 256 bytes"
    if down not in (1, 2, 4) or across not in (1, 2, 4) or down * across > (8 if blackwell else 4):
        yield f"quack's clusters have sides of 1, 2 or 4, and up to {8 if blackwell else 4} blocks"
    if blackwell and rows == 256 and down == 1:
        yield f"two blocks share a tile {rows_name} of 256, so the cluster needs an even number along it"
    if v.gathers and across != 1:
        yield "to gather, quack needs one block along N in a cluster"
    if not blackwell and v.dtype in FP8 and v.accumulate == "exact" and rows * cols > (64 if v.pingpong else 128) * 208:
        yield "with exact FP8's two accumulators, it would spill"
