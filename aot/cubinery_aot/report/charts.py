"""The JSON of `cubinery bench`, as one bar chart for each suite."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cubinery._store import artifact
from cubinery._store.fields import OBJECT, TEXT, Rule, check, list_of, whole

_OURS = "cubinery"
_REMEDY = "--bench takes the file that `cubinery bench -o` writes."
#: One outlier must not flatten every other bar. A longer bar is cut off, and its figure says the rest.
_LONGEST_AXIS = 4.0

_FIGURE = Rule(lambda value: type(value) in (int, float) and 0 <= value < 1e15, "a number that is not negative")
_RESULTS = {"gpu": TEXT, "rows": list_of(OBJECT), "means": OBJECT}
_ROW = {
    "suite": TEXT,
    "name": TEXT,
    "timings": OBJECT,
    "errors": Rule(lambda value: type(value) is dict and all(type(it) is str for it in value.values()), "messages"),
    "artifact": TEXT,
    "ratio": _FIGURE,
    "tflops": _FIGURE,
    "terabytes_per_second": _FIGURE,
}
_TIMING = {"microseconds": _FIGURE, "spread": _FIGURE}
_MEAN = {"ratio": _FIGURE, "measured": whole(0), "rows": whole(0)}


@dataclass(frozen=True)
class Chart:
    suite: str
    rows: list[dict[str, Any]]
    #: The suite's geometric mean, and those of its parts, by name.
    means: dict[str, dict[str, Any]]

    @property
    def axis(self) -> float:
        """The ratio at the chart's right edge."""
        longest = max(1.0, *(row["ratio"] or 0 for row in self.rows))
        return min(math.floor(longest * 4 + 1) / 4, _LONGEST_AXIS)


@dataclass(frozen=True)
class Results:
    file: str
    gpu: str
    charts: list[Chart]


def read(path: Path) -> Results:
    """Raises `ArtifactError`."""
    with artifact.reading(artifact.read_file(path, _REMEDY), path, _REMEDY) as record:
        results = _known(record, "the file", _RESULTS, *_RESULTS)
        means = {name: _known(mean, "a mean", _MEAN, "measured", "rows") for name, mean in results["means"].items()}
        suites: dict[str, list[dict[str, Any]]] = {}
        for row in map(_row, results["rows"]):
            suites.setdefault(row["suite"], []).append(row)
    charts = [
        Chart(suite, rows, {name: mean for name, mean in means.items() if name.partition(" (")[0] == suite})
        for suite, rows in suites.items()
    ]
    return Results(path.name, results["gpu"], charts)


def _row(record: Any) -> dict[str, Any]:
    row = _known(record, "a row", _ROW, "suite", "name", "timings", "errors")
    timings = {name: _known(timing, "a timing", _TIMING, *_TIMING) for name, timing in row["timings"].items()}
    spread = max((timing["spread"] for timing in timings.values()), default=None)
    return {**row, "ours": timings.pop(_OURS, None), "others": timings, "spread": spread}


def _known(record: Any, what: str, table: dict[str, Rule], *required: str) -> dict[str, Any]:
    """Every key of the table, with `None` where it is absent. Keys that the page does not show are ignored."""
    if type(record) is dict:
        record = {key: record[key] for key in table if record.get(key) is not None}
    return {**dict.fromkeys(table), **check(record, what, table, required)}
