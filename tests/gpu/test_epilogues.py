"""Activations, the square sum and stochastic rounding."""

import math

import pytest

pytest.importorskip("torch")

import torch

import cubinery
from cubinery._spec.operations import ACTIVATIONS, GATES
from cubinery_aot.verify import reference

from .support import DEVICE, TILE, assert_exact, full, int32, ints, nans, product

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", [*ACTIVATIONS, *GATES])
def test_nan_in_gives_nan_out(lib, name):
    a, b = ints(70, 64), ints(96, 64)
    # For a gate, column 4 is a gate's and column 11 an up's.
    a[3, 5] = b[4, 0] = b[11, 0] = math.nan
    operation = lib.gemm_gated if name in GATES else lib.gemm_act
    preact = full((70, 96), 0)
    out = operation(a, b, activation=None if name == "none" else name, preact_out=preact)
    x = product(a, b)
    assert_exact(preact, x)
    assert torch.equal(out.isnan(), (x[:, ::2] + x[:, 1::2] if name in GATES else x).isnan())


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_far_from_zero(lib, name):
    """An exponential that overflows must not turn into a NaN."""
    bias = torch.tensor([-1e9, -1e4, -200, -100, 100, 200, 1e4, 1e9], device=DEVICE).bfloat16()
    out = lib.gemm_act(full((1, 8), 0), ints(8, 8), rowvec_bias=bias, activation=None if name == "none" else name)
    torch.testing.assert_close(out[0], reference.ACTIVATIONS[name](bias.double()).bfloat16())


def test_the_three_gate_layouts_agree(lib):
    x, gate, up = ints(150, 64), ints(200, 64) / 8, ints(200, 64)
    interleaved = lib.gemm_gated(x, torch.stack((gate, up), 1).flatten(0, 1))
    torch.testing.assert_close(interleaved, reference.GATES["swiglu"](product(x, gate), product(x, up)).bfloat16())
    assert_exact(lib.gemm_gated(x, torch.cat((gate, up)), gate_layout="concat"), interleaved)
    assert_exact(lib.gemm_gated(x, (gate, up), gate_layout="concat"), interleaved)


def test_the_square_sum_comes_before_the_scale(lib):
    a, b, c, gamma = ints(2, 150, 64), ints(2, 333, 64), ints(2, 150, 333), ints(333)
    out, sum_sq = lib.gemm_sq_reduce(a, b, c=c, rowvec_scale=gamma)
    x = product(a, b) + c
    assert_exact(out, x * gamma)
    assert_exact(sum_sq, x.square().sum(2))


def test_the_square_sum_repeats(lib):
    a, b = (torch.randn(rows, 256, device=DEVICE).bfloat16() for rows in (2000, 4100))
    first, *others = (lib.gemm_sq_reduce(a, b)[1] for _ in range(8))
    assert all(torch.equal(first, other) for other in others)


def rounded(lib, x, seed, **config):
    """The product is zero, so this rounds `x` itself."""
    *l, m, n = x.shape
    a, b, out = full((*l, m, 8), 0), full((*l, n, 8), 0), nans(*x.shape)
    config = cubinery.Config(**{**TILE, **config})
    return lib.gemm(a, b, c=x, out=out, rounding="stochastic", sr_seed=seed, config=config)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("fraction", [1 / 1024, 0.25, 0.5, 0.875])
def test_stochastic_rounding_is_unbiased(lib, sign, fraction):
    step = 2**-7
    out = sign * rounded(lib, full((2, 1024, 1024), sign * (1 + fraction * step), torch.float32), 1).double()
    up = (out == 1 + step).double()
    assert ((out == 1) | (up == 1)).all()
    assert abs(up.mean() - fraction) < 6 * math.sqrt(fraction * (1 - fraction) / up.numel())


def test_stochastic_bits_are_independent(lib):
    x = full((2, 1024, 1024), 1 + 2**-8, torch.float32)
    coins, next_seed = ((rounded(lib, x, seed) > 1).double() * 2 - 1 for seed in (5, 6))
    pairs = {"seeds": (coins, next_seed), "batches": (coins[0], coins[1]), "transpose": (coins[0], coins[0].T)}
    for dim in (1, 2):
        for shift in (1, 2, 8, 64, 128):
            pairs[f"shift {shift} of dimension {dim}"] = coins, coins.roll(shift, dim)
        pairs[f"seeds, shifted in dimension {dim}"] = coins, next_seed.roll(1, dim)
    for name, (first, second) in pairs.items():
        assert abs((first * second).mean()) < 8 / math.sqrt(first.numel()), name
    # No row or column leans to one side.
    assert max(coins.mean(dim).abs().max() for dim in (1, 2)) < 6.5 / math.sqrt(1024)


def test_stochastic_rounding_depends_on_the_seed_and_not_the_tile(lib):
    x, seed = torch.randn(2, 333, 520, device=DEVICE), 2**32 - 5
    first = rounded(lib, x, seed)
    assert torch.equal(first, rounded(lib, x, seed))
    assert torch.equal(first, rounded(lib, x, int32([seed - 2**32])))
    assert torch.equal(first, rounded(lib, x, seed, tile=(64, 128), pingpong=True))
    assert (first != rounded(lib, x, seed - 2**31)).double().mean() > 0.25


def test_stochastic_rounding_keeps_exact_values_infinities_and_nans(lib):
    largest = torch.finfo(torch.bfloat16).max
    row = torch.tensor([0, 1, -1.5, largest, -largest, math.inf, -math.inf, math.nan], device=DEVICE)
    x = row.repeat(512, 32)
    assert_exact(rounded(lib, x, 3), x)
