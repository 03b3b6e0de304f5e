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
    """The GEMMs, as methods of a library. `gemm` describes the arguments that they share."""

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
        """The product `a @ b.mT`, as `F.linear` has it: plain, batched, or as a grouped GEMM (varlen).

        In fp32, and rounded once:

            out = alpha · (a @ b.mT) · colvec_scale[m] · rowvec_scale[n] + beta · c + rowvec_bias[n] + colvec_bias[m]

        Arrays are on one GPU, and of torch, CuPy or any library with DLPack or the CUDA array interface. A matrix is
        contiguous in either of its last two dimensions, and its address and other strides are multiples of 16 bytes.
        Nothing is copied, nothing waits for the GPU, and there is no gradient. `c` and the four vectors are fp32, bf16
        or fp16, each on its own.

        Args:
            a: `(..., k)` beside a 2-D `b`, or else `(l, m, k)` or `(m, k)`. bf16 or fp16; or e4m3 or e5m2, contiguous
                in k.
            b: `(n, k)` or `(l, n, k)`, of `a`'s type. The two FP8 types may be mixed. Beside a 16-bit `a`, it may be a
                `cubinery.torch.PackedWeight` of 4 bits.
            out: Where to write: `a`'s shape with n in place of k. By default torch or CuPy allocates it, with its rows
                padded to 16 bytes. Other libraries must pass it.
            out_dtype: "fp32", "bf16", "fp16", "e4m3" or "e5m2", or such a torch dtype. By default it is `out`'s, or
                `a`'s, or bf16 for FP8. An FP8 output saturates.
            alpha, beta: A number, or a one-element fp32 array that is read on the device. `alpha` also carries FP8's
                per-tensor scales. The number `beta=0` ignores `c`, NaNs included; `beta` without `c` gets a warning.
            c: A residual of the output's shape, in a layout of its own. It may lack the batch dimension, or be `out`.
            rowvec_bias, rowvec_scale: `(n,)` or `(l, n)`, with any strides: a layer's bias; FP8's per-channel scales.
            colvec_bias, colvec_scale: `(m,)`, or the output's shape without n. FP8's per-token scales go here.
            add_to_output: Add to what `out` holds, as for a sum of gradients. Not with groups of rows or an FP8 output.
            rounding: "nearest", or "stochastic" for a bf16 output. That is unbiased, and keeps exact values,
                infinities and NaNs.
            sr_seed: The seed of stochastic rounding, of which the low 32 bits count: an int, which a graph's replay
                repeats, or a one-element integer array. With an element's position, it alone decides the random bits.
            cu_seqlens_m: int32 `(l + 1,)` offsets that cut the rows into groups, as for experts. `a` is then
                `(total_m, k)`, contiguous in k, and the output `(total_m, n)`, contiguous in n. Group i uses `b[i]`.
            cu_seqlens_k: int32 `(l + 1,)` offsets that cut k into groups, as for experts' weight gradients. `a` is then
                `(m, total_k)`, contiguous in m, `b` is `(n, total_k)`, contiguous in n, and the output is `(l, m, n)`.
            a_idx: int32 `(total_m,)` or `(total_k,)`, beside those offsets: the rows or columns to gather from an `a`
                of any extent. Indices may repeat.
            batch_idx_permute: int32 `(l,)`: the order in which batches or groups are scheduled. The result is the same.
            a_scale: For block-scaled FP8, fp32 `(..., ceil(k / 128))` with any strides, as `quantize_fp8` gives it.
            b_scale: Beside it, fp32 `([l,] ceil(n / 128), ceil(k / 128))`, which is a checkpoint's `weight_scale_inv`
                as stored; or `([l,] n, ceil(k / 128))`, as for a weight gradient.
            masked_m: int32 `(l,)`, for an `a` of `(l, m, k)`: only so many rows of each batch are used and written. It
                is read on the device, so a graph follows it, and clamped to the range from 0 to m.
            expected_m: The typical count in `masked_m`, by default m. It only chooses the kernel.
            m_indices: int32 `(total_m,)`, in place of `cu_seqlens_m`. Each run of 128 rows takes the matrix of `b` that
                its first entry names, in any order. A run that starts with a negative entry is not written.
            accumulate: For FP8. "exact" moves the tensor cores' sum to fp32 after every 128 products. "fast" never
                does, and loses low bits as k grows.
            batch_invariant: Make a row's bits independent of m, of its position and of the other rows. Not with
                `cu_seqlens_k` or stochastic rounding.
            config: A `Config`, which narrows the choice of kernel.
            stream: A handle, or a stream of torch, CuPy, cuda.core or cuda.bindings. By default `a`'s library's current
                one.
            workspace: Scratch memory, for a kernel that needs some: a contiguous array with any contents, aligned to
                128 bytes, that no concurrent call uses. By default torch or CuPy allocates it.

        Returns:
            `out`.

        Raises:
            ArgumentError: An argument breaks a rule. Nothing was launched.
            NoKernelError: No kernel serves the call. The message has the manifest entry to add.

        Example:
            y = cubinery.gemm(x, w, rowvec_bias=bias)
            cubinery.gemm(dy.T, x.T, out=grad, add_to_output=True)
            rows = cubinery.gemm(x, experts, cu_seqlens_m=offsets, a_idx=tokens)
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
        """An activation of `gemm`'s unrounded result x, in the same kernel. A NaN stays a NaN.

        Args:
            a, b: `(..., k)` and `(n, k)`, or any operands of `gemm`.
            activation: `None`, "relu", "relu_sq" (its square), "silu", "tanh", "gelu_erf" (torch's GELU),
                "gelu_tanh_approx" (its `approximate="tanh"`) or "quick_gelu" (x · sigmoid(1.702 x)).
            preact_out: Gets x itself, for a backward pass: fp32, bf16 or fp16, of the output's shape.
            out_scale: fp32 `(..., ceil(n / 128))`, with any strides. The output is then e4m3, as `quantize_fp8` would
                make it from the fp32 result, and its scales are written here. Not with a `PackedWeight`.
            out, out_dtype, alpha, beta, c, rowvec_bias, colvec_bias, rowvec_scale, colvec_scale, cu_seqlens_m, a_idx,
            batch_idx_permute, a_scale, b_scale, masked_m, expected_m, accumulate, batch_invariant, config, stream,
            workspace: As in `gemm`.

        Returns:
            `out`, which is `(..., n)`.

        Example:
            h = cubinery.gemm_act(x, w, rowvec_bias=bias, activation="gelu_tanh_approx")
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
        """The gate and up projections of a gated MLP, such as SwiGLU, and the gate itself, in one kernel.

        The columns of `gemm`'s unrounded result pair up as a gate g and an up u. The vectors, `c` and `preact_out` have
        all n columns, in the weight's order, and the output has n / 2. A NaN stays a NaN.

        Args:
            a: `(..., k)`, or as in `gemm`.
            b: Both projections in one `([l,] n, k)`, or the pair `(w_gate, w_up)`.
            activation: "swiglu" (silu(g) · u), "geglu" (tanh's GELU of g, times u), "reglu" (relu(g) · u), "glu"
                (sigmoid(g) · u) or "swiglu_oai" (g · sigmoid(1.702 g) · (u + 1)).
            gate_layout: "interleaved" pairs the columns 2j and 2j + 1, and is the default for one weight. "concat"
                pairs j and n / 2 + j, and is that of a pair. With it, `c` and `preact_out` are slow unless n / 2 of
                their elements make a multiple of 16 bytes.
            out, out_dtype: bf16 or fp16, and contiguous in n.
            preact_out: Gets the n columns before the clamp and the gate: fp32, bf16 or fp16, contiguous in n.
            limit: A number or a one-element fp32 array. The gate then takes min(g, limit) and u clamped to ±limit, as
                gpt-oss does at 7.
            b_scale: As in `gemm`, and a pair if `b` is.
            out_scale: fp32 `(..., ceil(n / 256))`. The output is then e4m3 with these scales, as in `gemm_act`.
            alpha, beta, c, rowvec_bias, colvec_bias, rowvec_scale, colvec_scale, cu_seqlens_m, a_idx,
            batch_idx_permute, a_scale, masked_m, expected_m, accumulate, batch_invariant, config, stream,
            workspace: As in `gemm`.

        Returns:
            `out`, which is `(..., n / 2)`.

        Example:
            h = cubinery.gemm_gated(x, (w_gate, w_up))
            h = cubinery.gemm_gated(x, experts, gate_layout="concat", cu_seqlens_m=offsets, a_idx=tokens)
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
        """The backward pass of a down projection and of the activation before it, in one kernel.

        With `h = activation(preact)`, `dy = alpha · (a @ b.mT)` is taken as the gradient of `h · colvec_scale`. At a
        bend the slope is torch's: 0 for "relu" at 0.

        Args:
            a, b: The gradient of the projection's output, `(..., k)`, and its transposed weight, `(n, k)`; or any
                operands of `gemm`.
            preact: What the forward call wrote to `preact_out`: `(..., n)` of bf16 or fp16, contiguous in n.
            activation: That of the forward `gemm_act`.
            out, out_dtype: Of `preact`'s shape and type, and contiguous in n. It may be `preact`.
            postact_out: `(..., n)` of that type. Gets `h · colvec_scale`, which the down weight's gradient needs.
            colvec_reduce_out: Contiguous fp32 `(...)`. Gets each row's sum of `h · dy`, which is the gradient of
                `colvec_scale`, and the same on every run.
            colvec_scale: `(...)`: in an expert layer, each row's routing weight.
            alpha, a_scale, b_scale, masked_m, expected_m, cu_seqlens_m, a_idx, batch_idx_permute, accumulate,
            batch_invariant, config, stream, workspace: As in `gemm`. `a_idx` gathers only `a`.

        Returns:
            `out`, the gradient of `preact`.

        Example:
            d_preact = cubinery.gemm_dact(d_out, w_down.mT, preact, activation="gelu_erf")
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
        """The backward pass of a down projection and of the gate before it, in one kernel.

        Args:
            a, b: The gradient of the projection's output, `(..., k)`, and its transposed weight, `(n, k)`.
            preact: What `gemm_gated` wrote to `preact_out`: `(..., 2n)` of bf16 or fp16, contiguous in n.
            activation, gate_layout, limit: Those of that call. At the limit, the slope is that of no clamp, as torch's.
            out, out_dtype, postact_out, colvec_reduce_out, colvec_scale: As in `gemm_dact`. `postact_out` is
                `(..., n)`.
            alpha, a_scale, b_scale, masked_m, expected_m, cu_seqlens_m, a_idx, batch_idx_permute, accumulate,
            batch_invariant, config, stream, workspace: As in `gemm`. `a_idx` gathers only `a`.

        Returns:
            `out`, the gradient of `preact`.

        Example:
            d_preact = cubinery.gemm_dgated(d_out, w_down.mT, preact, gate_layout="concat")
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
        """A product, a residual and each row's sum of squares: the first half of a fused RMSNorm.

        With the unrounded `x = alpha · (a @ b.mT) + beta · c`, the output is `x · rowvec_scale`, and the sum is of
        `x²`. A small second launch adds up the tiles' sums in order, so they are the same on every run.

        Args:
            a, b: `(..., k)` and `(n, k)`, or any operands of `gemm`.
            sum_sq_out: Where to write the sums: contiguous fp32 `(...)`. By default it is allocated.
            c: The residual, `(..., n)`.
            rowvec_scale: The norm's weight, `(n,)` or `(l, n)`.
            out, out_dtype, alpha, beta, cu_seqlens_m, a_idx, batch_idx_permute, a_scale, b_scale, masked_m, expected_m,
            accumulate, batch_invariant, config, stream, workspace: As in `gemm`.

        Returns:
            `(out, sum_sq)`.

        Example:
            h, sum_sq = cubinery.gemm_sq_reduce(attn, w_o, c=residual, rowvec_scale=gamma)
            q = cubinery.gemm(h, w_q, colvec_scale=torch.rsqrt(sum_sq / h.shape[-1] + eps))
        """

    @_operation
    def gemm_amax(
        self, a: Tensor, b: Tensor, sfa: Tensor, sfb: Tensor, *,
        out: Tensor = None, out_dtype: Any = None, amax_out: Tensor = None, sf_vec_size: int | None = None,
        batch_invariant: bool = False, config: Config | None = None, stream: Any = None, workspace: Tensor = None,
    ) -> tuple[Tensor, Tensor]:
        """The product `a @ b.mT` of MXFP8, MXFP4 or NVFP4 operands, and its largest magnitude.

        Args:
            a, b: `(m, k)` and `(n, k)`, or both with the same batch dimension. e4m3 or e5m2, in any layout; or e2m1,
                contiguous in k and packed two to a byte, low nibble first, as `uint8` or `float4_e2m1fn_x2`.
            sfa, sfb: Their scales, in the layout that `cubinery.torch.pack_scales` makes. e8m0 is `float8_e8m0fnu`,
                `int8` or, with a block of 32, `uint8`. NVFP4's are e4m3.
            out, out_dtype: fp32 by default, or bf16 or fp16. e2m1 operands also allow e4m3, e5m2 and e2m1, which
                saturate. An e2m1 output is contiguous in n.
            amax_out: One fp32 element, which needs no initialising. By default it is allocated.
            sf_vec_size: How many values share a scale: 32, or 16 with e4m3 scales. MXFP4 also allows 16.
            batch_invariant, config, stream, workspace: As in `gemm`.

        Returns:
            `(out, amax)`. `amax` is over all batches, and is taken before the conversion to the output's type.

        Example:
            (a, sfa), (b, sfb) = (cubinery.torch.quantize(it, "nvfp4") for it in (x, w))
            y, amax = cubinery.gemm_amax(a, b, cubinery.torch.pack_scales(sfa), cubinery.torch.pack_scales(sfb))
        """
