"""Every tile gets exactly one cluster, whatever order the scheduler takes them in."""

import itertools
from types import SimpleNamespace

import pytest

pytest.importorskip("cutlass")

from cubinery_aot.hopper import raster


@pytest.fixture(autouse=True)
def _on_integers(monkeypatch):
    """The other helpers already take Python's integers."""
    monkeypatch.setattr(raster, "divide", divmod)


def order(tiles_m, tiles_n, bands):
    return [tuple(raster.place(index, tiles_m, tiles_n, bands, divmod)) for index in range(tiles_m * tiles_n)]


@pytest.mark.parametrize(("tiles_m", "tiles_n"), [(1, 1), (1, 9), (7, 2), (5, 5), (11, 12), (23, 17)])
def test_bands_cover_each_tile_once(tiles_m, tiles_n):
    short, every = min(tiles_m, tiles_n), list(itertools.product(range(tiles_m), range(tiles_n)))
    for number in range(1, short + 1):
        assert sorted(order(tiles_m, tiles_n, raster.Bands.even(short, number))) == every
        assert sorted(order(tiles_m, tiles_n, raster.Bands.widest(short, number + 1))) == every


@pytest.mark.parametrize("size", [2, 3, 4, 6, 8, 12, 16])
def test_renumbering_keeps_each_cluster(size):
    g = SimpleNamespace(cluster_size=size)
    for clusters in range(1, 300 // size):
        assert sorted(raster.by_gpc(g, index, clusters) for index in range(clusters)) == list(range(clusters))


@pytest.mark.parametrize(("tiles_m", "tiles_n"), [(9, 4), (4, 9), (5, 5)])
@pytest.mark.parametrize("swap", [False, True])
def test_a_store_bound_product_finishes_one_line_of_tiles_before_the_next(tiles_m, tiles_n, swap):
    g = SimpleNamespace(variant=SimpleNamespace(layout="kkn"), swap=swap)
    bands = raster.Bands.even(min(tiles_m, tiles_n), raster.line_bands(g, tiles_m, tiles_n))
    lines = [tile[swap] for tile in order(tiles_m, tiles_n, bands)]
    assert lines == sorted(lines)


def test_a_gpc_gets_a_square_patch():
    g = SimpleNamespace(tile_m=128, tile_n=128, cluster_m=1, cluster_n=1, cluster_size=1)

    def operand_tiles(bands):
        """That each run of 16 CTAs reads."""
        tiles = order(11, 12, raster.Bands.even(11, bands))
        runs = (tiles[first : first + 16] for first in range(len(tiles) - 15))
        return [len({row for row, _ in run}) + len({col for _, col in run}) for run in runs]

    assert max(operand_tiles(raster.patch_bands(g, 11, 12))) < min(operand_tiles(1))
