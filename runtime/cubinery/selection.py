"""Choosing an artifact: enumerate, filter, rank. Every one that is passed over has its reason."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

from cubinery import cost
from cubinery.artifact import Index, IndexEntry
from cubinery.config import Config
from cubinery.driver import Device
from cubinery.errors import NoKernelError
from cubinery.problem import Problem
from cubinery.variant import CHOICES, NULLABLE_TERMS, TILING, Variant, spell

_COMPARED = [field.name for field in fields(Variant) if field.name not in (*TILING, "provider", "epilogue", "arch")]


class Candidate(NamedTuple):
    folder: Index
    entry: IndexEntry


@dataclass(frozen=True)
class Explanation:
    """What `explain` returns. Print it."""

    #: The artifact's name, or `None` if none serves the call.
    chosen: str | None
    #: Why each other artifact was not chosen, nearest first.
    rejected: dict[str, str]

    def __str__(self) -> str:
        lines = [f"  {name}: {reason}" for name, reason in self.rejected.items()]
        return "\n".join([f"chosen: {self.chosen or 'nothing fits'}", *(["not chosen:"] * bool(lines)), *lines])


def misfits(variant: Variant, requests: Sequence[Variant], config: Config, arch: str) -> list[str]:
    """Every way in which a variant differs from the nearest of the requests."""
    found = min((_differences(variant, request) for request in requests), key=len)
    if variant.arch != arch:
        found.insert(0, f"it is for {variant.arch}, and the GPU is {arch}")
    for key, wanted in config.tiling().items():
        value = getattr(variant, key)
        if (value[: len(wanted)] if key == "tile" else value) != wanted:
            found.append(f"{key} is {spell(key, value)}, and the config asks for {spell(key, wanted)}")
    return found


def _differences(variant: Variant, request: Variant) -> list[str]:
    found = [f"it lacks {term}" for term in request.epilogue if term not in variant.epilogue]
    found += [f"it always has {term}" for term in variant.epilogue if term not in (*request.epilogue, *NULLABLE_TERMS)]
    for key in _COMPARED:
        value, wanted = getattr(variant, key), getattr(request, key)
        if value != wanted and None not in (value, wanted):
            found.append(f"{key} is {value}, and the call needs {wanted}")
    return found


def estimate(candidate: Candidate, problem: Problem, device: Device) -> float:
    return cost.estimate(candidate.entry.variant, problem.l, problem.m, problem.n, problem.k, device.multiprocessors)


def fitting(candidates: Sequence[Candidate], problem: Problem, device: Device) -> list[Candidate]:
    """In the order that breaks ties: fewest unused terms, the static scheduler, then the folders' order."""
    found = [it for it in candidates if not misfits(it.entry.variant, problem.requests, problem.config, device.arch)]
    schedulers = CHOICES["scheduler"]
    return sorted(found, key=lambda it: (len(it.entry.variant.epilogue), schedulers.index(it.entry.variant.scheduler)))


def fastest(fits: Sequence[Candidate], problem: Problem, device: Device) -> Candidate:
    return min(fits, key=lambda candidate: estimate(candidate, problem, device))


def explain(candidates: Sequence[Candidate], problem: Problem, device: Device) -> Explanation:
    fits = fitting(candidates, problem, device)
    chosen, rejected = None, {}
    if fits:
        chosen, *others = sorted(fits, key=lambda candidate: estimate(candidate, problem, device))
        best = estimate(chosen, problem, device)
        for other in others:
            time = estimate(other, problem, device)
            slower = f"it fits, but is estimated at {time:.1f} µs against {best:.1f}"
            rejected[other.entry.name] = slower if time > best else "it fits as well, but is no simpler and comes later"
    reasons = {it.entry: misfits(it.entry.variant, problem.requests, problem.config, device.arch) for it in candidates}
    for entry in sorted(reasons, key=lambda entry: (entry.variant.op != problem.op, len(reasons[entry]))):
        if reasons[entry]:
            rejected[entry.name] = "; ".join(reasons[entry])
    return Explanation(chosen.entry.name if chosen else None, rejected)


def miss(candidates: Sequence[Candidate], problem: Problem, device: Device) -> NoKernelError:
    nearest = list(explain(candidates, problem, device).rejected.items())[:3]
    lines = [f"no kernel serves this call of {problem.op} on {device.arch}."]
    if nearest:
        lines += ["The nearest are:", *(f"  {name}: {reason}" for name, reason in nearest)]
    else:
        lines.append("No kernels were found: install a kernel wheel, or set CUBINERY_PATH to an artifact folder.")
    if device.arch in CHOICES["arch"]:
        keys = {**problem.requests[0].keys(), **problem.config.tiling(), "arch": device.arch, "provider": None}
        entry = Variant.create(**keys).entry()
        listed = ", ".join(f"{key}: {value}" for key, value in entry.items())
        lines += ["Add this under `kernels:` in the manifest, and build again:", f"  my_{problem.op}: {{{listed}}}"]
    else:
        lines.append(f"cubinery has no kernels for this GPU; it builds for {', '.join(CHOICES['arch'])}.")
    return NoKernelError("\n".join(lines))
