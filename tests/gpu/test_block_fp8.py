"""Block-scaled FP8 on exact data, where a result has one right value."""

from functools import partial

import pytest

torch = pytest.importorskip("torch")

import fp8_support  # noqa: E402
from fp8_support import numbers  # noqa: E402

from .support import DEVICE, assert_exact, capture, int32, ints, nans, offsets, product  # noqa: E402

pytestmark = pytest.mark.gpu
operand = partial(fp8_support.exact_operand, device=DEVICE)


@pytest.mark.parametrize("rows", [128, 1])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1000, 4000), (77, 129, 130), (700, 520, 1024)])
def test_scales_over_200_powers_of_two_in_either_layout(lib, m, n, k, rows):
    shift = torch.randint(-100, 100, (-(-k // 128),), device=DEVICE)
    (a, a_scale), b = operand(m, k, shift=shift), operand(n, k, rows=rows, shift=-shift)
    for layout in (a_scale, a_scale.T.contiguous().T):
        assert_exact(lib.gemm(a, b[0], a_scale=layout, b_scale=b[1]), numbers((a, a_scale)) @ numbers(b).T)


@pytest.mark.parametrize("scaled", [True, False])
def test_a_graph_follows_its_mask_and_clamps_a_bad_one(lib, scaled):
    a, b = (operand(3, 200, 256), operand(3, 136, 256, rows=128)) if scaled else (ints(3, 200, 256), ints(3, 136, 256))
    options = {"a": a[0], "b": b[0], "a_scale": a[1], "b_scale": b[1]} if scaled else {"a": a, "b": b}
    counts, out, want = int32([1, 1, 1]), nans(3, 200, 136), product(numbers(a), numbers(b))
    graph, _ = capture(lambda: lib.gemm(**options, out=out, masked_m=counts, expected_m=60))
    for sizes in ([0, 129, 200], [2**31 - 1, -(2**31), 64]):
        counts.copy_(int32(sizes))
        out.fill_(torch.nan)
        graph.replay()
        assert_exact(
            out, want.masked_fill(torch.arange(200, device=DEVICE)[:, None] >= counts[:, None, None], torch.nan)
        )


def expert_layer(lib, x, up, down, groups, tokens):
    a, a_scale = lib.quantize_fp8(x)
    h_scale, options = a_scale.new_empty(len(tokens), 2), {"gate_layout": "concat", "a_idx": tokens}
    h = lib.gemm_gated(a, up[0], a_scale=a_scale, b_scale=up[1], cu_seqlens_m=groups, out_scale=h_scale, **options)
    return (a, a_scale), (h, h_scale), lib.gemm(h, down[0], a_scale=h_scale, b_scale=down[1], cu_seqlens_m=groups)


def test_an_expert_layer_eagerly_and_compiled(lib):
    sizes, x = [130, 0, 7, 64], torch.randn(90, 384, dtype=torch.bfloat16, device=DEVICE) / 32
    up, down, tokens = operand(4, 512, 384, rows=128), operand(4, 384, 256, rows=128), torch.randint(90, (201,))
    arguments = lib, x, up, down, offsets(sizes), tokens.int().to(DEVICE)
    a, h, out = expert_layer(*arguments)

    def grouped(rows, weights):
        return torch.cat([it @ weight.T for it, weight in zip(rows.split(sizes), numbers(weights), strict=True)])

    gate, value = grouped(numbers(a)[tokens], up).chunk(2, 1)
    want = torch.nn.functional.silu(gate) * value
    # Half a step of e4m3, and the tensor cores' own error.
    assert ((numbers(h) - want).abs() <= want.abs() / 16 + want.abs().amax(1, keepdim=True) / 512).all()
    fp8_support.assert_near(out, grouped(numbers(h), down))
    assert torch.compile(expert_layer, backend="aot_eager", fullgraph=True)(*arguments)[2].equal(out)


def test_quantize_fp8_keeps_zeros_and_nans(lib):
    x = torch.zeros(2, 3, 200, dtype=torch.bfloat16, device=DEVICE)
    x[0, 0, 5], x[0, 0, 199], x[1, 2, 0] = -896, 3, torch.nan
    values, scales = lib.quantize_fp8(x, power_of_two=True)
    assert scales[0].tolist() == [[2, 2**-7], [0, 0], [0, 0]] and scales[1, 2].isnan().tolist() == [True, False]
    assert numbers((values[0], scales[0])).equal(x[0].double()) and values[1, 2, 0].float().isnan()
