"""Chooses the sets that `tile: auto` stands for, from the tilings of a sweep. Needs torch, and no GPU.

Run fit.py first: a set is judged by selection's picks from it. Held-out models play no part.
"""

from __future__ import annotations

import argparse
from collections import defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
import yaml
from measurements import Measurement, read

from cubinery._gemm import cost
from cubinery._spec.variant import Variant
from cubinery._store import tuning
from cubinery_aot.hopper import tilings

#: Time that is lost against cuBLAS counts this many times more than time that is only not gained.
BEHIND = 2
#: How much the same calls count with `batch_invariant`, which rules split K out.
INVARIANT = 0.25
#: A tiling that was not raced on a shape is taken to be this much slower than its estimate.
UNMEASURED = 1.05
#: The best of many noisy times is too good, so each is pulled toward its estimate by this share.
DOUBT = 0.25
_LARGEST = "128x256x64 c2x1"
#: A sweep stops short of the largest products, of the power limit and of the longest gradients. So a set keeps these
#: tilings for them, or `_LARGEST` if it is not listed.
_KEPT = {
    "forward": ["256x128x64 c1x2 swap", "240x128x64 c1x2 swap", _LARGEST],
    "input gradient": ["256x128x64 c1x2 swap", _LARGEST],
    "weight gradient": ["256x192x64 c1x2", "128x128x64 c1x1 stream_k", _LARGEST],
    "FP8": ["128x256x128 c2x1"],
    "FP8 blocks": ["128x256x128 c2x1"],
    "FP8 blocks gated": ["128x256x128 c2x1"],
    "FP8 blocks grouped": ["128x256x128 c1x1"],
    "FP8 blocks grouped gated": ["128x256x128 c1x1"],
    "ragged m": ["128x256x64 c1x1"],
    "gathered m": ["128x256x64 c1x1"],
    "ragged k": ["128x256x64 c1x1 dynamic"],
    "packed": [],
    "packed ragged": [],
    "packed ragged gated": [],
}


def kept_by(name: str) -> list[str]:
    return _KEPT.get(name, [_LARGEST])


@cache
def _tiling(variant: Variant) -> str:
    return tuning.label(replace(variant, stages=None))


def _tables(measurements: list[Measurement]) -> tuple[list[str], torch.Tensor, torch.Tensor]:
    """The tilings that every kind of call has raced, and their estimated and likely times on each shape."""
    raced: dict[Variant, dict[str, Variant]] = defaultdict(dict)
    for it in measurements:
        raced[it.kind].update({_tiling(variant): variant for variant in it.times})
    labels = sorted(set.intersection(*map(set, raced.values())))
    built = {kind: [it[label] for label in labels] for kind, it in raced.items()}
    keys = {(it.kind, it.shape.request, it.gpu) for it in measurements}
    models = {key: cost.Model(built[key[0]], *key[1:]) for key in keys}
    estimated, measured = (torch.full((len(measurements), len(labels)), it) for it in (torch.inf, torch.nan))
    idle = torch.tensor(["stream_k" in label for label in labels]).repeat(len(measurements), 1)
    for row, it in enumerate(measurements):
        model = models[it.kind, it.shape.request, it.gpu]
        estimated[row] = torch.tensor(model.microseconds(*it.selected_sizes))
        idle[row, model.cutting(cost.work(it.shape.request, *it.selected_sizes))] = False
        measured[row] = torch.tensor([it.times.get(variant, torch.nan) for variant in built[it.kind]])
    scaled = estimated * (measured / estimated).nanmedian(1, keepdim=True).values
    unmeasured = UNMEASURED * scaled.maximum(measured.nan_to_num(torch.inf).amin(1, keepdim=True))
    likely = torch.where(measured.isnan(), unmeasured, measured.lerp(scaled, DOUBT))
    return labels, estimated.masked_fill(idle, torch.inf), likely


def cover(measurements: list[Measurement], count: int, kept: list[str]) -> dict[str, float]:
    """The tilings by what each adds to those before it, with the set's mean loss against the best of all."""
    labels, estimated, times = _tables(measurements)
    peer = torch.tensor([[it.peer or torch.inf] for it in measurements])
    loss = (times / times.amin(1, keepdim=True)).log().clamp(max=3)
    penalty = loss + 5 * loss.clamp(max=1) ** 2 + BEHIND * (times / peer).log().clamp(0, 3)
    unsplit = estimated.masked_fill(torch.tensor(["split" in it or "stream_k" in it for it in labels]), torch.inf)
    estimates, penalties = torch.cat([estimated, unsplit]), torch.cat([penalty, INVARIANT * penalty])
    unserved = penalties.amax(1, keepdim=True) + 1

    def addition(chosen: list[int], pool: list[int]) -> int:
        held, holder = torch.cat([torch.full_like(unserved, torch.inf), estimates[:, chosen]], 1).min(1, keepdim=True)
        present = torch.cat([unserved, penalties[:, chosen]], 1).gather(1, holder)
        totals = torch.where(estimates < held, penalties, present).sum(0).tolist()
        return min((at for at in pool if at not in chosen), key=totals.__getitem__)

    def greedy(pool: list[int]) -> list[int]:
        chosen: list[int] = []
        while len(chosen) < min(count, len(pool)):
            chosen.append(addition(chosen, pool))
        return chosen

    if missing := [it for it in kept if it not in labels]:
        raise SystemExit(f"the set must keep {missing[0]}, which the sweeps lack")
    every, fixed = list(range(len(labels))), [labels.index(it) for it in kept]
    free = [at for at in greedy(every) if at not in fixed][: count - len(fixed)]
    # The first choices are compromises, which later ones make needless.
    for _ in range(2 * len(free)):
        free = [*free[1:], addition(free[1:] + fixed, every)]
    chosen = greedy(free + fixed)
    picks = (
        torch.tensor(chosen)[estimated[:, chosen[: end + 1]].argmin(1, keepdim=True)] for end in range(len(chosen))
    )
    return {labels[at]: float(loss.gather(1, it).mean().expm1()) for at, it in zip(chosen, picks, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", type=Path, nargs="+", help="what sweep.py wrote")
    parser.add_argument("--size", nargs=2, action="append", default=[], metavar=("SET", "COUNT"), help="resize a set")
    options = parser.parse_args()
    torch.set_num_threads(1)
    sets, families = dict(tilings.auto_sets()), defaultdict(list)
    sizes = {name: len(it) for name, it in sets.items()} | {name: int(count) for name, count in options.size}
    if unknown := sizes.keys() - sets.keys():
        parser.error(f"there is no set {', '.join(unknown)}; the sets are {', '.join(sets)}")
    for it in (it for path in options.sweeps for it in read(path) if not it.held_out):
        families[tilings.family(it.kind)].append(it)
    for name, measurements in families.items():
        losses = cover(measurements, sizes[name], kept_by(name))
        sets[name] = list(losses)
        steps = [f"{at} lose {it:.1%}" for at, it in enumerate(losses.values(), 1) if at % 8 == 0 or at == len(losses)]
        print(f"{name}, on {len(measurements)} shapes: {', '.join(steps)}")
    heading = "# What `tile: auto` stands for, the most useful first. benchmarks/cover.py writes this file.\n"
    tilings.AUTO_SETS.write_text(heading + yaml.safe_dump(sets, sort_keys=False))


if __name__ == "__main__":
    main()
