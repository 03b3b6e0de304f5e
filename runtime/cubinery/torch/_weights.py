"""A layer's weight in any of its formats, and the product with it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cubinery._device.arrays import row_major
from cubinery._quantize import quantize_fp8
from cubinery._spec.block_scales import SCALE_BLOCK, blocks
from cubinery._spec.packing import PACKED
from cubinery.torch import _gradients
from cubinery.torch._exported import differentiable_linear
from cubinery.torch._four_bit.weight import placeholder
from cubinery.torch._gradients import Settings, library_of
from cubinery.torch._operands import is_transposed, prepare

FP8 = torch.float8_e4m3fn


class Weight(NamedTuple):
    #: `(..., n, k)`: whatever the calls take as B.
    matrix: Any
    bias: Tensor | None = None
    #: With an FP8 matrix: `(..., n / 128, k / 128)` for its blocks, or `(n,)` for its rows.
    scale: Tensor | None = None

    @property
    def is_quantized(self) -> bool:
        """It then has no gradient, and autocast leaves it alone."""
        return self.scale is not None or not isinstance(self.matrix, Tensor)

    @property
    def has_blocks(self) -> bool:
        return self.scale is not None and self.scale.dim() > 1

    def frozen_if_quantized(self) -> Weight:
        return self if self.scale is None else Weight(self.matrix.detach(), self.bias, self.scale.detach())

    def widened(self, dtype: torch.dtype) -> Tensor:
        """The numbers that the matrix stands for."""
        if self.scale is None:
            return self.matrix
        if not self.has_blocks:
            return (self.matrix.float() * self.scale.float()[:, None]).to(dtype)
        n, k = self.matrix.shape[-2:]
        made = self.matrix.to(dtype)
        made = F.pad(made, (0, -k % SCALE_BLOCK, 0, -n % SCALE_BLOCK)) if n % SCALE_BLOCK or k % SCALE_BLOCK else made
        in_blocks = made.unflatten(-1, (-1, SCALE_BLOCK)).unflatten(-3, (-1, SCALE_BLOCK))
        in_blocks.mul_(self.scale.float()[..., None, :, None])
        return made[..., :n, :k]


class Form(NamedTuple):
    """What decides which kernels a weight needs."""

    transposed: bool = False
    biased: bool = False
    #: "blocks" or "rows" for FP8, or a packed weight's format.
    scales: str | None = None

    @classmethod
    def of(cls, weight: Weight) -> Form:
        matrix, biased = weight.matrix, weight.bias is not None
        if not isinstance(matrix, Tensor):
            return cls(False, biased, matrix.format)
        transposed = matrix.dim() > 1 and matrix.layout == torch.strided and is_transposed(matrix)
        return cls(transposed, biased, None if weight.scale is None else "blocks" if weight.has_blocks else "rows")

    def serves(self, weight: Weight) -> bool:
        """Whether the kernels for this form still do, after a change to a module's weight."""
        return (self.biased or weight.bias is None) and (self.scales is not None) == weight.is_quantized

    def example(self, empty: Callable[..., Tensor], *shape: int) -> Weight:
        *lead, n, k = shape
        matrix, bias = empty(*lead, k, n).mT if self.transposed else empty(*shape), empty(*lead, n)
        if self.scales in PACKED:
            return Weight(placeholder(self.scales, *shape), bias if self.biased else None)
        if self.scales is None:
            return Weight(matrix, bias if self.biased else None)
        scale = empty(*lead, blocks(n), blocks(k)) if self.scales == "blocks" else empty(n)
        return Weight(matrix.detach().to(FP8), bias if self.biased else None, scale.detach().float())


class Quantized(NamedTuple):
    """Activations in FP8, and the type that they stand for."""

    values: Tensor
    scales: Tensor
    dtype: torch.dtype

    def rows(self, indices: Tensor) -> Quantized:
        """A copy of these rows of a matrix with blocks. Its scales stay contiguous along the rows."""
        values = self.values.view(torch.uint8).index_select(0, indices).view(FP8)
        return Quantized(values, self.scales.mT.index_select(1, indices).mT, self.dtype)


def quantized(how: Settings, x: Tensor, weight: Weight) -> Quantized:
    """As a product with this weight takes them."""
    block = SCALE_BLOCK if weight.has_blocks else None
    return Quantized(*quantize_fp8(library_of(how[0]), x, block, False, None, None, None), x.dtype)


def prepare_layer(x: Any, weights: tuple, optional: bool) -> tuple[bool, Tensor, tuple] | None:
    """`prepare` for an input and some `Weight`s of one format."""
    if weights[0].is_quantized:
        prepared = prepare((x,), optional)
        return prepared and (prepared[0], prepared[1][0], weights)
    given = (x, *[tensor for it in weights for tensor in it[:2]])
    if (prepared := prepare(given, optional)) is None:
        return None
    differentiates, found = prepared
    if is_dynamo_compiling() or found is not given:
        weights = tuple([Weight(*found[at : at + 2]) for at in range(1, len(found), 2)])
    return differentiates, found[0], weights


def project(how: Settings, op: str, x: Any, weight: Weight, up: Any = None, then: Any = None, **options: Any) -> Any:
    """An operation with a weight, or with a gate's pair. The result is in FP8 for a `then` that has blocks."""
    b, bias, scale = weight
    if up is not None:
        b, bias = (b, up.matrix), None if bias is None else torch.cat((bias, up.bias))
    if scale is None:
        return _gradients.multiply(*how, op, x, b, rowvec_bias=bias, **options)
    with torch.no_grad():
        scales = (scale.float(),) if up is None else (scale.float(), up.scale.float())
        if type(x) is not Quantized:
            x = quantized(how, x, weight)
        if weight.has_blocks:
            options.update(a_scale=x.scales, b_scale=scales[0] if up is None else scales)
        else:
            options.update(colvec_scale=x.scales, rowvec_scale=scales[0] if up is None else torch.cat(scales))
        if then is None or not then.has_blocks:
            return _gradients.multiply(*how, op, x.values, b, rowvec_bias=bias, out_dtype=x.dtype, **options)
        lead = tuple(options["a_idx"].shape if "a_idx" in options else x.values.shape[:-1])
        # Contiguous along the rows, which the next product loads fastest.
        out_scale = x.scales.new_empty_strided((*lead, then.scale.shape[-1]), (*row_major(lead), math.prod(lead)))
        out = _gradients.multiply(*how, op, x.values, b, rowvec_bias=bias, out_scale=out_scale, **options)
        return Quantized(out, out_scale, x.dtype)


class _ScaledFunction(torch.autograd.Function):
    """Only the input has a gradient, as adapters on a frozen model need."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, scale: Tensor, name: str, invariant: bool) -> Tensor:
        ctx.save_for_backward(matrix, scale)
        return project(Settings(name, invariant), "gemm", x, Weight(matrix, None, scale))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        matrix, scale = ctx.saved_tensors
        return grad @ Weight(matrix, None, scale).widened(grad.dtype), None, None, None, None


def linear(how: Settings, x: Any, weight: Weight, differentiates: bool) -> Tensor:
    matrix, bias, scale = weight
    if scale is None:
        return differentiable_linear(x, matrix, bias, *how) if differentiates else project(how, "gemm", x, weight)
    if differentiates:
        out = _ScaledFunction.apply(x, *weight.frozen_if_quantized()[::2], *how)
    else:
        out = project(how, "gemm", x, Weight(matrix, None, scale))
    # Few such layers have a bias, so the manifests need no kernels for one.
    return out if bias is None else out + bias.to(out.dtype)
