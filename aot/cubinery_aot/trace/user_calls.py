"""What `trace` does with the calls of users' own kernels."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence

from cubinery._spec import architectures
from cubinery._store.artifact import Index
from cubinery._user.kernels import RecordedKernelCall


def distinct(calls: Iterable[RecordedKernelCall]) -> list[RecordedKernelCall]:
    def key(call: RecordedKernelCall) -> str:
        return repr((call.kernel, call._problem[0].arrays, call._problem[1:]) if call._problem else call.variant)

    return list({key(it): it for it in calls}.values())


def entries(calls: Sequence[RecordedKernelCall]) -> str:
    """A manifest's lines for the variants that served these calls."""
    lines = []
    for kernel in dict.fromkeys(it.kernel for it in calls):
        used = [it.entry for it in calls if it.kernel == kernel]
        configs = ", ".join(dict.fromkeys(it["params"] for it in used))
        keys = "".join(f"{key}: {value}, " for key, value in used[0].items() if key not in ("params", "arch"))
        lines.append(f"  {json.dumps(kernel.rpartition(':')[2])}: {{{keys}configs: [{configs}]}}\n")
    return "".join(lines)


def refusals(calls: Sequence[RecordedKernelCall], index: Index, archs: Sequence[str]) -> dict[str, list[str]]:
    """For each architecture, why the folder would refuse some of the calls on such a GPU."""
    found = {}
    for arch in archs:
        reasons = (it.refusal(index, architectures.capability(arch)) for it in calls)
        if some := list(dict.fromkeys(filter(None, reasons))):
            found[arch] = some
    return found
