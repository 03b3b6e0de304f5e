"""`cubinery.torch.moe`, with torch in place of each launch."""

import pytest

torch = pytest.importorskip("torch")

from cubinery import ArgumentError, _small  # noqa: E402
from cubinery.torch import moe  # noqa: E402
from cubinery.torch._moe import layer  # noqa: E402
from moe_support import expect_right, incoming, inputs, outcome  # noqa: E402


@pytest.fixture(autouse=True)
def _unwritten_memory_is_nan(traced_calls):
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "sizes", [{}, {"biased": True}, {"transposed": True, "biased": True}, {"hidden": 21, "inner": 5}]
)
@pytest.mark.parametrize(("activation", "layout"), [("swiglu", "concat"), ("geglu", "interleaved"), ("glu", "concat")])
def test_the_result_and_every_gradient(sizes, activation, layout):
    expect_right(inputs(**sizes), activation=activation, gate_layout=layout)


@pytest.mark.parametrize("lacking", [(), ("gemm_dgated",), ("m+gather",), ("gemm_gated", "route", "combine")])
@pytest.mark.parametrize("tokens", [37, 200])
def test_a_clamped_gate_is_right_with_whichever_kernels_the_library_has(lacking, tokens, traced_calls, monkeypatch):
    monkeypatch.setattr(layer, "has_kernel", lambda *query: not any(it in str(query) for it in lacking))
    monkeypatch.setattr(_small, "has", lambda library, name, params: name not in lacking)
    given = inputs((tokens,), biased=True, transposed=True)
    with torch.no_grad():
        # No value before the gate then rounds, as one that crossed the limit so would change the gradients.
        for name in ("x", "w_gate_up", "gate_up_bias"):
            given[name].mul_(4).round_().div_(4)
    expect_right(given, activation="swiglu_oai", gate_layout="interleaved", limit=1.03125)
    used = {it.op for it in traced_calls} | {it.entry.get("ragged") for it in traced_calls}
    assert used.isdisjoint(lacking) and ("gemm_dgated" in used) == (lacking in ((), ("m+gather",)))


def test_only_the_routing_weights_may_need_a_gradient():
    given = inputs()
    expected = outcome(moe, given)["expert_weights"]
    out = moe(**{name: it if name == "expert_weights" else it.detach() for name, it in given.items()})
    assert torch.equal(*torch.autograd.grad(out, given["expert_weights"], incoming(out)), expected)


@pytest.mark.parametrize("lead", [(), (1,), (0,), (2, 3, 4)])
@pytest.mark.parametrize("choices", [1, 4])
def test_any_leading_dimensions(lead, choices):
    expect_right(inputs(lead, choices=choices))


@pytest.mark.parametrize(("tokens", "form"), [(37, "m+gather"), (200, "m")])
def test_inference_takes_four_kernels_and_copies_many_tokens(tokens, form, traced_calls):
    with torch.no_grad():
        moe(**inputs((tokens,)))
    calls = [(it.op, it.entry.get("ragged")) for it in traced_calls]
    assert calls == [("route", None), ("gemm_gated", form), ("gemm", "m"), ("combine", None)]


def test_one_compiled_graph_trains_on_any_number_of_tokens():
    torch._dynamo.reset()
    compiled = torch.compile(moe, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (37, 50):
        with torch.compiler.set_stance("default" if tokens == 37 else "fail_on_recompile"):
            expect_right(inputs((tokens,), biased=True), compiled)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("w_down", lambda it: it[0], "w_down is .*three dimensions"),
        ("w_gate_up", lambda it: it.mT, r"w_gate_up has the shape .* must be \(5, 32, 24\)"),
        ("expert_ids", lambda it: it.float(), "integer type"),
        ("expert_ids", lambda it: it.tolist(), "must be a tensor"),
        ("expert_weights", lambda it: it[:, :2], r"expert_weights has the shape .* must be \(37, 3\)"),
        ("expert_weights", lambda it: it.to("meta"), "use one device"),
        ("activation", lambda it: "relu", "activation is 'relu'"),
        ("gate_layout", lambda it: "split", "gate_layout is 'split'"),
        ("x", lambda it: it.float(), "x is torch.float32, w_gate_up is torch.bfloat16"),
        ("limit", lambda it: -1.0, "limit is -1.0"),
        ("expert_weights", lambda it: it.int(), "floating-point type"),
    ],
)
def test_a_bad_argument_is_named(name, value, message):
    given = inputs()
    with pytest.raises(ArgumentError, match=message):
        moe(**{**given, name: value(given.get(name))})
