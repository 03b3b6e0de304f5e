"""The stored form of built kernels: `index.json`, and a cubin and a JSON file for each."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from cubinery.errors import ArtifactError
from cubinery.plan import Plan
from cubinery.signature import Argument, Signature, Symbol
from cubinery.variant import Variant

FORMAT = 1
INDEX = "index.json"
#: A kernel wheel names, in this entry-point group, the import package whose folder holds its `index.json`.
ENTRY_POINT_GROUP = "cubinery.kernels"


@dataclass(frozen=True, kw_only=True)
class Resources:
    """The most that any kernel in the cubin uses."""

    registers: int
    spill_bytes: int
    shared_bytes: int


@dataclass(frozen=True, kw_only=True)
class Artifact:
    """The contents of a kernel's JSON file."""

    variant: Variant
    signature: Signature
    plan: Plan
    resources: Resources
    cubin_sha256: str
    #: `dsl`: the DSL's version. `cuda`: the version that the ELF file states, such as "12.9".
    toolchain: dict[str, str]

    def dump(self) -> bytes:
        record = {
            "format": FORMAT,
            "variant": self.variant.keys(),
            "signature": asdict(self.signature),
            "plan": self.plan.to_json(),
            "resources": asdict(self.resources),
            "cubin_sha256": self.cubin_sha256,
            "toolchain": self.toolchain,
        }
        return json.dumps(record, separators=(",", ":")).encode() + b"\n"

    @classmethod
    def parse(cls, data: bytes, path: Path) -> Artifact:
        with _reading(data, path) as record:
            arguments = tuple(Argument(**_tuples(item)) for item in record["signature"]["arguments"])
            return cls(
                variant=Variant.create(**record["variant"]),
                signature=Signature(arguments, tuple(Symbol(**item) for item in record["signature"]["symbols"])),
                plan=Plan.from_json(record["plan"]),
                resources=Resources(**record["resources"]),
                cubin_sha256=record["cubin_sha256"],
                toolchain=record["toolchain"],
            )


@dataclass(frozen=True, kw_only=True)
class IndexEntry:
    """All that selecting and listing a kernel need."""

    #: `<arch>/<readable-name>-<hash>`, to which `.cubin` and `.json` are added.
    stem: str
    #: The manifest entries that asked for this variant.
    entries: tuple[str, ...]
    variant: Variant
    resources: Resources
    cubin_bytes: int
    cubin_sha256: str
    json_sha256: str

    @property
    def name(self) -> str:
        return PurePosixPath(self.stem).name


@dataclass(frozen=True, kw_only=True)
class Index:
    """An artifact folder."""

    folder: Path
    package: str
    version: str
    kernels: tuple[IndexEntry, ...]

    def dump(self) -> bytes:
        kernels = [{**asdict(kernel), "variant": kernel.variant.keys()} for kernel in self.kernels]
        record = {"format": FORMAT, "package": self.package, "version": self.version, "kernels": kernels}
        return json.dumps(record, separators=(",", ":")).encode() + b"\n"

    @classmethod
    def read(cls, folder: Path) -> Index:
        path = folder / INDEX
        with _reading(_read(path), path) as record:
            kernels = tuple(_index_entry(item) for item in record["kernels"])
            return cls(folder=folder, package=record["package"], version=record["version"], kernels=kernels)

    def artifact(self, kernel: IndexEntry) -> Artifact:
        path = self.folder / f"{kernel.stem}.json"
        return Artifact.parse(_read(path, kernel.json_sha256), path)

    def cubin(self, kernel: IndexEntry) -> bytes:
        return _read(self.folder / f"{kernel.stem}.cubin", kernel.cubin_sha256)


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _index_entry(item: dict[str, Any]) -> IndexEntry:
    stem = PurePosixPath(item["stem"])
    if stem.is_absolute() or ".." in stem.parts:
        raise ValueError(f"the path {item['stem']!r} leaves the folder")
    parsed = {"variant": Variant.create(**item["variant"]), "resources": Resources(**item["resources"])}
    return IndexEntry(**{**item, **parsed, "entries": tuple(item["entries"])})


def _tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _tuples(item) for key, item in value.items()}
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _read(path: Path, checksum: str | None = None) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ArtifactError(f"cannot read {path}: {error.strerror}. `cubinery build` writes it.") from error
    if checksum is not None and sha256(data) != checksum:
        raise ArtifactError(f"{path} does not match its checksum in {INDEX}. Rebuild or reinstall the kernels.")
    return data


@contextmanager
def _reading(data: bytes, path: Path) -> Iterator[dict[str, Any]]:
    try:
        record = json.loads(data)
        if record["format"] > FORMAT:
            raise ArtifactError(f"{path} has format {record['format']}; this cubinery reads {FORMAT}. Upgrade it.")
        yield record
    except (ValueError, KeyError, TypeError, IndexError, AttributeError, RecursionError) as error:
        raise ArtifactError(f"{path} is damaged ({error!r}). Rebuild or reinstall the kernels.") from error
