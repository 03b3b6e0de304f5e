"""quack's GEMM interface of early 2026. Each function writes into the outputs that it is given.

The tile, cluster, pingpong and scheduler arguments select an artifact exactly, so the manifest must list them.
Semaphores only choose the scheduler: the counter that it uses is scratch memory of our own.
"""

from __future__ import annotations

from enum import IntEnum
from functools import lru_cache
from typing import Any

from cubinery._gemm import api as operations
from cubinery._gemm.api import Form, Tensor
from cubinery._spec.variant import GATES
from cubinery.config import Config
from cubinery.errors import ArgumentError
from cubinery.library import DEFAULT

__all__ = ["RoundingMode", "gemm", "gemm_act", "gemm_gated", "gemm_sq_reduce"]

_ALIASES = {"silu-tanh": "silu", "swiglu-tanh": "swiglu", "swiglu_oai-tanh": "swiglu_oai"}
_TILE_SUMS = Form(
    "gemm_sq_reduce", ("a", "b", "out", "alpha", "beta", "c", "rowvec_scale", "partials"), operations.SQ_REDUCE.options
)


class RoundingMode(IntEnum):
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
    tile_M: int, tile_N: int, cluster_M: int, cluster_N: int, *,
    pingpong: bool = False, persistent: bool = True, is_dynamic_persistent: bool = False, max_swizzle_size: int = 8,
    rowvec_bias: Tensor = None, colvec_bias: Tensor = None, alpha: float | Tensor = 1.0, beta: float | Tensor = 1.0,
    cu_seqlens_m: Tensor = None, cu_seqlens_k: Tensor = None, A_idx: Tensor = None, batch_idx_permute: Tensor = None,
    add_to_output: bool = False, rounding_mode: int = RoundingMode.RN, sr_seed: int | Tensor = 0,
) -> None:
    tile, cluster = (tile_M, tile_N), (cluster_M, cluster_N)
    DEFAULT.gemm(
        A, B, out=_required("D", D), c=C, alpha=alpha, beta=beta, rowvec_bias=rowvec_bias, colvec_bias=colvec_bias,
        cu_seqlens_m=cu_seqlens_m, cu_seqlens_k=cu_seqlens_k, a_idx=A_idx, batch_idx_permute=batch_idx_permute,
        add_to_output=add_to_output, rounding={0: "nearest", 1: "stochastic"}.get(rounding_mode, str(rounding_mode)),
        sr_seed=sr_seed, config=_config(tile, cluster, pingpong, persistent, is_dynamic_persistent, max_swizzle_size),
    )


def gemm_act(
    A: Tensor, B: Tensor, D: Tensor, C: Tensor, PostAct: Tensor, tile_count_semaphore: Tensor, activation: str | None,
    tile_M: int, tile_N: int, cluster_M: int, cluster_N: int, *,
    pingpong: bool = False, persistent: bool = True, max_swizzle_size: int = 8,
    rowvec_bias: Tensor = None, colvec_bias: Tensor = None, cu_seqlens_m: Tensor = None, A_idx: Tensor = None,
) -> None:
    """`D`, which may be None, gets the pre-activation. A gate's name selects the interleaved gated form."""
    name: Any = _ALIASES.get(str(activation), activation)
    tile, cluster, dynamic = (tile_M, tile_N), (cluster_M, cluster_N), tile_count_semaphore is not None
    (DEFAULT.gemm_gated if name in GATES else DEFAULT.gemm_act)(
        A, B, activation=name, out=_required("PostAct", PostAct), preact_out=D, c=C,
        rowvec_bias=rowvec_bias, colvec_bias=colvec_bias, cu_seqlens_m=cu_seqlens_m, a_idx=A_idx,
        config=_config(tile, cluster, pingpong, persistent, dynamic, max_swizzle_size),
    )


def gemm_sq_reduce(
    A: Tensor, B: Tensor, D: Tensor, C: Tensor, colvec_reduce: Tensor, tile_count_semaphore: Tensor,
    tile_M: int, tile_N: int, cluster_M: int, cluster_N: int, *,
    pingpong: bool = False, persistent: bool = True, is_dynamic_persistent: bool = False, max_swizzle_size: int = 8,
    rowvec: Tensor = None,
) -> None:
    """`colvec_reduce`, contiguous fp32 `(l, m, ceil(n / tile_N))`, gets each tile's sums of squares."""
    tile, cluster = (tile_M, tile_N), (cluster_M, cluster_N)
    config = _config(tile, cluster, pingpong, persistent, is_dynamic_persistent, max_swizzle_size)
    values = (A, B, _required("D", D), 1.0, 1.0, C, rowvec, _required("colvec_reduce", colvec_reduce))
    DEFAULT._dispatch(_TILE_SUMS, values, (config, None, "exact"), None)
# fmt: on


def _required(name: str, output: Tensor) -> Tensor:
    if output is None:
        raise ArgumentError(f"{name} is None; it must be the tensor to write into")
    return output


gemm_gated = gemm_act
