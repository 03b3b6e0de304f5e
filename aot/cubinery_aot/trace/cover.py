"""The fewest manifest entries that serve a set of calls, and the calls that a build does not serve."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from cubinery._gemm import selection
from cubinery._gemm.problem import Problem
from cubinery._spec import architectures
from cubinery._spec.variant import NULLABLE_TERMS, TERM_KEYS, Variant
from cubinery._store.artifact import Index
from cubinery_aot.printing import as_entry
from cubinery_aot.providers import registry


def smallest(problems: Iterable[Problem], archs: Sequence[str]) -> list[tuple[Variant, list[Problem]]]:
    """Variants with open tiling, unless a call pins it, and the calls that each serves.

    A term that may be null lets one variant serve calls with and without it. Calls that leave a layout open come
    last, and join a variant that is needed anyway.
    """
    served: list[tuple[Variant, list[Problem]]] = []
    for problem in sorted(problems, key=lambda it: (len(it.requests), -len(it.config.tiling()))):
        wanted = [replace(request, **problem.config.tiling()) for request in problem.requests]
        joins = ((at, _join(have, one)) for at, (have, _) in enumerate(served) for one in wanted)
        at, joined = next((it for it in joins if it[1] and _builds(it[1], archs)), (len(served), None))
        if joined:
            served[at] = joined, [*served[at][1], problem]
        else:
            served.append((wanted[0], [problem]))
    return sorted(served, key=lambda it: it[0].name)


def _join(one: Variant, other: Variant) -> Variant | None:
    """A call with no pinned tile keeps an entry of its own, so that it gets every tile of `auto`."""
    ours, theirs = one.keys(), other.keys()
    terms = {*ours.pop("epilogue"), *theirs.pop("epilogue")}
    if (
        any(ours[key] != theirs[key] for key in ours.keys() & theirs.keys())
        or (ours.keys() ^ theirs.keys()) - TERM_KEYS.keys()
        or (set(one.epilogue) ^ set(other.epilogue)) - set(NULLABLE_TERMS)
    ):
        return None
    return Variant.create(**{**ours, **theirs}, epilogue=tuple(terms))


def _for_arch(variant: Variant, arch: str) -> Variant:
    keys: dict[str, Any] = variant.keys() | {"arch": arch, "provider": None}
    return Variant.create(**keys)


def _builds(variant: Variant, archs: Sequence[str]) -> bool:
    return refusal(variant, archs) is None


def refusal(variant: Variant, archs: Sequence[str]) -> str | None:
    """Why `check` would refuse the entry."""
    for arch in archs:
        results = registry.resolve(_for_arch(variant, arch))
        if isinstance(results[0], str):
            return f"for {arch}, {results[0]}"
    return None


def manifest(name: str, archs: Sequence[str], variants: Sequence[Variant]) -> str:
    """Every word in it is one of ours, or a package's name that has been checked."""
    lines = [f'package: {{name: "{name}", version: 0.1.0}}', f"arch: [{', '.join(archs)}]", "kernels:"]
    used: dict[str, int] = {}
    for variant in variants:
        words = (variant.operation.label.rpartition(":")[2].lower(), variant.activation, variant.layout)
        stem = re.sub("[^a-z0-9]+", "_", "-".join(filter(None, words)))
        used[stem] = used.get(stem, 0) + 1
        lines.append(f"  {stem}{f'_{used[stem]}' if used[stem] > 1 else ''}: {as_entry(variant)}")
    return "\n".join(lines) + "\n"


def misses(problems: Sequence[Problem], index: Index, archs: Sequence[str]) -> dict[str, list[Problem]]:
    """For each architecture, the calls that no artifact would serve on such a GPU."""
    candidates, found = selection.candidates_of([index]), {}
    for arch in archs:
        gpu = architectures.capability(arch)
        fits = ((it, selection.fitting(candidates, it.requests, it.config, gpu)) for it in problems)
        if missed := [it for it, some in fits if all(selection.refusal(one.variant, it) for one in some)]:
            found[arch] = missed
    return found
