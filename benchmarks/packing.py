"""Packing a 4-bit weight against a copy of its tensors, on a GPU: `python benchmarks/packing.py`."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from cubinery.torch import PackedWeight

#: Llama-3-70B's down projection, and the gate and up of gpt-oss-120b's experts.
DENSE, EXPERTS = (8192, 28672), (128, 5760, 2880)
GROUP, ROUNDS, CALLS = 128, 5, 10


def _bytes(*shape: int, below: int = 256) -> Tensor:
    return torch.randint(below, shape, dtype=torch.uint8, device="cuda")


def _words(rows: int, columns: int) -> Tensor:
    return _bytes(rows, 4 * columns).view(torch.int32)


def checkpoints() -> Iterator[tuple[str, Callable[..., PackedWeight], tuple]]:
    (n, k), groups = DENSE, DENSE[1] // GROUP
    scales, zeros = torch.rand(groups, n, dtype=torch.float16, device="cuda"), _words(groups, n // 8)
    by_rows, shuffled = scales.T.contiguous(), (torch.randperm(k, device="cuda") // GROUP).int()
    yield "codes", PackedWeight.from_codes, (_bytes(n, k, below=16), by_rows)
    yield "compressed-tensors", PackedWeight.from_compressed_tensors, (_words(n, k // 8), by_rows)
    yield "GPTQ", PackedWeight.from_gptq, (_words(k // 8, n), zeros, scales)
    yield "GPTQ, activation order", PackedWeight.from_gptq, (_words(k // 8, n), zeros, scales, shuffled)
    yield "AWQ", PackedWeight.from_awq, (_words(k, n // 8), zeros, scales)
    yield "NVFP4", PackedWeight.from_nvfp4, (_bytes(n, k // 2), _bytes(n, k // 16), torch.ones((), device="cuda"))
    *rows, k = EXPERTS
    yield "MXFP4 experts", PackedWeight.from_mxfp4, (_bytes(*rows, k // 2), _bytes(*rows, k // 32))


def _copy(*tensors: Tensor) -> list[Tensor]:
    return [it.clone() for it in tensors]


def microseconds(function: Callable[..., Any], tensors: tuple) -> float:
    """Wall time, so the host's share counts."""
    samples = []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(CALLS):
            function(*tensors)
        torch.cuda.synchronize()
        samples.append(1e6 * (time.perf_counter() - began) / CALLS)
    return statistics.median(samples)


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    for name, pack, tensors in checkpoints():
        size, packing, copying = sum(it.nbytes for it in tensors), *(microseconds(it, tensors) for it in (pack, _copy))
        print(f"{name:24}{size / 1e6:6.0f} MB {packing:7.0f} µs, {packing / copying:4.1f} times a copy's {copying:.0f}")
