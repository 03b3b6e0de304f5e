"""`cubinery export-c`."""

from __future__ import annotations

from pathlib import Path

import click

from cubinery_aot import folders
from cubinery_aot.errors import BuildError
from cubinery_aot.export_c import names
from cubinery_aot.files import write_atomically
from cubinery_aot.printing import echo_json, json_option

_FIRST_WORDS = "/* Written by `cubinery export-c`."


@click.command("export-c", epilog=folders.DEFAULT_HELP)
@folders.folder_argument
@click.option("-k", "patterns", metavar="NAME", multiple=True, help="Kernels, as for `show`; else all. Repeatable.")
@click.option(
    "-o", "--output", type=click.Path(file_okay=False, path_type=Path), default=".", help="The files' folder."
)
@click.option("--name", "prefix", default="kernels", show_default=True, help="Of the files, and of everything in them.")
@json_option
def export_c(folder: Path | None, patterns: tuple[str, ...], output: Path, prefix: str, as_json: bool) -> None:
    """Write kernels as a C header and source that need only libcuda."""
    from cubinery_aot.export_c import render

    if names.identifier(prefix) != prefix:
        raise click.UsageError(f"--name {prefix!r} cannot begin a name in C. Try {names.identifier(prefix)}.")
    indexes = folders.indexes_in(folder)
    matches = [folders.kernels_named(pattern, indexes) for pattern in patterns or ("",)]
    chosen = list({kernel.stem: (index, kernel) for found in matches for index, kernel in found}.values())
    files = {output / name: text for name, text in render.render(prefix, chosen).items()}
    for path in files:
        if path.exists() and not path.read_bytes().startswith(_FIRST_WORDS.encode()):
            raise BuildError(f"{path} was not written by this command. Move it, or choose another --name.")
    for path, text in files.items():
        write_atomically(path, text.encode())
    kernels = [kernel for _, kernel in chosen]
    functions = {f"{prefix}_{name}": it.name for name, it in zip(render.function_names(kernels), kernels, strict=True)}
    if as_json:
        echo_json({"files": list(map(str, files)), "kernels": functions})
    else:
        click.echo("\n".join([*map(str, files), *(f"  {name}_launch: {it}" for name, it in functions.items())]))
