"""Epilogue functions against their rivals, on a GPU: `python benchmarks/epilogues.py [fusions] [loss]`.

It needs the default kernels and a build of examples/epilogue/kernels.yaml on CUBINERY_PATH. Liger joins if installed.
"""

from __future__ import annotations

import statistics
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import cubinery
from cubinery.torch import linear_cross_entropy
from cubinery_aot.bench import race

QKV, HEAD = (4096, 6144, 4096), (16384, 128256, 4096)
CAP, HEAD_DIM, ROTATED = 30.0, 128, 5120
#: A contest makes its data and compiles its contenders. What it returns does the timing.
Timed = Callable[[], None]


def _random(*shape: int, size: float = 1.0) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16) * size


def _error(got: Tensor, want: Tensor) -> float:
    return float((got - want).norm() / want.norm())


def _soft_cap(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    return CAP * torch.tanh(F.linear(x, w, bias) / CAP)


def _rotary(x: Tensor, w: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """As transformers has it, which is the form that Inductor is fastest on: tables, and halves in place of pairs."""
    y = F.linear(x, w)
    heads = y[:, :ROTATED].unflatten(1, (-1, HEAD_DIM))
    first, second = heads.chunk(2, -1)
    return heads * cos + torch.cat((-second, first), -1) * sin, y[:, ROTATED:]


def fusions(rounds: int = 9) -> Timed:
    library, (m, n, k) = cubinery.load(), QKV
    sets, bias = race.input_sets(lambda: (_random(m, k), _random(n, k, size=0.05))), _random(n)
    position, per_head = torch.arange(m, device="cuda").int(), 5e5 ** -torch.linspace(0, 1, 64, device="cuda")
    frequency = F.pad(per_head.repeat(ROTATED // HEAD_DIM), (0, (n - ROTATED) // 2))
    angles = (position[:, None, None] * per_head).repeat(1, 1, 2)
    contenders: dict[str, Callable[..., Any]] = {
        "gemm": library.gemm,
        "cuBLAS": F.linear,
        "soft cap": partial(library["soft_cap"], bias=bias, cap=CAP),
        "soft cap, torch.compile": partial(torch.compile(_soft_cap), bias=bias),
        "rotary": partial(library["rotary"], position=position, frequency=frequency),
        "rotary, torch.compile": partial(
            torch.compile(_rotary), cos=angles.cos().bfloat16(), sin=angles.sin().bfloat16()
        ),
    }
    found, (x, w) = {name: it(*sets[0]) for name, it in contenders.items()}, (it.float() for it in sets[0])
    turned = torch.view_as_complex(F.linear(x, w).unflatten(1, (-1, 2))) * torch.exp(1j * position[:, None] * frequency)
    assert _error(found["soft cap"], _soft_cap(x, w, bias.float())) < 2e-3
    assert _error(found["rotary"], torch.view_as_real(turned).flatten(1)) < 2e-3

    def timed() -> None:
        timings: dict = race.race(contenders, sets, rounds=rounds, round_seconds=0.04)
        for name, it in timings.items():
            print(f"{name:26} {it.microseconds:6.1f} µs  {it.microseconds / timings['gemm'].microseconds:.3f} of gemm")

    return timed


def _stock_loss(x: Tensor, w: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, w).float(), labels)


def _exact(x: Tensor, w: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    """In float64, a few tokens at a time."""
    w, parts = w.detach().double().requires_grad_(), []
    for rows, own in zip(x.detach().double().split(1024), labels.split(1024), strict=True):
        part = F.cross_entropy(F.linear(rows.requires_grad_(), w), own, reduction="sum") / len(x)
        part.backward()
        parts.append((part.detach(), rows.grad))
    return sum(it[0] for it in parts), torch.cat([it[1] for it in parts]), w.grad


def loss(rounds: int = 7) -> Timed:
    m, n, k = HEAD
    x, w = _random(m, k).requires_grad_(), _random(n, k, size=0.02).requires_grad_()
    labels = torch.randint(n, (m,), device="cuda")
    contenders = {"cubinery": linear_cross_entropy, "torch.compile": torch.compile(_stock_loss)}
    with suppress(ImportError):
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        contenders["Liger"] = liger_fused_linear_cross_entropy

    def step(function: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        value = function(x, w, labels)
        return value.detach(), *torch.autograd.grad(value, (x, w))

    extra = {}
    for name, function in contenders.items():
        torch.cuda.reset_peak_memory_stats()
        step(function)
        extra[name] = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() - x.nbytes - w.nbytes

    torch.cuda.empty_cache()

    def timed() -> None:
        events = []
        for turn in range(rounds + 1):
            for name in list(contenders)[:: -1 if turn % 2 else 1]:
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                start.record(), step(contenders[name]), step(contenders[name]), end.record()
                events.append((name, start, end))
        exact = _exact(x, w, labels)
        for name, function in contenders.items():
            times = [start.elapsed_time(end) / 2 for who, start, end in events if who == name][1:]
            errors = ", ".join(f"{_error(*pair):.1e}" for pair in zip(step(function), exact, strict=True))
            print(
                f"{name:14} {statistics.median(times):6.1f} ms ({min(times):.1f} to {max(times):.1f})  "
                f"{extra[name] / 1e9:5.2f} GB more  errors of the value, x's gradient and the weight's: {errors}"
            )

    return timed


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    for contest in sys.argv[1:] or ("fusions", "loss"):
        {"fusions": fusions, "loss": loss}[contest]()()
