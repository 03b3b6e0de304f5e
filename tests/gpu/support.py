"""Most tests multiply small integers. Their sums are exact in fp32, so a result has one right value, bit for bit."""

import itertools
import math

import torch

from cubinery._spec.variant import Variant
from cubinery.torch import pack_scales
from cubinery_aot.verify.cases import Case
from cubinery_aot.verify.check import check

DEVICE = torch.device("cuda")
TILE = {"tile": (128, 128), "cluster": (1, 1), "pingpong": False}


def full(shape, value, dtype=torch.bfloat16):
    """With rows padded to 16 bytes."""
    width = max(16, math.ceil(shape[-1] / 16) * 16)
    return torch.full((*shape[:-1], width), value, dtype=torch.float32, device=DEVICE).to(dtype)[..., : shape[-1]]


def nans(*shape, dtype=torch.bfloat16):
    return full(shape, math.nan, dtype)


def ints(*shape, dtype=torch.bfloat16):
    return full(shape, 0, dtype).copy_(torch.randint(-2, 3, shape, device=DEVICE).float())


def int32(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def offsets(sizes):
    return int32([0, *itertools.accumulate(sizes)])


def product(a, b):
    return a.double() @ b.double().mT


def ragged_m_product(a, b, sizes):
    return torch.cat([product(rows, weight) for rows, weight in zip(a.split(sizes), b, strict=True)])


def ragged_k_product(a, b, sizes):
    return torch.stack([product(*pair) for pair in zip(a.split(sizes, 1), b.split(sizes, 1), strict=True)])


def mxfp8(l, rows, k):
    """Values, packed scales of 4 or 8, and the numbers that they stand for."""
    values = ints(l, rows, k, dtype=torch.float8_e4m3fn)
    codes = torch.randint(129, 131, (l, rows, math.ceil(k / 32)), dtype=torch.uint8, device=DEVICE)
    numbers = values.double() * torch.where(codes == 129, 4.0, 8.0).repeat_interleave(32, 2)[..., :k]
    return values, pack_scales(codes).view(torch.float8_e8m0fnu), numbers


def assert_exact(got, want):
    """`got` is `want` rounded to nearest."""
    torch.testing.assert_close(got.float(), want.float().to(got.dtype).float(), rtol=0, atol=0, equal_nan=True)


def assert_verifies(lib, keys, config=None, **case):
    """On random data, by the bound and the guards of `cubinery verify`."""
    variant = Variant.create(**{"op": "gemm", "dtype": "bf16", **keys})
    problems = check(lib, variant, Case(name="test", **case), DEVICE, **({"config": config} if config else {}))
    assert not problems, "\n".join(problems)


def capture(function):
    """A graph of one call, and that call's result."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result
