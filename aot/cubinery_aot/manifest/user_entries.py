"""Entries that build a user's own kernel."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from cubinery._spec.architectures import capability
from cubinery._spec.user_variant import FUNCTION, CapturedVariant, UserVariant
from cubinery_aot.manifest.document import Node, Place
from cubinery_aot.manifest.exclusions import Item, described
from cubinery_aot.manifest.keys import USER, USER_KINDS, USER_SHARED, VARIANT
from cubinery_aot.manifest.values import axis

#: For each param, its values.
Params = dict[str, tuple[Any, ...]]

#: What a capture is told by default, by compute capability: the counts of the A100, the H100 SXM and the B200.
_MULTIPROCESSORS = {(8, 0): 108, (9, 0): 132, (10, 0): 148}
_EXAMPLE = "{width: [4096, 8192]}"
_INTEGER = re.compile(r"[+-]?[0-9][0-9_]{0,30}(?<!_)")
_FLOAT = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


@dataclass(frozen=True, kw_only=True)
class UserEntry:
    place: Place
    archs: tuple[str, ...]
    kind: str = ""
    function: str = ""
    multiprocessors: int = 0
    options: str = ""
    writes: tuple[str, ...] = ()
    params: Params = field(default_factory=dict)
    configs: tuple[Params, ...] = ({},)
    exclude: tuple[tuple[Place, Params], ...] = ()

    def count(self) -> int:
        return len(self.archs) * sum(math.prod(map(len, {**self.params, **it}.values())) for it in self.configs)

    def override(self, node: Node, what: str) -> UserEntry:
        """This entry, with each key that `node` gives replaced. Params are replaced one by one."""
        given = node.mapping(what, '{entry: "my_kernels:rmsnorm"}')
        kind = self.kind or ("entry" if "entry" in given else "capture")
        for key in given:
            if key in VARIANT and key not in USER:
                raise node.key_place(key).error(
                    f"{key} is for the GEMM operations. Put your kernel's own under params."
                )
            if key not in USER:
                raise node.unknown_key(key, what, USER)
            if key not in (*USER_KINDS[kind], *USER_SHARED):
                raise node.key_place(key).error(f"{key} does not go with {kind}. Remove one of them.")
        changes: dict[str, Any] = {"kind": kind}
        if kind in given:
            changes["function"] = given[kind].text(kind, '"my_kernels:rmsnorm"')
            if not re.fullmatch(FUNCTION, changes["function"]):
                raise given[kind].place.error(
                    f'{kind} cannot be {changes["function"]!r}. Write "module:function", as Python would import it.'
                )
        if "multiprocessors" in given:
            count = given["multiprocessors"].text("multiprocessors", "132")
            if not re.fullmatch("[1-9][0-9]{0,4}", count):
                raise given["multiprocessors"].place.error("multiprocessors is the GPU's number of SMs, such as 132.")
            changes["multiprocessors"] = int(count)
        if "arch" in given:
            changes["archs"] = tuple(choice.value for choice in axis("arch", given["arch"]))
        if "options" in given:
            changes["options"] = _options(given["options"])
        if "writes" in given:
            changes["writes"] = _writes(given["writes"])
        if "params" in given:
            own = _params(given["params"], "params")
            changes["params"] = {**self.params, **own}
            changes["configs"] = tuple({key: it[key] for key in it if key not in own} for it in self.configs)
        if "configs" in given:
            changes["configs"] = tuple(_params(item, "an item of configs") for item in given["configs"].items()) or (
                {},
            )
        if "exclude" in given:
            items = given["exclude"].items() if given["exclude"].value else []
            changes["exclude"] = tuple((item.place, _params(item, "an item of exclude")) for item in items)
        return replace(self, **changes)

    def expand(self, name: str) -> tuple[list[UserVariant], Counter[str]]:
        """The distinct variants, and the number of combinations that each item of `exclude` dropped."""
        known = {"arch", *self.params, *(key for config in self.configs for key in config)}
        for place, item in self.exclude:
            if unknown := item.keys() - known:
                raise place.error(f"entry {name!r} has no param {min(unknown)} to exclude by.")
        variants: dict[UserVariant, None] = {}
        dropped: Counter[str] = Counter()
        for arch, params in self._combinations():
            if line := next((at.line for at, item in self.exclude if _matches(item, arch, params)), None):
                dropped[f"excluded by line {line}"] += 1
            else:
                variants[self._variant(arch, params)] = None
        if not variants:
            raise self.place.error(f"entry {name!r} gives no variant: {'; also, '.join(dropped)}.")
        return list(variants), dropped

    def _variant(self, arch: str, params: dict[str, Any]) -> UserVariant:
        if self.kind == "capture":
            if not (count := self.multiprocessors or _MULTIPROCESSORS.get(capability(arch))):
                raise self.place.error(f"a capture for {arch} needs the GPU's number of SMs: `multiprocessors: 84`.")
            return CapturedVariant.of(capture=self.function, params=params, arch=arch, multiprocessors=count)
        return UserVariant.create(
            entry=self.function, params=params, arch=arch, options=self.options, writes=self.writes
        )

    def matches(self) -> list[tuple[Item, bool]]:
        """Each item of `exclude`, and whether it matches a combination."""
        return [
            ((place, described(item)), any(_matches(item, *it) for it in self._combinations()))
            for place, item in self.exclude
        ]

    def _combinations(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for arch, config in product(self.archs, self.configs):
            axes = {**self.params, **config}
            for values in product(*axes.values()):
                yield arch, dict(zip(axes, values, strict=True))


def _matches(item: Params, arch: str, params: dict[str, Any]) -> bool:
    given = {"arch": arch, **params}
    return all(key in given and given[key] in item[key] for key in item)


def _options(node: Node) -> str:
    if isinstance(node.value, list):
        raise node.place.error('options is one text, as cute.compile takes it: "--opt-level 2 --generate-line-info".')
    text = "" if node.value is None else node.text("options", '"--opt-level 2"').strip()
    if not text.isprintable():
        raise node.place.error("options has a line break or a control character. Write it on one line.")
    if "gpu-arch" in text:
        raise node.place.error("options cannot name the architecture. Use the key arch.")
    return text


def _writes(node: Node) -> tuple[str, ...]:
    names = [] if node.value is None else [item.text("writes", "out") for item in node.items()]
    if not names or not all(re.fullmatch(r"[\w.]+", name) for name in names):
        raise node.place.error("writes lists the arguments that the kernel changes, such as [out, stats.mean].")
    return tuple(sorted(set(names)))


def _params(node: Node, what: str) -> Params:
    found = {}
    for name, values in ({} if node.value is None else node.mapping(what, _EXAMPLE)).items():
        if not name.isidentifier():
            raise node.key_place(name).error(f"{name!r} cannot name a param. Use the function's own parameter names.")
        if not values.items():
            raise values.place.error(f"{name} is an empty list, which gives no variants. List a value.")
        found[name] = tuple(_value(name, item) for item in values.items())
    return found


def _value(name: str, node: Node) -> Any:
    """What is quoted stays text."""
    if isinstance(node.value, dict):
        raise node.place.error(f"{name} cannot be a mapping. A param is a number, text, true, false, null or a list.")
    if isinstance(node.value, list):
        return [_value(name, item) for item in node.value]
    if node.value is None or node.quoted:
        return node.value
    if _INTEGER.fullmatch(node.value):
        return int(node.value.replace("_", ""))
    if _FLOAT.fullmatch(node.value) and math.isfinite(float(node.value)):
        return float(node.value)
    return {"true": True, "false": False}.get(node.value.lower(), node.value)
