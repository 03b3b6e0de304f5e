"""From a script to a manifest, and from a build back to the script."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

pytest.importorskip("torch")

from build_support import ROOT, project_fixture  # noqa: F401
from cubinery_aot import manifest
from cubinery_aot.cli import main

SCRIPT = """
import sys, torch, cubinery
def empty(*shape, dtype=torch.bfloat16): return torch.empty(shape, dtype=dtype, device="meta")
print("the script's own output")
x, w = empty(int(sys.argv[1]), 64), empty(256, 64)
cubinery.gemm(x, w)
cubinery.gemm(x, w, rowvec_bias=empty(256))
cubinery.gemm(x, w, c=empty(len(x), 256))
cubinery.gemm(x, w, rowvec_bias=empty(256, dtype=torch.float32))
cubinery.gemm(x.T, x.T, out=empty(64, 64, dtype=torch.float32), add_to_output=True)
cubinery.gemm(x[:, :1], w[:, :1])
cubinery.gemm_gated(x, w, config=cubinery.Config(tile=(64, 64)))
"""


@pytest.fixture
def traced(project):
    project.manifest.unlink()
    Path("model.py").write_text(SCRIPT)
    project.run("trace", "model.py", "-o", "kernels.yaml", "--", "40")
    return project


def test_calls_that_one_variant_can_serve_share_an_entry(traced):
    assert traced.manifest.read_text().partition("kernels:\n")[2].splitlines() == [
        "  gemm_kkn: {op: gemm, dtype: bf16, epilogue: c+rowvec_bias}",
        "  gemm_kkn_2: {op: gemm, dtype: bf16, epilogue: rowvec_bias, rowvec_bias_dtype: fp32}",
        "  gemm_mnn: {op: gemm, dtype: bf16, out_dtype: fp32, layout: mnn, epilogue: add_to_output}",
        "  gemm_gated_swiglu_kkn: {op: gemm_gated, dtype: bf16, tile: 64x64}",
    ]
    traced.run("trace", "model.py", "-o", "kernels.yaml", "--", "48")
    problems = json.loads(Path("tuning/shapes.json").read_text())["problems"]
    assert len(problems) == 14 and {40, 48, 64} == {it["m"] for it in problems}


def test_check_passes_on_the_traced_build_and_names_what_another_lacks(traced):
    traced.run("build")
    assert (
        "serves all 7 distinct calls on sm_90a" in traced.run("trace", "model.py", "--check", "artifacts", "40").stdout
    )
    assert list(
        traced.data("trace", "model.py", "40", "--check", "artifacts", "--arch", "sm_100a", status=1)["missing"]
    )
    traced.edit("c+rowvec_bias", "rowvec_bias")
    traced.run("build")
    failed = traced.run("trace", "model.py", "--check", "artifacts", "40", status=1)
    assert "does not serve 1 call on sm_90a. Add:\n  {op: gemm, dtype: bf16, epilogue: c}" in failed.stderr


def test_nothing_is_lost_to_a_failed_script_or_over_an_edited_manifest(traced):
    before = traced.manifest.read_text()
    assert "ValueError" in traced.run("trace", "model.py", "-o", "kernels.yaml", "many", status=1).stderr
    Path("idle.py").write_text("")
    assert "made no call" in traced.run("trace", "idle.py", "-o", "kernels.yaml", status=1).stderr
    assert traced.manifest.read_text() == before
    traced.manifest.write_text("# mine\n" + before)
    assert (
        "is not as `cubinery trace` left it"
        in traced.run("trace", "model.py", "-o", "kernels.yaml", "4", status=1).stderr
    )
    assert traced.run("trace", "model.py", "4").stdout.startswith("package:")


def test_the_llama_example_traces_with_no_gpu(project):
    pytest.importorskip("transformers")
    project.run("trace", ROOT / "examples/llama/llama.py", "-o", "llama.yaml", "--", "--meta", "--layers", "1")
    found = {(variant.op, variant.layout, variant.epilogue) for variant in manifest.read("llama.yaml").variants}
    assert found == {
        *(("gemm", layout, ()) for layout in ("kkn", "knn", "mnn")),
        ("gemm_gated", "kkn", ("preact",)),
        ("gemm_dgated", "knn", ()),
    }


GENERATE = """
import torch, transformers, cubinery.torch
sizes = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2)
config = transformers.MixtralConfig(**sizes, vocab_size=64, eos_token_id=None)
model = transformers.MixtralForCausalLM(config).bfloat16()
tokens, mask = torch.randint(64, (2, 5)), torch.tensor([[0, 0, 1, 1, 1], [1] * 5])
assert cubinery.torch.convert(model).generate(tokens, attention_mask=mask, max_new_tokens=2).shape == (2, 7)
model.config.save_pretrained("mixtral")
"""


def entries(project):
    return {line.partition(": ")[2] for line in project.manifest.read_text().partition("kernels:\n")[2].splitlines()}


def test_a_script_can_generate_on_cpu_tensors_and_its_config_alone_gives_those_entries_too(project):
    pytest.importorskip("transformers")
    project.manifest.unlink()
    Path("model.py").write_text(GENERATE)
    project.run("trace", "model.py", "-o", "kernels.yaml")
    expected = {
        "{op: gemm, dtype: bf16}",
        "{op: gemm, dtype: bf16, ragged: m}",
        "{op: gemm_gated, dtype: bf16, gate_layout: concat, ragged: m+gather}",
        '{entry: "cubinery:route", configs: [{}]}',
        '{entry: "cubinery:combine", configs: [{"dtype": "bf16", "weights_dtype": "fp32"}]}',
    }
    assert entries(project) == expected
    assert "mlp.gate is left to torch" in project.run("trace", "--model", "mixtral", "-o", "kernels.yaml").stderr
    assert all("combine" in it for it in expected - entries(project)) and '"fp32"' in project.manifest.read_text()


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize(
    "name", ["Qwen3MoeForCausalLM", "GptOssForCausalLM", "GPT2LMHeadModel", "Phi3ForCausalLM", "BertForMaskedLM"]
)
def test_a_manifest_from_a_config_serves_the_model(name, train, project):
    pytest.importorskip("transformers")
    import model_support

    model_support.make(name).save_pretrained("model")
    Path("model/model.safetensors").unlink()
    Path("model.py").write_text(
        f"import cubinery.torch, model_support as m\nmodel = cubinery.torch.convert(m.make({name!r}))\n"
        f"for trains in (False, {train}): m.outcome(model.train(trains), trains)"
    )
    from_config = project.data("trace", "--model", "model", *["--train"] * train)["entries"]
    from_script = project.data("trace", "model.py")["entries"]
    # The script has too few tokens for the experts' first GEMM that does not gather, and one type of routing weights.
    assert [it for it in from_script if it not in from_config] == []
    assert all(it.get("ragged") == "m" or "combine" in it["entry"] for it in from_config if it not in from_script)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "either a SCRIPT or --model"),
        (("kernels.yaml", "--train"), "--train is for --model"),
        (("--model", "."), "cannot read the config"),
    ],
)
def test_a_model_that_cannot_be_traced_is_explained(arguments, message, project):
    pytest.importorskip("transformers")
    result = CliRunner().invoke(main, ["trace", *arguments])
    assert result.exit_code and message in result.stderr


@pytest.mark.parametrize("block", [[128, 128], None])
def test_a_manifest_from_an_fp8_config(block, project):
    transformers = pytest.importorskip("transformers")
    config, fp8 = transformers.MixtralConfig(num_hidden_layers=1), {"num_bits": 8, "type": "float"}
    by_rows = {"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": fp8, "input_activations": fp8}}}
    config.quantization_config = {"quant_method": "fp8", "weight_block_size": block} if block else by_rows
    config.save_pretrained("model")
    found = project.data("trace", "--model", "model")["entries"]
    in_fp8 = {(it.get("ragged"), it.get("b_scale")) for it in found if it.get("dtype") == "e4m3"}
    assert in_fp8 == ({(it, "128x128") for it in (None, "m", "m+gather")} if block else {(None, None)})
    assert any("quantize_fp8" in it.get("entry", "") for it in found)


def test_check_does_not_ask_for_a_kernel_that_a_layer_can_do_without(project):
    script = "import torch, cubinery.torch\nlinears = [torch.nn.Linear(8, 8, False).bfloat16() for _ in range(3)]\n"
    Path("mlp.py").write_text(
        script + "cubinery.torch.GatedMLP(*linears)(torch.ones(8, 8).bfloat16()).sum().backward()"
    )
    assert "gemm_dgated" in project.run("trace", "mlp.py").stdout
    checked = project.run("trace", "mlp.py", "--check", ROOT / "tests/fixtures/format-1/artifacts", status=1)
    assert "gemm_gated" in checked.stderr and "gemm_dgated" not in checked.stderr


def test_check_of_a_config_does_not_either(project):
    pytest.importorskip("transformers").LlamaConfig(num_hidden_layers=1).save_pretrained("model")
    folder = ROOT / "tests/fixtures/format-1/artifacts"
    checked = project.run("trace", "--model", "model", "--train", "--check", folder, status=1)
    assert "gemm_gated" in checked.stderr and "gemm_dgated" not in checked.stderr
