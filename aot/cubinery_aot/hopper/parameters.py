"""What the host function passes to the kernel."""

from __future__ import annotations

from typing import NamedTuple

from cutlass import Int32, Int64

from cubinery_aot.hopper.raster import Bands
from cubinery_aot.hopper.tensor_map import TensorMap, View


class Waves:
    """Whether every tile has a cluster of its own at once, and how that one finds it."""

    #: By its index in the order.
    SEVERAL, ONE = 0, 1
    #: The order is a single band, so the grid has the tiles' shape, with this as its x.
    ONE_BY_ROWS, ONE_BY_COLS = 2, 3


class Tail(NamedTuple):
    """With stream-K: the `tiles` from the `first` on are each cut into `parts`, of `k_tiles` stages in each CTA."""

    first: Int32
    tiles: Int32
    parts: Int32
    k_tiles: Int32


class Scalar(NamedTuple):
    """The 32 bits at `address`, or `bits` if that is null."""

    bits: Int32
    address: Int64


class Vector(NamedTuple):
    """Null when absent. Strides are in bytes."""

    address: Int64
    stride: Int64
    batch_stride: Int64


class Strided(NamedTuple):
    """Batches of rows of scales, with any strides. Those are in bytes."""

    address: Int64
    rows: Int32
    strides: tuple[Int64, Int64, Int64]


class Edge(NamedTuple):
    """The part of each line that TMA cannot move, from unit `first` on: threads copy it one unit at a time."""

    view: View
    first: Int32


class Panels(NamedTuple):
    """A packed weight's scales. The up half of a concatenated gate starts at a later row of them."""

    address: Int64
    batch_stride: Int64
    first_row: Int32


class PackedScales(NamedTuple):
    panels: dict[str, Panels]
    panel_bytes: Int32
    last_panel: Int32
    record_bytes: Int32
    #: How many values share a scale, up to a panel's.
    group: Int32
    #: 1 if there are zero points, and 1 if the scales are not of the activations' type.
    zeros: Int32
    converts: Int32


class Parameters(NamedTuple):
    #: In the MMA's frame, so exchanged by `swap_ab`. `n` is that of one part; a ragged extent is the groups' total.
    m: Int32
    n: Int32
    k: Int32
    batches: Int32
    waves: Int32
    #: With ragged m, only the limit of their width is known.
    bands: Bands
    tail: Tail | None
    #: Fields that the kernel reads first come first, so that one line of the constant cache holds them.
    pointers: dict[str, Int64]
    scalars: dict[str, Scalar]
    #: 1 if the variant has C and the call gave one, else 0.
    has_c: Int32 | None
    edges: dict[str, Edge]
    vectors: dict[str, Vector]
    gathered: View | None
    scales: dict[str, Strided]
    packed: PackedScales | None
    maps: dict[str, TensorMap]
