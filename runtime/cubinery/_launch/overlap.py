"""Whether a result is certain to share memory with another argument."""

from collections.abc import Collection, Mapping
from itertools import combinations
from typing import Any, NamedTuple

from cubinery._device.arrays import Array, item_bytes
from cubinery._launch.binding import WORKSPACE
from cubinery.errors import ArgumentError

#: `(run, pitch, count)`: so many runs of bytes, a pitch apart.
Lines = tuple[Any, Any, Any]
_IN_PLACE = ("c", "preact")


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


class Pair(NamedTuple):
    """Two arrays that must lie apart. A distance is the written one's address less the other's."""

    written: str
    other: str
    lines: tuple[Lines, Lines]
    #: Whether they may be the very same view: each element of the input is read before that of the result is written.
    in_place: bool

    @property
    def bounds(self) -> tuple[Any, Any]:
        """Only a distance strictly between these can be refused."""
        ours, theirs = (run + pitch * (count - 1) for run, pitch, count in self.lines)
        return -ours, theirs

    def expect_apart(self, distance: int, ours: Lines, theirs: Lines) -> None:
        """Takes the lines at the call's own sizes."""
        if (distance or not self.in_place) and (
            _meets(distance, ours[0], theirs) or _meets(-distance, theirs[0], ours)
        ):
            same = ", or the very same view as both" * (self.other in _IN_PLACE)
            raise ArgumentError(
                f"{self.written} is written, and shares memory with {self.other}; pass a separate one{same}"
            )


def pairs(arrays: Mapping[str, Array], written: Collection[str]) -> list[Pair]:
    lines = {name: _lines(array) for name, array in arrays.items() if written and 0 not in array.shape}
    if WORKSPACE in lines:
        # How much of it is used depends on the kernel.
        lines[WORKSPACE] = 1, 1, 1
    return [
        Pair(one, other, (lines[one], lines[other]), other in _IN_PLACE and _alike(arrays[one], arrays[other]))
        for one, other in combinations(sorted(lines, key=lambda name: name not in written), 2)
        if one in written
    ]


def _alike(*arrays: Array) -> bool:
    one, other = ((item_bytes(it.dtype), [step for step in zip(*it[:2], strict=True) if step[0] > 1]) for it in arrays)
    return one == other


def _meets(start: int, length: int, lines: Lines) -> bool:
    run, pitch, count = lines
    first = max(0, (start - run) // pitch + 1)
    return first < count and first * pitch < start + length
