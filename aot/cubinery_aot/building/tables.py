"""The tuning tables beside a manifest, which its package carries."""

from __future__ import annotations

import json
import re
from pathlib import Path

from cubinery._store import artifact, tuning
from cubinery.errors import ArtifactError


def beside(manifest: Path) -> tuple[dict[str, bytes], list[Path]]:
    """Each table's contents by its name in a package, and the JSON files there that are someone else's.

    Lists of shapes, which name no GPU, stay behind.
    """
    found: dict[str, bytes] = {}
    foreign = []
    for path in sorted((manifest.parent / artifact.TUNING).glob("*.json")):
        if not path.is_file() or not _is_ours(data := artifact.read_file(path)):
            foreign.append(path)
            continue
        gpu, times = tuning.parse(data, path)
        if gpu is None:
            continue
        if (name := tuning.file_name(gpu)) in found:
            raise ArtifactError(f"{path} is a second table for the {gpu}. Keep one.")
        found[name] = tuning.dump(gpu, times)
    return found, foreign


def _is_ours(data: bytes) -> bool:
    """A table that is cut short, or that a merge has garbled, is still ours, and must not be passed over."""
    try:
        record = json.loads(data)
    except (ValueError, RecursionError):
        return re.search(rb'"format":\s*\d+,\s*"(gpu|problems)"', data) is not None
    return type(record) is dict and type(record.get("format")) is int and "problems" in record
