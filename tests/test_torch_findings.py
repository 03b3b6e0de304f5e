"""Converted modules share their findings, so that a compiled model tests them once. It runs on meta tensors."""

import copy
import gc
import weakref

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402
from transformers.models.llama.modeling_llama import LlamaRMSNorm  # noqa: E402
from transformers.pytorch_utils import Conv1D  # noqa: E402

import cubinery  # noqa: E402
from cubinery.torch import _operands, convert  # noqa: E402


class MLP(nn.Module):
    def __init__(self, function=F.silu):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(64, 64, bias=False) for _ in range(3))
        self.function = function

    def forward(self, x):
        return self.down(self.function(self.gate(x)) * self.up(x))


def converted(*layers, **options):
    return convert(nn.Sequential(*layers).to("meta", torch.bfloat16), **options)


@pytest.fixture
def compiled(monkeypatch):
    """A call of its argument, with the `graphs` that were compiled and the names of their `guards`."""

    def keep(guards):
        call.guards += [it.name for it in guards]
        return [True] * len(guards)

    def backend(graph, inputs, **_):
        call.graphs.append(graph.code)
        return graph

    monkeypatch.setattr(_operands, "on_device", lambda x: True)
    torch._dynamo.reset()
    x = torch.empty(4, 64, dtype=torch.bfloat16, device="meta")
    call = torch.compile(lambda model: model(x), fullgraph=True, backend=backend, options={"guard_filter_fn": keep})
    call.graphs, call.guards = [], []
    with cubinery.compile_only(), torch.no_grad():
        yield call


@pytest.mark.parametrize("gated", [[], [MLP]], ids=["fused", "gated"])
def test_a_compiled_model_tests_its_findings_once(gated, compiled):
    layers = (make() for _ in range(3) for make in (lambda: LlamaRMSNorm(64), MLP, lambda: Conv1D(64, 64)))
    compiled(copy.deepcopy(converted(*layers, gated=gated)))
    assert compiled.graphs[0].count("'swiglu'") == 3
    of_modules = [it for it in compiled.guards if "_modules" in it and "_table" not in it]
    assert sum(it.endswith("_findings_key") for it in set(of_modules)) == 6
    assert not [it for it in of_modules if any(word in it for word in ("formulas", "served", "__mro__"))]
    assert len({it for it in compiled.guards if it.endswith("formulas[0].activation")}) == 1


def test_only_other_findings_compile_again(compiled):
    compiled(converted(MLP()))
    gc.collect()
    other = converted(MLP(F.relu))
    compiled(converted(MLP()))
    assert len(compiled.graphs) == 1
    compiled(other)
    assert ["'swiglu'" in it for it in compiled.graphs] == [True, False] and "'reglu'" in compiled.graphs[1]


def test_a_compiled_norm_runs_the_forward_that_its_class_has_now(compiled, monkeypatch):
    model = converted(LlamaRMSNorm(64), MLP())
    monkeypatch.setattr(LlamaRMSNorm, "forward", lambda self, x: x.tanh())
    compiled(model)
    assert "tanh" in compiled.graphs[0] and "rsqrt" not in compiled.graphs[0]


def test_layers_with_functions_of_their_own_share_a_graph(compiled):
    for _ in range(2):
        compiled(converted(MLP(lambda x: F.silu(x))))
    assert ["'swiglu'" in it for it in compiled.graphs] == [True]


def test_findings_keep_no_model_alive():
    def model():
        mlp = MLP(lambda x: F.silu(x) * mlp.factor)
        mlp.factor = 1
        return converted(mlp)[0]

    with cubinery.compile_only():
        alive = weakref.ref(mlp := model())
    assert "fused=swiglu" in repr(mlp)
    del mlp
    gc.collect()
    assert alive() is None
