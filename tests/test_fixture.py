"""A package that the first release built. Whatever changes, these tests must pass without rebuilding it."""

import math

import pytest

import cubinery
from cubinery._store.artifact import INDEX, Index, sha256
from cubinery_aot import manifest
from cubinery_aot.verify import record
from json_support import FIXTURE
from stand_in import Array

FOLDER = FIXTURE / "artifacts"


def test_it_is_the_package_that_was_released():
    assert sha256((FOLDER / INDEX).read_bytes()) == "0e43b8eb4398287681c033cce152d889b82c880304ecfbfe033eeca373a5590a"


def test_it_opens_and_its_manifest_still_asks_for_its_kernels():
    index, asked = Index.read(FOLDER), manifest.read(FIXTURE / "kernels.yaml")
    assert (index.package, index.version) == (asked.package, asked.version) == ("format-one", "1.10")
    for kernel, (variant, entries) in zip(index.kernels, asked.variants.items(), strict=True):
        # What `auto` stands for may change.
        assert (kernel.variant.untiled(), kernel.variant.tile[:2]) == (variant.untiled(), variant.tile[:2])
        assert kernel.entries == entries and len(index.cubin(kernel)) == kernel.cubin_bytes
        assert index.artifact(kernel).toolchain == {"dsl": "4.9.0", "cuda": "12.9"}


def test_a_gemm_launches(gpu):
    a, b, out, bias = Array(200, 96), Array(136, 96), Array(200, 136), Array(136)
    cubinery.load(FOLDER).gemm(a, b, out=out, rowvec_bias=bias, alpha=0.375, stream=7)
    (launch,) = gpu.launches
    assert (launch.grid, launch.block, launch.shared_bytes, launch.stream) == ((12, 1, 1), (256, 1, 1), 230272, 7)
    assert all(launch.holds("<Q", array.address) for array in (a, b, out, bias)) and launch.holds("<f", 0.375)


def test_a_kernel_with_scratch_launches(gpu):
    out, sums, workspace = Array(200, 136), Array(200, dtype="fp32"), Array(2564, dtype="uint8")
    cubinery.load(FOLDER).gemm_sq_reduce(Array(200, 96), Array(136, 96), out=out, sum_sq_out=sums, workspace=workspace)
    product, reduction = gpu.launches
    # Three partial sums for each row take 2,400 bytes, and the tile counter follows at a multiple of 256.
    assert gpu.memsets == [(workspace.address + 2560, 0, 4, 0, 0)]
    assert all(product.holds("<Q", at) for at in (out.address, workspace.address, workspace.address + 2560))
    assert reduction.holds("<Q", workspace.address) and reduction.holds("<Q", sums.address)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_scalar_too_large_for_any_float_is_infinite(gpu, sign):
    cubinery.load(FOLDER).gemm(Array(64, 64), Array(64, 64), out=Array(64, 64), alpha=sign * 10**400)
    assert gpu.launches[0].holds("<f", sign * math.inf)


def test_its_record_opens_and_takes_a_pass(tmp_path):
    assert record.read(FOLDER) == record.read_file(FIXTURE / record.FILE) == {}
    kernel = Index.read(FOLDER).kernels[0]
    checksums = kernel.cubin_sha256, kernel.json_sha256
    text = (FIXTURE / record.FILE).read_text().replace("[]", '["Stand-in GPU"]')
    (tmp_path / record.FILE).write_text(text)
    assert record.read(tmp_path) == {checksums: ["Stand-in GPU"]}
