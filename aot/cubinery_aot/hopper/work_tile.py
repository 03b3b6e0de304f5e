"""The unit of work that the scheduler hands to a CTA."""

from __future__ import annotations

from typing import Any, NamedTuple

from cutlass import Int32


class WorkTile(NamedTuple):
    """One CTA's output tile, and the range of K that it multiplies."""

    #: The first row (within the group, with ragged m), and the first column of each part.
    row: Int32
    col: Int32
    batch: Int32
    #: The group's range on the ragged axis. With stream-K, the place among all tiles' parts (negative for a whole
    #: tile), and which part of its tile this is.
    start: Any
    end: Any
    #: The range is `k_tiles` stages from element `k_start`. An empty K has one stage, of zeros, so that the main loop
    #: always runs.
    k_tiles: Int32
    k_start: Any
