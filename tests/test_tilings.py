"""Which tilings the Hopper kernel accepts, and a sample of the wide manifest compiled."""

import itertools
from pathlib import Path

import pytest

from command_support import really_built
from cubinery._spec.variant import CHOICES, LISTED_TERMS, Variant
from cubinery._store.artifact import Index
from cubinery_aot import manifest
from cubinery_aot.hopper.geometry import Geometry
from cubinery_aot.hopper.smem import SmemLayout
from cubinery_aot.printing import as_entry
from cubinery_aot.providers.registry import resolve
from cubinery_aot.verify.cases import cases

TESTS = Path(__file__).parent


@pytest.fixture(scope="module")
def wide():
    return manifest.read(TESTS / "wide.yaml")


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"tile": (256, 256)}, "would spill"),
        ({"tile": (128, 256), "pingpong": True}, "would spill"),
        ({"tile": (104, 256), "pingpong": True, "swap_ab": True}, "would spill"),
        ({"tile": (256, 160), "dtype": "e4m3"}, "would spill"),
        ({"tile": (192, 256), "op": "gemm_sq_reduce", "epilogue": ("c", "rowvec_scale")}, "would spill"),
        ({"tile": (320, 128)}, "tile M must be"),
        ({"tile": (128, 100)}, "tile N must be a multiple of 8"),
        ({"tile": (128, 104)}, "tile N must be a multiple of 16, unless B is contiguous in k and the results in m"),
        ({"tile": (20, 64)}, "tile M must be a multiple of 8"),
        ({"tile": (24, 64), "layout": "mnn"}, "tile M must be a multiple of 16, unless A is contiguous in k"),
        ({"tile": (128, 48), "op": "gemm_gated"}, "multiple of 32"),
        ({"tile": (128, 128, 48)}, "tile K must be"),
        ({"tile": (128, 128, 16), "dtype": "e4m3"}, "tile K 16 needs 16-bit operands"),
        ({"tile": (256, 192, 256)}, "two stages"),
        ({"tile": (128, 128, 64), "dtype": "e4m3", "b_scale": "128x128"}, "tile K must be 128 or 256"),
        ({"tile": (16, 128), "dtype": "e4m3", "b_scale": "1x128", "op": "gemm_gated", "swap_ab": True}, "concatenated"),
        ({"tile": (128, 128), "op": "gemm_gated", "epilogue": ("out_scale",)}, "out_scale needs whole blocks"),
        ({"tile": (128, 128), "stages": 9}, "stages must be from 2 to"),
        ({"tile": (128, 128), "cluster": (4, 4)}, "1 to 8 blocks"),
        ({"tile": (128, 16), "cluster": (3, 1)}, "cannot share 16 lines"),
        ({"tile": (16, 64), "layout": "mnn", "ragged": "k", "swap_ab": True}, "not combine with ragged k"),
        ({"tile": (16, 64), "layout": "mnn", "swap_ab": False}, "a tile M below 64 needs"),
        ({"tile": (128, 128), "split_k": 2, "pingpong": True}, "split_k does not combine"),
        ({"tile": (128, 128), "split_k": 9, "cluster": (2, 1)}, "more than a cluster's 16 blocks"),
        ({"tile": (128, 128), "arch": "sm_100a", "provider": "native"}, "for sm_90a"),
    ],
)
def test_an_impossible_tiling_is_explained(keys, reason):
    (result,) = resolve(Variant.create(**{"op": "gemm", "dtype": "bf16", **keys}))
    assert isinstance(result, str) and reason in result


@pytest.mark.parametrize("ragged", ["m", "m+gather"])
def test_auto_has_a_large_tile_for_fp8_experts(ragged):
    tiles = {v.tile for v in resolve(Variant.create(op="gemm", dtype="e4m3", ragged=ragged))}
    assert (128, 256, 128) in tiles and min(tile[2] for tile in tiles) == 128


def test_auto_has_a_large_tile_for_experts_that_gather_and_quantise():
    keys = {"dtype": "e4m3", "b_scale": "128x128", "ragged": "m+gather", "epilogue": ("out_scale",)}
    assert (128, 256, 128) in {v.tile for v in resolve(Variant.create(op="gemm_gated", **keys))}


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
    assert default.package == "cubinery-kernels" and len(default.variants) <= 750
    assert not any(default.dropped.values())


def assert_builds(variants, folder, may_spill=False):
    entries = (f"  k{i}: {as_entry(variant)}\n" for i, variant in enumerate(variants))
    kernels = Index.read(really_built(folder, "kernels:\n" + "".join(entries))).kernels
    assert {kernel.variant for kernel in kernels if may_spill or not kernel.resources.spill_bytes} == set(variants)


def test_a_sample_of_the_wide_manifest_builds_without_spilling(wide, tmp_path):
    assert_builds(list(wide.variants)[::12], tmp_path)


def test_tilings_that_the_first_release_built_at_the_register_limit_still_build(tmp_path):
    gelu = {"op": "gemm_act", "activation": "gelu_erf", "epilogue": ("rowvec_bias", "preact")}
    asked = [
        {**gelu, "tile": (256, 208)},
        {**gelu, "tile": (128, 208), "pingpong": True},
        {"op": "gemm_sq_reduce", "epilogue": ("c", "rowvec_scale"), "tile": (256, 208)},
        {"op": "gemm_gated", "tile": (256, 192), "split_k": 2},
    ]
    assert_builds([resolve(Variant.create(dtype="bf16", **keys))[0] for keys in asked], tmp_path, may_spill=True)


def accepted(rows, swap_ab=False, **keys):
    """The tiles with so many rows of the MMA that `check` lets pass, the narrowest first."""
    tiles = ((rows, cols)[:: -1 if swap_ab else 1] for cols in range(8, 257, 8))
    asked = (Variant.create(**{"op": "gemm", "dtype": "bf16", **keys}, tile=it, swap_ab=swap_ab) for it in tiles)
    return [result for variant in asked for result in resolve(variant) if isinstance(result, Variant)]


def test_the_widest_tiles_that_pass_the_check_build(tmp_path):
    """Three warpgroups start with 128 registers each, too few for one MMA of over 192 columns."""
    three_warpgroups = [*accepted(192)[-4:], accepted(192, swap_ab=True)[-1], accepted(192, dtype="e4m3")[-1]]
    assert [variant.tile[:2] for variant in three_warpgroups[:5:2]] == [(192, 208), (192, 240), (256, 192)]
    others = [
        accepted(256),
        accepted(256, split_k=2),
        accepted(256, dtype="e4m3"),
        accepted(256, dtype="e4m3", pingpong=True),
        accepted(256, dtype="e4m3", b_scale="128x128"),
        accepted(256, swap_ab=True, pingpong=True),
        accepted(256, layout="mnn", ragged="k", scheduler="dynamic"),
        accepted(192, op="gemm_sq_reduce", epilogue=("c", "rowvec_scale")),
    ]
    assert_builds([*three_warpgroups, *(tiles[-1] for tiles in others)], tmp_path)


@pytest.mark.parametrize("ragged", ["m", "k"])
def test_verify_runs_ragged_descriptors_whose_addresses_wrap(ragged):
    """So that it notices a GPU on which they do not."""
    pytest.importorskip("cutlass")
    from cubinery_aot.hopper.tensor_map import WINDOW, backward_stride

    (variant,) = resolve(Variant.create(op="gemm", dtype="bf16", layout="mnn", ragged=ragged, tile=(128, 128)))
    for case, line_stride in itertools.product(cases(variant, 132, quick=True), (16, 4112, 2**33 + 16)):
        assert any(case.groups)
        for start, end in itertools.pairwise(itertools.accumulate(case.groups, initial=0)):
            offset = (WINDOW - (end - start) + end) * line_stride + WINDOW * backward_stride(line_stride)
            assert offset == 2**64 + start * line_stride
