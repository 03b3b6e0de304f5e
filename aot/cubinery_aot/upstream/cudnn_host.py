"""The host function around cuDNN's block-scaled kernel, which takes the batch last and counts e2m1 values singly."""

from __future__ import annotations

import cutlass
from cudnn.gemm.cutedsl.dense.amax.dense_blockscaled_gemm_persistent_amax import (
    Sm100BlockScaledPersistentDenseGemmKernel,
)
from cutlass import cute

from cubinery._spec.variant import Variant
from cubinery_aot.hopper.symbols import named
from cubinery_aot.interface.arguments import GemmArguments
from cubinery_aot.interface.base import KernelSource

_SCALES = {"e8m0": cutlass.Float8E8M0FNU, "e4m3": cutlass.Float8E4M3FN}


def source(v: Variant) -> KernelSource:
    assert v.tile

    @cute.jit(preprocess=False)
    def gemm(a, b, out, sfa, sfb, amax, resident_clusters, stream) -> None:  # type: ignore[no-untyped-def]
        kernel = Sm100BlockScaledPersistentDenseGemmKernel(v.sf_vec_size, v.block_tile, v.cluster)
        named(type(kernel).kernel, v)
        # It lays the scales out by the operands' shapes, and takes only their addresses.
        scales = (_at(cute.recast_ptr(it, dtype=_SCALES[str(v.sf_dtype)])) for it in (sfa, sfb))
        operands = (_batch_last(it, v.dtype) for it in (a, b))
        kernel(*operands, *scales, _batch_last(out, v.out_dtype), _at(amax), resident_clusters, stream)

    return GemmArguments(v).source(gemm)


def _at(pointer: cute.Pointer) -> cute.Tensor:
    return cute.make_tensor(pointer, cute.make_layout((1,)))


def _batch_last(tensor: cute.Tensor, dtype: str) -> cute.Tensor:
    start, (l, rows, cols), (batch, down, across) = tensor.iterator, tensor.shape, tensor.stride
    if dtype == "e2m1":
        start, cols = cute.recast_ptr(start, dtype=cutlass.Float4E2M1FN), cols * 2
        batch, down = (cute.assume(step * 2, divby=32) for step in (batch, down))
    return cute.make_tensor(start, cute.make_layout((rows, cols, l), stride=(down, across, batch)))
