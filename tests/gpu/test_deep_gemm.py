"""The shapes of DeepGEMM's own FP8 tests through our module of its signatures, and a few in bf16."""

import random

import pytest

pytest.importorskip("torch")

from fp8_support import DeepGemmCases

pytestmark = pytest.mark.gpu
FP8, BF16 = DeepGemmCases("cuda"), DeepGemmCases("cuda", fp8=False)
LAYERS = [(2112, 7168), (576, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048)]
EXPERTS = [(6144, 7168), (7168, 3072), (4096, 4096), (4096, 2048)]


def sizes(groups, mean):
    draw = random.Random(0)
    return [int(mean * draw.uniform(0.7, 1.3)) for _ in range(groups)]


@pytest.mark.parametrize(("n", "k"), LAYERS)
def test_forward_and_backward(n, k):
    for m in (1, 128, 4096):
        FP8.dense(m, n, k)
    FP8.dense(4096, k, n)
    for accumulates in (False, True):
        FP8.dense(n, 4096, k, accumulates=accumulates)


@pytest.mark.parametrize(("n", "k"), EXPERTS)
def test_contiguous_and_masked(n, k):
    for groups, mean in ((4, 8192), (8, 4096)):
        FP8.contiguous(sizes(groups, mean), n, k, use_psum_layout=groups == 8)
    for groups, mean in ((32, 192), (6, 1024), (32, 20), (6, 20)):
        FP8.masked(sizes(groups, mean), 4096, n, k)


@pytest.mark.parametrize(("m", "n"), [(4096, 7168), (7168, 2048)])
@pytest.mark.parametrize("groups", [4, 8, 16])
def test_k_grouped(groups, m, n):
    FP8.k_grouped(m, n, [0, *(-(-k // 128) * 128 for k in sizes(groups - 1, 32768 // groups))], "nt")


@pytest.mark.parametrize("cases", [FP8, BF16], ids=["fp8", "bf16"])
def test_other_layouts_and_groups_in_any_order(cases):
    for layout in ("nt", "nn", "tn", "tt"):
        cases.dense(208, 400, 528, layout)
    for layout in ("nt", "nn"):
        cases.contiguous([130, 0, 5, 700], 400, 512, order=[3, 1, 0, 2], layout=layout)
    cases.masked([3, 0, 256], 256, 400, 512)
    cases.k_grouped(208, 400, [256, 0, 128], "tn")
