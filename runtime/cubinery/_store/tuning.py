"""Tables of measured times, by which selection overrules its cost model. There is one for each kind of GPU."""

import json
import math
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from cubinery._spec.variant import Variant
from cubinery._store import artifact, fields
from cubinery.errors import ArtifactError

_REMEDY = "Delete it, or run `cubinery tune` again."
_TABLE = {"format": fields.whole(1), "gpu": fields.TEXT, "problems": fields.list_of(fields.OBJECT)}
_TIMES = fields.Rule(
    lambda times: type(times) is dict and all(type(t) in (int, float) and 0 < t < math.inf for t in times.values()),
    "an object of positive numbers",
)
_PROBLEM = {"variant": fields.OBJECT, **dict.fromkeys("lmnk", fields.whole(0)), "microseconds": _TIMES}


class Shape(NamedTuple):
    """What a call computes, with open tiling and the default architecture and provider, and its sizes."""

    request: Variant
    l: int
    m: int
    n: int
    k: int

    def rounded(self) -> "Shape":
        """A table's row serves all counts of tokens that round alike."""
        return self._with_tokens(_rounded_for_table)

    def as_selected(self) -> "Shape":
        return self._with_tokens(rounded_tokens)

    def _with_tokens(self, rounding: Callable[[int], int]) -> "Shape":
        if token_axis(self.request) == "k":
            return self._replace(k=rounding(self.k))
        return self._replace(m=rounding(self.m))


#: For each shape, the microseconds of each tiling by its label.
Times = dict[Shape, dict[str, float]]


def token_axis(request: Variant) -> str:
    """The size that changes from call to call. In a weight's gradient it is k."""
    return request.ragged_axis or ("k" if request.layout.startswith("mn") else "m")


def rounded_tokens(count: int) -> int:
    """As selection sees them: up to 8, or above 512 to a 64th of the next power of two. That divides a table's rows."""
    unit = 8 if count <= 512 else 1 << (count - 1).bit_length() - 6
    return -(-count // unit) * unit


def _rounded_for_table(count: int) -> int:
    unit = 16 if count <= 256 else 64 if count <= 2048 else 1 << (count - 1).bit_length() - 5
    return -(-count // unit) * unit


def file_name(gpu: str) -> str:
    return "-".join(re.findall("[a-z0-9]+", gpu.lower())) + ".json"


def label(variant: Variant) -> str:
    """Names a tiling, and not an artifact, so that a table outlives a rebuild."""
    assert variant.tile and variant.cluster
    parts = (
        "x".join(map(str, variant.tile)),
        "c{}x{}".format(*variant.cluster),
        variant.pingpong and "pingpong",
        variant.swap_ab and "swap",
        (variant.split_k or 1) > 1 and f"split{variant.split_k}",
        variant.stages and f"stages{variant.stages}",
        variant.scheduler != "static" and variant.scheduler,
        variant.provider != "native" and variant.provider,
    )
    return " ".join(str(part) for part in parts if part)


def parse(data: bytes, path: Path, skips_unknown: bool = False) -> tuple[str | None, Times]:
    """The GPU's name and the times. A list of shapes is a table with neither.

    A row that a newer cubinery wrote is an error, unless the table is only read.
    """
    with artifact.reading(data, path, _REMEDY) as record:
        fields.check(record, "the table", _TABLE, ("format", "problems"))
        requests: dict[str, Variant] = {}
        times: Times = {}
        for problem in record["problems"]:
            fields.check(problem, "a problem", _PROBLEM, ("variant", *"lmnk"))
            text = repr(problem["variant"])
            try:
                requests[text] = requests.get(text) or fields.untiled(problem["variant"])
            except fields.Unknown as error:
                if skips_unknown:
                    continue
                raise ArtifactError(f"{path} has a row for which a newer cubinery is needed: {error}.") from None
            times[Shape(requests[text], *(problem[axis] for axis in "lmnk"))] = problem.get("microseconds", {})
        return record.get("gpu"), times


def dump(gpu: str | None, times: Times) -> bytes:
    """A line for each shape, in a fixed order."""

    def line(shape: Shape) -> str:
        keys = shape.request.keys()
        problem: dict[str, Any] = {"variant": {key: keys[key] for key in shape.request.entry()}}
        problem.update(zip("lmnk", shape[1:], strict=True))
        ranked = {name: round(time, 2) for name, time in sorted(times[shape].items(), key=lambda item: item[1])}
        return json.dumps({**problem, **({"microseconds": ranked} if ranked else {})})

    shapes: Iterable[Shape] = sorted(times, key=lambda it: (str(it.request.entry()), it.l, it.n, it.k, it.m))
    head = json.dumps({"format": artifact.FORMAT, **({"gpu": gpu} if gpu else {})})[:-1]
    return (f'{head}, "problems": [\n' + ",\n".join(map(line, shapes)) + "\n]}\n").encode()


def read(indexes: Iterable[artifact.Index], gpu: str) -> Times:
    """What these packages have measured on such a GPU, by rounded shape. The earlier package wins."""
    merged: Times = {}
    name = file_name(gpu)
    for index in indexes:
        if name in index.tuning:
            for shape, times in parse(index.table(name), index.folder / artifact.TUNING / name, True)[1].items():
                merged.setdefault(shape.rounded(), times)
    return merged
