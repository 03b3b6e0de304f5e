"""Operands for a sweep, which has no time to make any: they are views of random numbers that are made once."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from typing import Any

import torch

from cubinery._spec.packing import unpacked
from cubinery._store.tuning import Shape
from cubinery_aot.bench import race
from cubinery_aot.tune import operands

#: For the results and for bf16 and e4m3 inputs; for inputs of each other type. A dozen processes must fit on one GPU.
LARGE_POOL, SMALL_POOL = 1_500_000_000, 300_000_000
MOST_SETS = 1200


class Pools:
    """Inputs rotate, and results go to one place. `turn` keeps other processes off the GPU."""

    def __init__(self, device: torch.device, turn: AbstractContextManager) -> None:
        self._device, self._turn = device, turn
        self._results = torch.zeros(LARGE_POOL, dtype=torch.uint8, device=device)
        self._inputs: dict[torch.dtype, torch.Tensor] = {}
        self._next: dict[torch.dtype, int] = {}

    def sets(self, shape: Shape) -> list[tuple[tuple, dict[str, Any]]]:
        """The positional and keyword arguments of as many calls as overflow L2. None if they do not fit."""
        arguments, options = operands.make(shape, torch.device("meta"))
        arguments, options = unpacked(arguments, options) or (arguments, options)
        sizes = [it.untyped_storage().nbytes() for it in (*arguments, *options.values()) if torch.is_tensor(it)]
        if sum(sizes) > 0.9 * _pool_bytes(arguments[1].dtype):
            return []
        start, rotating = 0, {}
        for name, value in options.items():
            if name in ("out", "preact_out", "out_scale"):
                options[name] = self._results[start:].view(value.dtype).as_strided(value.shape, value.stride())
                start += -(-value.untyped_storage().nbytes() // 1024) * 1024
            elif torch.is_tensor(value) and value.dtype == torch.int32:
                indices = _indices(name, shape).int()
                with self._turn:
                    options[name] = indices.to(self._device)
            elif torch.is_tensor(value):
                rotating[name] = value
        count = min(MOST_SETS, math.ceil(race.ROTATION_BYTES / (sum(sizes) - start + 1024)))
        return [
            (tuple(map(self._input, arguments)), options | {name: self._input(it) for name, it in rotating.items()})
            for _ in range(max(count, 1))
        ]

    def _input(self, like: torch.Tensor) -> torch.Tensor:
        if like.dtype not in self._inputs:
            with self._turn:
                piece = torch.randn(_pool_bytes(like.dtype) // 100 // like.itemsize, device=self._device)
                piece = (piece * 128).int() if like.dtype == torch.uint8 else piece
                self._inputs[like.dtype] = piece.to(like.dtype).view(torch.uint8).repeat(100).view(like.dtype)
                torch.cuda.synchronize()
        size = -(-like.untyped_storage().nbytes() // 1024) * 1024
        start = self._next.get(like.dtype, 0)
        start *= start + size <= _pool_bytes(like.dtype)
        self._next[like.dtype] = start + size
        return self._inputs[like.dtype].as_strided(like.shape, like.stride(), start // like.itemsize)


def _pool_bytes(dtype: torch.dtype) -> int:
    return LARGE_POOL if dtype in (torch.bfloat16, torch.float8_e4m3fn) else SMALL_POOL


def _indices(name: str, shape: Shape) -> torch.Tensor:
    """A router's groups are uneven: here the fullest gets up to ten times the mean."""
    total = shape.m if shape.request.ragged_axis == "m" else shape.k
    if name == "a_idx":
        return torch.randperm(total)
    picks = torch.multinomial(torch.randn(shape.l).mul(torch.rand(())).exp(), total, replacement=True)
    return torch.cat([torch.zeros(1), picks.bincount(minlength=shape.l).cumsum(0)])
