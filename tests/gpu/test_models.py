"""Expert layers and whole models."""

import pytest

pytest.importorskip("torch")

import torch

from cubinery.torch import coverage, moe
from moe_support import expect_right, inputs, outcome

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
