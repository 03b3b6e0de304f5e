"""`convert` on patch embeddings. CPU tensors count as on the device, as under `cubinery trace`."""

import copy
import pickle

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from cubinery.torch import convert  # noqa: E402
from patch_support import Stem, expect_alike, image  # noqa: E402


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("channels", "side", "bias"), [(3, 16, True), (3, 14, False), (1, (8, 10), True)])
def test_it_runs_as_a_gemm_with_the_same_result_and_gradients(traced_calls, channels, side, bias, compiled):
    stock = Stem(channels, 24, side, side, bias=bias)
    ours = convert(copy.deepcopy(stock))
    torch._dynamo.reset()
    expect_alike(torch.compile(ours.conv, backend="aot_eager", fullgraph=True) if compiled else ours.conv, stock.conv)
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
