"""What the worker of `tune` does with each shape."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import cubinery
from cubinery._store import tuning
from cubinery_aot.bench import race, tilings
from cubinery_aot.pool import cuda_device, describe
from cubinery_aot.tune import operands

_CHALLENGERS, _CLOSE = 2, 1.1
_ROUNDS, _ROUND_SECONDS = 3, 0.08
#: A tiling that leads the present choice by less than this, and by less than the noise, is left out.
_MARGIN = 0.04


@dataclass
class Session:
    library: Any
    device: torch.device
    gpu: str

    def run(self, shape: tuning.Shape) -> Iterator[dict[str, float] | str]:
        """Yields the microseconds of the fastest tilings, or what went wrong."""
        try:
            yield self._measure(shape)
        except Exception as error:
            yield describe(error)
        torch.cuda.synchronize()  # After a fault this raises, which ends the worker.
        torch.cuda.empty_cache()

    def _measure(self, shape: tuning.Shape) -> dict[str, float]:
        def make() -> tuple[Any, ...]:
            arguments, options = operands.make(shape, self.device)
            return *arguments, options

        sets, op = race.input_sets(make), shape.request.operation.label
        heats = tilings.heats(self.library, op, lambda *inputs: (inputs[:-1], inputs[-1]), sets)
        *arguments, options = sets[0]
        chosen = self.library.explain(op, *arguments, **options).chosen
        holder = next((it for it in heats if it.artifact == chosen), heats[0])
        # At the power limit, a short race favours the tiling that draws more. So the present choice is always heard.
        close = [it for it in heats if it is not holder and it.microseconds < _CLOSE * heats[0].microseconds]
        if not close:
            return {it.label: it.microseconds for it in heats[: _CHALLENGERS + 1]}
        finalists = {it.label: it.call for it in (holder, *close[:_CHALLENGERS])}
        results = race.race(finalists, sets, rounds=_ROUNDS, round_seconds=_ROUND_SECONDS, calls=tilings.CALLS)
        timings = {label: timing for label, timing in results.items() if isinstance(timing, race.Timing)}
        held = timings[holder.label]
        doubtful = held.microseconds * (1 - min(held.spread, _MARGIN))
        times = {
            label: it.microseconds
            for label, it in timings.items()
            if not doubtful < it.microseconds < held.microseconds
        }
        return dict(sorted(times.items(), key=lambda item: item[1]))


def start(folder: Path | None) -> Session:
    device = cuda_device()
    return Session(cubinery.load(folder), device, torch.cuda.get_device_name(device))
