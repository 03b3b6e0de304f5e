"""Sizes, views and aliasing."""

import math

import pytest

pytest.importorskip("torch")

import torch

import cubinery
from cubinery._spec.variant import VECTORS

from .support import DEVICE, TILE, assert_exact, assert_verifies, full, int32, ints, nans, offsets, product

pytestmark = pytest.mark.gpu

EVERY_TERM = {"epilogue": ("c", *VECTORS)}
OPERATIONS = {
    "gemm": EVERY_TERM,
    "mnn": {"layout": "mnn"},
    "gemm_act": {"op": "gemm_act", "activation": "silu", "epilogue": ("rowvec_bias", "preact")},
    "gemm_gated": {"op": "gemm_gated", "epilogue": ("preact",)},
    "gemm_sq_reduce": {"op": "gemm_sq_reduce", "epilogue": ("c", "rowvec_scale")},
    "fp8": {"dtype": "e4m3", "epilogue": ("rowvec_scale", "colvec_scale")},
    "gemm_amax": {"op": "gemm_amax", "dtype": "e4m3"},
}


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 70, 90), (70, 1, 90), (70, 90, 1), (1, 1, 1), (70, 90, 0)])
def test_sizes_of_one_and_an_empty_k(lib, name, m, n, k):
    n *= 2 if name == "gemm_gated" else 1
    assert_verifies(lib, OPERATIONS[name], m=m, n=n, k=k, scalars="absent" if name == "gemm_amax" else "numbers")


@pytest.mark.parametrize(("m", "n"), [(0, 64), (64, 0), (0, 0)])
def test_an_empty_output(lib, m, n):
    around = full((80, 80), 7)
    lib.gemm(ints(m, 64), ints(n, 64), out=around[:m, :n])
    assert (around == 7).all()
    assert lib.gemm(ints(m, 64), ints(n, 64)).shape == (m, n)


def test_no_columns_sum_to_zero(lib):
    _, sum_sq = lib.gemm_sq_reduce(ints(40, 64), ints(0, 64), sum_sq_out=nans(40, dtype=torch.float32))
    assert (sum_sq == 0).all()


@pytest.mark.parametrize("m", [1, 16, 200, 1100])
@pytest.mark.parametrize("layout", ["kkn", "knn", "mnn"])
def test_whatever_the_selection_picks(lib, layout, m):
    assert_verifies(lib, {"layout": layout}, m=m, n=2056, k=520)


@pytest.mark.parametrize("scheduler", ["static", "dynamic", "grid"])
@pytest.mark.parametrize("swizzle", [1, 3, 64])
def test_schedulers_and_swizzle_sizes(lib, scheduler, swizzle):
    config = cubinery.Config(**TILE, scheduler=scheduler, max_swizzle_size=swizzle)
    assert_verifies(lib, EVERY_TERM, config, l=3, m=1400, n=1700, k=72, permute=True)


def test_more_than_two_to_the_31_elements(lib):
    rows = 2**25 + 133
    a = torch.empty(rows, 64, dtype=torch.bfloat16, device=DEVICE).random_(-2, 3)
    out, b = torch.full_like(a, math.nan), ints(64, 64)
    assert a.numel() > 2**31
    ends = int32([0, 1, 2**24, 2**25 - 1, 2**25, rows - 2, rows - 1])
    want = product(a[ends], b)

    lib.gemm(a, b, out=out, c=a)
    assert_exact(out[ends], want + a[ends])
    out.fill_(math.nan)
    lib.gemm(a, torch.stack((b, b)), out=out, cu_seqlens_m=offsets([rows - 3, 3]))
    assert_exact(out[ends], want)
    assert_exact(lib.gemm(a, b[None], cu_seqlens_m=offsets([len(ends)]), a_idx=ends), want)

    # The second batch starts past element 2^31.
    batches, results = (tensor.as_strided((2, 100, 64), (2**31 + 64, 64, 1)) for tensor in (a, out))
    lib.gemm(batches, torch.stack((b, -b)), out=results.fill_(math.nan))
    assert_exact(results[1], product(batches[1], -b))


def test_sliced_views(lib):
    a, b = ints(4, 300, 256)[::2, 3:290:2, 8:109], ints(4, 100, 256)[1::2, 5:82, 16:117]
    big = full((2, 150, 128), 7)
    want = big.double()
    want[:, 2:146, 8:85] = product(a, b)
    lib.gemm(a, b, out=big[:, 2:146, 8:85])
    assert_exact(big, want)


def test_strided_vectors(lib):
    a, b, row, column = ints(70, 64), ints(50, 64), ints(101)[1::2], ints(70, 3)[:, 1]
    assert_exact(lib.gemm(a, b, rowvec_bias=row, colvec_bias=column), product(a, b) + row + column[:, None])


@pytest.mark.parametrize("name", ["a", "b", "c", "out"])
@pytest.mark.parametrize("flaw", ["address", "stride"])
def test_a_misaligned_view_is_refused_before_any_launch(lib, name, flaw):
    tensors = {key: full((64, 64), 7) for key in ("a", "b", "c", "out")}
    wide = torch.full((64, 72 if flaw == "address" else 68), 7, dtype=torch.bfloat16, device=DEVICE)
    tensors[name] = wide[:, 1:65] if flaw == "address" else wide[:, :64]
    with pytest.raises(cubinery.ArgumentError, match="16"):
        lib.gemm(tensors["a"], tensors["b"], c=tensors["c"], out=tensors["out"])
    assert (tensors["out"] == 7).all()


def test_leading_dimensions(lib):
    x, w = ints(2, 3, 37, 64), ints(72, 64)
    assert_exact(lib.gemm(x, w), product(x, w))
    assert_exact(lib.gemm(x[0, 0, 0], w), product(x[0, 0, 0], w))


def test_a_vocabulary_of_50257(lib):
    x, w = ints(33, 128), ints(50257, 128)
    logits = lib.gemm(x, w)
    assert_exact(logits, product(x, w))
    # The padded stride lets the result go straight into the backward product.
    assert_exact(lib.gemm(logits.clamp_(-2, 2), w.T), product(logits, w.T))


def test_c_may_be_out(lib):
    a, b, c = ints(2900, 72), ints(2501, 72), ints(2900, 2501)
    want = 2 * product(a, b) - 3 * c.double()
    assert lib.gemm(a, b, c=c, out=c, alpha=2, beta=-3) is c
    assert_exact(c, want)


def test_a_zero_beta_ignores_nans_in_c(lib):
    a, b = ints(130, 64), ints(70, 64)
    assert_exact(lib.gemm(a, b, c=nans(130, 70), beta=0), product(a, b))


def test_add_to_output_accumulates(lib):
    a, b, out = ints(300, 72), ints(203, 72), ints(300, 203, dtype=torch.float32)
    want = out + 3 * product(a, b)
    for _ in range(3):
        lib.gemm(a, b, out=out, add_to_output=True)
    assert_exact(out, want)
