"""Building a manifest in parts, and joining the parts into the package that one build would have made."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

from cubinery._spec.user_variant import AnyVariant
from cubinery._store.artifact import INDEX, Index, IndexEntry
from cubinery.errors import ArtifactError
from cubinery_aot.building import imports, licenses, output
from cubinery_aot.building.cache import Fingerprint, digest
from cubinery_aot.errors import BuildError
from cubinery_aot.manifest import Manifest

_MOST_NAMED = 10


class Shard(NamedTuple):
    #: From 1 to `of`.
    number: int
    of: int

    def holds(self, variant: AnyVariant) -> bool:
        # By hash and not by position, so that editing the manifest leaves each shard's cache useful.
        return int(digest(variant.keys()), 16) % self.of == self.number - 1


@dataclass(frozen=True, kw_only=True)
class Marker:
    """What a shard's folder says about itself."""

    number: int
    of: int
    #: Digests of what all the shards of a build must share, by the words that an error uses for each.
    inputs: dict[str, str]
    #: The place in the manifest of each variant that the shard should hold.
    positions: list[int]

    @property
    def name(self) -> str:
        return f"shard {self.number}/{self.of}"


def marker_file(
    shard: Shard, manifest: Manifest, fingerprints: Mapping[str, Fingerprint], index: Index
) -> dict[str, bytes]:
    asked = [(variant.keys(), entries) for variant, entries in manifest.variants.items()]
    inputs = {"manifest": digest([manifest.package, manifest.version, asked])}
    for part in next(iter(fingerprints.values())):
        inputs[part] = digest({provider: fingerprint[part] for provider, fingerprint in fingerprints.items()})
    inputs["tuning tables"] = digest(index.tuning)
    inputs["licence"] = digest([manifest.license, manifest.license_files])
    inputs["kernels' modules"] = digest(imports.entry_modules(manifest))
    positions = [position for position, variant in enumerate(manifest.variants) if shard.holds(variant)]
    marker = Marker(number=shard.number, of=shard.of, inputs=inputs, positions=positions)
    return {output.shard_file(index.dump()): json.dumps(asdict(marker)).encode() + b"\n"}


def read_marker(folder: Path) -> Marker | None:
    """`None` for a folder that holds a whole package."""
    path = folder / output.shard_file((folder / INDEX).read_bytes())
    try:
        marker = Marker(**json.loads(path.read_bytes()))
        numbers = (marker.number, marker.of, *marker.positions)
        if {type(n) for n in numbers} != {int} or type(marker.inputs) is not dict or not 0 < marker.number <= marker.of:
            raise ValueError("a value is out of range or of the wrong type")
    except FileNotFoundError:
        return None
    except (ValueError, TypeError, RecursionError) as error:
        raise ArtifactError(f"{path} is damaged ({error!r}). Build that shard again.") from error
    return marker


def merge(folders: Sequence[Path], destination: Path) -> Index:
    """Nothing is written unless the folders hold every shard of one build, once each, whole and undamaged."""
    shards = [_read_shard(folder) for folder in folders]
    _check_set(shards)
    placed: dict[int, IndexEntry] = {}
    files = {}
    for index, marker in shards:
        placed.update(zip(marker.positions, index.kernels, strict=True))
        files.update(output.kernel_files(index))
    kernels = tuple(kernel for _, kernel in sorted(placed.items()))
    if sorted(placed) != list(range(sum(len(index.kernels) for index, _ in shards))):
        raise BuildError("the shards' variants overlap or leave gaps. Build them again with one version of cubinery.")
    first, _ = shards[0]
    merged = replace(first, folder=destination, kernels=kernels)
    files.update(licenses.joined([licenses.read(index) for index, _ in shards]).file(merged))
    output.claim(destination)
    output.publish(merged, files)
    return merged


def _read_shard(folder: Path) -> tuple[Index, Marker]:
    index, marker = Index.read(folder), read_marker(folder)
    if marker is None:
        raise BuildError(f"{folder} is not a shard. Build it with --shard I/N, and copy the whole folder.")
    if len(index.kernels) != len(marker.positions):
        raise BuildError(
            f"{marker.name} in {folder} holds {len(index.kernels)} of its {len(marker.positions)} variants. "
            "Build it again, and fix or exclude those that fail."
        )
    return index, marker


def _check_set(shards: Sequence[tuple[Index, Marker]]) -> None:
    first, expected = shards[0]
    found: dict[int, Path] = {}
    for index, marker in shards:
        differing = [part for part, value in expected.inputs.items() if marker.inputs.get(part) != value]
        if marker.of != expected.of:
            differing.append("number of shards")
        if differing:
            raise BuildError(
                f"{expected.name} in {first.folder} and {marker.name} in {index.folder} differ in their "
                f"{' and '.join(differing)}. Build all the shards from one commit, in one environment."
            )
        if marker.number in found:
            raise BuildError(f"{found[marker.number]} and {index.folder} both hold {marker.name}. Name each once.")
        found[marker.number] = index.folder
    if len(found) < expected.of:
        numbers = range(1, min(expected.of, len(found) + _MOST_NAMED) + 1)
        missing = ", ".join(f"{number}/{expected.of}" for number in numbers if number not in found)
        more = " and more" if numbers[-1] < expected.of else ""
        raise BuildError(f"shards are missing: {missing}{more}. Name the folder of every shard.")
