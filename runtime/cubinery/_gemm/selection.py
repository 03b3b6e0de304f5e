"""Choosing an artifact: enumerate, filter, rank. Every one that is passed over has its reason."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

from cubinery._device.driver import Device
from cubinery._gemm import cost
from cubinery._gemm.problem import Problem
from cubinery._launch.sizes import value_of
from cubinery._spec import architectures, limits
from cubinery._spec.formats import FP8
from cubinery._spec.record import Record
from cubinery._spec.variant import CHOICES, NULLABLE_TERMS, TILING, Variant, spell
from cubinery._store import tuning
from cubinery._store.artifact import Index, IndexEntry
from cubinery._store.tuning import Shape, Times
from cubinery.config import Config
from cubinery.errors import NoKernelError

_APART = ("epilogue", "function", "arch")
_COMPARED = [field.name for field in fields(Variant) if field.name not in (*TILING, "provider", *_APART)]
_TYPICAL_ROWS = 512
_computed = attrgetter(*_APART, *_COMPARED)
#: All the weights of a network share one.
_model = lru_cache(maxsize=256)(cost.Model)


class Candidate(NamedTuple):
    folder: Index
    entry: IndexEntry
    variant: Variant


class Explanation(Record):
    """What `explain` returns. Print it."""

    #: The artifact's name, or `None` if none serves the call.
    chosen: str | None
    #: Why each other artifact was not chosen, nearest first.
    rejected: dict[str, str]
    #: What is expected of each artifact that serves the call, in the order of choice.
    microseconds: dict[str, float]

    def __str__(self) -> str:
        lines = [f"  {name}: {reason}" for name, reason in self.rejected.items()]
        return "\n".join([f"chosen: {self.chosen or 'nothing fits'}", *(["not chosen:"] * bool(lines)), *lines])


def candidates_of(indexes: Sequence[Index]) -> list[Candidate]:
    entries = ((index, entry) for index in indexes for entry in index.kernels)
    return [Candidate(index, entry, entry.variant) for index, entry in entries if isinstance(entry.variant, Variant)]


def shape_of(problem: Problem) -> Shape:
    return Shape(problem.requests[0], *map(value_of, (problem.l, problem.selected_m, problem.n, problem.k)))


def misfits(variant: Variant, requests: Sequence[Variant], config: Config, capability: tuple[int, int]) -> list[str]:
    """Every way in which a variant differs from the nearest of a call's requests, whatever the sizes."""
    found = min((differences(variant, request) for request in requests), key=len)
    if not architectures.runs_on(variant.arch, capability):
        found.insert(0, f"it is for {variant.arch}, and the GPU is {architectures.name(capability)}")
    for key, wanted in config.tiling().items():
        value = getattr(variant, key)
        if (value[: len(wanted)] if key == "tile" else value) != wanted:
            found.append(f"{key} is {spell(key, value)}, and the config asks for {spell(key, wanted)}")
    return found


def differences(variant: Variant, request: Variant) -> list[str]:
    found = [f"it lacks {term}" for term in request.epilogue if term not in variant.epilogue]
    found += [f"it always has {term}" for term in variant.epilogue if term not in (*request.epilogue, *NULLABLE_TERMS)]
    if variant.function != request.function:
        found.append(f"its function is {variant.function}, and the call's is {request.function}")
    for key in _COMPARED:
        value, wanted = getattr(variant, key), getattr(request, key)
        # Any other key that is not set follows from a term or an operation that differs.
        if value != wanted and (key == "b_scale" or None not in (value, wanted)):
            found.append(f"{key} is {value or 'none'}, and the call needs {wanted or 'none'}")
    return found


def refusal(variant: Variant, problem: Problem) -> str | None:
    """Why an upstream kernel that fits cannot take this very call."""
    return limits.refusal(variant, problem.m, problem.n, problem.k, "b_up" in problem.arrays)


def fitting(
    candidates: Sequence[Candidate], requests: Sequence[Variant], config: Config, capability: tuple[int, int]
) -> list[Candidate]:
    """In the order that breaks ties: fewest unused terms, the static scheduler, our own kernels, the GPU's own
    architecture, then the folders' order."""

    def precedence(it: Candidate) -> tuple:
        v = it.variant
        return (
            len(v.epilogue),
            CHOICES["scheduler"].index(v.scheduler),
            v.provider != "native",
            architectures.precedence(v.arch),
        )

    # Hundreds of variants compute a few things, and unless the config pins a tiling, nothing else decides.
    key = (lambda variant: variant) if config.tiling() else _computed
    op, dtype = requests[0].op, requests[0].dtype
    alike = [(it, key(it.variant)) for it in candidates if it.variant.op == op and it.variant.dtype == dtype]
    examples = {kind: it.variant for it, kind in alike}
    served = {kind for kind, variant in examples.items() if not misfits(variant, requests, config, capability)}
    return sorted((it for it, kind in alike if kind in served), key=precedence)


def chooser(fits: Sequence[Candidate], shape: Shape, device: Device, table: Times) -> Callable[..., Candidate]:
    """A function from l, m and k to the candidate to run. What was measured comes before what is estimated."""
    if len(fits) == 1:
        return lambda l, m, k: fits[0]
    request, n = shape.request, shape.n
    model = _model(tuple(it.variant for it in fits), request, device)

    def choose(l: int, m: int, k: int) -> Candidate:
        measured = table and _measured(fits, Shape(request, l, m, n, k), table)
        return fits[min(measured, key=measured.__getitem__) if measured else model.best(l, m, n, k)]

    return choose


def serving(fits: Sequence[Candidate], problem: Problem, device: Device, table: Times) -> list[Candidate]:
    """Those of `fitting` that take this very call."""
    if problem.config.split_k or not problem.allocates_scratch:
        # Stream-K cuts k as the sizes suggest, and needs scratch memory that other tilings do not.
        whole = [it for it in fits if it.variant.scheduler != "stream_k"]
        fits = whole if whole or problem.batch_invariant else fits
    if problem.batch_invariant and fits:
        # None of these splits K, so their sums agree. One epilogue's code also rounds alike after them.
        first = fits[0].variant
        fits = [it for it in fits if it.variant.untiled() == first.untiled()]
        if first.dtype in FP8 and first.accumulate == "exact" and not first.block_scaled:
            # The sum moves to fp32 after 128 products, or after a shallower tile's.
            depths = [min(it.variant.tile[2], 128) if it.variant.tile else 0 for it in fits]
            fits = [it for it, depth in zip(fits, depths, strict=True) if depth == max(depths)]
        if any(term.partials for term in first.terms):
            # The tiling decides the order of a sum along n, so one tiling serves every m.
            fits = [ranked(fits, shape_of(problem)._replace(l=1, m=_TYPICAL_ROWS), device, table)[0][0]]
    return [it for it in fits if not refusal(it.variant, problem)]


def ranked(fits: Sequence[Candidate], shape: Shape, device: Device, table: Times) -> list[tuple[Candidate, str, float]]:
    """The choice, then the others from the fastest on, each with how its microseconds are known."""
    request, l, m, n, k = shape = shape.as_selected()
    chosen, measured = chooser(fits, shape, device, table)(l, m, k), _measured(fits, shape, table)
    estimated = _model(tuple(it.variant for it in fits), request, device).microseconds(l, m, n, k)
    rated = [
        (it, "measured", measured[at]) if at in measured else (it, "estimated", estimated[at])
        for at, it in enumerate(fits)
    ]
    return sorted(rated, key=lambda it: (it[0] is not chosen, it[1] != "measured", it[2]))


def _measured(fits: Sequence[Candidate], shape: Shape, table: Times) -> dict[int, float]:
    """The table's microseconds, by place."""
    row = table.get(shape.rounded())
    return {at: time for at, it in enumerate(fits) if (time := row.get(tuning.label(it.variant)))} if row else {}


def explain(indexes: Sequence[Index], problem: Problem, device: Device, table: Times) -> Explanation:
    candidates, wanted = candidates_of(indexes), (problem.requests, problem.config, device.capability)
    fits = serving(fitting(candidates, *wanted), problem, device, table)
    chosen, rejected, ranking = None, {}, ranked(fits, shape_of(problem), device, table) if fits else []
    if ranking:
        (chosen, known, least), *others = ranking
        for other, how, time in others:
            rejected[other.entry.name] = (
                "it fits as well, but is no simpler and comes later"
                if (how, time) == (known, least)
                else "it fits, but did not make the shortlist"
                if how == known and time < least
                else f"it fits, but is {how} at {time:.1f} µs against {least:.1f} {known}"
            )
    reasons, microseconds = {}, {it.entry.name: time for it, _, time in ranking}
    for it in candidates:
        found = misfits(it.variant, *wanted) or list(filter(None, [refusal(it.variant, problem)]))
        if not found and it.entry.name not in microseconds:
            invariant = "its last bits could differ, and the call is batch-invariant"
            limited = "stream_k is not chosen with a config's split_k, or where scratch memory cannot be allocated"
            found = [f"it fits, but {invariant if problem.batch_invariant else limited}"]
        reasons[it.entry.name] = it.variant.op != problem.operation.name, len(found), "; ".join(found)
    rejected.update({name: why for name, (*_, why) in sorted(reasons.items(), key=lambda it: it[1][:2]) if why})
    return Explanation(chosen=chosen.entry.name if chosen else None, rejected=rejected, microseconds=microseconds)


def miss(indexes: Sequence[Index], problem: Problem, device: Device) -> NoKernelError:
    candidates, op = candidates_of(indexes), problem.operation.name
    nearest = list(explain(indexes, problem, device, {}).rejected.items())[:3]
    lines = [f"no kernel serves this call of {problem.operation.label} on {architectures.name(device.capability)}."]
    if nearest:
        built = ", ".join(sorted({it.variant.arch for it in candidates}))
        lines += [f"There are kernels for {built}. The nearest are:", *(f"  {name}: {why}" for name, why in nearest)]
    elif not any(index.unknown for index in indexes):
        lines.append("No kernels were found: install a kernel wheel, or set CUBINERY_PATH to an artifact folder.")
    lines += [index.needs_upgrade for index in indexes if index.unknown]
    archs = [arch for arch in architectures.WITH_GEMMS if architectures.runs_on(arch, device.capability)]
    if not archs:
        lines.append(f"cubinery has no kernels for this GPU; it builds for {', '.join(architectures.WITH_GEMMS)}.")
    elif not fitting(candidates, problem.requests, problem.config, device.capability):
        arch = min(archs, key=architectures.precedence)
        keys = {**problem.requests[0].keys(), **problem.config.tiling(), "arch": arch, "provider": None}
        listed = ", ".join(f"{key}: {value}" for key, value in Variant.create(**keys).entry().items())
        lines += ["Add this under `kernels:` in the manifest, and build again:", f"  my_{op}: {{{listed}}}"]
    return NoKernelError("\n".join(lines))
