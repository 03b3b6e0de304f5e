"""`cubinery report`."""

from __future__ import annotations

from pathlib import Path

import click

from cubinery_aot import folders
from cubinery_aot.files import write_atomically


@click.command(epilog=folders.DEFAULT_HELP)
@folders.folder_argument
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    default="report.html",
    show_default=True,
    help="The page to write.",
)
@click.option(
    "--bench",
    "results",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    multiple=True,
    help="Chart the JSON that `cubinery bench -o` wrote. Repeatable.",
)
def report(folder: Path | None, output: Path, results: tuple[Path, ...]) -> None:
    """Write one self-contained HTML page of the kernels, their resource use and their benchmarks."""
    from cubinery_aot.report import charts, page

    if output.suffix in (".json", ".cubin"):
        raise click.BadParameter(f"the page is HTML, so name it such as {output.stem}.html.", param_hint="-o")
    write_atomically(output, page.render(folders.indexes_in(folder), [charts.read(path) for path in results]))
    click.echo(f"Wrote {output}")
