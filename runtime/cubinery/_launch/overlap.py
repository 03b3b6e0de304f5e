"""Whether a result is certain to share memory with another argument."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

from cubinery._device.arrays import Array, item_bytes
from cubinery.errors import ArgumentError

#: `(run, pitch, count)`: so many runs of bytes, a pitch apart.
Lines = tuple[Any, Any, Any]


def _lines(array: Array) -> Lines:
    """All of an array's bytes or, where they follow no such pattern, those of its first matrix."""
    size = item_bytes(array.dtype)
    run, pitch, count = size, 0, 1
    steps = [(stride * size, extent) for extent, stride in zip(*array[:2], strict=True) if extent > 1 and stride > 0]
    for step, extent in sorted(steps, key=lambda it: it[0]):
        if not pitch and step == run:
            run *= extent
        elif not pitch or step == pitch * count:
            pitch, count = pitch or step, count * extent
    return run, pitch or run, count


def pairs(arrays: Mapping[str, Array], written: Collection[str], places: Sequence[str]) -> Iterator[tuple]:
    """For each pair that must lie apart: their places in a launch's list, the open range of the first one's distance
    from the second in which they might not, and the rest of `expect_apart`'s arguments."""
    lines = {name: _lines(array) for name, array in arrays.items() if written and 0 not in array.shape}
    for one, other in combinations(sorted(lines, key=lambda name: name not in written), 2):
        if one in written:
            spans = [run + pitch * (count - 1) for run, pitch, count in (lines[one], lines[other])]
            # Each element of C is read before that of the result is written.
            in_place = other == "c" and _elements(arrays[one]) == _elements(arrays[other])
            details = (one, other, lines[one], lines[other], in_place)
            yield places.index(one), places.index(other), -spans[0], spans[1], details


def _elements(array: Array) -> tuple:
    return item_bytes(array.dtype), [step for step in zip(*array[:2], strict=True) if step[0] > 1]


def expect_apart(distance: int, one: str, other: str, ours: Lines, theirs: Lines, in_place: bool) -> None:
    if (distance or not in_place) and (_meets(distance, ours[0], theirs) or _meets(-distance, theirs[0], ours)):
        same = " Only the very same view can be both." * (other == "c")
        raise ArgumentError(f"{one} is written, and shares memory with {other}.{same} Pass a separate {one}.")


def _meets(start: int, length: int, lines: Lines) -> bool:
    run, pitch, count = lines
    first = max(0, (start - run) // pitch + 1)
    return first < count and first * pitch < start + length
