"""Errors of the build side."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

from cubinery.errors import Error


class ManifestError(Error):
    """A manifest cannot be read, or breaks a rule. The message starts with the file and the line."""


class BuildError(Error):
    """A build or a wheel could not be finished."""


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, or nothing when no known word is close."""
    close = difflib.get_close_matches(typed.lower(), known, n=1)
    return f" Did you mean {close[0]}?" if close else ""
