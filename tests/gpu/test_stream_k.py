"""Stream-K adds a tile's parts up through scratch memory that nobody clears."""

import pytest

pytest.importorskip("torch")

import torch

from cubinery import Config

from .support import DEVICE, assert_exact, capture, ints, product

pytestmark = pytest.mark.gpu

CONFIGS = [Config(scheduler="stream_k", split_k=splits) for splits in (1, 2)]


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("byte", [0, 1, 0x7F, 0xFF])
def test_scratch_memory_may_hold_anything(lib, config, byte):
    workspace = torch.full((20_000_000,), byte, dtype=torch.uint8, device=DEVICE)
    for m, n, k in [(300, 520, 20_000), (1, 8, 5000), (1700, 1400, 4096), (300, 520, 20_000)]:
        a, b, out = ints(m, k), ints(n, k), ints(m, n, dtype=torch.float32)
        expected = product(a, b) + out
        lib.gemm(a, b, out=out, add_to_output=True, config=config, workspace=workspace)
        assert_exact(out, expected)


@pytest.mark.parametrize("config", CONFIGS)
def test_the_bits_repeat_while_other_work_holds_multiprocessors(lib, config):
    a, b = (torch.randn(rows, 30_000, device=DEVICE).bfloat16() for rows in (200, 392))
    out, other = torch.empty(200, 392, device=DEVICE), torch.randn(3000, 3000, device=DEVICE).bfloat16()
    graph, _ = capture(lambda: lib.gemm(a, b, out=out.zero_(), add_to_output=True, config=config))
    graph.replay()
    first, side = out.clone(), torch.cuda.Stream()
    torch.testing.assert_close(first.double(), product(a, b), rtol=0, atol=0.05)
    for _ in range(50):
        with torch.cuda.stream(side):
            other @ other
        graph.replay()
        assert torch.equal(out, first)
