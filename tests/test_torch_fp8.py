"""`convert` on FP8 checkpoints, with torch in place of each launch."""

import copy

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file, save_file  # noqa: E402

from checkpoint_support import CHECKPOINTS, SIZES, expect_alike, quantized  # noqa: E402
from cubinery import tracing  # noqa: E402
from cubinery.torch import convert, coverage  # noqa: E402
from cubinery.torch._gates import Gate  # noqa: E402
from cubinery.torch._gradients import Settings  # noqa: E402
from cubinery.torch._moe.layer import layer  # noqa: E402
from cubinery.torch._weights import Weight  # noqa: E402
from model_support import make, outcome  # noqa: E402


def expect_same_state(found, expected):
    assert sorted(found) == sorted(expected)
    assert all(
        torch.equal(it.flatten().view(torch.uint8), expected[key].flatten().view(torch.uint8))
        for key, it in found.items()
    )


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_checkpoint_runs_in_fp8_and_keeps_its_tensors(kind, traced_calls):
    model, plain = CHECKPOINTS[kind]()
    before = copy.deepcopy(model.state_dict())
    assert coverage(convert(model)).fraction > 0.99, str(coverage(model))
    outcome(model, False)
    wide = [it.n for it in traced_calls if it.op.startswith("gemm") and it.entry["dtype"] != "e4m3"]
    assert wide == [model.config.vocab_size]
    if "blocks" in kind:
        ops = [it.op for it in traced_calls]
        assert ops[ops.index("gemm_gated") + 1] == "gemm"
    expect_alike(model, plain)
    expect_same_state(model.state_dict(), before)


@pytest.mark.parametrize("kind", ["blocks, experts", "blocks", "rows"])
def test_a_pickle_and_a_compiled_model_give_the_same(kind, traced_calls, tmp_path):
    model = convert(CHECKPOINTS[kind]()[0])
    torch.save(model, tmp_path / "model.pt")
    want, other = outcome(model, False), torch.load(tmp_path / "model.pt", weights_only=False)
    assert torch.equal(outcome(other, False), want)
    torch._dynamo.reset()
    other.model.layers[0].mlp.compile(fullgraph=True, backend="aot_eager")
    assert torch.equal(outcome(other, False), want)


def test_torch_widens_the_weights_for_a_call_that_the_kernels_do_not_take(traced_calls, monkeypatch):
    model, plain = CHECKPOINTS["blocks"]()
    convert(model)
    monkeypatch.setattr(tracing, "cpu_twin", None)
    torch.testing.assert_close(outcome(model, False), outcome(plain, False), rtol=0.03, atol=0.03)


def test_fp8_experts_can_ask_for_the_implementation_by_name(traced_calls):
    model = CHECKPOINTS["blocks, experts"]()[0]
    model.set_experts_implementation("cubinery")
    with torch.no_grad():
        model.model.layers[0].mlp(torch.randn(1, 4, 256).bfloat16())
    assert [it.op for it in traced_calls] == ["route", "quantize_fp8", "gemm_gated", "gemm", "combine"]


@pytest.mark.parametrize(
    ("inner", "tokens", "ragged"), [(1024, 128, "m"), (1024, 127, "m+gather"), (896, 128, "m+gather")]
)
def test_many_tokens_are_copied_for_wide_experts(deployed_calls, inner, tokens, ragged):
    x, ids = torch.randn(tokens, 256).bfloat16(), torch.rand(tokens, 2).argsort()
    up, down = (block_scaled(2, *shape) for shape in ((2 * inner, 256), (256, inner)))
    with torch.no_grad():
        found, gathered = (
            layer(x, up, down, ids, torch.ones(tokens, 2), Gate("swiglu"), False, Settings("", invariant))
            for invariant in (False, True)
        )
    assert [it["ragged"] for it in deployed_calls if it["op"] == "gemm_gated"] == [ragged, "m+gather"]
    assert found.any() and torch.equal(found, gathered)


@pytest.mark.parametrize("fp8", [False, True])
@torch.no_grad()
def test_many_tokens_also_trace_what_few_need_and_export_for_any_number(traced_calls, fp8):
    weights = [block_scaled(2, *shape) for shape in ((2048, 256), (256, 1024))]
    weights = weights if fp8 else [Weight(it.widened(torch.bfloat16)) for it in weights]

    class Layer(torch.nn.Module):
        def forward(self, x, ids):
            return layer(x, *weights, ids, ids.float(), Gate("swiglu"), False, Settings("", False))

    given, tokens = (torch.randn(512, 256).bfloat16(), torch.rand(512, 2).argsort()), torch.export.Dim("m", max=4096)
    want = Layer()(*given)
    assert {it.entry["ragged"] for it in traced_calls if it.op == "gemm_gated"} == ({"m", "m+gather"} if fp8 else {"m"})
    exported = torch.export.export(Layer(), given, dynamic_shapes=[{0: tokens}] * 2).module()
    torch.testing.assert_close(exported(*(it[:8] for it in given)), want[:8], rtol=0.02, atol=0.02 * float(want.std()))


def block_scaled(experts, n, k):
    return Weight(torch.randn(experts, n, k).to(torch.float8_e4m3fn), None, torch.rand(experts, n // 128, k // 128) / 8)


def test_other_blocks_are_left_with_the_reason(traced_calls):
    model = CHECKPOINTS["blocks, experts"]()[0]
    layer = model.model.layers[0]
    layer.self_attn.q_proj.block_size = layer.mlp.experts.block_size = (64, 64)
    reasons = {it.name.rpartition(".")[2]: it.reason for it in coverage(convert(model)).rows}
    assert "format" in reasons["q_proj"] and "128x128" in reasons["experts"] and reasons["k_proj"] is None


@pytest.fixture(params=["channel", "block"])
def compressed(request, tmp_path):
    """A folder as llm-compressor writes it, and the bf16 model with its numbers."""
    pytest.importorskip("compressed_tensors")
    plain, block, state = make("LlamaForCausalLM", **SIZES), (128, 128) if request.param == "block" else None, {}
    for key, weight in plain.state_dict().items():
        values, scales = quantized(weight, block) if "proj" in key else (weight, None)
        state |= {key: values} if scales is None else {key: values, f"{key}_scale": scales.bfloat16().contiguous()}
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    inputs = {"strategy": "group", "group_size": 128} if block else {"strategy": "token"}
    group = {"targets": ["Linear"], "input_activations": {**fp8, **inputs, "dynamic": True}}
    group["weights"] = {**fp8, "strategy": request.param, "block_structure": block}
    config = copy.deepcopy(plain.config)
    config.quantization_config = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    config.quantization_config |= {
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"0": group},
    }
    config.save_pretrained(tmp_path)
    save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    return tmp_path, plain


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)


def test_compressed_tensors_stay_in_fp8(compressed, traced_calls):
    folder, plain = compressed
    model = convert(convert(load(folder)))
    assert coverage(model).fraction == 1, str(coverage(model))
    expect_alike(model, plain)
    assert any(it.entry.get("dtype") == "e4m3" for it in traced_calls)
    model.save_pretrained(folder / "again")
    expect_same_state(*(load_file(it / "model.safetensors") for it in (folder / "again", folder)))


def test_compressed_tensors_are_all_left_if_one_is(compressed, traced_calls):
    folder, plain = compressed
    model = convert(load(folder), skip=["q_proj"])
    assert [it.name for it in coverage(model).rows if not it.reason] == ["lm_head"]
    found, want = outcome(model, False), outcome(plain, False)
    assert (found - want).norm() < 0.13 * want.norm()
