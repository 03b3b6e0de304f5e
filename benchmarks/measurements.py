"""Reads what sweep.py wrote, plain or compressed with xz."""

from __future__ import annotations

import json
import lzma
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from cubinery._spec.variant import Variant
from cubinery._store.tuning import Shape
from cubinery_aot.hopper import tilings

PEER = "cuBLAS"


class Gpu(NamedTuple):
    """What the cost model reads of a `Device`."""

    name: str
    multiprocessors: int
    memory_bytes: float


class Measurement(NamedTuple):
    gpu: Any
    #: What the variants compute. The shape's request may leave out some of their epilogue terms.
    kind: Variant
    shape: Shape
    held_out: bool
    #: Microseconds.
    times: dict[Variant, float]
    peer: float | None

    @property
    def selected_sizes(self) -> tuple[int, int, int, int]:
        """As selection sees them."""
        return self.shape.as_selected()[1:]


def read(path: Path) -> list[Measurement]:
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt") as file:
        return [_measurement(json.loads(line)) for line in file]


def _measurement(line: dict[str, Any]) -> Measurement:
    kind, times = Variant.create(**line["variant"]), line["microseconds"]
    ours = {_tiled(kind, label): time for label, time in times.items() if label != PEER}
    shape = Shape(Variant.create(**{**line["variant"], "epilogue": line["terms"]}), *line["sizes"])
    return Measurement(Gpu(*map(line["gpu"].get, Gpu._fields)), kind, shape, line["held_out"], ours, times.get(PEER))


@cache
def _tiled(kind: Variant, label: str) -> Variant:
    stages = next(int(word[6:]) for word in label.split() if word.startswith("stages"))
    return replace(kind, stages=stages, **tilings.tiling_of(label)._asdict())
