"""DeepGEMM's signatures, computed by torch. The default manifest must serve every call."""

import importlib
import sys
from pathlib import Path

import pytest

from cubinery import ArgumentError
from cubinery._gemm.selection import differences
from cubinery_aot import manifest

torch = pytest.importorskip("torch")

from cubinery.compat import deep_gemm  # noqa: E402
from fp8_support import DeepGemmCases, exact_operand  # noqa: E402


@pytest.fixture(scope="module")
def default_variants():
    return manifest.read(Path(__file__).parents[1] / "kernels.yaml").variants


@pytest.fixture(params=[True, False], ids=["fp8", "bf16"])
def cases(request, traced_calls, default_variants):
    yield DeepGemmCases("cpu", request.param)
    kinds = {it.untiled() for it in default_variants if it.op == "gemm"}
    for call in traced_calls:
        if call.op == "gemm":
            assert any(not differences(kind, it) for kind in kinds for it in call._problem.requests), call.entry
        else:
            assert call.variant in default_variants


@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
def test_dense(cases, layout):
    cases.dense(16, 144, 272, layout)


def test_a_weight_gradient_is_added_in_fp32(cases):
    cases.dense(16, 144, 256, "tn", accumulates=True)


@pytest.mark.parametrize("options", [{"order": [2, 0, 1]}, {"layout": "nn"}, {"use_psum_layout": True}], ids=str)
def test_contiguous(cases, options):
    cases.contiguous([130, 0, 5], 144, 256, **options)


def test_masked(cases):
    cases.masked([3, 0, 8], 8, 144, 256)


def test_k_grouped(cases):
    for layout in ["nt", "tn"] if cases.fp8 else ["tn"]:
        cases.k_grouped(16, 32, [256, 0, 128], layout)


def test_it_can_stand_under_deep_gemms_own_name(monkeypatch):
    names = ("deep_gemm", "deep_gemm.utils", "deep_gemm.utils.layout")
    for name in names:
        monkeypatch.setitem(sys.modules, name, deep_gemm)
    for name in names[1:]:
        del sys.modules[name]
    monkeypatch.setattr(deep_gemm, "utils", deep_gemm.utils)
    scales = torch.rand(2, 5, 3)
    moved = importlib.import_module("deep_gemm.utils.layout").get_mn_major_tma_aligned_tensor(scales)
    assert moved.equal(scales) and moved.stride() == (24, 1, 8)
    assert deep_gemm.transform_sf_into_required_layout(moved, 5, 384, (1, 128, 128), 2, is_sfa=True) is moved


def test_what_it_lacks_exists_and_says_so():
    lacking = deep_gemm.fp8_paged_mqa_logits
    with pytest.raises(NotImplementedError, match="has no fp8_paged_mqa_logits"):
        lacking(None)
    assert not hasattr(deep_gemm, "fp8_gemm") and all(hasattr(deep_gemm, it) for it in deep_gemm.__all__)


def test_a_limit_on_the_multiprocessors_reaches_the_calls(traced_calls, monkeypatch):
    monkeypatch.setattr(deep_gemm, "_all_sms", lambda: 132)
    for count in (100, 132):
        deep_gemm.set_num_sms(count)
        deep_gemm.fp8_gemm_nt(exact_operand(4, 128), exact_operand(8, 128, rows=128), torch.empty(4, 8))
        assert deep_gemm.get_num_sms() == count
    assert [call.config.max_sms for call in traced_calls] == [100, None]


def test_bad_arguments(traced_calls):
    a, b, d = exact_operand(4, 128), exact_operand(8, 128, rows=128), torch.empty(4, 8)
    for call, message in [
        (lambda: deep_gemm.fp8_gemm_nt(a[0], b, d), r"the pair \(values, scales\)"),
        (lambda: deep_gemm.fp8_gemm_nt(a, b, d, recipe=(1, 1, 32)), r"recipe is \(1, 1, 32\)"),
        (lambda: deep_gemm.k_grouped_fp8_gemm_nt_contiguous(a, b, d[None], [100], None), "a multiple of 128"),
        (lambda: deep_gemm.set_mk_alignment_for_contiguous_layout(64), "must be 128"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            call()
