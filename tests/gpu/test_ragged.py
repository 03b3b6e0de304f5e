"""Ragged m and k, with and without gather."""

import pytest

pytest.importorskip("torch")

import torch

from cubinery_aot.verify.buffers import GUARD, POISON, Buffer

from .support import DEVICE, assert_exact, assert_verifies, int32, ints, nans, offsets, ragged_k_product

pytestmark = pytest.mark.gpu

FORMS = {
    "m": {"ragged": "m", "epilogue": ("rowvec_bias",)},
    "m+gather": {"ragged": "m+gather", "epilogue": ("rowvec_bias",)},
    "k": {"ragged": "k", "layout": "mnn"},
    "k+gather": {"ragged": "k+gather", "layout": "mnn"},
}
GROUPS = {
    "first empty": {"groups": (0, 130, 61)},
    "middle empty": {"groups": (130, 0, 61)},
    "last empty": {"groups": (130, 61, 0)},
    "all empty": {"groups": (0, 0, 0)},
    "all empty, with data past them": {"groups": (0, 0, 0), "tail": 70},
    "unaligned": {"groups": (1, 2, 3, 127, 129, 5, 257), "permute": True},
    "NaN before": {"groups": (13, 70), "poisoned": (0,)},
    "NaN after": {"groups": (70, 13), "poisoned": (1,), "tail": 3},
    "NaN around": {"groups": (3, 1, 200), "poisoned": (0, 2)},
    "many": {"groups": tuple(index * 5 % 7 for index in range(150))},
}
LOW, HIGH = -(2**31), 2**31 - 1


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("groups", GROUPS)
def test_groups(lib, form, groups):
    assert_verifies(lib, FORMS[form], m=137, n=141, k=75, **GROUPS[groups])


def test_an_empty_k_group_writes_zeros_over_nans(lib):
    sizes = [0, 70, 0, 3, 0]
    a, b, out = ints(73, 150).T, ints(73, 140).T, nans(5, 150, 140)
    lib.gemm(a, b, cu_seqlens_k=offsets(sizes), out=out)
    assert (out[::2] == 0).all()
    assert_exact(out, ragged_k_product(a, b, sizes))


def among_nans(*shape, transposed=False):
    return Buffer(shape, "bf16", DEVICE, surround=POISON, transposed=transposed).write(ints(*shape))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "bad",
    [
        {"offsets": [-70, 50, 120, 200]},
        {"offsets": [0, 50, 120, 203]},
        {"offsets": [0, 150, 20, 200]},
        {"offsets": [LOW, HIGH, LOW, HIGH]},
        {"offsets": [10**6, 10**7, 10**8, 10**9]},
        {"indices": [-1, 200, 201, HIGH, LOW, 10**6, -(10**6), 0] * 25},
        {"order": [-1, 3, HIGH]},
    ],
    ids=lambda bad: "".join(f"{name} {values[:4]}" for name, values in bad.items()),
)
def test_bad_offsets_and_indices_touch_nothing_outside(lib, form, bad):
    """A read outside an input would bring a NaN in, and a write outside the output would break its guard."""
    if form[0] == "m":
        a, b, shape = among_nans(200, 72), among_nans(3, 90, 72), (200, 90)
    else:
        a, b, shape = among_nans(70, 200, transposed=True), among_nans(90, 200, transposed=True), (3, 70, 90)
    options = {f"cu_seqlens_{form[0]}": int32(bad.get("offsets", [0, 50, 120, 200]))}
    if "gather" in form:
        options["a_idx"] = int32(bad.get("indices", range(200)))
    if "order" in bad:
        options["batch_idx_permute"] = int32(bad["order"])
    out = Buffer(shape, "bf16", DEVICE, surround=GUARD)
    lib.gemm(a, b, out=out.tensor.zero_(), **options)
    assert out.damage() is None
    assert torch.isfinite(out.tensor).all()
