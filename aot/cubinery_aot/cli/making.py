"""`check`, `schema`, `build`, `merge`, `wheel` and `prune`: the commands that need the build extra."""

from __future__ import annotations

import os
import textwrap
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cubinery._store.artifact import Index
from cubinery_aot.cli import units
from cubinery_aot.printing import as_entry, counted, echo_json, json_option

if TYPE_CHECKING:
    from cubinery_aot.manifest import Manifest

_FOLDER = click.Path(file_okay=False, path_type=Path)
_manifest_argument = click.argument(
    "path", metavar="[MANIFEST]", default="kernels.yaml", type=click.Path(dir_okay=False, path_type=Path)
)
_output_option = click.option(
    "-o", "--output", type=_FOLDER, default="artifacts", show_default=True, help="The artifact folder."
)
_cache_option = click.option(
    "--cache", "cache_folder", type=_FOLDER, show_default="~/.cache/cubinery", help="The build cache."
)
_SECONDS_A_DAY = 86400
_TRIALS = 1000


@click.command()
@_manifest_argument
@json_option
def check(path: Path, as_json: bool) -> None:
    """Validate a manifest, count its variants and explain the dropped ones.

    MANIFEST is kernels.yaml unless given.
    """
    manifest = _read(path)
    if as_json:
        variants = [
            {"name": variant.name, "entries": entries, "variant": variant.keys()}
            for variant, entries in manifest.variants.items()
        ]
        echo_json({**_manifest_data(manifest), "cuda": manifest.cuda, "variants": variants})
    else:
        _echo_manifest(manifest)


@click.command()
def schema() -> None:
    """Print the manifest's JSON Schema, with which an editor completes and explains its keys.

    It knows each key's values. Only `check` knows the rules between keys.
    """
    from cubinery_aot.manifest.schema import json_schema

    echo_json(json_schema())


@click.command()
@_manifest_argument
@_output_option
@click.option("-j", "--jobs", type=click.IntRange(min=1), show_default="one per CPU", help="Compilers to run at once.")
@_cache_option
@click.option(
    "--timeout", type=click.IntRange(1, 86400), default=600, show_default=True, help="Seconds allowed for one variant."
)
@click.option("--shard", metavar="I/N", callback=units.shard, help="Build only part I of N, for `cubinery merge`.")
@click.option("--dask", metavar="ADDRESS", help="Compile on the workers of this dask scheduler.")
@click.option("--check-plans", is_flag=True, help="Compare each launch plan with the compiler's host code. Needs gcc.")
@click.option(
    "--trials", metavar="N", type=click.IntRange(1, 10**7), show_default="1000", help="Argument sets for --check-plans."
)
@json_option
def build(
    path: Path,
    output: Path,
    jobs: int | None,
    cache_folder: Path | None,
    timeout: int,
    shard: tuple[int, int] | None,
    dask: str | None,
    check_plans: bool,
    trials: int | None,
    as_json: bool,
) -> None:
    """Compile a manifest's variants, except those in the cache. Needs no GPU.

    MANIFEST is kernels.yaml unless given. A variant that fails is named and left out, and the exit status is 1.
    """
    from cubinery_aot import building

    if dask is not None and not dask.strip():
        raise click.UsageError("--dask is empty. Give the scheduler's address, such as tcp://HOST:8786.")
    if dask and jobs:
        raise click.UsageError("--jobs does not apply with --dask: each worker compiles one variant per thread.")
    if trials and not check_plans:
        raise click.UsageError("--trials applies only with --check-plans.")
    trials = (trials or _TRIALS) if check_plans else 0
    manifest = _read(path)
    if not as_json:
        _echo_manifest(manifest)
    report = building.build(
        manifest,
        output,
        cache_folder=cache_folder or building.cache.default_folder(),
        jobs=jobs or len(os.sched_getaffinity(0)),
        timeout=timeout,
        shard=building.Shard(*shard) if shard else None,
        dask=dask,
        trials=trials,
    )
    for skipped in report.skipped:
        click.echo(f"note: {skipped} is not one of cubinery's tuning tables, and was skipped", err=True)
    for variant, reason in report.failures.items():
        click.echo(f"FAILED {variant.name} (from {', '.join(report.variants[variant])})", err=True)
        click.echo(textwrap.indent(f"{as_entry(variant)}\n{reason}", "  "), err=True)
    for kernel in report.kernels:
        if kernel.resources.spill_bytes:
            click.echo(f"warning: {kernel.name} spills {kernel.resources.spill_bytes} bytes of registers", err=True)

    cached = len(report.kernels) - report.compiled
    if as_json:
        failed = [
            {"name": variant.name, "entries": report.variants[variant], "variant": variant.keys(), "reason": reason}
            for variant, reason in report.failures.items()
        ]
        counts = {"compiled": report.compiled, "cached": cached, "failed": failed, "trials": trials}
        echo_json({**_manifest_data(manifest), "folder": str(output), "toolchain": report.toolchain, **counts})
    else:
        where = f"{counted(len(report.kernels), 'kernel')} in {output}"
        if report.failures and not report.kernels:
            where = f"{output} is unchanged"
        click.echo(
            f"{where}: {report.compiled} compiled, {cached} cached, {len(report.failures)} failed "
            f"(DSL {report.toolchain['dsl']}, CUDA {report.toolchain['cuda']})"
        )
        if trials and report.kernels:
            click.echo(f"Their plans agree with the compiler's host code on {counted(trials, 'argument set')}.")
    if report.failures:
        raise SystemExit(1)


@click.command()
@click.argument("folders", metavar="SHARD...", nargs=-1, required=True, type=_FOLDER)
@_output_option
@json_option
def merge(folders: tuple[Path, ...], output: Path, as_json: bool) -> None:
    """Join the folders that `build --shard` wrote into one package.

    Refuses shards that are missing, repeated, incomplete or damaged, or that come from different builds.
    """
    from cubinery_aot.building import shards

    index = shards.merge(folders, output)
    if as_json:
        counts = {"shards": len(folders), "kernels": len(index.kernels)}
        echo_json({"package": index.package, "version": index.version, "folder": str(output), **counts})
    else:
        click.echo(f"{counted(len(index.kernels), 'kernel')} in {output}, from {counted(len(folders), 'shard')}")


@click.command()
@click.argument("folder", metavar="[DIR]", default="artifacts", type=_FOLDER)
@click.option("-o", "--output", type=_FOLDER, default="dist", show_default=True, help="Where to put the wheel.")
@click.option(
    "--require-verified",
    "records",
    metavar="RECORD",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    help="Refuse kernels that have not passed in this record of `cubinery verify`. Repeatable.",
)
@click.option("--split-by-arch", is_flag=True, help="Write a wheel for each architecture.")
@click.option("--max-size", metavar="SIZE", callback=units.size, help="Refuse a wheel larger than this, such as 100MB.")
@json_option
def wheel(
    folder: Path, output: Path, records: tuple[Path, ...], split_by_arch: bool, max_size: int | None, as_json: bool
) -> None:
    """Pack an artifact folder as a wheel that the runtime finds once installed.

    DIR is artifacts unless given. Prints each wheel's path. The wheel's metadata has the licence files of every
    package that is compiled in, such as quack.
    """
    from cubinery_aot.wheel import write_wheels

    index = Index.read(folder)
    paths, warnings = write_wheels(index, output, records=records, split_by_arch=split_by_arch, max_bytes=max_size)
    for warning in warnings:
        click.echo(f"warning: {warning}", err=True)
    if as_json:
        echo_json({"wheels": list(map(str, paths))})
    else:
        click.echo("\n".join(map(str, paths)))


@click.command()
@_cache_option
@click.option("--unused-days", metavar="DAYS", type=click.IntRange(0, 10**6), help="Remove entries unused for so long.")
@click.option("--max-size", metavar="SIZE", callback=units.size, help="Keep the most recently used that fit in this.")
@json_option
def prune(cache_folder: Path | None, unused_days: int | None, max_size: int | None, as_json: bool) -> None:
    """Remove old entries from the build cache. Safe while builds use it."""
    from cubinery_aot.building import cache

    if unused_days is None and max_size is None:
        raise click.UsageError("say what to remove, such as --unused-days 30 or --max-size 2GB.")
    folder = cache_folder or cache.default_folder()
    seconds = None if unused_days is None else unused_days * _SECONDS_A_DAY
    pruned = cache.prune(folder, unused_seconds=seconds, max_bytes=max_size)
    if as_json:
        echo_json({"cache": str(folder), **asdict(pruned)})
    else:
        click.echo(
            f"{folder}: removed {counted(pruned.removed, 'kernel')} ({pruned.removed_bytes:,} bytes), "
            f"kept {pruned.kept:,} ({pruned.kept_bytes:,} bytes)"
        )


def _read(path: Path) -> Manifest:
    from cubinery_aot.manifest import read

    manifest = read(path)
    for warning in manifest.warnings:
        click.echo(f"warning: {warning}", err=True)
    return manifest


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
