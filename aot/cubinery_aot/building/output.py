"""Replacing the package in an artifact folder.

File names hold a hash of their contents and the index is written last, so the folder always holds a whole package.

Builds keep out of each other's way with no lock, which NFS may lack and a killed build could not release. Each makes a
folder of its own, its *turn*, then deletes every other turn, and only then looks at the package. Every change is a
rename out of or into the turn, so a build whose turn was deleted can change nothing more; it waits and starts again.
Of two builds, the later to make its turn always sees the other's, so at most one is ever able to act.
"""

from __future__ import annotations

import errno
import json
import random
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from cubinery._store.artifact import INDEX, TUNING, Index, sha256
from cubinery.errors import ArtifactError
from cubinery_aot.errors import BuildError
from cubinery_aot.files import write_atomically

_INDEX_START = b'{"format":'
_TURNS = ".cubinery-" + "[0-9a-f]" * 16 + ".turn"
#: The files that unfinished builds wrote or had yet to remove, with their checksums.
_LEDGER = ".cubinery-unfinished.json"
#: What using a file or folder gives once another build has deleted it, on a local disk and on NFS.
_GONE = (errno.ENOENT, errno.ESTALE)
#: What deleting a turn gives while its build is still writing there.
_IN_USE = (errno.ENOTEMPTY, errno.EBUSY)
_ATTEMPTS = 14
_FIRST_WAIT_SECONDS = 0.05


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


def kernel_files(index: Index) -> dict[str, bytes]:
    """The files that an index lists, by their paths in the folder, each checked against its checksum."""
    files = {f"{TUNING}/{name}": index.table(name) for name in index.tuning}
    for kernel in index.kernels:
        index.artifact(kernel)
        files[f"{kernel.stem}.json"] = (index.folder / f"{kernel.stem}.json").read_bytes()
        files[f"{kernel.stem}.cubin"] = index.cubin(kernel)
    return files


def shard_file(index: bytes) -> str:
    """The name of the file that marks this index as a shard. It means nothing beside any other index."""
    return f"shard-{sha256(index)[:12]}.json"


def licenses_file(index: bytes) -> str:
    """The name of the file with the licences of this index's kernels."""
    return f"licenses-{sha256(index)[:12]}.json"


def publish(index: Index, files: Mapping[str, bytes]) -> None:
    """Write `files`, given by their paths in the folder; then the index; then remove what earlier builds wrote."""
    for attempt in range(_ATTEMPTS):
        turn = index.folder / f".cubinery-{secrets.token_hex(8)}.turn"
        turn.mkdir()
        try:
            for other in index.folder.glob(_TURNS):
                if other != turn:
                    _end(other)
            _replace(index, files, turn)
            # Files that were already in place took no rename, so only this shows that the turn lasted.
            turn.rmdir()
            return
        except (OSError, BuildError) as error:
            if getattr(error.__cause__ or error, "errno", None) not in (*_GONE, *_IN_USE):
                raise
        finally:
            with suppress(OSError):
                _end(turn)
        time.sleep(random.uniform(0, _FIRST_WAIT_SECONDS * 2**attempt))
    raise BuildError(f"other builds keep writing to {index.folder}. Give each its own folder with -o.")


def _end(turn: Path) -> None:
    try:
        for path in turn.iterdir():
            path.unlink(missing_ok=True)
        turn.rmdir()
    except OSError as error:
        if error.errno not in _GONE:
            raise


def _replace(index: Index, files: Mapping[str, bytes], turn: Path) -> None:
    folder = index.folder
    ours = _written_before(folder) | {(name, sha256(data)) for name, data in files.items()}
    write_atomically(folder / _LEDGER, json.dumps(sorted(ours)).encode(), turn)
    for name, data in (*files.items(), (INDEX, index.dump())):
        write_atomically(folder / name, data, turn)

    # Paths come from the folder and not from the ledger, so no ledger can name a file elsewhere.
    stale = {name for name, _ in ours} - files.keys()
    for path in (*folder.glob("*"), *folder.glob("*/*")) if stale else ():
        name = path.relative_to(folder).as_posix()
        # With other contents, it is no longer a file that we wrote.
        if name in stale and path.is_file() and (name, sha256(path.read_bytes())) in ours:
            _remove(path, turn)
    _remove(folder / _LEDGER, turn)


def _remove(path: Path, turn: Path) -> None:
    path.replace(turn / "removed").unlink()


def _written_before(folder: Path) -> set[tuple[str, str]]:
    """Names and checksums. What a damaged index or ledger listed stays in the folder, as it may not be ours."""
    written = set()
    with suppress(FileNotFoundError, ValueError, TypeError):
        written |= {(str(name), str(checksum)) for name, checksum in json.loads((folder / _LEDGER).read_bytes())}
    with suppress(ArtifactError, FileNotFoundError):
        index = Index.read(folder)
        for kernel in index.kernels:
            written |= {(f"{kernel.stem}.cubin", kernel.cubin_sha256), (f"{kernel.stem}.json", kernel.json_sha256)}
        written |= {(f"{TUNING}/{name}", checksum) for name, checksum in index.tuning.items()}
        beside = (named((folder / INDEX).read_bytes()) for named in (shard_file, licenses_file))
        written |= {(name, sha256((folder / name).read_bytes())) for name in beside if (folder / name).exists()}
    return written
