"""Writing a file so that a reader, or a crash, sees the old contents or the new and nothing between."""

from __future__ import annotations

import os
import re
import secrets
from contextlib import suppress
from pathlib import Path

from cubinery_aot.errors import BuildError

#: The name of a file that is being written, or whose writer was killed.
PARTIAL = re.compile(r"\.[0-9a-f]{16}\.partial")


def write_atomically(path: Path, data: bytes, via: Path | None = None) -> None:
    """Creates the folder if need be. A file that already holds `data` keeps its modification time.

    The data are first written in the folder `via`, which must exist, or else beside `path`.
    """
    with suppress(OSError):
        if path.read_bytes() == data:
            return
    # Not `tempfile`, whose files only their owner can read.
    partial = (via or path.parent) / f".{secrets.token_hex(8)}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise BuildError(f"cannot write {path}: {error.strerror}.") from error
    finally:
        with suppress(OSError):
            partial.unlink()
