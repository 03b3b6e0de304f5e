"""A model with a patch embedding, and a comparison of a converted one with torch's."""

import copy

import torch
from torch import nn


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.down(nn.functional.gelu(self.up(x)))


class Stem(nn.Module):
    def __init__(self, *arguments, **keywords):
        super().__init__()
        self.conv, self.mlp = nn.Conv2d(*arguments, **keywords).bfloat16(), MLP().bfloat16()


def image(conv):
    height, width = conv.kernel_size
    return torch.randn(5, conv.in_channels, 2 * height, 3 * width).to(conv.weight).requires_grad_()


def expect_alike(ours, stock):
    """Each result is within a rounding to bf16 of the exact one, and is laid out as torch's is."""
    x, exact = image(stock), copy.deepcopy(stock).double()
    out, want = ours(x), exact(x.double())
    grad = torch.randn_like(out)
    found = out, *torch.autograd.grad(out, [x, *ours.parameters()], grad)
    wanted = want, *torch.autograd.grad(want, [x, *exact.parameters()], grad.double())
    assert out.stride() == want.stride() and out.dtype == x.dtype
    for got, expected in zip(found, wanted, strict=True):
        torch.testing.assert_close(got.double(), expected.double(), rtol=2**-7, atol=1e-5)
