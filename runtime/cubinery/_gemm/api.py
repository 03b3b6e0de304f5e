"""The operations' signatures, for people and type checkers. A test holds them to `_spec.operations`."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from cubinery._gemm.dispatcher import Dispatcher, entry_point
from cubinery._spec.operations import OPERATIONS
from cubinery.config import Config

Tensor = Any
_Method = TypeVar("_Method", bound=Callable[..., Any])


def _operation(signature: _Method) -> _Method:
    """Filling in the defaults would cost a tenth of a call, so the method takes its arguments as they were written."""
    return cast(_Method, wraps(signature)(entry_point(OPERATIONS[signature.__name__])))


# fmt: off
# mypy: disable-error-code="empty-body"
class Operations(Dispatcher):
    """docs/operations.md has each argument's meaning."""

    @_operation
    def gemm(
        self, a: Tensor, b: Tensor, *, out: Tensor = None, out_dtype: Any = None,
        alpha: float | Tensor = 1.0, beta: float | Tensor = 1.0, c: Tensor = None,
        rowvec_bias: Tensor = None, colvec_bias: Tensor = None,
        rowvec_scale: Tensor = None, colvec_scale: Tensor = None,
        add_to_output: bool = False, rounding: str = "nearest", sr_seed: int | Tensor = 0,
        cu_seqlens_m: Tensor = None, cu_seqlens_k: Tensor = None,
        a_idx: Tensor = None, batch_idx_permute: Tensor = None,
        a_scale: Tensor = None, b_scale: Tensor = None,
        masked_m: Tensor = None, expected_m: int | None = None, m_indices: Tensor = None,
        accumulate: str = "exact", batch_invariant: bool = False,
        config: Config | None = None, stream: Any = None, workspace: Tensor = None,
    ) -> Tensor:
        """`alpha · (a @ b.mT) · colvec_scale · rowvec_scale + beta · c + rowvec_bias + colvec_bias`.

        FP8 operands can have fp32 scales for their blocks: `a_scale` is `(..., m, ceil(k / 128))`, and `b_scale`
        `(..., ceil(n / 128) or n, ceil(k / 128))`. With `masked_m`, int32 `(l,)`, only so many rows of each batch are
        used and written, and `expected_m` is their typical number.
        """

    @_operation
    def gemm_act(
        self, a: Tensor, b: Tensor, *, activation: str | None = None,
        out: Tensor = None, out_dtype: Any = None, preact_out: Tensor = None,
        alpha: float | Tensor = 1.0, beta: float | Tensor = 1.0, c: Tensor = None,
        rowvec_bias: Tensor = None, colvec_bias: Tensor = None,
        rowvec_scale: Tensor = None, colvec_scale: Tensor = None,
        cu_seqlens_m: Tensor = None, a_idx: Tensor = None, batch_idx_permute: Tensor = None,
        a_scale: Tensor = None, b_scale: Tensor = None, out_scale: Tensor = None,
        masked_m: Tensor = None, expected_m: int | None = None,
        accumulate: str = "exact", batch_invariant: bool = False,
        config: Config | None = None, stream: Any = None, workspace: Tensor = None,
    ) -> Tensor:
        """An activation of `gemm`'s formula, whose own value goes to `preact_out` if that is given.

        With `out_scale`, fp32 `(..., m, ceil(n / 128))`, the output is e4m3, and its blocks' scales are written there.
        """

    @_operation
    def gemm_gated(
        self, a: Tensor, b: Tensor | tuple[Tensor, Tensor], *, activation: str = "swiglu",
        gate_layout: str | None = None, out: Tensor = None, out_dtype: Any = None, preact_out: Tensor = None,
        alpha: float | Tensor = 1.0, beta: float | Tensor = 1.0, c: Tensor = None,
        rowvec_bias: Tensor = None, colvec_bias: Tensor = None, limit: float | Tensor | None = None,
        rowvec_scale: Tensor = None, colvec_scale: Tensor = None,
        cu_seqlens_m: Tensor = None, a_idx: Tensor = None, batch_idx_permute: Tensor = None,
        a_scale: Tensor = None, b_scale: Tensor | tuple[Tensor, Tensor] = None, out_scale: Tensor = None,
        masked_m: Tensor = None, expected_m: int | None = None,
        accumulate: str = "exact", batch_invariant: bool = False,
        config: Config | None = None, stream: Any = None, workspace: Tensor = None,
    ) -> Tensor:
        """A gate over `gemm`'s formula, with half as many columns.

        `gate_layout` is "interleaved" by default, and "concat" when `b` is the pair `(w_gate, w_up)`. Then
        `b_scale` is a pair too. `out_scale` is as in `gemm_act`. With a
        `limit`, the gate is first clamped to at most that, and the up to within ±`limit`.
        """

    @_operation
    def gemm_dact(
        self, a: Tensor, b: Tensor, preact: Tensor, *, activation: str | None = None,
        out: Tensor = None, out_dtype: Any = None, postact_out: Tensor = None, colvec_reduce_out: Tensor = None,
        alpha: float | Tensor = 1.0, colvec_scale: Tensor = None,
        a_scale: Tensor = None, b_scale: Tensor = None, masked_m: Tensor = None, expected_m: int | None = None,
        cu_seqlens_m: Tensor = None, a_idx: Tensor = None, batch_idx_permute: Tensor = None,
        accumulate: str = "exact", batch_invariant: bool = False,
        config: Config | None = None, stream: Any = None, workspace: Tensor = None,
    ) -> Tensor:
        """The gradient of `preact`, where `dy = alpha · (a @ b.mT)` is that of `h · colvec_scale`.

        `h` is the activation of `preact`. If they are given, `postact_out` gets `h · colvec_scale`, and the fp32
        `colvec_reduce_out` each row's sum of `h · dy`, which is the gradient of `colvec_scale`. `out` may be `preact`.
        """

    @_operation
    def gemm_dgated(
        self, a: Tensor, b: Tensor, preact: Tensor, *, activation: str = "swiglu", gate_layout: str | None = None,
        out: Tensor = None, out_dtype: Any = None, postact_out: Tensor = None, colvec_reduce_out: Tensor = None,
        alpha: float | Tensor = 1.0, colvec_scale: Tensor = None, limit: float | Tensor | None = None,
        a_scale: Tensor = None, b_scale: Tensor = None, masked_m: Tensor = None, expected_m: int | None = None,
        cu_seqlens_m: Tensor = None, a_idx: Tensor = None, batch_idx_permute: Tensor = None,
        accumulate: str = "exact", batch_invariant: bool = False,
        config: Config | None = None, stream: Any = None, workspace: Tensor = None,
    ) -> Tensor:
        """`gemm_dact` for a gate: `preact` and its gradient have two columns for each of the product's.

        `activation`, `gate_layout` and `limit` are as in the `gemm_gated` that wrote `preact`.
        """

    @_operation
    def gemm_sq_reduce(
        self, a: Tensor, b: Tensor, *, out: Tensor = None, out_dtype: Any = None, sum_sq_out: Tensor = None,
        alpha: float | Tensor = 1.0, beta: float | Tensor = 1.0, c: Tensor = None, rowvec_scale: Tensor = None,
        cu_seqlens_m: Tensor = None, a_idx: Tensor = None, batch_idx_permute: Tensor = None,
        a_scale: Tensor = None, b_scale: Tensor = None,
        masked_m: Tensor = None, expected_m: int | None = None,
        accumulate: str = "exact", batch_invariant: bool = False,
        config: Config | None = None, stream: Any = None, workspace: Tensor = None,
    ) -> tuple[Tensor, Tensor]:
        """With `x = alpha · (a @ b.mT) + beta · c`: `x · rowvec_scale`, and each row's sum of `x²` in fp32."""

    @_operation
    def gemm_amax(
        self, a: Tensor, b: Tensor, sfa: Tensor, sfb: Tensor, *,
        out: Tensor = None, out_dtype: Any = None, amax_out: Tensor = None, sf_vec_size: int | None = None,
        batch_invariant: bool = False, config: Config | None = None, stream: Any = None, workspace: Tensor = None,
    ) -> tuple[Tensor, Tensor]:
        """The product of block-scaled FP8 or FP4 operands, and its largest magnitude before conversion."""
