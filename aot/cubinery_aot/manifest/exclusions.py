"""An entry's `exclude` list, arranged so that judging a variant does not walk it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from cubinery._spec.variant import Variant, spell
from cubinery_aot.manifest.document import Place
from cubinery_aot.manifest.values import Choice, descriptions

#: An item of `exclude`: where it stands, and its text.
Item = tuple[Place, str]


def described(item: Mapping[str, Sequence[Any]]) -> str:
    values = {key: ", ".join(map(str, listed)) for key, listed in item.items()}
    return "{" + ", ".join(f"{key}: {it if len(item[key]) == 1 else f'[{it}]'}" for key, it in values.items()) + "}"


class Exclusions:
    """A set of items is an integer, with one bit for each."""

    def __init__(self, items: Sequence[tuple[Place, Mapping[str, Sequence[Choice]]]] = ()) -> None:
        self._items = [
            (place, described({key: [spell(key, it.value) for it in axes[key]] for key in axes}))
            for place, axes in items
        ]
        self._matched = 0
        self._lines = [place.line for place, _ in items]
        #: For each key, the items that name it; and for each of its values, the items that list it.
        self._naming: dict[str, int] = {}
        self._listing: dict[tuple[str, Any], int] = {}
        for number, (_, axes) in enumerate(items):
            for key, choices in axes.items():
                self._naming[key] = self._naming.get(key, 0) | 1 << number
                for choice in choices:
                    self._listing[key, choice.value] = self._listing.get((key, choice.value), 0) | 1 << number

    def reason(self, asked: Variant, resolved: Variant) -> str | None:
        """A value in `exclude` matches what the entry asked for (which may be `auto`), or what that became."""
        matching = (1 << len(self._lines)) - 1
        for key, naming in self._naming.items():
            satisfied = ~naming
            for value in (*descriptions(asked, key), *descriptions(resolved, key)):
                satisfied |= self._listing.get((key, value), 0)
            matching &= satisfied
        self._matched |= matching
        first = (matching & -matching).bit_length() - 1
        return f"excluded by line {self._lines[first]}" if matching else None

    def matches(self) -> list[tuple[Item, bool]]:
        """Each item, and whether `reason` has found it to match."""
        return [(item, bool(self._matched >> number & 1)) for number, item in enumerate(self._items)]
