"""Fills the C templates."""

from __future__ import annotations

import math
import struct
from collections import Counter
from collections.abc import Sequence
from typing import Any

from cubinery._plan.records import GUARDS, field_bytes
from cubinery._spec import architectures
from cubinery._store.artifact import Index, IndexEntry
from cubinery_aot.export_c import names, plan
from cubinery_aot.export_c.arguments import Arguments
from cubinery_aot.printing import as_entry
from cubinery_aot.rendering import templates_in


def function_names(kernels: Sequence[IndexEntry]) -> list[str]:
    """The entry's name where it has one kernel here, and else the variant's. Neither changes with a rebuild."""
    counts = Counter(entry for kernel in kernels for entry in kernel.entries)
    return names.distinct(next((it for it in k.entries if counts[it] == 1), k.variant.name) for k in kernels)


def render(prefix: str, chosen: Sequence[tuple[Index, IndexEntry]]) -> dict[str, str]:
    """The contents of the header and of the source, by their file names."""
    templates = templates_in("c")
    templates.filters["literal"] = names.literal
    named = zip(function_names([entry for _, entry in chosen]), chosen, strict=True)
    kernels = [_kernel(f"{prefix}_{name}", *it) for name, it in named]
    values = {
        "prefix": prefix,
        "kernels": kernels,
        "rank": max(3, *(kernel["arguments"].rank for kernel in kernels)),
        "functions": max(len(kernel["functions"]) for kernel in kernels),
        "scratches": max(1, *(len(kernel["arguments"].scratch) for kernel in kernels)),
        "guards": GUARDS,
        "field_bytes": field_bytes,
    }
    return {f"{prefix}.{kind}": templates.get_template(f"kernels.{kind}.j2").render(values) for kind in "hc"}


def _kernel(name: str, index: Index, entry: IndexEntry) -> dict[str, Any]:
    artifact, cubin = index.artifact(entry), index.cubin(entry)
    arguments, arch = Arguments(artifact.signature, artifact.variant), artifact.variant.arch
    words = [f"{word:#x}" for (word,) in struct.iter_unpack("<Q", cubin + bytes(-len(cubin) % 8))]
    counted = artifact.plan.persistent_launch if "kernel->resident_clusters" in arguments.inputs.values() else None
    return {
        "name": name,
        "artifact": entry.name,
        "entry": as_entry(artifact.variant),
        "capability": architectures.capability(arch),
        "is_family": architectures.ARCHITECTURES[arch].runs_on_later,
        "cubin": [",".join(words[at : at + 8]) for at in range(0, len(words), 8)],
        "functions": list(dict.fromkeys(launch.kernel for launch in artifact.plan.launches)),
        "counted": counted,
        "threads": counted and math.prod(counted.block or ()),
        "arguments": arguments,
        "plan": artifact.plan,
        "statements": list(plan.statements(artifact.plan, arguments.inputs)),
    }
