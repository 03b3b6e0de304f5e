"""`convert` on RMSNorms. CPU tensors count as on the device, as under `cubinery trace`."""

import copy
import importlib
import pickle
import re
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from torch import nn  # noqa: E402
from transformers.models.llama.modeling_llama import LlamaRMSNorm  # noqa: E402

from cubinery.torch import convert  # noqa: E402
from cubinery.torch._convert import _as_norm  # noqa: E402
from cubinery.torch._norms import FusedNorm  # noqa: E402
from model_support import make, outcome  # noqa: E402


@pytest.fixture
def fused(monkeypatch, traced_calls):
    """The epsilon of each call of torch's kernel."""
    calls, rms_norm = [], torch.rms_norm
    monkeypatch.setattr(torch, "rms_norm", lambda *given: calls.append(given[-1]) or rms_norm(*given))
    return calls


def taken_over(norm):
    nn.init.normal_(norm.weight)
    for change in _as_norm(norm.bfloat16()):
        change()
    return norm


@pytest.mark.parametrize(
    ("name", "count"), [("LlamaForCausalLM", 5), ("Qwen3ForCausalLM", 9), ("Gemma3ForCausalLM", 0)]
)
def test_a_model_and_its_copies_run_their_norms_fused(fused, name, count):
    model = convert(make(name, rms_norm_eps=3e-4))
    for it in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), convert(model)):
        fused.clear()
        outcome(it, True)
        assert fused == pytest.approx([3e-4] * count)


def test_skipped_norms_keep_their_class(fused):
    model = convert(make("LlamaForCausalLM"), skip=["*norm"])
    outcome(model, False)
    assert not fused and type(model.model.norm) is LlamaRMSNorm


@pytest.mark.filterwarnings("ignore")
def test_lazy_scripted_and_parametrized_modules_do_no_harm(fused):
    others = nn.LazyLinear(4), torch.jit.script(nn.LayerNorm(4))
    norm = convert(nn.Sequential(make("LlamaForCausalLM"), *others))[0].model.norm
    nn.utils.parametrize.register_parametrization(norm, "weight", nn.Tanh())
    x = torch.randn(2, 64).bfloat16()
    assert isinstance(norm, FusedNorm) and torch.equal(copy.deepcopy(norm)(x), LlamaRMSNorm.forward(norm, x))


@pytest.mark.filterwarnings("ignore")
def test_a_tracer_sees_the_norms_own_operations(fused):
    traced = torch.jit.trace(taken_over(LlamaRMSNorm(8)), torch.randn(2, 8).bfloat16(), check_trace=False)
    assert "rsqrt" in str(traced.graph) and not fused


def test_a_call_that_would_differ_runs_the_norms_own_forward(fused):
    norm, x = taken_over(LlamaRMSNorm(8)), torch.randn(8, 8).bfloat16()
    for other in (x.float(), x.half(), x.T, x[:, :1].contiguous()):
        torch.testing.assert_close(norm(other), LlamaRMSNorm.forward(norm, other), rtol=0, atol=0, check_stride=True)
    norm.variance_epsilon = 1.0
    assert torch.equal(norm(hidden_states=x), norm(x)) and not fused


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: m.weight * x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-6),
        lambda m, x: m.weight * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-6),
        lambda m, x: m.weight * x.float() * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
        lambda m, x: (1 + m.weight) * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
        lambda m, x: m.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * 1.001,
        lambda m, x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
        lambda m, x: m.weight * x**0.5,
        lambda m, x: m.weight * x * 1e-200,
    ],
    ids=["columns", "eps outside", "fp32 result", "offset", "factor", "no weight", "root", "tiny"],
)
def test_what_is_nearly_an_rms_norm_is_left(body):
    cls = type("Nearly", (LlamaRMSNorm,), {"forward": body})
    assert type(taken_over(cls(8))) is cls


def test_every_norm_of_transformers_is_right_or_left(fused):
    folder, x, count = Path(transformers.__file__).parent, torch.randn(3, 5, 64).bfloat16() / 100, 0
    sources = {
        path: re.findall(r"^class (\w+Norm)\(", path.read_text(), re.M)
        for path in folder.glob("models/*/modeling_*.py")
    }
    for path, name in ((path, name) for path, names in sorted(sources.items()) for name in names):
        try:
            norm = taken_over(
                getattr(importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}"), name)(64)
            )
        except (ImportError, TypeError, AttributeError, ValueError):
            continue
        if isinstance(norm, FusedNorm):
            found, want = norm(x), norm._own_class.forward(norm.double(), x.double())
            torch.testing.assert_close(found.double(), want, rtol=2**-7, atol=0, msg=name)
            count += 1
    assert count == len(fused) > 100
