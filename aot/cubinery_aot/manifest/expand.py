"""An entry's variants, and why each other combination is dropped."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import product

from cubinery._spec import rules
from cubinery._spec.operations import having
from cubinery._spec.variant import TERM_KEYS, Variant
from cubinery_aot.manifest.entries import Entry
from cubinery_aot.manifest.values import Choice
from cubinery_aot.providers import registry


def expand(name: str, entry: Entry) -> tuple[list[Variant], Counter[str]]:
    """The distinct variants, and the number of combinations dropped for each reason."""
    variants: dict[Variant, None] = {}
    dropped: Counter[str] = Counter()
    used: set[Choice] = set()
    lost: defaultdict[Choice, Counter[str]] = defaultdict(Counter)
    for axes in entry.products():
        for choices in product(*axes.values()):
            for outcome in _outcomes(entry, Variant.create(**{choice.key: choice.value for choice in choices})):
                if isinstance(outcome, str):
                    dropped[outcome] += 1
                    for choice in choices:
                        lost[choice][outcome] += 1
                    continue
                variants[outcome] = None
                for choice in choices:
                    if choice.value is None or choice.describes(outcome):
                        used.add(choice)
                    else:
                        lost[choice][_why_ignored(choice, outcome)] += 1

    if not variants:
        raise entry.place.error(f"entry {name!r} gives no variant: {_commonest(dropped)}.")
    for choice in entry.listed:
        if choice not in used:
            why = _commonest(lost[choice]) or f"every item of configs gives its own {choice.key}"
            raise choice.place.error(
                f"`{choice}` ends up in no variant of entry {name!r}: {why}. Remove it, or change what rules it out."
            )
    return list(variants), dropped


def _outcomes(entry: Entry, asked: Variant) -> Iterator[Variant | str]:
    if reason := entry.exclude.reason(asked, asked) or rules.violation(asked):
        yield reason
        return
    for resolved in registry.resolve(asked):
        yield resolved if isinstance(resolved, str) else entry.exclude.reason(asked, resolved) or resolved


def _why_ignored(choice: Choice, variant: Variant) -> str:
    if getattr(variant, choice.key) is not None:
        return f"the {variant.provider} provider does not offer it"
    term, option = choice.key.rpartition("_")[0], choice.key.replace("sf_dtype", "sf_vec_size")
    needs = f"an epilogue with {term}" if choice.key in TERM_KEYS else having(option)
    return f"{choice.key} applies only to {needs}"


def _commonest(reasons: Counter[str]) -> str:
    return "; also, ".join(reason for reason, _ in reasons.most_common(3))
