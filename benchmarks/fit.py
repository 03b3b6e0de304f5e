"""Fits selection's cost model to what sweep.py measured, and reports how well it picks. Needs torch, and no GPU.

Shapes of held-out models are only reported on. docs/performance.md gives the method.
"""

from __future__ import annotations

import argparse
import json
import statistics
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from measurements import Measurement, read

from cubinery._gemm import cost, rates
from cubinery._spec.variant import Variant
from cubinery_aot import manifest
from cubinery_aot.providers import registry

#: How strongly a trait's factors are held to 1: those of all tilings, of a group of them, and of a single one.
STIFFNESS = {"all": 1e-4, "group": 0.02, "tile": 0.4}
#: Errors count less for a tiling that is slower than the best by more than this share.
NEAR = 0.15
#: An error that all tilings of a shape share changes no pick, so this much of it is forgiven.
FORGIVEN = 0.8
#: A tiling that was not raced on a shape has no error there, but picking it counts as this much slower than the best.
UNRACED = 1.06
#: Each step of the descent sees about so many shapes.
SHAPES_IN_STEP = 400


class Tier(NamedTuple):
    """The rough model or the fine one."""

    nominal: Callable[..., tuple[float, ...]]
    microseconds: Callable[..., Any]
    #: The second half of the fit also lowers the expected loss of a pick that is blurred by this share.
    blur: float


ROUGH, FINE = Tier(rates.nominal_rough, cost.rough, 0.06), Tier(rates.nominal_fine, cost.fine, 0.02)


@cache
def _automatic(kind: Variant) -> list[Variant]:
    return [it for it in registry.resolve(kind) if isinstance(it, Variant)]


class Part:
    """Some shapes as tensors, with an element for each time measured. `places` numbers the tilings."""

    def __init__(self, measurements: list[Measurement], places: dict[tuple, int]) -> None:
        rows = []
        for number, it in enumerate(measurements):
            whole = cost.work(it.shape.request, *it.selected_sizes)
            guesses = dict.fromkeys(_automatic(it.kind), UNRACED * min(it.times.values()))
            for variant, time in (guesses | it.times).items():
                place = places.setdefault((variant, it.shape.request, it.gpu), len(places))
                grid = rates.grid(variant, it.gpu)
                work = cost.cut(whole, cost.stream_k_parts(grid, whole) if variant.scheduler == "stream_k" else 1)
                rows.append((number, place, time, variant in it.times, *grid, *work, *cost.counts(grid, work)))
        shape, tiling, measured, raced, *rest = torch.tensor(rows).T.contiguous()
        self._count, self._shape, self._tiling = len(measurements), shape.long(), tiling.long()
        self._known = rest[: len(grid)], rest[len(grid) : len(grid) + len(work)], rest[len(grid) + len(work) :]
        self._measured = measured.log()
        self._loss_of_pick = self._above_least(self._measured)
        weight = raced / (1 + (self._loss_of_pick / NEAR) ** 2)
        self._weight = weight / self._total(weight)[self._shape]

    def _total(self, values: torch.Tensor) -> torch.Tensor:
        return torch.zeros(self._count).index_add(0, self._shape, values)

    def _above_least(self, values: torch.Tensor) -> torch.Tensor:
        least = torch.zeros(self._count).scatter_reduce(0, self._shape, values.detach(), "amin", include_self=False)
        return values - least[self._shape]

    def loss(self, tier: Tier, numbers: torch.Tensor, picks: bool) -> torch.Tensor:
        """`numbers` has a row for each of the model's rates, and a column for each tiling."""
        estimated = tier.microseconds(numbers.index_select(1, self._tiling).unbind(), *self._known).log()
        error = estimated - self._measured
        error = error - FORGIVEN * self._total(error * self._weight)[self._shape]
        loss = (self._weight * error.hypot(torch.tensor(tier.blur))).sum()
        if picks:
            odds = (-self._above_least(estimated) / tier.blur).exp()
            loss = loss + (self._total(odds * self._loss_of_pick) / self._total(odds)).sum() / 2
        return loss


def fit(tier: Tier, measurements: list[Measurement], steps: int) -> dict[str, list[float]]:
    """For each trait, a factor for each of the tier's nominal rates."""
    places: dict[tuple, int] = {}
    count = -(-len(measurements) // SHAPES_IN_STEP)
    parts = [Part(measurements[at::count], places) for at in range(count)]
    traits = [rates.traits(variant, request) for variant, request, _ in places]
    names = {name: at for at, name in enumerate(sorted({name for it in traits for name in it}))}
    pairs = [(tiling, names[name]) for tiling, it in enumerate(traits) for name in it]
    has = torch.sparse_coo_tensor(torch.tensor(pairs).T, torch.ones(len(pairs)), check_invariants=True).coalesce()
    stiffness = torch.tensor([[STIFFNESS.get(name.split()[0], STIFFNESS["group"])] for name in names])
    nominal = torch.tensor([tier.nominal(*it) for it in places])
    logarithms = torch.zeros(len(names), nominal.shape[1], requires_grad=True)
    optimiser = torch.optim.Adam([logarithms], betas=(0.9, 0.99))
    for step in range(steps):
        numbers = (nominal * torch.sparse.mm(has, logarithms).exp()).T.contiguous()
        loss = count * parts[step % count].loss(tier, numbers, 2 * step > steps) + (stiffness * logarithms**2).sum()
        optimiser.param_groups[0]["lr"] = 0.02 * (1 - step / steps)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    if not logarithms.isfinite().all():
        raise SystemExit("the fit diverged, and nothing is stored")
    return dict(zip(names, logarithms.exp().tolist(), strict=True))


def _format(trait: str) -> str:
    return trait.partition(" in format ")[2]


def store(measurements: list[Measurement], steps: int, update: bool = False) -> None:
    """Each regime's fit starts from the stored rates, and is held to those. Without `update`, they are fitted anew."""
    regimes: dict[str, list[Measurement]] = {}
    for it in measurements:
        work = cost.work(it.shape.request, *it.selected_sizes)
        regimes.setdefault(cost.regime(work.m, work.n, work.k), []).append(it)
    document: dict[str, Any] = {**rates.stored(), "gpu": measurements[0].gpu.name}
    if not update:
        # A format whose traits are its own keeps its factors, unless the sweeps have it.
        replaced = set(map(_format, fine := fit(FINE, measurements, steps)))
        for model in document.keys() - {"gpu"}:
            document[model] = {name: it for name, it in document[model].items() if _format(name) not in replaced}
        _multiply(document, "fine", fine)
    for name, part in regimes.items():
        for model, tier, stored in (("fine", FINE, rates.fine), ("rough", ROUGH, rates.rough)):
            fitted = fit(tier._replace(nominal=partial(stored, regime=name)), part, steps // 2)
            _multiply(document, f"{model}, {name}", fitted)


def _multiply(document: dict[str, Any], model: str, fitted: dict[str, list[float]]) -> None:
    """And stores the document, for the next fit to build on."""
    kept = document.setdefault(model, {})
    for name, factors in fitted.items():
        before = map(float, kept[name].split()) if name in kept else [1.0] * len(factors)
        kept[name] = " ".join(f"{old * new:.3g}" for old, new in zip(before, factors, strict=True))
    Path(rates.FACTORS).write_text(json.dumps(document, indent=0) + "\n")
    rates.stored.cache_clear()
    rates._factors.cache_clear()


def losses(measurements: list[Measurement]) -> dict[str, list[float]]:
    """By kind of call: the time of the stored fit's pick over the best time."""
    found: dict[str, list[float]] = {}
    for it in measurements:
        if len(variants := list(it.times)) > 1:
            pick = variants[cost.Model(variants, it.shape.request, it.gpu).best(*it.selected_sizes)]
            for kind in ("all", it.kind.name):
                found.setdefault(kind, []).append(it.times[pick] / min(it.times.values()))
    return found


def among(measurement: Measurement, built: set[Variant]) -> Measurement:
    return measurement._replace(times={it: time for it, time in measurement.times.items() if it in built})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", type=Path, nargs="+", help="what sweep.py wrote")
    parser.add_argument("--steps", type=int, default=2400, help="0 only reports on the stored fit")
    parser.add_argument("--update", action="store_true", help="correct the stored fit, which a short sweep can do")
    parser.add_argument("--manifest", type=Path, help="report on picks among its tilings alone")
    options = parser.parse_args()
    torch.set_num_threads(1)
    # A long call's microseconds, raised to a fitted power, can overflow fp32.
    torch.set_default_dtype(torch.float64)
    measurements = [it for path in options.sweeps for it in read(path)]
    if options.steps:
        before = Path(rates.FACTORS).read_bytes()
        try:
            store([it for it in measurements if not it.held_out], options.steps, options.update)
        except BaseException:
            Path(rates.FACTORS).write_bytes(before)
            raise
    if options.manifest:
        built = set(manifest.read(options.manifest).variants)
        measurements = [among(it, built) for it in measurements]
    for held_out in (False, True):
        print("Held-out models" if held_out else "Fitted models")
        for kind, ratios in sorted(losses([it for it in measurements if it.held_out == held_out]).items()):
            mean, worst = statistics.geometric_mean(ratios) - 1, max(ratios) - 1
            print(f"  {kind:<60} {len(ratios):5} shapes; the pick loses {mean:.1%}, at worst {worst:.0%}")


if __name__ == "__main__":
    main()
