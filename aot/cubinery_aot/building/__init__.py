"""From a manifest's variants to an artifact folder, compiling only what the cache lacks."""

from __future__ import annotations

import importlib
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cubinery._spec.user_variant import AnyVariant, CapturedVariant, UserVariant
from cubinery._store.artifact import TUNING, Artifact, Index, IndexEntry, sha256
from cubinery_aot.building import cache, captures, imports, licenses, output, shards, tables, workers
from cubinery_aot.building.cache import Compiled, Fingerprint
from cubinery_aot.building.progress import progress
from cubinery_aot.building.shards import Shard
from cubinery_aot.errors import BuildError
from cubinery_aot.manifest import Manifest
from cubinery_aot.toolchain import toolchain

_HASH_DIGITS = 12

#: A tile at the register limit spills a little or not at all from one release to the next, and must still build.
_TOLERATED_SPILL_BYTES = 128


@dataclass(frozen=True, kw_only=True)
class Report:
    toolchain: dict[str, str]
    #: The manifest's variants and their entries, with each workload's kernels in its place.
    variants: dict[AnyVariant, tuple[str, ...]]
    #: The kernels now in the folder. If all failed, the folder was left as it was.
    kernels: tuple[IndexEntry, ...]
    #: How many of those were compiled; the rest came from the cache.
    compiled: int
    #: The variants left out, each with the reason.
    failures: dict[AnyVariant, str]
    #: The files in the manifest's `tuning` folder that are no tables.
    skipped: tuple[Path, ...]


def build(
    manifest: Manifest,
    folder: Path,
    *,
    cache_folder: Path,
    jobs: int,
    timeout: float,
    shard: Shard | None = None,
    dask: str | None = None,
    trials: int = 0,
) -> Report:
    """With `dask`, a scheduler's address, its workers compile all but users' own kernels.

    With `trials`, each plan is checked on that many argument sets. That takes a fresh compile of every variant.
    """
    tools, home = toolchain(), manifest.path.absolute().parent
    _check_cuda(manifest, tools["cuda"])
    tuned, skipped = tables.beside(manifest.path)
    if (folder / TUNING).resolve() == (home / TUNING).resolve() and tuned:
        raise BuildError(f"{folder} holds the manifest's own tuning tables. Choose another folder with -o.")
    output.claim(folder)
    manifest, failed_workloads = captures.expand(manifest, jobs, timeout)

    fingerprints = {name: cache.fingerprint(name, tools) for name in {v.provider for v in manifest.variants}}
    digests = {name: cache.digest(fingerprint) for name, fingerprint in fingerprints.items()}
    keys = {v: cache.key(v, digests[v.provider]) for v in manifest.variants if shard is None or shard.holds(v)}
    finder = imports.Finder(home)
    hits = () if trials else ((variant, cache.get(cache_folder, key)) for variant, key in keys.items())
    cached = {variant: hit for variant, hit in hits if hit and finder.unchanged(hit.imports)}
    outcomes: dict[AnyVariant, Compiled | str] = {**cached, **failed_workloads}
    if missing := [variant for variant in keys if variant not in outcomes]:
        finished = _compile(missing, fingerprints, home, jobs=jobs, timeout=timeout, dask=dask, trials=trials)
        with progress(len(missing)) as advance, closing(finished):
            for variant, outcome in finished:
                outcomes[variant] = outcome
                # If a source was edited meanwhile, there is no telling which version the fork read.
                unedited = cache.fingerprint(variant.provider, tools) == fingerprints[variant.provider]
                if isinstance(outcome, Compiled) and unedited:
                    cache.put(cache_folder, keys[variant], outcome)
                advance(f"{'compiled' if isinstance(outcome, Compiled) else 'failed'} {variant.name}")

    kernels, modules, files, failures = [], {}, {}, {}
    for variant in keys:
        outcome = outcomes[variant]
        if isinstance(outcome, str):
            failures[variant] = outcome
            continue
        kernel = _index_entry(variant, manifest.variants[variant], outcome)
        if variant.provider == "native" and (spilled := kernel.resources.spill_bytes) > _TOLERATED_SPILL_BYTES:
            failures[variant] = f"it spills {spilled} bytes of registers. Choose a smaller tile, or exclude it."
            continue
        kernels.append(kernel)
        modules[variant] = outcome.modules
        files.update({f"{kernel.stem}.cubin": outcome.cubin, f"{kernel.stem}.json": outcome.record})

    files.update({f"{TUNING}/{name}": data for name, data in tuned.items()})
    tuning = {name: sha256(data) for name, data in tuned.items()}
    index = Index(
        folder=folder, package=manifest.package, version=manifest.version, kernels=tuple(kernels), tuning=tuning
    )
    # A shard that was dealt no variant is still needed, to show that none is missing.
    if kernels or not failures:
        if shard is not None:
            files.update(shards.marker_file(shard, manifest, fingerprints, index))
        files.update(licenses.collect(manifest, index, modules).file(index))
        output.publish(index, files)
    compiled = sum(kernel.variant not in cached for kernel in kernels)
    return Report(
        toolchain=tools,
        variants=manifest.variants,
        kernels=index.kernels,
        compiled=compiled,
        failures=failures,
        skipped=tuple(skipped),
    )


def _compile(
    variants: list[AnyVariant],
    fingerprints: dict[str, Fingerprint],
    home: Path,
    *,
    jobs: int,
    timeout: float,
    dask: str | None,
    trials: int,
) -> workers.Outcomes:
    load = partial(_import_checker, trials) if trials else _import_compiler
    local = variants
    # A cluster's workers do not have the user's files.
    if dask is not None and (remote := [it for it in variants if not isinstance(it, UserVariant)]):
        from cubinery_aot.building import cluster

        yield from cluster.compile_all(dask, load, remote, fingerprints, timeout)
        local = [it for it in variants if isinstance(it, UserVariant)]
    # The captures come last, since torch is imported for them.
    for captured in (False, True):
        if some := [it for it in local if isinstance(it, CapturedVariant) == captured]:
            _import_upstream(some)
            yield from workers.compile_all(load(), some, jobs, timeout, home)


def _import_compiler() -> workers.Compile:
    """The slow import, made once for all forks, and not at all by a build with nothing to compile."""
    from cubinery_aot.compiler import compile_kernel

    return compile_kernel


def _import_upstream(variants: list[AnyVariant]) -> None:
    """quack imports torch, which takes each fork seconds. What a user's kernel imports must be left to its fork."""
    providers = {variant.provider for variant in variants}
    if "quack" in providers and "user" not in providers:
        importlib.import_module("torch")
    if isinstance(variants[0], CapturedVariant):
        importlib.import_module("cubinery_aot.capture.workload")


def _import_checker(trials: int) -> workers.Compile:
    from cubinery_aot.compiler import compile_kernel

    return partial(compile_kernel, trials=trials)


def _check_cuda(manifest: Manifest, installed: str) -> None:
    major = int(installed.partition(".")[0])
    if manifest.cuda not in (None, major):
        fix = (
            "Install nvidia-cutlass-dsl with its cu13 extra"
            if manifest.cuda == 13
            else "Build in an environment without nvidia-cutlass-dsl-libs-cu13"
        )
        raise BuildError(
            f"{manifest.path} says `cuda: {manifest.cuda}`, but the installed DSL compiles with CUDA {installed}. "
            f"{fix}, or write `cuda: {major}`."
        )


def _index_entry(variant: AnyVariant, entries: tuple[str, ...], compiled: Compiled) -> IndexEntry:
    checksum = sha256(compiled.record)
    stem = f"{variant.arch}/{variant.name}-{checksum[:_HASH_DIGITS]}"
    artifact = Artifact.parse(compiled.record, Path(f"{stem}.json"))
    return IndexEntry(
        stem=stem,
        entries=entries,
        variant=variant,
        resources=artifact.resources,
        cubin_bytes=len(compiled.cubin),
        cubin_sha256=artifact.cubin_sha256,
        json_sha256=checksum,
        signature=artifact.signature if isinstance(variant, UserVariant) else None,
    )
