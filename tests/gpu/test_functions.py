"""Epilogue functions, the derivatives that are written with them, and the loss."""

import math
import runpy
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from cubinery import Config  # noqa: E402
from cubinery.torch import linear_cross_entropy  # noqa: E402
from cubinery.torch._loss import gradients  # noqa: E402
from gpu import fusions  # noqa: E402
from gpu.support import DEVICE, assert_exact, capture, int32, ints, offsets, product, ragged_m_product  # noqa: E402
from loss_support import KINDS, assert_as_close_as_torch, draw, results  # noqa: E402

pytestmark = pytest.mark.gpu


def normal(*shape, size=1.0):
    return (torch.randn(shape, device=DEVICE) * size).bfloat16()


def test_a_function_gives_the_same_bits_in_every_tiling_and_what_it_gives_on_tensors(lib):
    x, w, inputs = normal(2, 150, 512), normal(328, 512, size=0.2), {"bias": normal(328), "cap": 5.0}
    tiles = ((128, 128), (24, 64), (64, 96))
    first, *others = (lib["soft_cap"](x, w, **inputs, config=Config(tile=it)) for it in tiles)
    assert all(torch.equal(first, it) for it in others)
    torch.testing.assert_close(first, fusions.soft_cap(product(x, w), **inputs).bfloat16())


def test_a_graph_reads_a_scalar_anew_and_inductor_keeps_the_outputs(lib):
    x, w, bias, cap = normal(70, 64), normal(40, 64), normal(40), torch.ones(1, device=DEVICE)
    graph, y = capture(lambda: lib["soft_cap"](x, w, bias=bias, cap=cap))
    cap.fill_(9)
    graph.replay()
    assert torch.equal(y, lib["soft_cap"](x, w, bias=bias, cap=9.0))

    def model(x, mask):
        return lib["gate_with_sums"](x, w, mask=mask[:, :20])

    mask = normal(70, 24)
    assert all(map(torch.equal, torch.compile(model, fullgraph=True)(x, mask), model(x, mask)))


def test_reductions_repeat_bit_for_bit_and_treat_infinities_as_torch_does(lib):
    x, w, label = normal(300, 256), normal(5000, 256, size=3), torch.randint(5000, (300,), device=DEVICE).int()
    w[:, 0] = w[:, 0].abs() + 1
    x[1, 0], x[2, 0], x[3, 0] = math.inf, -math.inf, math.nan
    first, second = (lib["only_reductions"](x, w, label=label) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
    want = fusions.only_reductions(product(x, w), label=label)
    torch.testing.assert_close(first, [it.float() for it in want], rtol=1e-5, atol=1e-3, equal_nan=True)


def test_a_row_counts_through_leading_dimensions_however_they_are_folded(lib):
    x, w = ints(3, 50, 32), ints(48, 32)
    inputs = {"residual": ints(3, 50, 48, dtype=torch.float32), "gate": ints(3, 50, dtype=torch.float16), "alpha": 5}
    for a in (x, torch.cat((x, x), 1)[:, :50]):
        for got, want in zip(lib["indexed"](a, w, **inputs), fusions.indexed(product(x, w), **inputs), strict=True):
            assert_exact(got, want)


@pytest.mark.parametrize("layout", ["interleaved", "concat"])
def test_an_experts_backward_pass_agrees_with_autograd_in_place(lib, layout):
    sizes, n = [130, 0, 77], 136
    grad, w, tokens = normal(90, 64), normal(3, 64, n, size=0.2).mT, torch.randint(90, (207,), device=DEVICE)
    preact, weights = normal(207, 2 * n, size=2), torch.rand(207, device=DEVICE)
    exact = [it.double().requires_grad_() for it in (preact, weights)]
    gate, up = exact[0].chunk(2, -1) if layout == "concat" else (exact[0][:, ::2], exact[0][:, 1::2])
    hidden = torch.nn.functional.silu(gate.clamp(max=3)) * up.clamp(-3, 3) * exact[1][:, None]
    hidden.backward(ragged_m_product(grad[tokens], w, sizes))

    outputs = {"out": preact, "postact_out": normal(207, n), "colvec_reduce_out": torch.empty_like(weights)}
    groups = {"cu_seqlens_m": offsets(sizes), "a_idx": int32(tokens.tolist())}
    lib.gemm_dgated(grad, w, preact, gate_layout=layout, limit=3.0, colvec_scale=weights, **outputs, **groups)
    for got, want in zip(outputs.values(), (exact[0].grad, hidden.detach(), exact[1].grad), strict=True):
        torch.testing.assert_close(got, want.to(got.dtype), rtol=2**-7, atol=1e-4)


def test_the_example_agrees_with_torch(lib):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/epilogue/run.py"))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("reduction", "softcap"), [("mean", None), ("sum", 30.0), ("none", None), ("none", 5.0)])
def test_the_loss_is_as_close_to_float64_as_torchs(monkeypatch, kind, reduction, softcap):
    monkeypatch.setattr(gradients, "_CHUNK_BYTES", 2 * 9001 * 384)
    assert_as_close_as_torch(*draw(kind, 1000, 9001, 256, device=DEVICE), reduction=reduction, softcap=softcap)


def test_the_loss_in_fp16_and_compiled_is_too():
    assert_as_close_as_torch(*draw("trained", 1000, 9001, 252, torch.float16, DEVICE))
    compiled = torch.compile(linear_cross_entropy, fullgraph=True, backend="aot_eager")
    assert_as_close_as_torch(*draw("random", 1000, 9001, 256, device=DEVICE), compiled)


def test_the_loss_repeats_bit_for_bit_in_a_graph():
    x, w, labels = draw("frequent", 2000, 3000, 128, device=DEVICE)

    def step():
        leaves = [it.detach().requires_grad_() for it in (x, w)]
        value = linear_cross_entropy(*leaves, labels)
        return value.detach(), *torch.autograd.grad(value, leaves)

    graph, captured = capture(step)
    # These logits are out of the first shift's reach, and those that were captured were not.
    w.mul_(100)
    graph.replay()
    assert all(map(torch.equal, captured, step())) and all(it.isfinite().all() for it in captured)


def test_the_loss_holds_a_chunk_of_the_logits_at_most():
    x, w, labels = draw("random", 16384, 128256, 64, device=DEVICE)
    torch.cuda.reset_peak_memory_stats()
    results(linear_cross_entropy, x, w, labels)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 1e9
