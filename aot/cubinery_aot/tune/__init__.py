"""`cubinery tune`: measures the tilings that fit each shape, for selection to go by."""

from __future__ import annotations

from pathlib import Path

from cubinery_aot import pool


def start(folder: Path | None) -> pool.Session:
    """Runs in the worker, so that the parent never imports torch."""
    from cubinery_aot.tune import session

    return session.start(folder)
