"""`cubinery bench`."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import click

from cubinery_aot import folders
from cubinery_aot.bench.suites import SUITES


@click.command(epilog=folders.DEFAULT_HELP)
@folders.folder_argument
@click.option(
    "--suite",
    "suites",
    type=click.Choice([*SUITES, "all"]),
    multiple=True,
    default=["models"],
    show_default=True,
    help="Repeatable.",
)
@click.option("-k", "patterns", metavar="TEXT", multiple=True, help="Only rows whose name holds TEXT. Repeatable.")
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Also write JSON to this file.")
@click.option("--chart", type=click.Path(dir_okay=False, path_type=Path), help="Also draw the ratios, as SVG.")
@click.option(
    "--quack",
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A build of quack's kernels, whose best for each shape joins the race.",
)
@click.option("--back-to-back", is_flag=True, help="Leave out the small kernel that stands before each timed call.")
@click.option("--batch-invariant", is_flag=True, help="Make our calls with batch_invariant=True.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON; the table goes to standard error.")
@click.option(
    "--timeout",
    type=click.FloatRange(min=0, max=86400, min_open=True),
    default=120,
    show_default=True,
    help="Seconds after which one row counts as a hang.",
)
def bench(
    folder: Path | None,
    suites: tuple[str, ...],
    patterns: tuple[str, ...],
    output: Path | None,
    chart: Path | None,
    quack: Path | None,
    back_to_back: bool,
    batch_invariant: bool,
    as_json: bool,
    timeout: float,
) -> None:
    """Race the library's public calls against cuBLAS, torch and quack on this GPU."""
    from cubinery_aot.bench import report

    tasks = [
        (suite, problem)
        for suite in (SUITES if "all" in suites else dict.fromkeys(suites))
        for problem in SUITES[suite]
        if not patterns or any(pattern in problem.name for pattern in patterns)
    ]
    if not tasks:
        raise click.UsageError(f"no row of {', '.join(suites)} has {' or '.join(patterns)} in its name")
    folders.indexes_in(folder)
    start = partial(report.start, folder, quack, back_to_back, batch_invariant)
    if not report.run(tasks, start, timeout=timeout, output=output, chart=chart, as_json=as_json):
        raise SystemExit(1)
