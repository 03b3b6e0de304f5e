"""The stored form of built kernels: `index.json`, and a cubin and a JSON file for each."""

from __future__ import annotations

import hashlib
import json
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from cubinery._plan.plan import Plan
from cubinery._spec.record import Record
from cubinery._spec.signature import Signature
from cubinery._spec.user_variant import AnyVariant, UserVariant
from cubinery._spec.variant import Variant
from cubinery._store import contract as artifact_contract
from cubinery._store import fields
from cubinery.errors import ArtifactError

FORMAT = 1
INDEX = "index.json"
#: The folder of the tuning tables.
TUNING = "tuning"
#: A kernel wheel names, in this entry-point group, the import package whose folder holds its `index.json`.
ENTRY_POINT_GROUP = "cubinery.kernels"
#: Of any one file. A larger one is refused unread.
MAX_BYTES = 1 << 29
_REQUIRED_OF_ENTRY = [key for key in fields.ENTRY if key != "signature"]
_REMEDY = "Rebuild or reinstall the kernels."


class Resources(Record):
    """The most that any kernel in the cubin uses."""

    registers: int
    spill_bytes: int
    shared_bytes: int


class Artifact(Record):
    """The contents of a kernel's JSON file."""

    variant: AnyVariant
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
            "signature": {
                "arguments": [it.without_defaults() for it in self.signature.arguments],
                "symbols": [it.without_defaults() for it in self.signature.symbols],
            },
            "plan": self.plan.to_json(),
            "resources": asdict(self.resources),
            "cubin_sha256": self.cubin_sha256,
            "toolchain": self.toolchain,
        }
        return json.dumps(record, separators=(",", ":")).encode() + b"\n"

    @classmethod
    def parse(cls, data: bytes, path: Path) -> Artifact:
        with reading(data, path) as record:
            fields.check(record, "the artifact", fields.ARTIFACT)
            signature, plan = fields.signature(record["signature"]), Plan.from_json(record["plan"])
            variant = fields.variant(record["variant"], {})
            terms = variant.operation.terms if isinstance(variant, Variant) else None
            if fault := artifact_contract.fault(signature, plan, terms):
                raise ValueError(fault)
            return cls(
                variant=variant,
                signature=signature,
                plan=plan,
                resources=_resources(record["resources"]),
                cubin_sha256=record["cubin_sha256"],
                toolchain=record["toolchain"],
            )


class IndexEntry(Record):
    """All that selecting and listing a kernel need."""

    #: `<arch>/<readable-name>-<hash>`, to which `.cubin` and `.json` are added.
    stem: str
    #: The manifest entries that asked for this variant.
    entries: tuple[str, ...]
    variant: AnyVariant
    resources: Resources
    cubin_bytes: int
    cubin_sha256: str
    json_sha256: str
    #: Of a user's kernel, whose variants are told apart by it.
    signature: Signature | None = None

    @property
    def name(self) -> str:
        return PurePosixPath(self.stem).name


class Index(Record):
    """An artifact folder."""

    folder: Path
    package: str
    version: str
    kernels: tuple[IndexEntry, ...]
    #: The checksum of each tuning table, by its file's name.
    tuning: dict[str, str]
    #: The kernels that a newer cubinery wrote: each one's name, and what this one does not know of it.
    unknown: tuple[tuple[str, str], ...] = ()
    #: The records from which `parsed` makes `kernels` and `unknown`.
    unparsed: tuple[dict[str, Any], ...] = field(default=(), repr=False, compare=False)

    @property
    def needs_upgrade(self) -> str:
        (name, why), more = self.unknown[0], len(self.unknown) - 1
        return (
            f"{self.package} has {name}{f' and {more} more' * bool(more)}, for which a newer cubinery is needed: {why}."
        )

    def dump(self) -> bytes:
        if self.unknown:
            raise ArtifactError(self.needs_upgrade)
        kernels = [{**asdict(kernel), "variant": kernel.variant.keys()} for kernel in self.kernels]
        kernels = [{key: value for key, value in kernel.items() if value is not None} for kernel in kernels]
        record = {"format": FORMAT, "package": self.package, "version": self.version, "kernels": kernels}
        record.update({"tuning": dict(sorted(self.tuning.items()))} if self.tuning else {})
        return json.dumps(record, separators=(",", ":")).encode() + b"\n"

    @classmethod
    def read(cls, folder: Path) -> Index:
        return cls.open(folder).parsed()

    @classmethod
    def open(cls, folder: Path) -> Index:
        """With no kernels yet: to check them all would be a large part of a process's first call."""
        with reading(read_file(folder / INDEX), folder / INDEX) as record:
            fields.check(record, "the index", fields.INDEX, fields.INDEX.keys() - {"tuning"})
            named = {key: record.get(key, {}) for key in ("package", "version", "tuning")}
            return cls(folder=folder, kernels=(), unparsed=tuple(record["kernels"]), **named)

    def parsed(self, wanted: Callable[[dict[str, Any]], bool] | None = None) -> Index:
        """With its kernels, or with those whose stored variants are `wanted`."""
        seen: dict[str, dict[str, Any]] = {}
        kernels: dict[str, IndexEntry] = {}
        unknown: dict[str, str] = {}
        for number, item in enumerate(self.unparsed, 1):
            if wanted and type(variant := item.get("variant")) is dict and not wanted(variant):
                continue
            try:
                kernel = _index_entry(dict(item), seen)
                if kernels.setdefault(kernel.stem, kernel) is not kernel:
                    raise ValueError(f"{kernel.stem} is listed twice")
            except fields.Unknown as error:
                unknown[PurePosixPath(item["stem"]).name] = str(error)
            except (ValueError, RecursionError) as error:
                raise _damaged(self.folder / INDEX, f"in kernel {number}, {error}") from error
        return replace(self, kernels=tuple(kernels.values()), unknown=tuple(unknown.items()), unparsed=())

    def artifact(self, kernel: IndexEntry) -> Artifact:
        path = self.folder / f"{kernel.stem}.json"
        artifact = Artifact.parse(self._checked(path, kernel.json_sha256), path)
        for key in ("variant", "resources", "cubin_sha256", *(["signature"] if kernel.signature else [])):
            if getattr(artifact, key) != getattr(kernel, key):
                raise ArtifactError(f"{path} and {INDEX} disagree about its {key}. {_REMEDY}")
        return artifact

    def cubin(self, kernel: IndexEntry) -> bytes:
        path = self.folder / f"{kernel.stem}.cubin"
        data = self._checked(path, kernel.cubin_sha256)
        # The driver would take anything else for PTX, and compile it.
        if not data.startswith(b"\x7fELF") or len(data) != kernel.cubin_bytes:
            raise ArtifactError(f"{path} is not an ELF file of {kernel.cubin_bytes} bytes. {_REMEDY}")
        return data

    def table(self, name: str) -> bytes:
        return self._checked(self.folder / TUNING / name, self.tuning[name])

    def _checked(self, path: Path, checksum: str) -> bytes:
        # Some installers link every file to a store of their own. The package is where its index really is.
        home = os.path.dirname(os.path.realpath(self.folder / INDEX))
        try:
            if not Path(os.path.realpath(path)).is_relative_to(home):
                raise ArtifactError(f"{path} is reached by a link that leaves the folder. Put the file itself there.")
            if sha256(data := read_file(path, _REMEDY)) != checksum:
                raise ArtifactError(f"{path} does not match its checksum in {INDEX}. {_REMEDY}")
        except ArtifactError as error:
            if (self.folder / INDEX).is_file() and checksum.encode() in read_file(self.folder / INDEX):
                raise
            raise ArtifactError(
                f"{self.folder}: the folder changed since it was loaded, and its {path.name} is gone or different. "
                "Call cubinery.load again, or restart the process. After preload(), a library reads no more files."
            ) from error
        return data


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _index_entry(item: dict[str, Any], seen: dict[str, dict[str, Any]]) -> IndexEntry:
    fields.check(item, "the entry", fields.ENTRY, _REQUIRED_OF_ENTRY)
    variant = fields.variant(item["variant"], seen)
    if isinstance(variant, UserVariant) != ("signature" in item):
        raise ValueError("a user's kernel has its signature in the index, and no other kernel does")
    if "signature" in item:
        item["signature"] = fields.signature(item["signature"])
        if fault := artifact_contract.signature_fault(item["signature"]):
            raise ValueError(fault)
    if item["stem"].partition("/")[0] != variant.arch:
        raise ValueError(f"{item['stem']} is not in the folder {variant.arch}")
    item.update(variant=variant, resources=_resources(item["resources"]), entries=tuple(item["entries"]))
    return IndexEntry(**item)


def _resources(record: dict[str, Any]) -> Resources:
    return Resources(**fields.check(record, "the resources", fields.RESOURCES))


def read_file(path: Path, remedy: str = "`cubinery build` writes it.") -> bytes:
    """Refuses a pipe or a device, whose reading might never end."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_BYTES:
            raise ArtifactError(f"{path} is not a plain file of at most {MAX_BYTES:,} bytes. {remedy}")
        return path.read_bytes()
    except OSError as error:
        raise ArtifactError(f"cannot read {path}: {error.strerror}. {remedy}") from error


@contextmanager
def reading(data: bytes, path: Path, remedy: str = _REMEDY) -> Iterator[Any]:
    """Gives the JSON unless it is of a newer format, and turns the block's `ValueError` into an `ArtifactError`."""
    try:
        record = json.loads(data)
        if type(record) is dict and type(stated := record.get("format")) is int and stated > FORMAT:
            raise ArtifactError(f"{path} has format {stated}; this cubinery reads {FORMAT}. Upgrade it.")
        yield record
    except (ValueError, RecursionError) as error:
        raise _damaged(path, str(error), remedy) from error


def _damaged(path: Path, cause: str, remedy: str = _REMEDY) -> ArtifactError:
    return ArtifactError(f"{path}: the file is damaged: {cause}. {remedy}")
