"""The tuning tables beside a manifest, which its package carries."""

from __future__ import annotations

from pathlib import Path

from cubinery._store import artifact, tuning
from cubinery.errors import ArtifactError


def beside(manifest: Path) -> dict[str, bytes]:
    """Each table's contents by its name in a package. Lists of shapes, which name no GPU, stay behind."""
    found: dict[str, bytes] = {}
    for path in sorted((manifest.parent / artifact.TUNING).glob("*.json")):
        gpu, times = tuning.parse(artifact.read_file(path), path)
        if gpu is None:
            continue
        if (name := tuning.file_name(gpu)) in found:
            raise ArtifactError(f"{path} is a second table for the {gpu}. Keep one.")
        found[name] = tuning.dump(gpu, times)
    return found
