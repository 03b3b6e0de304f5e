"""The `[DIR]` of the commands that read a build, and the kernels that a `NAME` picks from it."""

from __future__ import annotations

from pathlib import Path

import click

from cubinery import load
from cubinery._store.artifact import INDEX, Index, IndexEntry
from cubinery.errors import ArtifactError
from cubinery_aot.errors import did_you_mean

DEFAULT_HELP = "Without DIR: ./artifacts if it holds a build, else CUBINERY_PATH, else the installed kernel wheels."


def _or_local_build(context: click.Context, parameter: click.Parameter, folder: Path | None) -> Path | None:
    return Path("artifacts") if folder is None and Path("artifacts", INDEX).exists() else folder


#: It gives `None` for what the runtime would find.
folder_argument = click.argument(
    "folder",
    metavar="[DIR]",
    required=False,
    type=click.Path(file_okay=False, path_type=Path),
    callback=_or_local_build,
)


def indexes_in(folder: Path | None) -> list[Index]:
    if indexes := load().indexes if folder is None else [Index.read(folder)]:
        for index in indexes:
            if index.unknown:
                click.echo(f"warning: {index.needs_upgrade}", err=True)
        return indexes
    raise ArtifactError("found no kernels. Run `cubinery build`, name a folder, or install a kernel wheel.")


def kernels_named(name: str, indexes: list[Index]) -> list[tuple[Index, IndexEntry]]:
    """By a kernel's or an entry's whole name; failing that, by any part of a kernel's."""
    kernels = [(index, kernel) for index in indexes for kernel in index.kernels]
    named = [(index, kernel) for index, kernel in kernels if name == kernel.name or name in kernel.entries]
    if found := named or [(index, kernel) for index, kernel in kernels if name in kernel.name]:
        return found
    hint = did_you_mean(name, {word for _, kernel in kernels for word in (kernel.name, *kernel.entries)})
    raise click.ClickException(f"no kernel or entry is named {name!r}.{hint} `cubinery list` prints the names.")
