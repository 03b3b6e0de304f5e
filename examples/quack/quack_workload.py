"""quack's public functions, forward and backward. `run` is the capture, and `check_quack` compares it with torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import quack
import torch
import torch.nn.functional as F
from quack.linear import linear_func
from quack.rotary import apply_rotary_emb
from quack.topk import topk

WIDTH, HEAD = 1024, 128


def rotary(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    (first, second), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
    return torch.cat((first * cos - second * sin, first * sin + second * cos), -1)


#: quack's function, and torch's.
FUNCTIONS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "softmax": (quack.softmax, lambda x: x.softmax(-1)),
    "cross_entropy": (quack.cross_entropy, F.cross_entropy),
    "rmsnorm": (quack.rmsnorm, lambda x, weight: F.rms_norm(x, (WIDTH,), weight, 1e-6)),
    "topk": (lambda x: topk(x, 8)[0], lambda x: x.topk(8).values),
    "rotary": (apply_rotary_emb, rotary),
    # Tuning would time every kernel that quack has.
    "linear": (lambda x, weight: linear_func(x, weight, tuned=False), F.linear),
}


def inputs(device: torch.device, op: str, rows: int) -> list[torch.Tensor]:
    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device, dtype=torch.bfloat16).requires_grad_(op != "rotary" or len(shape) > 2)

    if op == "topk":
        # No two values in a row are equal, so the gradient is unique.
        return [(torch.rand(rows, 256, device=device).argsort().bfloat16() / 64).requires_grad_()]
    if op == "cross_entropy":
        return [random(rows, WIDTH), torch.randint(WIDTH, (rows,), device=device)]
    if op == "rotary":
        return [random(2, rows, 4, HEAD), random(rows, HEAD // 2), random(rows, HEAD // 2)]
    return [random(rows, WIDTH), *{"softmax": [], "rmsnorm": [random(WIDTH)], "linear": [random(512, WIDTH)]}[op]]


def forward_and_backward(function: Callable[..., Any], tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    result = function(*tensors)
    upstream = (torch.arange(result.numel(), device=result.device) % 7 - 2).view(result.shape).to(result.dtype)
    return [result, *torch.autograd.grad(result, [it for it in tensors if it.requires_grad], upstream)]


def run(device: torch.device, op: str) -> None:
    forward_and_backward(FUNCTIONS[op][0], inputs(device, op, 256))


def check_quack(device: torch.device, op: str) -> None:
    for rows in (8, 256, 3000):
        tensors = inputs(device, op, rows)
        wide = [
            it.detach().double().requires_grad_(it.requires_grad) if it.is_floating_point() else it for it in tensors
        ]
        results = forward_and_backward(FUNCTIONS[op][0], tensors)
        for result, exact in zip(results, forward_and_backward(FUNCTIONS[op][1], wide), strict=True):
            # A backward pass reads a result that was rounded to bf16, and rounds its own.
            torch.testing.assert_close(
                result.double(), exact, rtol=2**-6, atol=2**-9 * float(exact.detach().abs().max())
            )
