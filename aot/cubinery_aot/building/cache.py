"""Compiled kernels, keyed by everything that decides their bytes. Nothing here imports the DSL."""

from __future__ import annotations

import inspect
import json
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from cubinery._spec.user_variant import AnyVariant
from cubinery._store import artifact
from cubinery._store.artifact import sha256
from cubinery_aot.building import origins
from cubinery_aot.building.imports import Imports
from cubinery_aot.errors import BuildError
from cubinery_aot.files import PARTIAL, write_atomically
from cubinery_aot.interface import base
from cubinery_aot.providers.registry import PROVIDERS

_SWITCH_PREFIX = "CUTE_DSL_"
#: These say where the DSL's logs and by-products go, and differ between machines that can share a cache.
_HARMLESS_SWITCHES = ("CUTE_DSL_LOG_", "CUTE_DSL_CACHE_DIR", "CUTE_DSL_DUMP_DIR")
_ENTRY = re.compile(r"[0-9a-f]{64}")
#: A partial file of this age has no writer any more.
_ABANDONED_SECONDS = 3600
#: Of an entry. Another layout has other keys.
_LAYOUT = 1

#: Names and values in each of three parts: `sources`, `toolchain` and `environment`.
Fingerprint = dict[str, dict[str, str]]


@dataclass(frozen=True)
class Compiled:
    """The contents of an artifact's two files."""

    record: bytes
    cubin: bytes
    #: For a user's kernel, what it was made from.
    imports: Imports = field(default_factory=dict)
    #: The top-level modules whose code is compiled in: see `origins`.
    modules: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class Pruned:
    removed: int = 0
    removed_bytes: int = 0
    kept: int = 0
    kept_bytes: int = 0


def default_folder() -> Path:
    stated = Path(os.environ.get("XDG_CACHE_HOME", ""))
    try:
        return (stated if stated.is_absolute() else Path.home() / ".cache") / "cubinery"
    except RuntimeError:
        raise BuildError("there is no home folder for the build cache. Pass --cache DIR.") from None


def fingerprint(provider: str, toolchain: dict[str, str]) -> Fingerprint:
    """Everything but the variant that decides what a provider's kernels compile to, as it is on disk now."""
    runtime = Path(artifact.__file__).parents[1]
    compiler = Path(__file__).parents[1] / "compiler"
    sources = [
        *PROVIDERS[provider].files(),
        Path(inspect.getfile(PROVIDERS[provider].source)),
        Path(base.__file__),
        # The oracle only checks what the rest made.
        *sorted(path for path in compiler.rglob("*.py") if path.stem != "oracle"),
        *sorted(runtime.glob("_plan/*.py")),
        runtime / "_spec/signature.py",
        runtime / "_spec/record.py",
        compiler.with_name("evaluation.py"),
        *(runtime / f"_store/{name}.py" for name in ("artifact", "contract", "fields")),
        *([] if provider == "native" else [Path(origins.__file__)]),
    ]
    switches = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_SWITCH_PREFIX) and not name.startswith(_HARMLESS_SWITCHES)
    }
    # Named without the folder of the checkout, which differs between machines. Files of one name share a digest.
    checksums: dict[str, str] = {}
    for name, data in sorted((path.name, path.read_bytes()) for path in sources):
        checksums[name] = sha256(checksums.get(name, "").encode() + data)
    return {"sources": checksums, "toolchain": dict(toolchain), "environment": switches}


def key(variant: AnyVariant, fingerprint: str) -> str:
    """`fingerprint` is the `digest` of one."""
    return digest([variant.keys(), fingerprint, _LAYOUT])


def get(folder: Path, key: str) -> Compiled | None:
    """`None` when the entry is absent or damaged."""
    try:
        checksum, _, body = _path(folder, key).read_bytes().partition(b"\n")
    except OSError:
        return None
    if checksum != _checksum(key, body):
        return None
    # Pruning goes by this time. A cache that we may only read still serves.
    with suppress(OSError):
        os.utime(_path(folder, key))
    length, _, contents = body.partition(b"\n")
    sources, _, cubin = contents[int(length) :].partition(b"\n")
    return Compiled(contents[: int(length)], cubin, **json.loads(sources))


def put(folder: Path, key: str, compiled: Compiled) -> None:
    # One file for each entry, so builds can share a cache with no lock.
    sources = {name: value for name in ("imports", "modules") if (value := getattr(compiled, name))}
    body = b"%d\n" % len(compiled.record) + compiled.record + json.dumps(sources).encode() + b"\n" + compiled.cubin
    try:
        write_atomically(_path(folder, key), _checksum(key, body) + b"\n" + body)
    except BuildError as error:
        raise BuildError(f"{error} Pass --cache DIR to keep the build cache elsewhere.") from error


def prune(folder: Path, *, unused_seconds: float | None, max_bytes: int | None) -> Pruned:
    """Remove entries unused for so long, then the least recently used until the rest fit. Builds may be running."""
    now, entries = time.time(), []
    for path in folder.glob("[0-9a-f][0-9a-f]/*"):
        with suppress(FileNotFoundError):
            status = path.stat()
            if PARTIAL.fullmatch(path.name) and now - status.st_mtime > _ABANDONED_SECONDS:
                path.unlink()
            elif _ENTRY.fullmatch(path.name) and path == _path(folder, path.name) and _is_entry(path):
                entries.append((now - status.st_mtime, status.st_size, path))

    pruned, total = Pruned(), 0
    for age, size, path in sorted(entries):
        total += size
        if (unused_seconds is not None and age > unused_seconds) or (max_bytes is not None and total > max_bytes):
            path.unlink(missing_ok=True)
            pruned.removed += 1
            pruned.removed_bytes += size
        else:
            pruned.kept += 1
            pruned.kept_bytes += size
    return pruned


def _is_entry(path: Path) -> bool:
    """Other programs name files by hash too, and `--cache` may be a folder of theirs."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return re.match(rb"[0-9a-f]{64}\n[0-9]+\n", file.read(100)) is not None


def _path(folder: Path, key: str) -> Path:
    return folder / key[:2] / key


def _checksum(key: str, body: bytes) -> bytes:
    return sha256(key.encode() + body).encode()


def digest(value: object) -> str:
    return sha256(json.dumps(value, sort_keys=True).encode())
