"""From a manifest file to the variants that it asks for. Needs no compiler."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from cubinery._spec.user_variant import AnyVariant
from cubinery_aot import package
from cubinery_aot.manifest import document, keys
from cubinery_aot.manifest.document import Node
from cubinery_aot.manifest.entries import Entry, read_entries
from cubinery_aot.manifest.expand import expand
from cubinery_aot.manifest.user_entries import UserEntry


@dataclass(frozen=True, kw_only=True)
class Manifest:
    path: Path
    package: str
    version: str
    #: The owner's SPDX expression, or nothing; and the text of the owner's files, by their names.
    license: str
    license_files: dict[str, str]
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
    about = _package(top.get("package"))
    name = _parsed(about, "name", package.parse_name, "acme-kernels") or "custom-kernels"
    version = _parsed(about, "version", package.parse_version, "1.2.0") or "0.0.0"
    expression = _parsed(about, "license", package.parse_license, "Apache-2.0")
    license_files = _license_files(about["license_files"]) if "license_files" in about else {}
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
        license=expression,
        license_files=license_files,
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
        if key in keys.TOP or key.startswith(keys.OWN_PREFIXES):
            continue
        if key in keys.VARIANT:
            raise root.key_place(key).error(f"{key} belongs in an entry under kernels, or under defaults.")
        if key in keys.PACKAGE:
            raise root.key_place(key).error(f"{key} belongs under package, as in `package: {{{key}: ...}}`.")
        raise root.unknown_key(key, "the top of a manifest", (*keys.TOP, "x-ANYTHING"))
    if "kernels" not in top or not top["kernels"].value:
        raise root.key_place("kernels").error(f"the manifest lists no kernels. Add some, such as {example}.")
    return top


def _package(node: Node | None) -> dict[str, Node]:
    if node is None:
        return {}
    named = isinstance(node.value, str)
    given = {"name": node} if named else node.mapping("package", "{name: acme-kernels, version: 1.2.0}")
    for key in given:
        if key not in keys.PACKAGE:
            raise node.unknown_key(key, "package", keys.PACKAGE)
    return given


def _parsed(given: dict[str, Node], key: str, parse: Callable[[str], str], example: str) -> str:
    """Empty if the key is absent."""
    try:
        return parse(given[key].text(key, example)) if key in given else ""
    except ValueError as error:
        raise given[key].place.error(str(error)) from None


def _license_files(node: Node) -> dict[str, str]:
    files = {}
    for item in node.items():
        path = node.place.path.parent / item.text("license_files", "LICENSE")
        if not path.name.isprintable() or not path.is_file():
            raise item.place.error(f"license_files names {str(path)!r}, which is no file. Paths start at the manifest.")
        if path.name in files:
            raise item.place.error(f"license_files has two files named {path.name}. Rename one.")
        try:
            files[path.name] = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise item.place.error(f"{path} is not UTF-8, which a wheel's licence must be. Save it as UTF-8.") from None
    return files


def _cuda(node: Node) -> int:
    typed = node.text("cuda", "12")
    major = typed.lower().removeprefix("cu")
    if major not in keys.CUDA:
        raise node.place.error(f"cuda cannot be {typed!r}. Write the major version alone: 12 or 13.")
    return int(major)
