"""The GEMM functions that quack's `gemm_interface` calls, from 0.2.5 to 0.3.11.

Each writes into the outputs that it is given. The tile, cluster, pingpong and scheduler arguments select an artifact
exactly, so the manifest must list them. Semaphores only choose the scheduler: its counter is scratch memory of our own.
The arguments after `persistent` are keyword-only, because their order differs between releases.
"""

from __future__ import annotations

from collections.abc import Collection
from enum import IntEnum
from functools import lru_cache
from typing import Any

from cubinery._gemm.api import Tensor
from cubinery._gemm.dispatcher import entry_point
from cubinery._spec.operations import GATES, TERMS, Operation
from cubinery.config import Config
from cubinery.errors import ArgumentError
from cubinery.library import DEFAULT

__all__ = ["RoundingMode", "gemm", "gemm_act", "gemm_gated", "gemm_sq_reduce"]

_CONCAT_NAMES = ("A", "B", "out", "C", "mRowVecBroadcast", "mColVecBroadcast")
_ALIASES = {"silu-tanh": "silu", "swiglu-tanh": "swiglu", "swiglu_oai-tanh": "swiglu_oai"}
_TILE_SUMS = TERMS["sum_sq"]._replace(array="colvec_reduce", axes="mn", role="parts")
_with_tile_sums = entry_point(Operation("gemm_sq_reduce", "alpha", "c", _TILE_SUMS, "rowvec_scale"))


class RoundingMode(IntEnum):
    """`RN` rounds to nearest, and `RS` stochastically."""

    RN = 0
    RS = 1


@lru_cache(maxsize=256)
def _config(tile: Any, cluster: Any, pingpong: bool, persistent: bool, dynamic: bool, max_swizzle_size: int) -> Config:
    scheduler = "grid" if not persistent else "dynamic" if dynamic else "static"
    return Config(
        tile=tile, cluster=cluster, pingpong=bool(pingpong), scheduler=scheduler, max_swizzle_size=max_swizzle_size
    )


# fmt: off
def gemm(
    A: Tensor, B: Tensor, D: Tensor, C: Tensor, tile_count_semaphore: Tensor,
    tile_M: int, tile_N: int, cluster_M: int, cluster_N: int, pingpong: bool = False, persistent: bool = True, *,
    is_dynamic_persistent: bool = False, max_swizzle_size: int = 8,
    rowvec_bias: Tensor = None, colvec_bias: Tensor = None, alpha: float | Tensor = 1.0, beta: float | Tensor = 1.0,
    cu_seqlens_m: Tensor = None, cu_seqlens_k: Tensor = None, A_idx: Tensor = None, batch_idx_permute: Tensor = None,
    add_to_output: bool = False, rounding_mode: int = RoundingMode.RN, sr_seed: int | Tensor = 0,
    use_tma_gather: bool = False, concat_layout: Collection[str] | None = None, trace_ptr: Any = None,
) -> None:
    """`D = alpha · (A @ B.mT) + beta · C + rowvec_bias + colvec_bias`.

    Args:
        A, B, D, C: `(l, m, k)`, `(l, n, k)`, the output `(l, m, n)`, and one like it or `None`.
        tile_count_semaphore: It is never read.
        tile_M, tile_N, cluster_M, cluster_N, pingpong: They select a kernel exactly, so the manifest must list them.
        persistent, is_dynamic_persistent: So do these: the scheduler is "grid" without the first, "dynamic" with both,
            and otherwise "static".
        max_swizzle_size: As in `cubinery.Config`.
        rowvec_bias, colvec_bias, alpha, beta, cu_seqlens_m, cu_seqlens_k, A_idx, batch_idx_permute, add_to_output,
        sr_seed: As in `cubinery.gemm`.
        rounding_mode: A `RoundingMode`.
        use_tma_gather: It is accepted and not followed.
        concat_layout: The tensors that hold two halves, among "A", "B", "out", "C", "mRowVecBroadcast" and
            "mColVecBroadcast". Each is copied on every call; `cubinery.gemm_gated` takes that layout with no copy.
        trace_ptr: It must be `None`.
    """
    if trace_ptr is not None:
        raise ArgumentError("trace_ptr is given, but cubinery's kernels record no trace; pass None")
    tile, cluster, out = (tile_M, tile_N), (cluster_M, cluster_N), _required("D", D)
    if concat_layout:
        A, B, out, C, rowvec_bias, colvec_bias = _interleaved(concat_layout, A, B, D, C, rowvec_bias, colvec_bias)
    DEFAULT.gemm(
        A, B, out=out, c=C, alpha=alpha, beta=beta, rowvec_bias=rowvec_bias, colvec_bias=colvec_bias,
        cu_seqlens_m=cu_seqlens_m, cu_seqlens_k=cu_seqlens_k, a_idx=A_idx, batch_idx_permute=batch_idx_permute,
        add_to_output=add_to_output, rounding={0: "nearest", 1: "stochastic"}.get(rounding_mode, str(rounding_mode)),
        sr_seed=sr_seed, config=_config(tile, cluster, pingpong, persistent, is_dynamic_persistent, max_swizzle_size),
    )
    if out is not D:
        _copy_back(out, D)


def gemm_act(
    A: Tensor, B: Tensor, D: Tensor, C: Tensor, PostAct: Tensor, tile_count_semaphore: Tensor, activation: str | None,
    tile_M: int, tile_N: int, cluster_M: int, cluster_N: int, pingpong: bool = False, persistent: bool = True, *,
    is_dynamic_persistent: bool = False, max_swizzle_size: int = 8,
    rowvec_bias: Tensor = None, colvec_bias: Tensor = None, cu_seqlens_m: Tensor = None, A_idx: Tensor = None,
    rounding_mode: int = RoundingMode.RN, sr_seed: int | Tensor = 0,
    use_tma_gather: bool = False, concat_layout: Collection[str] | None = None,
) -> None:
    """`PostAct = activation(A @ B.mT + C + rowvec_bias + colvec_bias)`.

    Args:
        D: Gets the pre-activation, unless it is `None`.
        PostAct: The output: `(l, m, n)`, or `(l, m, n / 2)` for a gate.
        tile_count_semaphore: It is never read. Passing one chooses the dynamic scheduler.
        activation: One of `cubinery.gemm_act`'s, or a gate of `cubinery.gemm_gated`, over interleaved columns.
            "silu-tanh", "swiglu-tanh" and "swiglu_oai-tanh" are other names for the same formulas.
        rounding_mode, sr_seed: Only `RoundingMode.RN` is taken, so the seed is unused.
        A, B, C, tile_M, tile_N, cluster_M, cluster_N, pingpong, persistent, is_dynamic_persistent, max_swizzle_size,
        rowvec_bias, colvec_bias, cu_seqlens_m, A_idx, use_tma_gather, concat_layout: As in `gemm`.
    """
    if rounding_mode != RoundingMode.RN:
        raise ArgumentError(f"rounding_mode is {rounding_mode!r}; only gemm has another than RoundingMode.RN")
    preact = D
    if concat_layout:
        A, B, preact, C, rowvec_bias, colvec_bias = _interleaved(concat_layout, A, B, D, C, rowvec_bias, colvec_bias)
    name: Any = _ALIASES.get(str(activation), activation)
    tile, cluster = (tile_M, tile_N), (cluster_M, cluster_N)
    dynamic = is_dynamic_persistent or tile_count_semaphore is not None
    (DEFAULT.gemm_gated if name in GATES else DEFAULT.gemm_act)(
        A, B, activation=name, out=_required("PostAct", PostAct), preact_out=preact, c=C,
        rowvec_bias=rowvec_bias, colvec_bias=colvec_bias, cu_seqlens_m=cu_seqlens_m, a_idx=A_idx,
        config=_config(tile, cluster, pingpong, persistent, dynamic, max_swizzle_size),
    )
    if preact is not D:
        _copy_back(preact, D)


def gemm_sq_reduce(
    A: Tensor, B: Tensor, D: Tensor, C: Tensor, colvec_reduce: Tensor, tile_count_semaphore: Tensor,
    tile_M: int, tile_N: int, cluster_M: int, cluster_N: int, pingpong: bool = False, persistent: bool = True, *,
    is_dynamic_persistent: bool = False, max_swizzle_size: int = 8,
    rowvec: Tensor = None,
) -> None:
    """With `x = A @ B.mT + C`: `D = x · rowvec`, and each tile's sums of `x²`.

    Args:
        colvec_reduce: Gets the sums: contiguous fp32 `(l, m, ceil(n / tile_N))`.
        rowvec: `(n,)` or `(l, n)`.
        A, B, D, C, tile_count_semaphore, tile_M, tile_N, cluster_M, cluster_N, pingpong, persistent,
        is_dynamic_persistent, max_swizzle_size: As in `gemm`.
    """
    tile, cluster = (tile_M, tile_N), (cluster_M, cluster_N)
    config = _config(tile, cluster, pingpong, persistent, is_dynamic_persistent, max_swizzle_size)
    outputs = {"out": _required("D", D), "colvec_reduce": _required("colvec_reduce", colvec_reduce)}
    _with_tile_sums(DEFAULT, A, B, c=C, rowvec_scale=rowvec, config=config, **outputs)
# fmt: on


def _required(name: str, output: Tensor) -> Tensor:
    if output is None:
        raise ArgumentError(f"{name} is None; it must be the tensor to write into")
    return output


def _interleaved(names: Collection[str], *tensors: Tensor) -> list[Tensor]:
    """The tensors of `_CONCAT_NAMES`. Those named hold two halves, and are copied with the halves alternating."""
    if unknown := [name for name in names if name not in _CONCAT_NAMES]:
        raise ArgumentError(f"concat_layout has {unknown[0]!r}; it may have {', '.join(_CONCAT_NAMES)}")
    results = []
    for name, tensor in zip(_CONCAT_NAMES, tensors, strict=True):
        if name in names and tensor is not None:
            is_vector = name.endswith("Broadcast")
            rows = tensor[..., None] if is_vector else _by_rows(tensor)
            if rows.shape[-2] % 2:
                raise ArgumentError(f"concat_layout names {name}, whose {rows.shape[-2]} lines make no two halves")
            rows = rows.unflatten(-2, (2, -1)).transpose(-3, -2).flatten(-3, -2)
            tensor = rows[..., 0] if is_vector else rows if tensor.stride(-1) == 1 else rows.mT
        results.append(tensor)
    return results


def _by_rows(matrix: Tensor) -> Tensor:
    """The halves lie along the dimension that is not contiguous."""
    return matrix if matrix.stride(-1) == 1 else matrix.mT


def _copy_back(interleaved: Tensor, output: Tensor) -> None:
    _by_rows(output).unflatten(-2, (2, -1)).copy_(_by_rows(interleaved).unflatten(-2, (-1, 2)).transpose(-3, -2))


gemm_gated = gemm_act
