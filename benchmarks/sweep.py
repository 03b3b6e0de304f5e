"""Times the plausible tilings of a build on thousands of layers, for fit.py. Needs a GPU and a dozen cores.

The host needs longer to record a call than the GPU to run it, so several processes record, and take turns on the GPU.
Each line of the output is a shape with its times. docs/performance.md gives the method.
"""

from __future__ import annotations

import argparse
import collections
import itertools
import json
import math
import multiprocessing
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from measurements import PEER, Gpu
from pools import Pools
from stopwatch import Stopwatch

import cubinery
from cubinery._device import driver
from cubinery._gemm import cost
from cubinery._spec.variant import NULLABLE_TERMS, Variant
from cubinery._store import tuning
from cubinery._store.tuning import Shape
from cubinery_aot.bench import models, suites

#: The first race is among the tilings that are expected within this factor of the best, and a few of the others.
PLAUSIBLE, MOST_PLAUSIBLE, HOPELESS, OUTSIDERS = 1.5, 36, 3, 4
#: The estimates are blurred by this share, so that a tiling that they wrong still gets its chances.
BLUR = 0.05
#: The second is among those that came this close, and those that were expected to win.
CLOSE, MOST_CLOSE, FAVOURITES = 1.12, 10, 3
#: A contender's turn lasts about this many microseconds, or calls.
TURN, MOST_IN_TURN = 90, 7
MOST_PRODUCTS = 2.5e11
#: Seconds without a result after which a kernel is taken to hang.
STALL = 8
HELD_OUT_SHARE, BATCHED_SHARE = 0.15, 0.12
#: This share of the fitted layers is stretched, as other models' would be, to a multiple of one of these.
STRETCHED_SHARE, MULTIPLES = 0.4, (16, 32, 64, 128, 128, 256)
#: Routers and LoRA's factors are few among a model's layers, and need tilings of their own. So this share of the draws
#: is repeated until the weight has a side of at most so many.
NARROW_SHARE, NARROW = 0.25, 256

#: What cuBLAS is raced on, and how many times more often than another kind it comes up.
PLAIN = [Variant.create(op="gemm", dtype=it, layout=at) for it in ("bf16", "fp16") for at in ("kkn", "knn", "mnn")]
PLAIN_WEIGHT = 2

Call = Callable[..., Any]


class Task(NamedTuple):
    #: What the variants compute. The shape's request may leave out some of their epilogue terms.
    kind: Variant
    shape: Shape
    held_out: bool


def share(variants: Sequence[Variant], number: int, jobs: int) -> list[Variant]:
    """The kinds of call of one worker, which loads no others. Each is listed as often as it is to come up."""
    counts = collections.Counter(it.untiled() for it in variants)
    kinds = [kind for kind, count in counts.items() for _ in range(count * (PLAIN_WEIGHT if kind in PLAIN else 1))]
    return kinds[number * len(kinds) // jobs : -(-(number + 1) * len(kinds) // jobs)]


def tasks(kinds: Sequence[Variant], seed: int) -> Iterator[Task]:
    """An endless draw."""
    draw = random.Random(seed)
    problems = {
        (form, held_out): [
            it for it in suites.of_models(part, 4000, held_out=held_out, seed=seed) if it.form == form[-3:]
        ]
        for part, forms in (
            ("forward", ["kkn"]),
            ("gradients", ["knn", "mnn"]),
            ("batched", ["batched kkn", "batched knn"]),
        )
        for form in forms
        for held_out in (False, True)
    }
    while True:
        kind = draw.choice(kinds)
        held_out, plain = draw.random() < HELD_OUT_SHARE, kind.op == "gemm" and not kind.epilogue
        sizes: tuple[int, ...]
        if kind.ragged_axis:
            sizes = _experts(kind, held_out, draw)
        else:
            batched = plain and kind.layout[0] == "k" and draw.random() < BATCHED_SHARE
            pool = problems["batched " * batched + kind.layout, held_out]
            p, narrow = draw.choice(pool), not batched and draw.random() < NARROW_SHARE
            while narrow and min(p.n, p.m if kind.layout[0] == "m" else p.k) > NARROW:
                p = draw.choice(pool)
            sizes = (p.l, p.m, p.n, p.k)
            if not held_out and draw.random() < STRETCHED_SHARE:
                tokens = 3 if kind.layout[0] == "m" else 1
                sizes = tuple(it if at in (0, tokens) else _stretched(it, draw) for at, it in enumerate(sizes))
        if math.prod(sizes[bool(kind.ragged_axis) :]) > MOST_PRODUCTS:
            continue
        if (kind.gate_layout and sizes[2] < 256) or (kind.block_scaled and min(sizes[2:]) < 256):
            continue
        if kind.b_scale and (sizes[2] % (256 if kind.gate_layout else 64) or sizes[3] % 128 or min(sizes[2:]) < 256):
            continue
        terms = [term for term in kind.epilogue if term not in NULLABLE_TERMS or draw.random() < 0.5]
        request = Variant.create(**{**kind.keys(), "epilogue": terms})
        yield Task(kind, Shape(request, *sizes), held_out)


def _stretched(size: int, draw: random.Random) -> int:
    multiple = draw.choice([it for it in MULTIPLES if 4 * it <= size] or [8])
    return multiple * max(1, round(size * draw.uniform(0.75, 1.33) / multiple))


def _experts(kind: Variant, held_out: bool, draw: random.Random) -> tuple[int, int, int, int]:
    """One GPU's experts, when each token goes to eight."""
    model = draw.choice([it for it in (models.HELD_OUT if held_out else models.FITTED) if it.experts])
    ways = draw.choice((1, 2, 4, 8)) if model.experts > 8 else 1
    groups, rows = model.experts // ways, round(suites.MOST_TOKENS ** draw.random()) * 8 // ways
    up = kind.gate_layout or draw.random() < 0.5
    n, k = (2 * model.inner, model.hidden) if up else (model.hidden, model.inner)
    if kind.ragged_axis == "k":
        return groups, n, k, 8 * rows
    return (groups, rows, n, k) if kind.layout == "kkn" else (groups, rows, k, n)


def _cublas(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, **_: Any) -> None:
    (torch.mm if a.ndim == 2 else torch.bmm)(a, b.mT, out=out)


class Sweeper:
    def __init__(self, library: Any, kinds: set[Variant], stopwatch: Stopwatch, pools: Pools, seed: int) -> None:
        self.device, self._stopwatch, self._pools, self._draw = driver.device(0), stopwatch, pools, random.Random(seed)
        #: For each kind of call and each tiling's label: the variant, and the call that runs only it.
        self.tilings: dict[Variant, dict[str, tuple[Variant, Call]]] = {kind: {} for kind in kinds}
        for entry in library.indexes[0].kernels:
            if (kind := entry.variant.untiled()) in kinds:
                (alone := library.only(entry.name)).preload()
                self.tilings[kind][tuning.label(entry.variant)] = entry.variant, getattr(alone, kind.op)
        self._models: dict[tuple[Variant, Variant], cost.Model] = {}

    def _expected(self, kind: Variant, shape: Shape) -> dict[str, float]:
        tilings, key = self.tilings[kind], (kind, shape.request)
        if key not in self._models:
            self._models[key] = cost.Model([variant for variant, _ in tilings.values()], shape.request, self.device)
        times = self._models[key].microseconds(*shape[1:])
        return {label: time * self._draw.lognormvariate(0, BLUR) for label, time in zip(tilings, times, strict=True)}

    def microseconds(self, kind: Variant, shape: Shape, lead: float | None) -> dict[str, float]:
        """Nothing, if the expected winner is `lead` times as fast as cuBLAS."""
        if not (sets := self._pools.sets(shape)):
            return {}
        tilings, expected, inputs = self.tilings[kind], self._expected(kind, shape), itertools.cycle(sets)
        calls = {label: call for label, (_, call) in tilings.items()} | {PEER: _cublas}
        peers = [PEER] * (shape.request in PLAIN)

        def run(labels: list[str], least: float, both_ways: bool) -> dict[str, float]:
            self._draw.shuffle(labels)
            turns = labels + labels[::-1] * both_ways
            # A turn's first call fetches its code, and counts only if it is long.
            skipped = int(least < TURN)
            count = skipped + min(max(round(TURN / least), 1), MOST_IN_TURN)
            order = [label for label in turns for _ in range(count)]
            times = self._stopwatch.microseconds(
                [partial(calls[label], *it[0], **it[1]) for label, it in zip(order, inputs, strict=False)]
            )
            samples: dict[str, list[float]] = {}
            for at, label in enumerate(turns):
                samples.setdefault(label, []).append(_typical(times[at * count + skipped : (at + 1) * count]))
            return {label: _typical(it, CLOSE) for label, it in samples.items()}

        if lead and peers:
            (favourite,) = _best(expected, 1, 1)
            trial = run([favourite, PEER], expected[favourite], False)
            if trial[PEER] > lead * trial[favourite]:
                return {}
        starters = _best(expected, PLAUSIBLE, MOST_PLAUSIBLE if min(expected.values()) < TURN else MOST_PLAUSIBLE // 2)
        # Calls with `batch_invariant` need the best unsplit tiling too.
        unsplit = {label: time for label, time in expected.items() if tilings[label][0].split_k == 1}
        starters += [label for label in _best(unsplit, PLAUSIBLE, MOST_CLOSE) if label not in starters]
        others = [label for label in _best(expected, HOPELESS, len(expected)) if label not in starters]
        first = run(starters + self._draw.sample(others, min(OUTSIDERS, len(others))), min(expected.values()), False)
        close = _best(first, CLOSE, MOST_CLOSE)
        # A long call is timed once in the first race, where an interruption may have wronged it.
        favourites = [label for label in _best(expected, CLOSE, FAVOURITES) if label not in close]
        second = run(close + favourites + peers, min(first.values()), True)
        # The GPU's clock drifts between the races.
        drift = statistics.median(second[label] / first[label] for label in close)
        times = {label: time * drift for label, time in first.items()}
        times |= {label: _typical([time, time, times.get(label, time)], CLOSE) for label, time in second.items()}
        return {label: round(time, 2) for label, time in times.items()}


def _best(times: dict[str, float], factor: float, most: int) -> list[str]:
    least = min(times.values(), default=0)
    return [label for label in sorted(times, key=times.__getitem__)[:most] if times[label] <= factor * least]


def _typical(times: Sequence[float], factor: float = 1.25) -> float:
    """The mean, without calls that something interrupted."""
    limit = factor * statistics.median_low(times)
    return statistics.mean(time for time in times if time <= limit)


def work(options: argparse.Namespace, library: Any, number: int, turn: Any, ready: Any) -> None:
    seed = 1000 * options.seed + number
    kinds = share([it.variant for it in library.indexes[0].kernels], number, options.jobs)
    try:
        stopwatch = Stopwatch(turn)
        sweeper = Sweeper(library, set(kinds), stopwatch, Pools(torch.device("cuda"), turn), seed)
        square = torch.ones(64, 64, dtype=torch.bfloat16, device="cuda")
        (square @ square).cpu()  # cuBLAS cannot start during a capture.
    except Exception:
        ready.abort()
        raise
    gpu = {key: getattr(sweeper.device, key) for key in Gpu._fields}
    ready.wait()
    for kind, shape, held_out in tasks(kinds, seed):
        try:
            times = sweeper.microseconds(kind, shape, options.lead)
        except cubinery.ArgumentError as error:
            print(f"{shape[1:]} of {shape.request.name} is left out: {error}", flush=True)
            continue
        if not times:
            continue
        line = {"gpu": gpu, "variant": kind.keys(), "terms": shape.request.epilogue, "sizes": shape[1:]}
        with options.output.open("ab", buffering=0) as file:
            file.write(json.dumps({**line, "held_out": held_out, "microseconds": times}).encode() + b"\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a build of sweep.yaml")
    parser.add_argument("output", type=Path, help="lines of JSON are added to this file")
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--jobs", type=int, default=12)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--lead", type=float, help="skip shapes on which the pick is so many times as fast as cuBLAS")
    options = parser.parse_args()
    torch.set_num_threads(1)
    library = cubinery.load(options.folder)
    context = multiprocessing.get_context("fork")
    shared = context.Lock(), context.Barrier(options.jobs + 1)
    workers = [
        context.Process(target=work, args=(options, library, number, *shared), daemon=True)
        for number in range(options.jobs)
    ]
    for worker in workers:
        worker.start()
    options.output.touch()
    shared[1].wait()
    deadline, size = time.monotonic() + options.seconds, options.output.stat().st_size
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(left, STALL))
        if left > STALL and size == (size := options.output.stat().st_size):
            raise SystemExit("the workers have failed, or a kernel hangs")


if __name__ == "__main__":
    main()
