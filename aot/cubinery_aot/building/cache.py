"""Compiled kernels, keyed by everything that decides their bytes. Nothing here imports the DSL."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path

from cubinery import artifact
from cubinery.artifact import sha256
from cubinery.variant import Variant
from cubinery_aot.errors import BuildError
from cubinery_aot.files import write_atomically
from cubinery_aot.providers import PROVIDERS

_SWITCH_PREFIX = "CUTE_DSL_"
#: These say where the DSL's logs and by-products go, and differ between machines that can share a cache.
_HARMLESS_SWITCHES = ("CUTE_DSL_LOG_", "CUTE_DSL_CACHE_DIR", "CUTE_DSL_DUMP_DIR")


@dataclass(frozen=True)
class Compiled:
    """The contents of an artifact's two files."""

    record: bytes
    cubin: bytes


def default_folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    try:
        return (base if base.is_absolute() else Path.home() / ".cache") / "cubinery"
    except RuntimeError:
        raise BuildError("there is no home folder for the build cache. Pass --cache DIR.") from None


def fingerprint(provider: str, toolchain: dict[str, str]) -> str:
    """Everything but the variant that decides what a provider's kernels compile to, as it is on disk now."""
    runtime = Path(artifact.__file__).parent
    compiler = Path(__file__).parents[1] / "compiler"
    sources = [
        *PROVIDERS[provider].files(),
        # The oracle only checks what the rest made.
        *sorted(path for path in compiler.rglob("*.py") if path.stem != "oracle"),
        *sorted(runtime.glob("plan*.py")),
        runtime / "signature.py",
        runtime / "artifact.py",
    ]
    switches = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_SWITCH_PREFIX) and not name.startswith(_HARMLESS_SWITCHES)
    }
    return _digest([[(path.name, sha256(path.read_bytes())) for path in sources], toolchain, switches])


def key(variant: Variant, fingerprint: str) -> str:
    return _digest([variant.keys(), fingerprint])


def get(folder: Path, key: str) -> Compiled | None:
    """`None` when the entry is absent or damaged."""
    try:
        checksum, _, body = _path(folder, key).read_bytes().partition(b"\n")
    except OSError:
        return None
    if checksum != _checksum(key, body):
        return None
    length, _, contents = body.partition(b"\n")
    return Compiled(contents[: int(length)], contents[int(length) :])


def put(folder: Path, key: str, compiled: Compiled) -> None:
    # One file for each entry, so builds can share a cache with no lock.
    body = b"%d\n" % len(compiled.record) + compiled.record + compiled.cubin
    try:
        write_atomically(_path(folder, key), _checksum(key, body) + b"\n" + body)
    except BuildError as error:
        raise BuildError(f"{error} Pass --cache DIR to keep the build cache elsewhere.") from error


def _path(folder: Path, key: str) -> Path:
    return folder / key[:2] / key


def _checksum(key: str, body: bytes) -> bytes:
    return sha256(key.encode() + body).encode()


def _digest(value: object) -> str:
    return sha256(json.dumps(value, sort_keys=True).encode())
