"""`cubinery bench`."""

from __future__ import annotations

from pathlib import Path

import click

from cubinery_aot.bench.suites import SUITES


@click.command()
@click.argument(
    "folder", metavar="[DIR]", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.option(
    "--suite",
    "suites",
    type=click.Choice(list(SUITES)),
    multiple=True,
    default=["large"],
    show_default=True,
    help="Repeatable.",
)
@click.option("-k", "patterns", metavar="TEXT", multiple=True, help="Only rows whose name holds TEXT. Repeatable.")
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Also write JSON to this file.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON; the table goes to standard error.")
def bench(
    folder: Path | None, suites: tuple[str, ...], patterns: tuple[str, ...], output: Path | None, as_json: bool
) -> None:
    """Race the library's public calls against cuBLAS and torch on this GPU."""
    from cubinery_aot.bench import report

    if not report.run(folder, suites, patterns, output=output, as_json=as_json):
        raise SystemExit(1)
