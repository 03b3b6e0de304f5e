"""From a manifest's `capture:` entries to the kernels that they compile."""

from __future__ import annotations

from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec

from cubinery._spec.user_variant import AnyVariant, CapturedVariant, UserVariant
from cubinery_aot.building import workers
from cubinery_aot.errors import BuildError
from cubinery_aot.manifest import Manifest


def expand(manifest: Manifest, jobs: int, timeout: float) -> tuple[Manifest, dict[AnyVariant, str]]:
    """The manifest with each workload's kernels in its place, and why any other workload failed.

    Every build runs the workloads, since nothing short of that tells which kernels they would compile.
    """
    workloads = [it for it in manifest.variants if isinstance(it, CapturedVariant)]
    if not workloads:
        return manifest, {}
    if not find_spec("torch"):
        raise BuildError(f"{manifest.path} has a `capture:` entry, which needs torch. Install it; a CPU build will do.")
    from cubinery_aot.compiler import captured_kernels

    # It takes seconds, which the forks can share unless one must track what a kernel imports.
    if not any(type(it) is UserVariant for it in manifest.variants):
        import_module("cubinery_aot.capture.workload")
    found = dict(workers.run_all(captured_kernels, workloads, jobs, timeout, manifest.path.absolute().parent))
    variants: dict[AnyVariant, tuple[str, ...]] = {}
    # Workloads that compile the same kernel share the first one's artifact.
    firsts: dict[tuple[str, str], CapturedVariant] = {}
    for variant, entries in manifest.variants.items():
        kernels = found.get(variant)
        if not isinstance(kernels, list):
            variants[variant] = entries
            continue
        for kernel in kernels:
            first = firsts.setdefault((kernel.arch, kernel.key_json), kernel)
            variants[first] = tuple(dict.fromkeys((*variants.get(first, ()), *entries)))
    return replace(manifest, variants=variants), {it: why for it, why in found.items() if isinstance(why, str)}
