"""`convert` on patch embeddings. CPU tensors count as on the device, as under `cubinery trace`."""

import copy
import pickle

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from cubinery.torch import convert  # noqa: E402
from patch_support import Stem, expect_alike, image  # noqa: E402


@pytest.fixture(autouse=True)
def any_batch(monkeypatch):
    monkeypatch.setattr("cubinery.torch._patches.LEAST_TO_TRAIN", 0)


def test_a_small_batch_trains_in_torch_unless_its_bits_must_not_depend_on_it(traced_calls, monkeypatch):
    monkeypatch.setattr("cubinery.torch._patches.LEAST_TO_TRAIN", 10**6)
    for invariant, trains, calls in [(False, True, 0), (False, False, 1), (True, True, 1)]:
        conv = convert(Stem(3, 24, 16, 16), batch_invariant=invariant).conv
        traced_calls.clear()
        with torch.set_grad_enabled(trains):
            conv(image(conv))
        assert len(traced_calls) == calls


@pytest.mark.parametrize(("channels", "side", "bias"), [(3, 16, True), (3, 14, False), (1, (8, 10), True)])
def test_it_runs_as_a_gemm_with_the_same_result_and_gradients(traced_calls, channels, side, bias):
    stock = Stem(channels, 24, side, side, bias=bias)
    ours = convert(copy.deepcopy(stock))
    expect_alike(ours.conv, stock.conv)
    assert {it._problem.requests[0].layout for it in traced_calls} == {"kkn", "knn", "mnn"}


def test_its_copies_do_too_and_its_state_is_what_it_was(traced_calls):
    stock = Stem(3, 24, 16, 16)
    ours = convert(copy.deepcopy(stock))
    for it in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), convert(ours)):
        traced_calls.clear()
        it.conv(image(stock.conv))
        assert traced_calls and isinstance(it.conv, nn.Conv2d)
        torch.testing.assert_close(it.state_dict(), stock.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "keys",
    [
        {"stride": 8},
        {"padding": 1},
        {"dilation": 2},
        {"groups": 3},
        {"in_channels": 6},
        {"out_channels": 9},
        {"kernel_size": 4, "stride": 4},
    ],
    ids=str,
)
def test_other_convolutions_are_left(traced_calls, keys):
    model = Stem(**{"in_channels": 3, "out_channels": 24, "kernel_size": 16, "stride": 16, **keys})
    assert type(convert(model).conv) is nn.Conv2d


def test_it_is_left_if_skipped_or_if_only_linears_are_taken_over(traced_calls):
    for skip in ("conv", "mlp"):
        assert type(convert(Stem(3, 24, 16, 16), skip=[skip]).conv) is nn.Conv2d


def test_a_call_that_would_differ_is_torchs(traced_calls):
    conv = convert(Stem(3, 24, 16, 16)).conv
    x = image(conv).detach()

    def expect_torchs(given):
        torch.testing.assert_close(conv(given), nn.Conv2d.forward(conv, given), rtol=0, atol=0, check_stride=True)

    for other in (x[0], x[:0], x[..., 1:].contiguous(), x.contiguous(memory_format=torch.channels_last)):
        expect_torchs(other)
    with pytest.raises(RuntimeError, match="channels"):
        conv(x[:, :2].contiguous())
    conv.stride = (8, 8)
    expect_torchs(x)
    conv.float().stride = (16, 16)
    expect_torchs(x.float())
    assert not traced_calls


def test_a_single_channel_that_is_last_keeps_its_strides(traced_calls):
    conv, x = convert(Stem(1, 8, 16, 16)).conv, torch.randn(2, 32, 48, 1).bfloat16().permute(0, 3, 1, 2)
    assert conv(x).stride() == nn.Conv2d.forward(conv, x).stride()


def test_what_was_put_into_the_module_later_runs_once(traced_calls):
    conv, runs = convert(Stem(3, 24, 16, 16)).conv, []
    conv._conv_forward = lambda *given: "replaced"
    assert conv(image(conv)) == "replaced"
    del conv._conv_forward
    x, tanh = image(conv), nn.Tanh()
    nn.utils.parametrize.register_parametrization(conv, "weight", tanh)
    tanh.register_forward_hook(lambda *given: runs.append(1))
    conv(x[0])
    assert runs == [1]


def test_it_compiles_for_a_batch_that_depends_on_the_data(traced_calls):
    conv = convert(Stem(3, 24, 16, 16)).conv
    x, kept = image(conv).detach(), torch.arange(5) % 2 == 0
    torch._dynamo.reset()
    compiled = torch.compile(lambda: conv(x[kept]), backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(), nn.Conv2d.forward(conv, x[kept]))


def test_a_second_convert_reaches_modules_that_were_wrapped_since(traced_calls):
    hooks = pytest.importorskip("accelerate.hooks")
    model = convert(Stem(3, 24, 16, 16))
    for module in model.children():
        hooks.add_hook_to_module(module, hooks.ModelHook())
    convert(model, batch_invariant=True).conv(image(model.conv))
    with torch.no_grad():
        model.mlp(torch.randn(4, 8).bfloat16())
    assert [(it.op, it.config.split_k) for it in traced_calls] == [("gemm", 1), ("gemm_act", 1), ("gemm", 1)]
