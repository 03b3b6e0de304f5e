"""The order of a matrix's tiles, which decides what the CTAs that run together can share.

Tiles run in bands, so that a wave is nearly square and shares much of L2. Within a wave, the CTAs of one GPC share
more: L2 answers their requests for the same line at once, as if they were multicast. A small tile is bound by that
traffic, and runs up to a third faster if each GPC has a square patch. Results do not depend on any of this.
"""

from __future__ import annotations

from collections.abc import Callable
from math import sqrt
from typing import Any, NamedTuple

from cutlass import Int32

from cubinery_aot.hopper.control import clamp, divide, max_, min_, select
from cubinery_aot.hopper.geometry import Geometry

Divide = Callable[[Any, Any], tuple[Int32, Int32]]

#: Up to this k, a product is bound by its stores, and its operands stay in L2 in any order.
STORE_BOUND_K = 128
#: A GPC has about 16 CTAs. Their run can start anywhere in a band, which makes a narrower one better.
_PATCH_CTAS = 13
#: As seen on an H100 with 132 multiprocessors: 8 are outside the GPCs that take large clusters, and one GPC has only 8.
_GPCS, _LONE_CTAS, _SMALLEST_GPC = 8, 8, 8


class Bands(NamedTuple):
    """Across the shorter side: `count` bands of `width` tiles, then bands of `rest_width`."""

    width: Int32
    count: Int32
    rest_width: Int32

    @classmethod
    def widest(cls, short: Int32, limit: Int32) -> Bands:
        width = min_(limit, short)
        return cls(width, *divide(short, width))

    @classmethod
    def even(cls, short: Int32, bands: Int32) -> Bands:
        """A thin last band would share little, and be the last to finish."""
        width, wider = divide(short, bands)
        return cls(width + 1, wider, width)


def patch_bands(g: Geometry, tiles_m: Int32, tiles_n: Int32) -> Int32:
    """How many bands give a GPC as many bytes of one operand as of the other."""
    rows, cols = g.tile_m * g.cluster_m, g.tile_n * g.cluster_n
    clusters = max(1, _PATCH_CTAS / g.cluster_size)
    # In 16ths of a tile.
    across_n, across_m = (round(16 * max(1, sqrt(clusters * ratio))) for ratio in (rows / cols, cols / rows))
    width = select(tiles_m > tiles_n, across_n, across_m)
    return max_(divide(16 * min_(tiles_m, tiles_n) + (width >> 1), width)[0], 1)


def line_bands(g: Geometry, tiles_m: Int32, tiles_n: Int32) -> Int32:
    """How many bands make the tiles follow the result's lines. Memory then takes the stores up to 12% faster."""
    one_band = tiles_m > tiles_n if (g.variant.layout[2] == "n") != g.swap else tiles_m <= tiles_n
    return select(one_band, 1, max_(min_(tiles_m, tiles_n), 1))


def place(index: Int32, tiles_m: Int32, tiles_n: Int32, bands: Bands, divide: Divide = divide) -> list[Int32]:
    """A tile's row and column.

    Every other band runs backwards, and starts on the operand tiles that the band before it left in the cache.
    """
    tall, long = tiles_m > tiles_n, max_(tiles_m, tiles_n)
    is_rest = index >= bands.count * bands.width * long
    width, earlier = select(is_rest, bands.rest_width, bands.width), select(is_rest, bands.count, 0)
    band, index = divide(index - earlier * bands.width * long, width * long)
    along, across = divide(index, width)
    side = earlier * bands.width + band * width + across
    along = select(earlier + band & 1 == 1, long - 1 - along, along)
    return [select(tall, along, side), select(tall, side, along)]


def by_gpc(g: Geometry, index: Int32, clusters: Int32) -> Int32:
    """Renumbers the clusters of a wave, so that those of one GPC are neighbours.

    Single CTAs fill one GPC after another, and need none of this. Clusters take the lone multiprocessors if they fit
    there, and are then dealt to the GPCs in turn: to all of them at first, and to one fewer once the smallest is full.
    """
    lone = _LONE_CTAS // g.cluster_size if g.cluster_size <= 2 else 0
    early = clamp(clusters - lone, 0, _GPCS * (_SMALLEST_GPC // g.cluster_size))
    late = max_(clusters - lone - early, 0)
    is_late = index - lone >= early
    early_turn, early_gpc = divide(max_(index - lone, 0), _GPCS)
    late_turn, late_gpc = divide(max_(index - lone - early, 0), _GPCS - 1)

    def dealt_before(gpc: Int32, count: Int32, gpcs: int) -> Int32:
        each, extra = divide(count, gpcs)
        return gpc * each + min_(gpc, extra)

    # The smallest GPC can be anywhere in the turn, so a late cluster goes between the two that it may belong to.
    before = dealt_before(select(is_late, late_gpc + 1, early_gpc), early, _GPCS)
    before += dealt_before(select(is_late, late_gpc, early_gpc), late, _GPCS - 1)
    return select(index < lone, index, lone + before + select(is_late, late_turn, early_turn))
