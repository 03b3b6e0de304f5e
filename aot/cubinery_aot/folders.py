"""The `[DIR]` of the commands that read a build."""

from __future__ import annotations

from pathlib import Path

import click

from cubinery import load
from cubinery.artifact import INDEX, Index
from cubinery.errors import ArtifactError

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
        return indexes
    raise ArtifactError("found no kernels. Run `cubinery build`, name a folder, or install a kernel wheel.")
