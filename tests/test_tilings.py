"""Which tilings the Hopper kernel accepts, and a sample of the wide manifest compiled."""

import itertools
import subprocess
import sys
from pathlib import Path

import pytest

from cubinery._spec.variant import CHOICES, LISTED_TERMS, Variant
from cubinery._store.artifact import Index
from cubinery_aot import manifest
from cubinery_aot.hopper.geometry import Geometry
from cubinery_aot.hopper.smem import SmemLayout
from cubinery_aot.providers.registry import resolve

TESTS = Path(__file__).parent


@pytest.fixture(scope="module")
def wide():
    return manifest.read(TESTS / "wide.yaml")


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"tile": (256, 256)}, "would spill"),
        ({"tile": (128, 256), "pingpong": True}, "would spill"),
        ({"tile": (320, 128)}, "tile M must be"),
        ({"tile": (128, 100)}, "tile N must be a multiple of 16"),
        ({"tile": (24, 64)}, "tile M must be a multiple of 16"),
        ({"tile": (128, 48), "op": "gemm_gated"}, "multiple of 32"),
        ({"tile": (128, 128, 48)}, "tile K must be"),
        ({"tile": (256, 192, 256)}, "two stages"),
        ({"tile": (128, 128), "stages": 9}, "stages must be from 2 to"),
        ({"tile": (128, 128), "cluster": (4, 4)}, "1 to 8 blocks"),
        ({"tile": (128, 16), "cluster": (4, 1)}, "slices of 8"),
        ({"tile": (16, 64), "ragged": "m", "swap_ab": True}, "swap_ab is for dense"),
        ({"tile": (16, 64), "layout": "mnn", "swap_ab": False}, "a tile M below 64 needs"),
        ({"tile": (128, 128), "split_k": 2, "pingpong": True}, "split_k does not combine"),
        ({"tile": (128, 128), "split_k": 8, "cluster": (2, 1)}, "more than a cluster's 8 blocks"),
        ({"tile": (128, 128), "arch": "sm_100a", "provider": "native"}, "for sm_90a"),
    ],
)
def test_an_impossible_tiling_is_explained(keys, reason):
    (result,) = resolve(Variant.create(**{"op": "gemm", "dtype": "bf16", **keys}))
    assert isinstance(result, str) and reason in result


def test_auto_keeps_the_keys_that_are_listed():
    results = resolve(Variant.create(op="gemm", dtype="bf16", cluster=(1, 1), pingpong=True, scheduler="dynamic"))
    assert len(results) > 1
    assert {(v.cluster, v.pingpong, v.scheduler) for v in results} == {((1, 1), True, "dynamic")}


@pytest.mark.parametrize(
    "layout", [SmemLayout(64, 64, 16), SmemLayout(96, 16, 16), SmemLayout(16, 64, 8), SmemLayout(256, 8, 4)]
)
def test_the_swizzle_moves_each_chunk_to_a_place_of_its_own(layout):
    chunks = itertools.product(range(layout.outer), range(0, layout.line_bytes, 16))
    assert sorted(layout.offset(*chunk) for chunk in chunks) == list(range(0, layout.bytes, 16))


def test_the_wide_manifest_has_every_value_of_every_axis(wide):
    assert not any(wide.dropped.values())
    for key in CHOICES.keys() - {"arch", "provider"}:
        assert {getattr(variant, key) for variant in wide.variants} - {None} == set(CHOICES[key]), key
    assert {term for variant in wide.variants for term in variant.epilogue} == set(LISTED_TERMS)
    assert all(Geometry(variant).smem_bytes <= 227 * 1024 for variant in wide.variants)


def test_the_default_manifest_stays_small():
    default = manifest.read(TESTS.parent / "kernels.yaml")
    assert default.package == "cubinery-kernels" and len(default.variants) <= 150
    assert not any(default.dropped.values())


def test_a_sample_of_the_wide_manifest_builds_without_spilling(wide, tmp_path):
    pytest.importorskip("cutlass")
    sample = list(wide.variants)[::8]
    entries = (", ".join(f"{key}: {value}" for key, value in variant.entry().items()) for variant in sample)
    (tmp_path / "kernels.yaml").write_text("kernels:\n" + "".join(f"  k{i}: {{{e}}}\n" for i, e in enumerate(entries)))
    subprocess.run([sys.executable, "-m", "cubinery_aot", "build", "--cache", "cache"], cwd=tmp_path, check=True)
    assert {kernel.variant for kernel in Index.read(tmp_path / "artifacts").kernels} == set(sample)
