"""`convert(model)` and `coverage` on whole models of transformers, with torch in place of each launch."""

import copy
import importlib
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm  # noqa: E402

import cubinery  # noqa: E402
from checkpoint_support import CHECKPOINTS  # noqa: E402
from cubinery import ArgumentError, tracing  # noqa: E402
from cubinery._spec.variant import Variant  # noqa: E402
from cubinery.torch import GatedMLP, Linear, _experts, _served, convert, coverage  # noqa: E402
from cubinery.torch._extensions import Extension  # noqa: E402
from cubinery.torch._gradients import Settings  # noqa: E402
from model_support import ARCHITECTURES, converted_and_as_close_to_fp32, make, outcome  # noqa: E402
from moe_support import expect_right, inputs  # noqa: E402

#: What each model's inference must fuse. Whisper's activation is in the middle of its layers' `forward`.
FUSED = dict.fromkeys(ARCHITECTURES, "swiglu")
FUSED |= {"Gemma3ForCausalLM": "geglu", "GPT2LMHeadModel": "gelu_tanh_approx", "GptOssForCausalLM": "swiglu_oai"}
FUSED |= {
    "BertForMaskedLM": "gelu_erf",
    "ViTForImageClassification": "gelu_erf",
    "WhisperForConditionalGeneration": None,
}


def gemms(calls):
    return [it for it in calls if it.op.startswith("gemm")]


def activations(calls):
    return {it._problem.requests[0].activation for it in gemms(calls)} - {None}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_model_is_as_close_to_fp32_as_before_and_saves_the_same_checkpoint(name, traced_calls, tmp_path):
    stock = make(name)
    ours = converted_and_as_close_to_fp32(stock)
    assert activations(traced_calls) == {FUSED[name]} - {None}
    assert any("ragged" in it.entry for it in traced_calls) == hasattr(stock.config, "num_experts_per_tok")
    assert coverage(ours).fraction > 0.99 and coverage(stock).fraction == 0, str(coverage(ours))
    assert all(isinstance(new, type(old)) for new, old in zip(ours.modules(), stock.modules(), strict=True))
    for folder, model in (("ours", ours), ("stock", stock)):
        model.save_pretrained(tmp_path / folder)
    saved = [{it.name: it.read_bytes() for it in (tmp_path / folder).iterdir()} for folder in ("ours", "stock")]
    assert saved[0] == saved[1]


@pytest.mark.parametrize("name", ["Phi3ForCausalLM", "MixtralForCausalLM", "GPT2LMHeadModel"])
def test_a_copy_a_pickle_a_second_convert_and_a_compiled_model_make_the_same_calls(name, traced_calls):
    model = convert(make(name))
    want, calls = outcome(model, False), list(traced_calls)
    torch._dynamo.reset()
    compiled = copy.deepcopy(model)
    outcome(compiled, False)
    compiled.compile(fullgraph=True, backend="eager")
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), convert(model), compiled):
        traced_calls.clear()
        torch.testing.assert_close(outcome(other, False), want, rtol=0, atol=0)
        assert traced_calls[-len(calls) :] == calls


@pytest.fixture
def with_kernels(monkeypatch, traced_calls):
    """Converts a model for a library of these entries, outside `compile_only`."""

    def converted(model, *entries):
        tiling = {"tile": (128, 128, 64), "cluster": (1, 1), "scheduler": "static"}
        variants = [Variant.create(**{"op": "gemm", "dtype": "bf16", **tiling, **it}) for it in entries]
        with monkeypatch.context() as patch:
            patch.setattr(
                _served.Kernels, "_candidates", [_served.selection.Candidate(None, None, it) for it in variants]
            )
            patch.setattr(tracing, "recordings", {})
            return convert(model), coverage(model)

    return converted


TRAINING = [{}, {"layout": "knn"}, {"layout": "mnn"}]
GATE = {"op": "gemm_gated", "gate_layout": "concat"}


def test_only_what_the_library_has_kernels_for_is_taken_over(with_kernels, traced_calls):
    model, covered = with_kernels(make("LlamaForCausalLM"), *TRAINING)
    assert type(model.model.layers[0].mlp) is LlamaMLP and covered.fraction == 1
    assert type(model.model.norm) is LlamaRMSNorm
    model, _ = with_kernels(model, *TRAINING, GATE)
    for trains, expected in ((False, {"swiglu"}), (True, set())):
        traced_calls.clear()
        outcome(model, trains)
        assert activations(traced_calls) == expected
    model, covered = with_kernels(make("GPT2LMHeadModel"), *TRAINING)
    assert re.search(r"transformer\.h\.\*\.mlp\.c_fc +Conv1D +32,768 +torch: it is not converted", str(covered))
    assert "lacks a kernel" in str(with_kernels(make("Qwen2ForCausalLM"), {})[1])


@pytest.mark.parametrize("name", [*ARCHITECTURES, *CHECKPOINTS])
def test_the_default_manifest_serves_every_call_of_a_model(name, deployed_calls):
    stock = make(name) if name in FUSED else CHECKPOINTS[name]()[0]
    is_dense = name in FUSED and not hasattr(stock.config, "num_experts_per_tok")
    for model in (stock, make(name).half()) if is_dense else (stock,):
        assert coverage(convert(model)).fraction > 0.99, str(coverage(model))
        for trains in (False, True):
            outcome(model, trains)
    fused = {it.get("activation", "swiglu") for it in deployed_calls if it["op"] != "gemm"}
    assert fused == {FUSED.get(name, "swiglu")} - {None} or name in ("GPT2LMHeadModel", "rows")


@pytest.mark.parametrize("sizes", [{"hidden": 21, "inner": 5}, {"biased": True, "transposed": True}], ids=str)
def test_the_default_manifest_serves_an_expert_layer(sizes, deployed_calls):
    expect_right(inputs(**sizes))
    assert {"m", "m+gather", "k"} == {it["ragged"] for it in deployed_calls}


@pytest.mark.parametrize("with_how", [False, True])
def test_a_pickle_of_an_earlier_release_keeps_its_settings(with_how, traced_calls, monkeypatch):
    def earlier_state(module):
        state = {key: it for key, it in vars(module).items() if not key.startswith("_findings")}
        state.update(_served=module._findings.served, _form=module._findings.form)
        if with_how:
            state.update(_how=Settings(state.pop("_library_name"), state.pop("_batch_invariant")))
            state.update(_biased=state.pop("_form").biased)
        return state

    model = convert(make("GPT2LMHeadModel"), batch_invariant=True)
    monkeypatch.setattr(Extension, "__getstate__", earlier_state)
    outcome(pickle.loads(pickle.dumps(model)), False)
    assert [it._problem.batch_invariant for it in traced_calls] == [True] * 9


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GPT2LMHeadModel", "GptOssForCausalLM"])
def test_a_training_step_compiles_with_dynamic_shapes_and_filtered_guards(name, deployed_calls):
    class Compiled(BaseException):
        pass

    def run(*inputs):
        raise Compiled

    torch._dynamo.reset()
    model, options = convert(make(name)), {"guard_filter_fn": lambda guards: [True] * len(guards)}
    model.compile(backend=lambda *_, **__: run, dynamic=True, options=options)
    with pytest.raises(Compiled):
        outcome(model, True)


def test_experts_run_as_far_as_the_library_allows(with_kernels, traced_calls):
    def ragged(model, trains):
        traced_calls.clear()
        outcome(model, trains)
        return {(it.op, it.entry["ragged"]) for it in traced_calls if "ragged" in it.entry}

    stock = make("MixtralForCausalLM")
    model, covered = with_kernels(copy.deepcopy(stock), *TRAINING)
    assert model.config._experts_implementation == stock.config._experts_implementation and covered.fraction < 0.3
    model, _ = with_kernels(model, *TRAINING, {"ragged": "m"}, {"ragged": "m+gather"})
    assert ragged(model, False) == {("gemm", "m"), ("gemm", "m+gather")} and not ragged(model, True)
    model, _ = with_kernels(model, *TRAINING, {"ragged": "m"}, {**GATE, "ragged": "m+gather"})
    assert ragged(model, False) == {("gemm", "m"), ("gemm_gated", "m+gather")} and not ragged(model, True)
    model.set_experts_implementation("eager")
    assert not ragged(model, False)


def test_a_later_change_to_the_experts_gate_is_followed(traced_calls):
    stock = make("MixtralForCausalLM")
    models = stock, convert(copy.deepcopy(stock))
    for model in models:
        model.model.layers[0].mlp.experts.act_fn = torch.nn.Tanh()
        model.model.layers[1].mlp.experts._apply_gate = lambda both: both[..., ::2].contiguous()
    torch.testing.assert_close(*(outcome(it, False) for it in models), rtol=0.05, atol=0.05)
    assert not activations(traced_calls)


def test_skip_leaves_the_modules_that_it_names(traced_calls):
    model = convert(make("MixtralForCausalLM"), skip=["lm_head", "layers.0.mlp", "self_attn.[qk]_proj"])
    left = {path for path, it in model.named_modules() if type(it) is torch.nn.Linear}
    assert left == {"lm_head", *(f"model.layers.{i}.self_attn.{it}_proj" for i in range(2) for it in "qk")}
    outcome(model, False)
    assert sum(it.op == "gemm_gated" for it in traced_calls) == 1
    reasons = [it.reason for it in coverage(model).rows if it.name == "model.layers.*.mlp.experts"]
    assert "skipped" in reasons[0] and reasons[1] is None
    llama = convert(make("LlamaForCausalLM"), skip=["up_proj"])
    assert type(llama.model.layers[0].mlp) is LlamaMLP and type(llama.model.layers[0].mlp.gate_proj) is Linear


@pytest.mark.parametrize(("skip", "message"), [("lm_head", "must be a list"), (["head"], "no module has that name")])
def test_a_bad_skip_changes_nothing(skip, message):
    model = make("LlamaForCausalLM")
    with pytest.raises(ArgumentError, match=message):
        convert(model, skip=skip)
    assert type(model.lm_head) is torch.nn.Linear


def test_gated_still_makes_gated_mlps_of_a_converted_model(traced_calls):
    model = convert(convert(make("LlamaForCausalLM")), gated=[LlamaMLP])
    assert type(model.model.layers[0].mlp) is GatedMLP
    assert outcome(model, False).isfinite().all() and activations(traced_calls) == {"swiglu"}


def test_from_module_takes_an_mlp_that_convert_has_fused(traced_calls):
    mlp, x = convert(llama_mlp()), torch.randn(4, 64).bfloat16()
    made = GatedMLP.from_module(mlp)
    assert type(made) is GatedMLP and torch.equal(made(x), mlp(x))
    assert [it.op for it in traced_calls] == ["gemm_gated", "gemm"] * 2


def test_a_model_that_shares_the_config_stays_as_it_was(traced_calls):
    other = make("MixtralForCausalLM")
    convert(type(other)(other.config).bfloat16())
    outcome(other, False)
    assert not traced_calls and coverage(other).fraction == 0


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "MixtralForCausalLM", "GPT2LMHeadModel"])
def test_a_later_convert_adds_batch_invariance_and_does_not_remove_it(name, traced_calls):
    model = convert(make(name))
    for options in ({"batch_invariant": True}, {}):
        traced_calls.clear()
        outcome(convert(model, **options), False)
        assert {it._problem.batch_invariant for it in gemms(traced_calls)} == {True}


def llama_mlp(base=LlamaMLP):
    return base(make("LlamaForCausalLM").config).bfloat16()


def test_a_fused_mlp_keeps_its_signature_and_follows_a_new_bias(with_kernels, traced_calls):
    with torch.autograd.set_detect_anomaly(True):
        mlp, x = with_kernels(llama_mlp(), *TRAINING, GATE)[0], torch.randn(4, 64).bfloat16()
    with torch.no_grad():
        assert "gemm_gated" in str(torch.export.export(mlp, (x,), dynamic_shapes={"x": {0: torch.export.Dim.AUTO}}))
        for projection in (mlp.gate_proj, mlp.up_proj):
            projection.bias = torch.nn.Parameter(torch.ones(96).bfloat16())
        traced_calls.clear()
        mlp(x)
    assert [it.op for it in traced_calls] == ["gemm"] * 3


def test_a_class_that_watches_its_subclasses_gets_none(traced_calls):
    class Watching(LlamaMLP):
        def __init_subclass__(cls):
            raise KeyError(cls.__name__)

    mlp = convert(llama_mlp(Watching))
    assert type(mlp) is Watching and type(mlp.up_proj) is Linear


def test_a_gated_mlp_s_activation_can_be_set(traced_calls):
    mlp = convert(llama_mlp(), gated=[LlamaMLP])
    mlp.activation = "geglu"
    mlp(torch.randn(4, 64).bfloat16())
    assert activations(traced_calls) == {"geglu"} and mlp.act_fn.approximate == "tanh"


def test_the_implementation_can_be_asked_for_by_name(traced_calls):
    stock = make("Qwen3MoeForCausalLM")
    ours = copy.deepcopy(stock)
    ours.set_experts_implementation("cubinery")
    torch.testing.assert_close(outcome(ours, False), outcome(stock, False), rtol=0.05, atol=0.05)
    assert [it.op for it in traced_calls] == ["route", "gemm_gated", "gemm", "combine"] * 2


def test_it_is_registered_when_transformers_is_imported_later():
    script = """
import sys, cubinery.torch
assert "transformers" not in sys.modules
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
assert "cubinery" in ALL_EXPERTS_FUNCTIONS
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=Path(cubinery.__file__).parents[1]).returncode == 0


class ExpertsConfig:
    """Answers for any config."""

    _experts_implementation = property(lambda self: self._experts_implementation_internal)
    _experts_implementation_internal = "eager"

    def __getattr__(self, name):
        answers = {"act": "silu", "experts": 4, "size|dim": 32, "eps": 1e-5, "limit|alpha|beta": 1.5}
        for pattern, value in answers.items():
            if re.search(pattern, name) and not name.startswith("__"):
                return value
        raise AttributeError(name)


@pytest.mark.filterwarnings("ignore")
def test_every_experts_class_of_transformers_is_right_or_left_alone(traced_calls):
    x, ids, weights = torch.randn(24, 32).bfloat16(), torch.rand(24, 4).argsort()[:, :2], torch.rand(24, 2).bfloat16()
    ran = {"gemm_gated": set(), "gemm": set(), None: set()}

    def results(module):
        given = [x.clone().requires_grad_(), weights.clone().requires_grad_(), *module.parameters()]
        out = module(given[0], ids, given[1])
        return [out, *torch.autograd.grad((out.float() * torch.linspace(-1, 2, 32)).sum(), given)]

    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        for name in re.findall(r"^@use_experts_implementation.*\n(?:@.*\n)*class (\w+)", path.read_text(), re.M):
            try:
                cls = getattr(importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}"), name)
                stock = cls(ExpertsConfig()).bfloat16()
                for parameter in stock.parameters():
                    torch.nn.init.normal_(parameter, std=0.25)
                expected = results(stock)
            except Exception:
                continue  # It needs other arguments.
            assert _experts.is_experts(stock), name
            traced_calls.clear()
            for found, want in zip(results(convert(copy.deepcopy(stock))), expected, strict=True):
                assert (found.float() - want.float()).norm() <= 0.05 * want.float().norm(), name
            ran[gemms(traced_calls)[0].op if traced_calls else None].add(name)
    assert len(ran["gemm_gated"]) >= 40 and "GptOssExperts" in ran["gemm"] and len(ran[None]) <= 4, ran
