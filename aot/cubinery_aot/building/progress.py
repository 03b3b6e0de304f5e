"""Progress on standard error: a bar on a terminal, and a line for each variant anywhere else."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress(total: int) -> Iterator[Callable[[str], None]]:
    """Gives a function to call with a few words whenever a variant finishes."""
    if not sys.stderr.isatty() or os.environ.get("CI") or os.environ.get("TERM") == "dumb":
        done = itertools.count(1)
        yield lambda text: print(f"[{next(done)}/{total}] {text}", file=sys.stderr, flush=True)
        return

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}", markup=False)
    # No refresh thread: a fork made while it held a lock would never get that lock.
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False, transient=True) as bar:
        task = bar.add_task("compiling", total=total)
        bar.refresh()
        yield lambda text: bar.update(task, advance=1, description=text, refresh=True)
