"""The licences that go with an artifact folder: its owner's, and those of the packages that are compiled in.

A build copies their text, since the wheel may be made where those packages are not installed. They have a file of their
own, because the runtime has no use for them, and its earlier releases refuse an index with a new key.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from importlib import metadata
from pathlib import Path

from packaging.utils import canonicalize_name

from cubinery._spec.user_variant import AnyVariant, UserVariant
from cubinery._store import artifact
from cubinery._store.artifact import Index
from cubinery._store.fields import TEXT, Rule, check, list_of, whole
from cubinery_aot.building import imports, origins, output
from cubinery_aot.epilogue.loading import load
from cubinery_aot.manifest import Manifest

#: Text by a relative path. Bytes that are not UTF-8 are kept, as `surrogateescape` has them.
Files = dict[str, str]

#: What builders put in a distribution's metadata without listing it as a `License-File`.
_USUAL_NAMES = re.compile(r"licen[cs]e|copying|notice|authors", re.IGNORECASE)
_REMEDY = "Run `cubinery build` again."


@dataclass(frozen=True, kw_only=True)
class Licenses:
    #: The owner's SPDX expression, if the manifest has one, and the owner's files.
    license: str = ""
    files: Files = field(default_factory=dict)
    #: The files of each package, by `NAME-VERSION`.
    packages: dict[str, Files] = field(default_factory=dict)
    #: The packages in each kernel that can hold any, by its stem.
    kernels: dict[str, list[str]] = field(default_factory=dict)

    def of(self, index: Index) -> Licenses:
        """Those that apply to this part of the folder."""
        kernels = {it.stem: self.kernels[it.stem] for it in index.kernels if it.stem in self.kernels}
        packages = {name: self.packages[name] for names in kernels.values() for name in names}
        return replace(self, packages=dict(sorted(packages.items())), kernels=kernels)

    def gaps(self, index: Index) -> list[str]:
        """Why a wheel of these kernels would lack a notice."""
        gaps = [
            f"{name} is compiled in, but was installed with no licence file. "
            "Add its notice with `package: {license_files: [FILE]}`."
            for name, files in self.of(index).packages.items()
            if not files
        ]
        if unknown := [it for it in index.kernels if _can_hold_packages(it.variant) and it.stem not in self.kernels]:
            gaps.append(
                f"{index.folder} does not say whose code is in {unknown[0].name}"
                f"{f' and {len(unknown) - 1} more' * (len(unknown) > 1)}, so the wheel has no licence files for that. "
                f"An earlier release built it, or its licenses-*.json was left behind. {_REMEDY}"
            )
        return gaps

    def file(self, index: Index) -> dict[str, bytes]:
        """By its name in the folder; nothing, if there is nothing to say."""
        if self == Licenses():
            return {}
        text = json.dumps({"format": artifact.FORMAT, **asdict(self)}, indent=1, sort_keys=True)
        return {output.licenses_file(index.dump()): text.encode() + b"\n"}


def collect(manifest: Manifest, index: Index, modules: Mapping[AnyVariant, Sequence[str]]) -> Licenses:
    """`modules` has the top-level modules that ran as each kernel compiled."""
    home = manifest.path.absolute().parent
    finder, packages, kernels = imports.Finder(home), {}, {}

    @cache
    def in_function(name: str) -> set[str]:
        with origins.recorded() as found:
            load(name, home)
        return found

    @cache
    def owners(module: str) -> dict[str, Files]:
        # A module beside the manifest is the owner's, even if a package has one of that name.
        root = finder.root(module)
        return {} if root == home else {_label(it): _files(it) for it in _distributions(module, root)}

    for kernel in index.kernels:
        if _can_hold_packages(kernel.variant):
            function = _own_function(kernel.variant)
            every = (*modules[kernel.variant], *(in_function(function) if function else ()))
            found = {name: files for module in every for name, files in owners(module).items()}
            packages.update(found)
            kernels[kernel.stem] = sorted(found)
    return Licenses(license=manifest.license, files=manifest.license_files, packages=packages, kernels=kernels)


def joined(shards: Sequence[Licenses]) -> Licenses:
    return replace(
        shards[0],
        packages={name: files for shard in shards for name, files in shard.packages.items()},
        kernels={stem: names for shard in shards for stem, names in shard.kernels.items()},
    )


def read(index: Index) -> Licenses:
    path = index.folder / output.licenses_file(artifact.read_file(index.folder / artifact.INDEX))
    if not path.exists():
        return Licenses()
    with artifact.reading(artifact.read_file(path, _REMEDY), path, _REMEDY) as record:
        del check(record, "the record", _RECORD)["format"]
        if unknown := {name for names in record["kernels"].values() for name in names} - record["packages"].keys():
            raise ValueError(f"{min(unknown)} is not among its packages")
        return Licenses(**record)


def _by_path(value: Rule) -> Rule:
    """These paths become those of a wheel's files, and lines of its metadata."""

    def is_path(text: str) -> bool:
        return text.isprintable() and not {"", ".", ".."} & set(re.split(r"[/\\]", text))

    return Rule(
        lambda items: type(items) is dict and all(is_path(key) and value.holds(it) for key, it in items.items()),
        f"an object of relative paths, each with {value.wanted}",
    )


_FILES = _by_path(Rule(lambda value: type(value) is str, "text"))
_RECORD = {
    "format": whole(1),
    "license": Rule(lambda value: value == "" or TEXT.holds(value), TEXT.wanted),
    "files": _FILES,
    "packages": _by_path(_FILES),
    "kernels": _by_path(list_of(TEXT)),
}


def _own_function(variant: AnyVariant) -> str | None:
    function = None if isinstance(variant, UserVariant) else variant.function
    return function.name if function and not function.name.startswith("cubinery_aot.") else None


def _can_hold_packages(variant: AnyVariant) -> bool:
    return not origins.is_ours(variant) or _own_function(variant) is not None


def _distributions(module: str, root: Path | None) -> Iterable[metadata.Distribution]:
    """Those that install a top-level module, which is imported from `root`.

    `metadata.packages_distributions` misses editable installs, and in Python 3.10 all that setuptools did not build.
    """
    installed = {it.name: it for it in reversed(list(metadata.distributions()))}
    for distribution in installed.values():
        listed = distribution.read_text("RECORD") or ""
        links = (Path(str(distribution.locate_file(it))) for it in re.findall(r"(?m)^([^/,]+\.pth),", listed))
        if (
            re.search(rf"(?m)^{re.escape(module)}(/.*)?\.py,", listed)
            or module in (distribution.read_text("top_level.txt") or "").split()
            or any(str(root) in link.read_text().splitlines() for link in links if link.is_file())
        ):
            yield distribution


def _label(distribution: metadata.Distribution) -> str:
    return f"{canonicalize_name(distribution.name)}-{distribution.version}"


def _files(distribution: metadata.Distribution) -> Files:
    """Before metadata 2.4 and its `licenses` folder, each builder had its own place for them."""
    named = {Path(name).name for name in distribution.metadata.get_all("License-File", ())}
    files = {}
    for path in distribution.files or ():
        inner = "/".join(path.parts[1:])
        if path.parts[0].endswith(".dist-info") and (_USUAL_NAMES.match(inner) or path.name in named):
            files[inner.removeprefix("licenses/")] = path.read_binary().decode(errors="surrogateescape")
    return files
