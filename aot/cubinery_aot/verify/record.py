"""Which bytes have passed `cubinery verify`, and on which GPUs."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path

from cubinery._store import artifact
from cubinery._store.fields import OBJECT, TEXT, check, list_of, whole
from cubinery_aot.files import write_atomically

FILE = "verified.json"

#: The SHA-256 of an artifact's cubin, and of its JSON file.
Checksums = tuple[str, str]

_RECORD = {"format": whole(1), "passed": list_of(OBJECT)}
_PASS = {"cubin_sha256": TEXT, "json_sha256": TEXT, "gpus": list_of(TEXT)}
_REMEDY = "Delete it and run `cubinery verify`."


def checksums_of(kernel: artifact.IndexEntry) -> Checksums:
    return kernel.cubin_sha256, kernel.json_sha256


def read(folder: Path) -> dict[Checksums, list[str]]:
    """The names of the GPUs on which each artifact has passed. Empty if the folder was never verified."""
    return read_file(folder / FILE) if os.path.lexists(folder / FILE) else {}


def read_file(path: Path) -> dict[Checksums, list[str]]:
    """As `read`, for a record that has travelled, under any name."""
    with artifact.reading(artifact.read_file(path, _REMEDY), path, _REMEDY) as record:
        passes = [check(item, "a pass", _PASS) for item in check(record, "the record", _RECORD, ["passed"])["passed"]]
        return {(item["cubin_sha256"], item["json_sha256"]): item["gpus"] for item in passes if item["gpus"]}


def dump(record: Mapping[Checksums, Collection[str]]) -> bytes:
    """In a fixed order, so that the same passes give the same bytes."""
    passed = sorted((checksums, sorted(gpus)) for checksums, gpus in record.items() if gpus)
    items = [{"cubin_sha256": c, "json_sha256": j, "gpus": gpus} for (c, j), gpus in passed]
    return json.dumps({"format": artifact.FORMAT, "passed": items}, indent=1).encode() + b"\n"


def update(folder: Path, gpu: str, outcomes: Mapping[Checksums, bool]) -> None:
    """Add the passes on this GPU, and withdraw an earlier pass where the same bytes now fail."""
    record = read(folder)
    for checksums, passed in outcomes.items():
        others = [name for name in record.get(checksums, []) if name != gpu]
        record[checksums] = [*others, gpu] if passed else others
    write_atomically(folder / FILE, dump(record))
