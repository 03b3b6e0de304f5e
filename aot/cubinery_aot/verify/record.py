"""Which bytes have passed `cubinery verify`, and on which GPUs."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path

from cubinery.errors import ArtifactError

FILE = "verified.json"

#: The SHA-256 of an artifact's cubin, and of its JSON file.
Checksums = tuple[str, str]


def read(folder: Path) -> dict[Checksums, list[str]]:
    """The names of the GPUs on which each artifact has passed. Empty if the folder was never verified."""
    path = folder / FILE
    try:
        passed = json.loads(path.read_bytes())["passed"]
        return {(item["cubin_sha256"], item["json_sha256"]): list(item["gpus"]) for item in passed}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ArtifactError(f"cannot read {path} ({error!r}). Delete it and run `cubinery verify`.") from error


def update(folder: Path, gpu: str, outcomes: Mapping[Checksums, bool]) -> None:
    """Add the passes on this GPU, and withdraw an earlier pass where the same bytes now fail."""
    record = read(folder)
    for checksums, passed in outcomes.items():
        others = [name for name in record.get(checksums, []) if name != gpu]
        record[checksums] = sorted([*others, gpu]) if passed else others
    items = [{"cubin_sha256": c, "json_sha256": j, "gpus": gpus} for (c, j), gpus in sorted(record.items()) if gpus]
    draft = folder / f".{FILE}.{os.getpid()}"
    try:
        draft.write_text(json.dumps({"passed": items}, indent=1) + "\n")
        draft.replace(folder / FILE)
    finally:
        if draft.exists():
            draft.unlink()
