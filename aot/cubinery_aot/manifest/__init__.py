"""From a manifest file to the variants that it asks for. Needs no compiler."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from cubinery._spec.user_variant import AnyVariant
from cubinery_aot import package
from cubinery_aot.manifest import document
from cubinery_aot.manifest.document import Node
from cubinery_aot.manifest.entries import Entry, read_entries
from cubinery_aot.manifest.expand import expand
from cubinery_aot.manifest.user_entries import UserEntry
from cubinery_aot.manifest.values import KEYS

_TOP_KEYS = ("package", "arch", "cuda", "defaults", "kernels")
#: Top-level keys that start so are the user's own: a place for anchors.
_OWN_PREFIXES = ("x-", ".", "_")
_UNNAMED = {"name": "custom-kernels", "version": "0.0.0"}


@dataclass(frozen=True, kw_only=True)
class Manifest:
    path: Path
    package: str
    version: str
    #: The major version of the CUDA toolchain that must build it, if it names one.
    cuda: int | None
    #: Each distinct variant, in the file's order, with the entries that ask for it.
    variants: dict[AnyVariant, tuple[str, ...]]
    #: For every entry, the number of combinations dropped for each reason.
    dropped: dict[str, dict[str, int]]
    #: What is allowed, and probably a mistake. Each starts with the file and the line.
    warnings: tuple[str, ...] = field(default=(), compare=False)


def read(path: str | Path) -> Manifest:
    """Raises `ManifestError`."""
    path = Path(path)
    top = _top_level(document.load(path))
    name, version = _package(top.get("package"))
    cuda = _cuda(top["cuda"]) if "cuda" in top else None
    askers: dict[AnyVariant, list[str]] = {}
    dropped = {}
    entries = read_entries(top)
    for entry_name, entry in entries.items():
        found, reasons = entry.expand(entry_name) if isinstance(entry, UserEntry) else expand(entry_name, entry)
        dropped[entry_name] = dict(reasons)
        for variant in found:
            askers.setdefault(variant, []).append(entry_name)
    variants = {variant: tuple(names) for variant, names in askers.items()}
    warnings = _idle_exclusions(entries.values())
    if "package" in top and (clash := package.clash(name)):
        warnings.insert(0, f"{top['package'].place}: {clash}")
    return Manifest(
        path=path,
        package=name,
        version=version,
        cuda=cuda,
        variants=variants,
        dropped=dropped,
        warnings=tuple(warnings),
    )


def _idle_exclusions(entries: Iterable[Entry | UserEntry]) -> list[str]:
    """An item that several entries inherit need match in only one."""
    lists = {id(it): it for it in (entry.exclude if isinstance(entry, Entry) else entry for entry in entries)}
    matches = [match for it in lists.values() for match in it.matches()]
    used = {item for item, matched in matches if matched}
    return [
        f"{place}: `{text}` in exclude matches no variant. Correct it, or remove it."
        for place, text in dict.fromkeys(item for item, _ in matches if item not in used)
    ]


def _top_level(root: Node) -> dict[str, Node]:
    example = "`kernels: {linear: {op: gemm, dtype: bf16}}`"
    top = root.mapping("a manifest", example)
    for key in top:
        if key in _TOP_KEYS or key.startswith(_OWN_PREFIXES):
            continue
        if key in KEYS:
            raise root.key_place(key).error(f"{key} belongs in an entry under kernels, or under defaults.")
        raise root.unknown_key(key, "the top of a manifest", (*_TOP_KEYS, "x-ANYTHING"))
    if "kernels" not in top or not top["kernels"].value:
        raise root.key_place("kernels").error(f"the manifest lists no kernels. Add some, such as {example}.")
    return top


def _package(node: Node | None) -> tuple[str, str]:
    given = {}
    if node is not None:
        named = isinstance(node.value, str)
        given = {"name": node} if named else node.mapping("package", "{name: acme-kernels, version: 1.2.0}")
        for key in given:
            if key not in _UNNAMED:
                raise node.unknown_key(key, "package", _UNNAMED)

    def parsed(key: str, parse: Callable[[str], str]) -> str:
        try:
            return parse(given[key].text(key, _UNNAMED[key])) if key in given else _UNNAMED[key]
        except ValueError as error:
            raise given[key].place.error(str(error)) from None

    return parsed("name", package.parse_name), parsed("version", package.parse_version)


def _cuda(node: Node) -> int:
    typed = node.text("cuda", "12")
    major = typed.lower().removeprefix("cu")
    if major not in ("12", "13"):
        raise node.place.error(f"cuda cannot be {typed!r}. Write the major version alone: 12 or 13.")
    return int(major)
