"""`cubinery tune`."""

from __future__ import annotations

import re
from contextlib import closing
from functools import partial
from pathlib import Path

import click

from cubinery._spec.variant import Variant
from cubinery._store import artifact, tuning
from cubinery_aot import folders, pool
from cubinery_aot.files import write_atomically
from cubinery_aot.printing import as_entry, echo_json, json_option
from cubinery_aot.tune import start

SHAPES = Path(artifact.TUNING, "shapes.json")


@click.command(epilog=folders.DEFAULT_HELP)
@folders.folder_argument
@click.option(
    "--shapes",
    "files",
    type=click.Path(dir_okay=False, path_type=Path),
    multiple=True,
    show_default=str(SHAPES),
    help="What `trace` wrote, or another GPU's table. Repeatable.",
)
@click.option("--shape", "sizes", metavar="MxNxK", multiple=True, help="A plain bf16 gemm of this size. Repeatable.")
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    default=artifact.TUNING,
    show_default=True,
    help="The folder of the tables, beside the manifest.",
)
@click.option("--timeout", type=click.IntRange(1, 86400), default=120, show_default=True, help="Seconds for one shape.")
@json_option
def tune(
    folder: Path | None, files: tuple[Path, ...], sizes: tuple[str, ...], output: Path, timeout: int, as_json: bool
) -> None:
    """Time the kernels that fit each shape on this GPU, and write a table for selection to go by.

    The next `cubinery build` puts the table into the package, and compiles nothing.
    """
    shapes = [_plain(size) for size in sizes]
    for path in files or (() if sizes else (SHAPES,)):
        shapes += tuning.parse(artifact.read_file(path, "`cubinery trace` writes it; or pass --shape."), path)[1]
    distinct = list({shape.rounded(): shape for shape in shapes if 0 not in shape[1:4]}.values())
    if not distinct:
        raise click.UsageError("there are no shapes to tune.")
    folders.indexes_in(folder)
    output.mkdir(parents=True, exist_ok=True)
    rows = []
    with closing(pool.run(partial(start, folder), distinct, jobs=1, timeout=timeout)) as outcomes:
        for outcome in outcomes:
            shape, result = outcome.task, outcome.crash or outcome.results[0]
            row = {"variant": shape.request.entry(), **dict(zip("lmnk", shape[1:], strict=True))}
            rows.append({**row, "error" if isinstance(result, str) else "microseconds": result})
            table = output / tuning.file_name(outcome.gpu)
            if not isinstance(result, str):
                _add(table, outcome.gpu, shape, result)
                result = ", ".join(f"{label} {time:.1f} µs" for label, time in result.items())
            size = "x".join(map(str, shape[1 + (shape.l == 1) :]))
            click.echo(f"{size} {as_entry(shape.request)}: {result}", err=as_json)
    failed = sum("error" in row for row in rows)
    if as_json:
        echo_json({"gpu": outcome.gpu, "table": str(table), "problems": rows})
    else:
        click.echo(f"{table}: {len(rows) - failed} measured, {failed} failed on {outcome.gpu}. Build again to use it.")
    if failed:
        raise SystemExit(1)


def _plain(size: str) -> tuning.Shape:
    if not re.fullmatch("([1-9][0-9]{0,8}x){2}[1-9][0-9]{0,8}", size.lower()):
        raise click.UsageError(f"--shape {size!r} is not MxNxK, as in 16x4096x4096.")
    return tuning.Shape(Variant.create(op="gemm", dtype="bf16"), 1, *map(int, size.lower().split("x")))


def _add(path: Path, gpu: str, shape: tuning.Shape, times: dict[str, float]) -> None:
    """The table's other rows stay."""
    old = tuning.parse(artifact.read_file(path), path)[1] if path.exists() else {}
    kept = {other: row for other, row in old.items() if other.rounded() != shape.rounded()}
    write_atomically(path, tuning.dump(gpu, {**kept, shape: times}))
