"""Packed weights. `cubinery verify` has each kernel's edges; these tests have the ways to reach one."""

import pytest

torch = pytest.importorskip("torch")

from cubinery.torch import PackedWeight, coverage, from_pretrained, moe, quantize  # noqa: E402
from four_bit_support import CHECKPOINTS, as_gptq, assert_as_close_to_fp32, checkpoints, int4, words  # noqa: E402

from .support import DEVICE, capture, int32, offsets, product, ragged_m_product  # noqa: E402

pytestmark = pytest.mark.gpu

AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


def stored(layout, *shape, group=64, dtype=torch.bfloat16):
    """A constructor's name and arguments, on the CPU."""
    codes, scales, zeros = int4(*shape, group=group, dtype=dtype)
    if layout in ("mxfp4", "nvfp4"):
        factors = (torch.rand(shape[:-2]) + 0.5,) * (layout == "nvfp4")
        return f"from_{layout}", (*quantize(torch.randn(shape) / 8, layout), *factors)
    groups = (torch.rand(*shape[:-2], shape[-1]).argsort() // group).int()
    return {
        "codes": ("from_codes", (codes, scales, zeros)),
        "gptq": ("from_gptq", as_gptq(codes, scales, zeros)),
        "ordered": ("from_gptq", (*as_gptq(codes, scales, zeros), groups)),
        "awq": ("from_awq", (words(codes.mT, AWQ_ORDER), words(zeros.mT, AWQ_ORDER), scales.mT)),
        "compressed": ("from_compressed_tensors", (words(codes), scales, words(zeros.mT).mT, groups)),
    }[layout]


def packed(lib, layout, *shape, **options):
    name, arguments = stored(layout, *shape, **options)
    return getattr(PackedWeight, name)(*(it.to(DEVICE) for it in arguments), library=lib)


def tokens(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def assert_rounded(got, want):
    """Within one rounding of the result, and what fp32 sums can lose."""
    torch.testing.assert_close(got.double(), want, rtol=torch.finfo(got.dtype).eps, atol=1e-4 * float(want.std()))


LAYOUTS = ("codes", "gptq", "ordered", "awq", "compressed", "mxfp4", "nvfp4")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_gpu_packs_as_the_cpu_does_and_with_no_dense_copy(lib, layout):
    name, arguments = stored(layout, 2, 520, 2880)
    moved = [it.to(DEVICE) for it in arguments]
    torch.cuda.reset_peak_memory_stats()
    before, weight = torch.cuda.memory_allocated(), getattr(PackedWeight, name)(*moved, library=lib)
    assert torch.cuda.max_memory_allocated() - before < 1.6 * weight.nbytes
    assert torch.equal(weight.cpu().data, getattr(PackedWeight, name)(*arguments).data)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_product_is_that_with_the_dequantised_weight(lib, layout, dtype):
    for m, n, k, group in ((1, 200, 2880, 64), (37, 1000, 352, 32), (301, 136, 640, 128)):
        weight, x = packed(lib, layout, n, k, group=group, dtype=dtype), tokens(m, k, dtype=dtype)
        assert_rounded(lib.gemm(x, weight), product(x, weight.dequantize()))


def test_without_split_k_the_bits_are_those_of_the_dense_weight(lib):
    weight, x = packed(lib, "codes", 328, 1152, group=128), tokens(300, 1152)
    want = lib.gemm(x, weight.dequantize(), batch_invariant=True)
    for m in (1, 50, 300):
        assert torch.equal(lib.gemm(x[:m], weight, batch_invariant=True), want[:m])


@pytest.mark.parametrize("layout", ["codes", "ordered", "mxfp4"])
def test_experts(lib, layout):
    sizes, weight, x = [3, 0, 70, 1], packed(lib, layout, 4, 208, 192), tokens(20, 192)
    picks = torch.randint(20, (74,), device=DEVICE)
    want = ragged_m_product(x[picks], weight.dequantize(), sizes)
    assert_rounded(lib.gemm(x[picks], weight, cu_seqlens_m=offsets(sizes)), want)
    got = lib.gemm_gated(x, weight, gate_layout="concat", cu_seqlens_m=offsets(sizes), a_idx=picks.int())
    assert_rounded(got, torch.nn.functional.silu(want[:, :104]) * want[:, 104:])


def test_a_layer_of_experts_is_that_of_the_dense_weights(lib):
    weights = packed(lib, "mxfp4", 4, 256, 192), packed(lib, "mxfp4", 4, 192, 128)
    x, routed = tokens(3, 192), (int32([[0, 3], [3, 1], [9, 0]]), torch.rand(3, 2, device=DEVICE))
    want = moe(x, *(it.dequantize() for it in weights), *routed, library=lib, batch_invariant=True)
    torch.testing.assert_close(moe(x, *weights, *routed, library=lib, batch_invariant=True), want)


@pytest.mark.parametrize("layout", ["awq", "ordered"])
def test_graphs_bound_calls_and_compiled_calls_read_new_activations(lib, layout):
    weight, x = packed(lib, layout, 128, 256), tokens(5, 256)
    compiled = torch.compile(lambda x: lib.gemm(x, weight), fullgraph=True, backend="aot_eager")
    (graph, replayed), bound = capture(lambda: lib.gemm(x, weight)), lib.bind("gemm", x, weight)
    x.normal_()
    graph.replay()
    for got in (replayed, bound(), compiled(x)):
        assert_rounded(got, product(x, weight.dequantize()))


@pytest.mark.parametrize(("name", "method"), CHECKPOINTS)
def test_a_checkpoint_loads_and_generates(lib, name, method, tmp_path):
    pytest.importorskip("transformers")
    from model_support import make

    folder, dense = checkpoints(make(name, moe_intermediate_size=64), method, tmp_path)
    model = from_pretrained(folder, library=lib)
    assert_as_close_to_fp32(model, dense)
    assert not [it for it in coverage(model).rows if it.reason and "Packed" in it.kind]
    prompt = torch.tensor([[5, 6, 7]], device=DEVICE)
    assert model.generate(prompt, max_new_tokens=3, min_new_tokens=3).shape == (1, 6)
