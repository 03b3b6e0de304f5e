"""`cubinery verify`."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import click

from cubinery_aot import folders


@click.command(epilog=folders.DEFAULT_HELP)
@folders.folder_argument
@click.option("-k", "patterns", metavar="TEXT", multiple=True, help="Only artifacts whose name holds TEXT. Repeatable.")
@click.option("-j", "--jobs", type=click.IntRange(min=1), default=4, show_default=True, help="Worker processes.")
@click.option(
    "--timeout",
    type=click.FloatRange(min=0, max=86400, min_open=True),
    default=30,
    show_default=True,
    help="Seconds after which one case counts as a hang.",
)
@click.option("--quick", is_flag=True, help="Two small cases each, as for compute-sanitizer. Records no pass.")
@click.option(
    "--checks",
    metavar="FILE",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A Python file with a function check_ENTRY(kernel, **params) for each kernel of your own.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON; progress goes to standard error.")
def verify(
    folder: Path | None,
    patterns: tuple[str, ...],
    jobs: int,
    timeout: float,
    quick: bool,
    checks: Path | None,
    as_json: bool,
) -> None:
    """Run every artifact for this GPU against a float64 reference, and record which passed."""
    from cubinery_aot.verify import report

    indexes, start = folders.indexes_in(folder), partial(report.start, folder, quick, checks)
    if not report.run(indexes, start, patterns, jobs=jobs, timeout=timeout, record_passes=not quick, as_json=as_json):
        raise SystemExit(1)
