"""Expert layers and whole models."""

import copy

import pytest

pytest.importorskip("torch")

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from cubinery.torch import convert, coverage, moe
from moe_support import expect_right, inputs, outcome
from patch_support import Stem, expect_alike

from .support import DEVICE, capture

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("tokens", [0, 1, 37, 900])
@pytest.mark.parametrize("form", [{}, {"biased": True}, {"transposed": True, "biased": True}], ids=str)
def test_an_expert_layer_is_right_and_repeats(form, tokens):
    given = inputs((tokens,), hidden=264, inner=136, device=DEVICE, **form)
    expect_right(given)
    torch.testing.assert_close(outcome(moe, given), outcome(moe, given), rtol=0, atol=0)


def test_an_expert_layer_compiles():
    torch._dynamo.reset()
    expect_right(inputs(biased=True, device=DEVICE), torch.compile(moe, fullgraph=True))


@torch.no_grad()
def test_a_captured_expert_layer_follows_its_routing():
    given, other = inputs(device=DEVICE), inputs(device=DEVICE)
    graph, out = capture(lambda: moe(**given))
    for name, value in other.items():
        given[name].copy_(value)
    graph.replay()
    assert torch.equal(out, moe(**other))


@pytest.mark.parametrize("number", range(12))
def test_a_converted_model_is_as_close_to_fp32_as_before(number):
    pytest.importorskip("transformers")
    from model_support import ARCHITECTURES, converted_and_as_close_to_fp32, make

    model = converted_and_as_close_to_fp32(make(list(ARCHITECTURES)[number]).to(DEVICE))
    assert coverage(model).fraction > 0.99, str(coverage(model))


@pytest.mark.parametrize("number", range(4))
def test_an_fp8_checkpoint_is_as_close_as_its_activations_allow(number):
    pytest.importorskip("transformers")
    import checkpoint_support

    model, plain = (it.to(DEVICE) for it in list(checkpoint_support.CHECKPOINTS.values())[number]())
    assert coverage(convert(model)).fraction > 0.99, str(coverage(model))
    checkpoint_support.expect_alike(model, plain)


@pytest.mark.parametrize("side", [14, 16])
def test_a_patch_embedding_is_right(side, monkeypatch):
    monkeypatch.setattr("cubinery.torch._patches.LEAST_TO_TRAIN", 0)
    stock = Stem(3, 264, side, side).to(DEVICE)
    ours = convert(copy.deepcopy(stock)).conv
    assert type(ours) is not type(stock.conv)
    expect_alike(ours, stock.conv)


def test_a_residual_can_be_added_in_place_after_a_fused_norm():
    pytest.importorskip("transformers")
    from model_support import make

    norm = convert(make("LlamaForCausalLM").to(DEVICE)).model.norm
    x, gradients = torch.randn(4, 64, dtype=torch.bfloat16, device=DEVICE, requires_grad=True), []
    for forward in (type(norm).forward, norm._own_class.forward):
        hidden = x * 2
        hidden += forward(norm, hidden)
        gradients += torch.autograd.grad(hidden.sum(), x)
    torch.testing.assert_close(*gradients, rtol=2**-6, atol=2**-6)


@pytest.mark.filterwarnings("ignore")
def test_a_layer_that_has_run_still_sees_what_torch_must_compute():
    plain = torch.nn.Linear(64, 64, dtype=torch.bfloat16, device=DEVICE)
    ours, x = convert(plain), torch.randn(4, 8, 64, dtype=torch.bfloat16, device=DEVICE)
    uses = [
        torch.autocast("cuda", torch.float16)(lambda layer: layer(x)),
        lambda layer: torch.vmap(layer)(x[None]),
        lambda layer: torch.func.jvp(layer, (x,), (x,))[1],
        lambda layer: torch.jit.trace(layer, x, check_trace=False)(x + 1),
        lambda layer: layer(x.mT.contiguous().mT),
        lambda layer: make_fx(layer)(x)(x + 1),
    ]
    with torch.no_grad():
        for use in uses:
            ours(x)
            torch.testing.assert_close(use(ours), use(plain), rtol=0.02, atol=0.02)
    assert ours(x).requires_grad and not ours.requires_grad_(False)(x).requires_grad
