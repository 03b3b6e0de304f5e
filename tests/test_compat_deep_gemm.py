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
from fp8_support import DeepGemmCases, exact_operand, numbers  # noqa: E402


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


def test_calls_are_batch_invariant_until_told_otherwise(traced_calls):
    """SGLang's deterministic mode takes DeepGEMM's kernels to be so."""
    x = torch.ones(16, 16).bfloat16()
    for enabled in (deep_gemm.get_deterministic_algorithms(), False, True):
        deep_gemm.use_deterministic_algorithms(enabled)
        deep_gemm.bf16_gemm_nn(x, x, torch.empty_like(x))
    assert [call._problem.batch_invariant for call in traced_calls] == [True, False, True]


def test_a_warm_up_launches_nothing(traced_calls):
    a, b, d = exact_operand(4, 128), exact_operand(8, 128, rows=128), torch.zeros(4, 8)
    for mode in (1, 0):
        deep_gemm.set_compile_mode(mode)
        deep_gemm.fp8_gemm_nt(a, b, d)
        assert len(traced_calls) == 1 - mode and bool(d.any()) != mode


def test_k_grouped_calls_take_the_later_names_too(traced_calls):
    x, d = torch.ones(384, 16).bfloat16(), torch.zeros(2, 16, 16)
    deep_gemm.k_grouped_bf16_gemm_tn_contiguous(x, x, d, ks_cpu=[128, 256], grouped_layout=None, c=d)
    assert [it.unique().tolist() for it in d] == [[128], [256]]


@pytest.fixture
def their_calls(monkeypatch, traced_calls):
    """transformers' integration, given this module in place of the one that it downloads."""
    theirs = pytest.importorskip("transformers.integrations.deepgemm")
    stand_ins = {"_DEEPGEMM": None, "is_sm100": lambda: False, "lazy_load_kernel": lambda name: deep_gemm}
    for name, value in {**stand_ins, "is_deepgemm_loadable": lambda raise_error: True}.items():
        monkeypatch.setattr(theirs, name, value)
    return theirs


def test_transformers_linear_layer_runs_with_gradients_enabled(their_calls):
    weight, x = exact_operand(200, 384, rows=128), torch.randint(-1, 2, (2, 3, 384)).bfloat16()
    out = their_calls.deepgemm_fp8_fp4_linear(x, *map(torch.nn.Parameter, weight), block_size=(128, 128))
    torch.testing.assert_close(out, (x.double() @ numbers(weight).T).bfloat16())


@pytest.mark.parametrize("name", ["MixtralForCausalLM", "GptOssForCausalLM"])
def test_transformers_experts_run(name, their_calls, traced_calls):
    from model_support import make

    experts = make(name, num_hidden_layers=1).model.layers[0].mlp.experts
    inputs = torch.randn(9, 64).bfloat16(), torch.rand(9, 4).argsort()[:, :2], torch.rand(9, 2).bfloat16()
    got, want = their_calls.deepgemm_bf16_experts_forward(experts, *inputs), experts(*inputs)
    assert (got - want).norm() < 0.02 * want.norm() and len(traced_calls) == 2
