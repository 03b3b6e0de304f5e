"""Replacing the package in an artifact folder.

File names hold a hash of their contents and the index is written last, so the folder always holds a whole package.
"""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from cubinery.artifact import INDEX, Index, IndexEntry, sha256
from cubinery.errors import ArtifactError
from cubinery_aot.building.cache import Compiled
from cubinery_aot.errors import BuildError
from cubinery_aot.files import write_atomically

_INDEX_START = b'{"format":'


def claim(folder: Path) -> None:
    """Make the folder, and refuse one whose index is another program's. A damaged index of ours may be replaced."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / INDEX
    if not path.exists() or _INDEX_START.startswith(path.read_bytes()[: len(_INDEX_START)]):
        return
    try:
        Index.read(folder)
    except ArtifactError:
        raise BuildError(f"{path} is not a cubinery index. Choose another folder with -o, or remove it.") from None


def publish(index: Index, contents: Mapping[str, Compiled]) -> None:
    """Write the index's kernels, given by stem; then the index; then remove what only the old index listed."""
    with _alone_in(index.folder):
        try:
            previous = Index.read(index.folder).kernels
        except ArtifactError:
            previous = ()
        for stem, compiled in contents.items():
            write_atomically(index.folder / f"{stem}.cubin", compiled.cubin)
            write_atomically(index.folder / f"{stem}.json", compiled.record)
        write_atomically(index.folder / INDEX, index.dump())
        for kernel in previous:
            if kernel.stem not in contents:
                _remove(index.folder, kernel)


def _remove(folder: Path, kernel: IndexEntry) -> None:
    for suffix, checksum in ((".cubin", kernel.cubin_sha256), (".json", kernel.json_sha256)):
        path = folder / f"{kernel.stem}{suffix}"
        with suppress(FileNotFoundError):
            # With other contents, it is no longer a file that we wrote.
            if sha256(path.read_bytes()) == checksum:
                path.unlink()


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Keep two builds from removing each other's files, on file systems that can lock a folder."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
