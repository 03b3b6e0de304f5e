"""A manifest's entries, with `defaults` and `extends` applied."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product
from math import prod
from typing import Any

from cubinery._spec import rules
from cubinery._spec.variant import Variant
from cubinery_aot.errors import did_you_mean
from cubinery_aot.manifest.document import Node, Place
from cubinery_aot.manifest.exclusions import Exclusions
from cubinery_aot.manifest.keys import COMBINING, TOP, USER, USER_KINDS, VARIANT
from cubinery_aot.manifest.user_entries import UserEntry
from cubinery_aot.manifest.values import Choice, axis
from cubinery_aot.providers import registry

Axes = dict[str, tuple[Choice, ...]]

#: Counted over the whole manifest, with `tile: auto` as its tilings, and before anything is dropped.
MAX_COMBINATIONS = 100_000
#: The keys that decide which tilings `tile: auto` stands for.
_DECIDES_AUTO = ("arch", "provider", "op", "dtype", "layout", "ragged", "epilogue", "function", "gate_layout")
_ENTRY_EXAMPLE = "{op: gemm, dtype: bf16}"


@dataclass(frozen=True, kw_only=True)
class Entry:
    place: Place
    axes: Axes = field(default_factory=dict)
    configs: tuple[Axes, ...] = ({},)
    exclude: Exclusions = field(default_factory=Exclusions)
    #: The values that the entry itself lists. Each must end up in a variant.
    listed: tuple[Choice, ...] = ()

    def products(self) -> list[Axes]:
        """The entry is the union of these products."""
        return [{**self.axes, **config} for config in self.configs]


def read_entries(top: dict[str, Node]) -> dict[str, Entry | UserEntry]:
    """The entries under a manifest's `kernels`, in the file's order."""
    kernels = top["kernels"]
    nodes = kernels.mapping("kernels", f"{{linear: {_ENTRY_EXAMPLE}}}")
    base = Entry(place=kernels.place, axes={"arch": axis("arch", top["arch"])} if "arch" in top else {})
    if "defaults" in top and top["defaults"].value is not None:
        base = _override(base, top["defaults"], "defaults")

    entries: dict[str, Entry | UserEntry] = {}
    combinations = 0
    for name in nodes:
        for link, parent in reversed(_lineage(name, nodes, entries).items()):
            place = kernels.key_place(link)
            entry = _extend(base, None if parent is None else entries[parent], nodes[link], f"entry {link!r}")
            entries[link] = replace(entry, place=place)
            combinations += _count(link, entries[link])
            if combinations > MAX_COMBINATIONS:
                raise place.error(
                    f"entry {link!r} brings the manifest to {combinations:,} combinations, and the limit is "
                    f"{MAX_COMBINATIONS:,}. `tile: auto` counts as each of its tilings. Shorten its lists, name its "
                    "tiles, or pair values with configs."
                )
    return {name: entries[name] for name in nodes}


def _extend(base: Entry, parent: Entry | UserEntry | None, node: Node, what: str) -> Entry | UserEntry:
    """Of `defaults`, a user's kernel takes only the architecture."""
    if parent is None and node.mapping(what, _ENTRY_EXAMPLE).keys() & USER_KINDS.keys():
        archs = tuple(choice.value for choice in base.axes.get("arch", ()))
        parent = UserEntry(place=node.place, archs=archs or (Variant.arch,))
    if isinstance(parent, UserEntry):
        return parent.override(node, what)
    return _override(parent or base, node, what, "extends")


def _lineage(name: str, nodes: dict[str, Node], done: Collection[str]) -> dict[str, str | None]:
    """The entry and its ancestors, as far as they are not done, each with the entry that it extends."""
    lineage: dict[str, str | None] = {}
    while name not in done:
        extends = nodes[name].mapping(f"entry {name!r}", _ENTRY_EXAMPLE).get("extends")
        if extends is None:
            return {**lineage, name: None}
        parent = lineage[name] = extends.text("extends", "the name of another entry")
        if parent not in nodes:
            raise extends.place.error(f"there is no entry {parent!r} to extend.{did_you_mean(parent, nodes)}")
        if parent in lineage:
            raise extends.place.error(f"extends goes in a circle: {' -> '.join([*lineage, parent])}. Remove one link.")
        name = parent
    return lineage


def _count(name: str, entry: Entry | UserEntry) -> int:
    if not name or not name.isprintable():
        raise entry.place.error(f"{name!r} cannot name an entry. Use printable text, such as linear.")
    if isinstance(entry, UserEntry):
        return entry.count()
    products = entry.products()
    for key, example in (("op", "gemm"), ("dtype", "bf16")):
        if not all(key in axes for axes in products):
            raise entry.place.error(f"entry {name!r} has no {key}. Add one, such as `{key}: {example}`.")
    listed = sum(prod(map(len, axes.values())) for axes in products)
    return listed if listed > MAX_COMBINATIONS else sum(map(_count_after_auto, products))


def _count_after_auto(axes: Axes) -> int:
    tiles = [choice.value for choice in axes["tile"]] if "tile" in axes else [None]
    others = prod(len(choices) for key, choices in axes.items() if key not in (*_DECIDES_AUTO, "tile"))
    deciding = product(*([(key, it.value) for it in axes[key]] for key in _DECIDES_AUTO if key in axes))
    return others * sum(len(tiles) - 1 + (_auto_tilings(keys) if None in tiles else 1) for keys in deciding)


@cache
def _auto_tilings(keys: tuple[tuple[str, Any], ...]) -> int:
    variant = Variant.create(**dict(keys))
    return 1 if rules.violation(variant) else len(registry.resolve(variant))


def _override(base: Entry, node: Node, what: str, *other_keys: str) -> Entry:
    """`base`, with each key that `node` gives replaced."""
    given = node.mapping(what, _ENTRY_EXAMPLE)
    axes = _axes(node, what, "configs", "exclude", *other_keys)
    listed = [choice for key in axes if key in node.written for choice in axes[key]]

    # A key given here beats the same key in an inherited config.
    configs = [{key: config[key] for key in config if key not in axes} for config in base.configs]
    if "configs" in given:
        configs = [_axes(item, "an item of configs") for item in _items(given["configs"])]
        if "configs" in node.written:
            listed += [choice for config in configs for choices in config.values() for choice in choices]
    distinct = {frozenset(config.items()): config for config in configs or [{}]}

    exclude = base.exclude
    if "exclude" in given:
        exclude = Exclusions([(item.place, _axes(item, "an item of exclude")) for item in _items(given["exclude"])])
    return replace(
        base, axes={**base.axes, **axes}, configs=tuple(distinct.values()), exclude=exclude, listed=tuple(listed)
    )


def _items(node: Node) -> list[Node]:
    return [] if node.value is None else node.items()


def _axes(node: Node, what: str, *other_keys: str) -> Axes:
    given = node.mapping(what, "{tile: 128x128, cluster: 2x1}")
    for key in given:
        if key in VARIANT or key in other_keys:
            continue
        if key in USER and key not in COMBINING:
            raise node.key_place(key).error(
                f'{key} is for an entry of your own kernel, such as {{entry: "mine:rmsnorm"}}, and not for {what}.'
            )
        if key in TOP:
            raise node.key_place(key).error(f"{key} belongs at the top of the manifest, not in {what}.")
        raise node.unknown_key(key, what, (*VARIANT, *other_keys))
    return {key: axis(key, value) for key, value in given.items() if key in VARIANT}
