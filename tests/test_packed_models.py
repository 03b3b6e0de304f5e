"""`from_pretrained` on small checkpoints, against the dense model with the same numbers."""

import copy
import json

import pytest

from cubinery import ArgumentError, compile_only

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file, save_file  # noqa: E402

from cubinery.torch import PackedWeight, coverage, from_pretrained, moe  # noqa: E402
from cubinery_aot.trace.models import run_layers  # noqa: E402
from four_bit_support import CHECKPOINTS, assert_as_close_to_fp32, checkpoints, int4  # noqa: E402
from model_support import make  # noqa: E402
from moe_support import formula, inputs  # noqa: E402


@pytest.mark.parametrize(("name", "method"), CHECKPOINTS)
def test_a_checkpoint_runs_through_the_calls_and_is_never_dense(name, method, tmp_path, traced_calls, monkeypatch):
    packed, dense = checkpoints(make(name, moe_intermediate_size=64, num_hidden_layers=1), method, tmp_path)
    widened, dequantize, seen = [], PackedWeight.dequantize, []
    with monkeypatch.context() as patch:
        patch.setattr(PackedWeight, "dequantize", lambda it, *rest: widened.append(it) or dequantize(it, *rest))
        hook = torch.nn.modules.module.register_module_parameter_registration_hook(lambda *it: seen.append(it[2]))
        model = from_pretrained(packed, device="cpu")
        hook.remove()
    assert not widened
    # Only the embeddings and the head are dense; gpt-oss also leaves its attention so.
    large = {it.shape for it in seen if not it.is_meta and it.untyped_storage().nbytes() > 2 * 4 * 192}
    assert large <= {(128, 64), *([(64, 64), (32, 64)] if method == "mxfp4" else ())}

    assert_as_close_to_fp32(model, dense)
    formats = {it.entry.get("b_dtype") for it in traced_calls}
    assert {"modelopt": "nvfp4", "mxfp4": "mxfp4"}.get(method, "int4") in formats
    fuses = any(it.op == "gemm_gated" for it in traced_calls)
    assert fuses == (method != "ordered" and (method, name) != ("modelopt", "MixtralForCausalLM"))
    assert coverage(model).fraction > 0.98
    assert model.generate(torch.tensor([[5, 6]]), max_new_tokens=2, min_new_tokens=2).shape == (1, 4)


def test_torch_runs_a_copy_of_the_model_on_the_cpu_and_gives_gradients(tmp_path):
    packed, dense = checkpoints(make("MixtralForCausalLM", num_hidden_layers=1), "awq", tmp_path)
    model = copy.deepcopy(from_pretrained(packed, device="cpu"))
    assert_as_close_to_fp32(model, dense)
    x = torch.randn(1, 3, 64).bfloat16().requires_grad_()
    got, want = (
        torch.autograd.grad(it(inputs_embeds=x).logits.float().square().sum(), x)[0]
        for it in (model, type(model).from_pretrained(dense))
    )
    assert (got - want).norm() < 0.03 * want.norm()


@pytest.mark.parametrize(
    ("settings", "drop", "message"),
    [
        ({"bits": 8}, "", "weights of 8 bits"),
        ({"quant_method": "bitsandbytes"}, "", "quant_method 'bitsandbytes'"),
        ({"quant_method": "awq", "version": "gemv"}, "", "AWQ's version 'gemv'"),
        ({"quant_method": "awq"}, "", r"down_proj.weight: scales is .* here \(any, 512\)"),
        ({"quant_method": "mxfp4"}, "", r"no .safetensors file with a tensor named \*_blocks"),
        ({}, "model.norm.weight", "lacks model.norm.weight"),
        ({}, "model.layers.0.mlp.up_proj.qzeros", "up_proj.weight: qzeros is of type NoneType"),
    ],
)
def test_a_checkpoint_that_would_be_misread_is_refused(settings, drop, message, tmp_path):
    packed, dense = checkpoints(make("LlamaForCausalLM", num_hidden_layers=1), "gptq", tmp_path)
    config, tensors = json.loads((packed / "config.json").read_text()), load_file(packed / "model.safetensors")
    config["quantization_config"].update(settings)
    (packed / "config.json").write_text(json.dumps(config))
    save_file({key: it.clone() for key, it in tensors.items() if key != drop}, packed / "model.safetensors")
    with pytest.raises(ArgumentError, match=message):
        from_pretrained(packed, device="cpu")
    with pytest.raises(ArgumentError, match="has no quantization_config"):
        from_pretrained(dense, device="cpu")


@pytest.mark.parametrize(
    ("name", "method", "needed"),
    [
        ("LlamaForCausalLM", "awq", {("gemm", "int4", None), ("gemm_gated", "int4", None)}),
        ("GptOssForCausalLM", "mxfp4", {("gemm", "mxfp4", "m"), ("gemm_gated", "mxfp4", "m+gather")}),
    ],
)
def test_trace_finds_a_checkpoints_kernels_from_its_config(name, method, needed, tmp_path):
    packed, _ = checkpoints(make(name, num_hidden_layers=1), method, tmp_path)
    with compile_only() as calls:
        run_layers(str(packed), train=True)
    entries = [it.entry for it in calls if "b_dtype" in it.entry]
    assert {(it["op"], it["b_dtype"], it.get("ragged")) for it in entries} == needed
    assert "pack_codes" in {it.op for it in calls}


@pytest.mark.parametrize(
    ("place", "settings", "format"),
    [
        ("config.json", {"quant_method": "gptq", "bits": 4}, "int4"),
        ("config.json", {"quant_algo": "NVFP4", "ignore": ["re:vision_tower.*"]}, "nvfp4"),
        ("text_config", {"quant_method": "AWQ", "modules_to_not_convert": ["vision_tower"]}, "int4"),
        ("quantize_config.json", {"bits": 4}, "int4"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["vision*"]}}, "nvfp4"),
    ],
)
def test_trace_finds_the_settings_where_the_loader_does_and_leaves_a_vision_tower(place, settings, format, tmp_path):
    layers = {"num_hidden_layers": 1}
    config = transformers.Gemma3Config(text_config=layers, vision_config=layers)
    if place in ("config.json", "text_config"):
        getattr(config, place, config).quantization_config = settings
    else:
        (tmp_path / place).write_text(json.dumps(settings))
    config.save_pretrained(tmp_path)
    with compile_only() as calls:
        run_layers(str(tmp_path), train=False)
    # Only the tower has biases.
    gemms = {(it.entry.get("b_dtype"), it.entry.get("epilogue")) for it in calls if it.op == "gemm"}
    assert gemms == {(format, None), (None, "rowvec_bias")}


def test_trace_packs_a_conv1d(tmp_path):
    transformers.GPT2Config(n_layer=1, quantization_config={"quant_method": "gptq"}).save_pretrained(tmp_path)
    with compile_only() as calls:
        run_layers(str(tmp_path), train=False)
    assert {it.entry.get("b_dtype") for it in calls if it.op.startswith("gemm")} == {"int4"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("name", "method"), [("LlamaForCausalLM", "awq"), ("Qwen3MoeForCausalLM", "ordered")])
def test_the_default_manifest_serves_a_checkpoint(name, method, dtype, tmp_path, deployed_calls):
    packed, dense = checkpoints(make(name, moe_intermediate_size=64, num_hidden_layers=1), method, tmp_path)
    assert_as_close_to_fp32(from_pretrained(packed, device="cpu", dtype=dtype), dense)
    assert sum(it.get("b_dtype") == "int4" for it in deployed_calls) >= 6


def test_the_checkpoint_cannot_be_lost_or_made_dense(tmp_path):
    packed, _ = checkpoints(make("LlamaForCausalLM", num_hidden_layers=1), "awq", tmp_path)
    with pytest.raises(ArgumentError, match="no device_map; pass device="):
        from_pretrained(packed, device_map="auto")
    before = {it: it.read_bytes() for it in packed.iterdir()}
    with pytest.raises(ArgumentError, match="cannot be saved"):
        from_pretrained(packed, device="cpu").save_pretrained(packed)
    assert before == {it: it.read_bytes() for it in packed.iterdir()}


@pytest.mark.parametrize("activation", ["swiglu", "geglu"])
@pytest.mark.parametrize("tokens", [3, 200])
def test_the_default_manifest_serves_moe_with_packed_weights(tokens, activation, deployed_calls):
    given = inputs((tokens,), hidden=64, inner=32)
    packed = {it: PackedWeight.from_codes(*int4(*given[it].shape, group=32)) for it in ("w_gate_up", "w_down")}
    exact = {name: it.double() if it.is_floating_point() else it for name, it in given.items()}
    exact |= {name: it.dequantize(torch.float64) for name, it in packed.items()}
    with torch.no_grad():
        got, want = moe(**given | packed, activation=activation), formula(**exact, activation=activation)
    assert (got - want).norm() < 0.01 * want.norm()
    assert [it["op"] for it in deployed_calls] == ["gemm_gated" if activation == "swiglu" else "gemm", "gemm"]
