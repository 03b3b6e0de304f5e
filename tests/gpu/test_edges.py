"""A tile on the matrix's edge is loaded by one of several loops, according to how much of it is inside."""

import pytest

pytest.importorskip("torch")

import torch

from cubinery._spec.variant import Variant

from .support import ints, nans, product

pytestmark = pytest.mark.gpu

K = 136


def plain_kernels(lib):
    """One for each tiling and layout of a dense bf16 product."""
    found = {}
    for kernel in (kernel for index in lib.indexes for kernel in index.kernels):
        v = kernel.variant
        is_dense = isinstance(v, Variant) and (v.provider, v.op, v.ragged) == ("native", "gemm", "none")
        if is_dense and v.dtype == v.b_dtype == v.out_dtype == "bf16" and not v.options() and not v.function:
            found.setdefault((v.layout, v.tile, v.cluster, v.swap_ab, v.pingpong), kernel)
    return list(found.values())


def laid_out(matrix, transposed):
    return matrix.mT.contiguous().mT if transposed else matrix


def test_every_share_of_a_cluster_inside_the_matrix(lib):
    a, b = ints(1024, K), ints(1024, K)
    want, kernels = product(a, b).bfloat16(), plain_kernels(lib)
    assert kernels
    for kernel in kernels:
        v, only = kernel.variant, lib.only(kernel.name)
        x, w = laid_out(a, v.layout[0] == "m"), laid_out(b, v.layout[1] == "n")
        out = laid_out(nans(1024, 1024), v.layout[2] == "m")
        rows, cols = (min(1024, size * count) for size, count in zip(v.tile, v.cluster, strict=False))
        sizes = [(2 + step % (rows - 1), 2 + step % (cols - 1)) for step in range(0, max(rows, cols), 13)]
        right = []
        for turn, (m, n) in enumerate(sizes):
            # Lines that a call fails to load would still be in shared memory from the call before, so signs alternate.
            sign = (-1) ** turn
            only.gemm((sign * x)[:m], (sign * w)[:n], out=out.fill_(0.5)[:m, :n])
            right.append((out[:m, :n] == want[:m, :n]).all())
        wrong = [size for size, ok in zip(sizes, torch.stack(right).tolist(), strict=True) if not ok]
        assert not wrong, f"{kernel.name} is wrong for m and n of {wrong}"
