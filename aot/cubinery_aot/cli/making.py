"""`check`, `build` and `wheel`: the commands that need the build extra."""

from __future__ import annotations

import os
import textwrap
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cubinery.artifact import Index
from cubinery_aot.cli.printing import as_entry, counted, echo_json, json_option

if TYPE_CHECKING:
    from cubinery_aot.manifest import Manifest

_FOLDER = click.Path(file_okay=False, path_type=Path)
_manifest_argument = click.argument(
    "path", metavar="[MANIFEST]", default="kernels.yaml", type=click.Path(dir_okay=False, path_type=Path)
)


@click.command()
@_manifest_argument
@json_option
def check(path: Path, as_json: bool) -> None:
    """Validate a manifest, count its variants and explain the dropped ones.

    MANIFEST is kernels.yaml unless given.
    """
    from cubinery_aot.manifest import read

    manifest = read(path)
    if as_json:
        variants = [
            {"name": variant.name, "entries": entries, "variant": variant.keys()}
            for variant, entries in manifest.variants.items()
        ]
        echo_json({**_manifest_data(manifest), "cuda": manifest.cuda, "variants": variants})
    else:
        _echo_manifest(manifest)


@click.command()
@_manifest_argument
@click.option("-o", "--output", type=_FOLDER, default="artifacts", show_default=True, help="The artifact folder.")
@click.option("-j", "--jobs", type=click.IntRange(min=1), show_default="one per CPU", help="Compilers to run at once.")
@click.option("--cache", "cache_folder", type=_FOLDER, show_default="~/.cache/cubinery", help="The build cache.")
@click.option(
    "--timeout", type=click.IntRange(1, 86400), default=600, show_default=True, help="Seconds allowed for one variant."
)
@json_option
def build(path: Path, output: Path, jobs: int | None, cache_folder: Path | None, timeout: int, as_json: bool) -> None:
    """Compile a manifest's variants, except those in the cache. Needs no GPU.

    MANIFEST is kernels.yaml unless given. A variant that fails is named and left out, and the exit status is 1.
    """
    from cubinery_aot import building
    from cubinery_aot.manifest import read

    manifest = read(path)
    if not as_json:
        _echo_manifest(manifest)
    report = building.build(
        manifest,
        output,
        cache_folder=cache_folder or building.cache.default_folder(),
        jobs=jobs or len(os.sched_getaffinity(0)),
        timeout=timeout,
    )
    for variant, reason in report.failures.items():
        click.echo(f"FAILED {variant.name} (from {', '.join(manifest.variants[variant])})", err=True)
        click.echo(textwrap.indent(f"{as_entry(variant)}\n{reason}", "  "), err=True)

    cached = len(report.kernels) - report.compiled
    if as_json:
        failed = [
            {"name": variant.name, "entries": manifest.variants[variant], "variant": variant.keys(), "reason": reason}
            for variant, reason in report.failures.items()
        ]
        counts = {"compiled": report.compiled, "cached": cached, "failed": failed}
        echo_json({**_manifest_data(manifest), "folder": str(output), "toolchain": report.toolchain, **counts})
    else:
        where = f"{counted(len(report.kernels), 'kernel')} in {output}" if report.kernels else f"{output} is unchanged"
        click.echo(
            f"{where}: {report.compiled} compiled, {cached} cached, {len(report.failures)} failed "
            f"(DSL {report.toolchain['dsl']}, CUDA {report.toolchain['cuda']})"
        )
    if report.failures:
        raise SystemExit(1)


@click.command()
@click.argument("folder", metavar="[DIR]", default="artifacts", type=_FOLDER)
@click.option("-o", "--output", type=_FOLDER, default="dist", show_default=True, help="Where to put the wheel.")
@json_option
def wheel(folder: Path, output: Path, as_json: bool) -> None:
    """Pack an artifact folder as a wheel that the runtime finds once installed.

    DIR is artifacts unless given. Prints the wheel's path.
    """
    from cubinery_aot.wheel import write_wheel

    path = write_wheel(Index.read(folder), output)
    if as_json:
        echo_json({"wheel": str(path)})
    else:
        click.echo(path)


def _manifest_data(manifest: Manifest) -> dict[str, Any]:
    dropped = [
        {"entry": entry, "count": count, "reason": reason}
        for entry, reasons in manifest.dropped.items()
        for reason, count in reasons.items()
    ]
    return {"package": manifest.package, "version": manifest.version, "dropped": dropped}


def _echo_manifest(manifest: Manifest) -> None:
    counts = Counter(entry for entries in manifest.variants.values() for entry in entries)
    for entry, reasons in manifest.dropped.items():
        click.echo(f"{entry}: {counted(counts[entry], 'variant')}")
        for reason, count in reasons.items():
            click.echo(f"  {count} dropped: {reason}")
    dropped = sum(sum(reasons.values()) for reasons in manifest.dropped.values())
    total = counted(len(manifest.variants), "distinct variant")
    click.echo(f"{manifest.package} {manifest.version}: {total}, {dropped:,} dropped")
