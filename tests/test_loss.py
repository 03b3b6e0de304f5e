"""`linear_cross_entropy`, with torch computing each of its kernels' calls."""

import pytest

torch = pytest.importorskip("torch")

from cubinery import ArgumentError  # noqa: E402
from cubinery.torch import linear_cross_entropy  # noqa: E402
from cubinery.torch._loss import gradients  # noqa: E402
from loss_support import KINDS, assert_as_close_as_torch, draw, results, stock  # noqa: E402

pytestmark = pytest.mark.usefixtures("traced_calls")


@pytest.fixture(autouse=True)
def _three_chunks(monkeypatch):
    monkeypatch.setattr(gradients, "_CHUNK_BYTES", 2 * 1001 * 50)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("reduction", "softcap"), [("mean", None), ("sum", 60.0), ("mean", 200.0), ("none", None), ("none", 30)]
)
def test_values_and_gradients_are_as_close_to_float64_as_torchs(kind, reduction, softcap):
    assert_as_close_as_torch(*draw(kind, 130, 1001, 36), reduction=reduction, softcap=softcap)


def test_fp16_and_a_compiled_graph_are_too():
    assert_as_close_as_torch(*draw("trained", 130, 1001, 32, torch.float16))
    compiled = torch.compile(linear_cross_entropy, fullgraph=True, backend="aot_eager")
    assert_as_close_as_torch(*draw("random", 130, 1001, 32), compiled)


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_a_dynamic_graph_with_two_losses_is_too(softcap):
    def twice(*arguments, **keywords):
        return (linear_cross_entropy(*arguments, **keywords) + linear_cross_entropy(*arguments, **keywords)) / 2

    compiled = torch.compile(twice, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_as_close_as_torch(*draw("random", 130, 1001, 32), compiled, softcap=softcap)


def test_no_logit_is_stored_without_gradients_and_a_sum_takes_three_gemms(traced_calls):
    x, w, labels = draw("random", 40, 1001, 32)
    loss = linear_cross_entropy(x.view(4, 10, 32), w, labels.view(4, 10).int(), reduction="none")
    torch.testing.assert_close(loss, stock(x.float(), w.float(), labels, reduction="none").view(4, 10))
    assert [it.entry["function"] for it in traced_calls] == ['"cubinery_aot.epilogue.loss:statistics"']
    traced_calls.clear()
    results(linear_cross_entropy, x, w, labels)
    assert [it.entry.get("layout") for it in traced_calls if it.op == "gemm" and "ragged" not in it.entry] == [
        None,
        "knn",
        "mnn",
    ]


def test_a_second_backward_pass_and_a_frozen_weight_get_the_same_gradient():
    x, w, labels = draw("random", 130, 1001, 32)
    loss = linear_cross_entropy(x.requires_grad_(), w.requires_grad_(), labels)
    first, second = (torch.autograd.grad(loss, (x, w), retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0.02, atol=1e-4)
    assert torch.equal(torch.autograd.grad(linear_cross_entropy(x, w.detach(), labels), x)[0], first[0])


@pytest.mark.parametrize("tokens", [0, 3])
def test_with_nothing_to_count_the_mean_is_nan_and_the_gradients_zero_as_in_torch(tokens):
    x, w, labels = draw("random", 3, 50, 16)
    for reduction in ("mean", "sum", "none"):
        given = x[:tokens], w, labels[:tokens].fill_(7)
        got, want = (results(it, *given, ignore_index=7, reduction=reduction) for it in (linear_cross_entropy, stock))
        torch.testing.assert_close(got, want, equal_nan=True)


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({"weight": torch.zeros(50, 8)}, r"weight \(50, 8\)"),
        ({"weight": torch.zeros(50, 16)}, "weight torch.float32"),
        ({"labels": torch.zeros(4).long()}, r"labels has the shape \(4,\)"),
        ({"labels": torch.zeros(3)}, "labels is torch.float32"),
        ({"labels": [1, 2, 3]}, "labels is of type list"),
        ({"reduction": "average"}, "reduction is 'average'"),
        ({"softcap": 0}, "softcap is 0"),
        ({"ignore_index": None}, "ignore_index is None"),
    ],
)
def test_a_wrong_argument_is_named(change, told):
    with pytest.raises(ArgumentError, match=told):
        linear_cross_entropy(**dict(zip(("x", "weight", "labels"), draw("random", 3, 50, 16), strict=True)) | change)


@pytest.mark.parametrize("label", [50, -1, 2**32 + 1])
@pytest.mark.parametrize(("reduction", "trains"), [("mean", False), ("mean", True), ("none", True)])
def test_a_label_out_of_range_is_refused(label, reduction, trains):
    x, w, labels = draw("random", 3, 50, 16)
    with torch.set_grad_enabled(trains), pytest.raises(IndexError, match="out of range"):
        linear_cross_entropy(x.requires_grad_(), w, labels.fill_(label), reduction=reduction)
