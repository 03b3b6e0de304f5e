"""Fills the page's template. Every value is escaped, and the page's policy lets only its own script run."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Sequence
from typing import Any

from cubinery._spec.variant import spell
from cubinery._store.artifact import Index
from cubinery_aot.printing import counted
from cubinery_aot.rendering import templates_in
from cubinery_aot.report.charts import Results
from cubinery_aot.verify import record

#: The variant keys that get a menu, where the kernels differ in them.
_MENUS = ("op", "arch", "dtype", "layout", "ragged")


def render(indexes: Sequence[Index], benchmarks: Sequence[Results]) -> bytes:
    templates = templates_in("report", autoescape=True)
    rows: list[dict[str, Any]] = []
    for index in indexes:
        passed = record.read(index.folder)
        for kernel in index.kernels:
            gpus = passed.get(record.checksums_of(kernel), [])
            facets = {"package": index.package, **{key: getattr(kernel.variant, key, "none") for key in _MENUS}}
            facets["hardware"] = "passed" if gpus else "not run"
            rows.append({"kernel": kernel, "gpus": gpus, "facets": facets})
    values = {key: sorted({row["facets"][key] for row in rows}) for key in ("package", *_MENUS, "hardware")}
    script = templates.get_template("table.js.j2").render()
    page = templates.get_template("page.html.j2").render(
        indexes=indexes,
        rows=rows,
        names={row["kernel"].name for row in rows},
        menus={key: found for key, found in values.items() if len(found) > 1},
        benchmarks=benchmarks,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        counted=counted,
        spell=spell,
    )
    # A file's name, or an error's text, can hold half of a surrogate pair.
    return page.encode(errors="replace")
