"""The operations' signatures. Each only hands its arguments to `_dispatch`."""

from __future__ import annotations

from typing import Any

from cubinery._device.arrays import stream_handle
from cubinery._launch.summaries import Summaries
from cubinery._spec.variant import CHOICES, VECTORS
from cubinery.config import Config
from cubinery.errors import ArgumentError

Tensor = Any
Names = tuple[str, ...]


class Form:
    """The names of what an operation passes to `_dispatch`."""

    def __init__(self, op: str, values: Names, options: Names, results: Names = ("out",)) -> None:
        """`values` are the arrays and numbers, which may change from one call to the next without a new selection."""
        self.op, self.values, self.options, self.results = op, values, options, results
        self.summaries = Summaries(values)


_SHARED = ("a", "b", "out", "workspace", "alpha", "beta", "c", "cu_seqlens_m", "a_idx", "batch_idx_permute")
_OPTIONS = ("config", "out_dtype", "accumulate")

GEMM = Form("gemm", (*_SHARED, *VECTORS, "cu_seqlens_k", "sr_seed"), (*_OPTIONS, "add_to_output", "rounding"))
ACT = Form("gemm_act", (*_SHARED, *VECTORS, "preact_out"), (*_OPTIONS, "activation"))
GATED = Form("gemm_gated", (*ACT.values, "b_up"), (*ACT.options, "gate_layout"))
SQ_REDUCE = Form("gemm_sq_reduce", (*_SHARED, "rowvec_scale", "sum_sq_out"), _OPTIONS, ("out", "sum_sq_out"))
AMAX = Form(
    "gemm_amax",
    ("a", "b", "out", "workspace", "sfa", "sfb", "amax_out"),
    ("config", "out_dtype", "sf_vec_size"),
    ("out", "amax_out"),
)


class Operations:
    """docs/operations.md has each argument's meaning."""

    def _dispatch(self, form: Form, values: tuple, options: tuple, stream: Any) -> Any:
        raise NotImplementedError

    # fmt: off
    def gemm(
        self, a: Tensor, b: Tensor, *, out: Tensor = None, out_dtype: Any = None,
        alpha: float | Tensor = 1.0, beta: float | Tensor = 1.0, c: Tensor = None,
        rowvec_bias: Tensor = None, colvec_bias: Tensor = None,
        rowvec_scale: Tensor = None, colvec_scale: Tensor = None,
        add_to_output: bool = False, rounding: str = "nearest", sr_seed: int | Tensor = 0,
        cu_seqlens_m: Tensor = None, cu_seqlens_k: Tensor = None,
        a_idx: Tensor = None, batch_idx_permute: Tensor = None,
        accumulate: str = "exact", config: Config | None = None, stream: Any = None, workspace: Tensor = None,
    ) -> Tensor:
        """`alpha · (a @ b.mT) · colvec_scale · rowvec_scale + beta · c + rowvec_bias + colvec_bias`."""
        values = (
            a, b, out, workspace, alpha, beta, c, cu_seqlens_m, a_idx, batch_idx_permute,
            rowvec_bias, colvec_bias, rowvec_scale, colvec_scale, cu_seqlens_k, sr_seed,
        )
        return self._dispatch(GEMM, values, (config, out_dtype, accumulate, add_to_output, rounding), stream)

    def gemm_act(
        self, a: Tensor, b: Tensor, *, activation: str | None = None,
        out: Tensor = None, out_dtype: Any = None, preact_out: Tensor = None,
        alpha: float | Tensor = 1.0, beta: float | Tensor = 1.0, c: Tensor = None,
        rowvec_bias: Tensor = None, colvec_bias: Tensor = None,
        rowvec_scale: Tensor = None, colvec_scale: Tensor = None,
        cu_seqlens_m: Tensor = None, a_idx: Tensor = None, batch_idx_permute: Tensor = None,
        accumulate: str = "exact", config: Config | None = None, stream: Any = None, workspace: Tensor = None,
    ) -> Tensor:
        """An activation of `gemm`'s formula, whose own value goes to `preact_out` if that is given."""
        values = (
            a, b, out, workspace, alpha, beta, c, cu_seqlens_m, a_idx, batch_idx_permute,
            rowvec_bias, colvec_bias, rowvec_scale, colvec_scale, preact_out,
        )
        return self._dispatch(ACT, values, (config, out_dtype, accumulate, activation), stream)

    def gemm_gated(
        self, a: Tensor, b: Tensor | tuple[Tensor, Tensor], *, activation: str = "swiglu",
        gate_layout: str | None = None, out: Tensor = None, out_dtype: Any = None, preact_out: Tensor = None,
        alpha: float | Tensor = 1.0, beta: float | Tensor = 1.0, c: Tensor = None,
        rowvec_bias: Tensor = None, colvec_bias: Tensor = None,
        rowvec_scale: Tensor = None, colvec_scale: Tensor = None,
        cu_seqlens_m: Tensor = None, a_idx: Tensor = None, batch_idx_permute: Tensor = None,
        accumulate: str = "exact", config: Config | None = None, stream: Any = None, workspace: Tensor = None,
    ) -> Tensor:
        """A gate over `gemm`'s formula, with half as many columns.

        `gate_layout` is "interleaved" by default, and "concat" when `b` is the pair `(w_gate, w_up)`.
        """
        up = None
        if isinstance(b, (tuple, list)):
            if len(b) != 2 or b[1] is None:
                raise ArgumentError("b must be one tensor or the pair (w_gate, w_up)")
            b, up = b
        if gate_layout is None:
            gate_layout = "interleaved" if up is None else "concat"
        values = (
            a, b, out, workspace, alpha, beta, c, cu_seqlens_m, a_idx, batch_idx_permute,
            rowvec_bias, colvec_bias, rowvec_scale, colvec_scale, preact_out, up,
        )
        return self._dispatch(GATED, values, (config, out_dtype, accumulate, activation, gate_layout), stream)

    def gemm_sq_reduce(
        self, a: Tensor, b: Tensor, *, out: Tensor = None, out_dtype: Any = None, sum_sq_out: Tensor = None,
        alpha: float | Tensor = 1.0, beta: float | Tensor = 1.0, c: Tensor = None, rowvec_scale: Tensor = None,
        cu_seqlens_m: Tensor = None, a_idx: Tensor = None, batch_idx_permute: Tensor = None,
        accumulate: str = "exact", config: Config | None = None, stream: Any = None, workspace: Tensor = None,
    ) -> tuple[Tensor, Tensor]:
        """With `x = alpha · (a @ b.mT) + beta · c`: `x · rowvec_scale`, and each row's sum of `x²` in fp32."""
        values = (
            a, b, out, workspace, alpha, beta, c, cu_seqlens_m, a_idx, batch_idx_permute, rowvec_scale, sum_sq_out,
        )
        return self._dispatch(SQ_REDUCE, values, (config, out_dtype, accumulate), stream)

    def gemm_amax(
        self, a: Tensor, b: Tensor, sfa: Tensor, sfb: Tensor, *,
        out: Tensor = None, out_dtype: Any = None, amax_out: Tensor = None, sf_vec_size: int | None = None,
        config: Config | None = None, stream: Any = None, workspace: Tensor = None,
    ) -> tuple[Tensor, Tensor]:
        """The product of block-scaled FP8 or FP4 operands, and its largest magnitude before conversion."""
        values = (a, b, out, workspace, sfa, sfb, amax_out)
        return self._dispatch(AMAX, values, (config, out_dtype, sf_vec_size), stream)
    # fmt: on


class _Unpacked(Operations):
    def _dispatch(self, form: Form, values: tuple, options: tuple, stream: Any) -> Any:
        return form, values, options, stream


#: Its operations return what they would dispatch.
UNPACKED = _Unpacked()


def unpack(op: str, arguments: tuple, keywords: dict[str, Any]) -> tuple[Form, tuple, tuple, int | None]:
    """A call's form, values, options and stream."""
    if op not in CHOICES["op"]:
        raise ArgumentError(f"the operation is {op!r}; it must be one of {', '.join(CHOICES['op'])}")
    form, values, options, stream = getattr(UNPACKED, op)(*arguments, **keywords)
    return form, values, options, None if stream is None else stream_handle(stream)
