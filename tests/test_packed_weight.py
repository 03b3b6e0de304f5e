"""`PackedWeight` on the CPU: each checkpoint layout, the packed order, and the calls that take one."""

import io
from pathlib import Path

import pytest

import cubinery
from cubinery import ArgumentError

torch = pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors.torch")

from cubinery._spec.packing import Packing  # noqa: E402
from cubinery.torch import PackedWeight  # noqa: E402
from four_bit_support import as_gptq, int4, numbers  # noqa: E402

LAYERS = {}
for _key, _tensor in safetensors.load_file(Path(__file__).parent / "fixtures/four-bit.safetensors").items():
    LAYERS.setdefault(_key.rpartition("/")[0], {})[_key.rpartition("/")[2]] = _tensor


def made(name, **changes):
    stored = {key: it for key, it in {**LAYERS[name], **changes}.items() if key != "dense"}
    return getattr(PackedWeight, f"from_{name.partition('/')[0]}")(**stored)


def same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_reads_as_in_the_library_that_wrote_it(name):
    weight, dense = made(name), LAYERS[name]["dense"]
    assert weight.shape == dense.shape
    same(weight.dequantize(dense.dtype), dense)
    same(weight.dequantize().to(dense.dtype), dense)


def test_gptq_takes_both_conventions_and_a_zero_point_of_0():
    codes, scales, zeros = int4(2, 16, 256)
    zeros[0, :3] = 0
    for format, offset in (("gptq", 1), ("gptq_v2", 0)):
        weight = PackedWeight.from_gptq(*as_gptq(codes, scales, zeros, offset), checkpoint_format=format)
        same(weight.dequantize(), numbers(codes, scales, zeros))


def test_nvfp4s_global_scale_multiplies_each_matrix():
    layer = LAYERS["compressed_tensors/nvfp4"]
    values, scales = (torch.stack([layer[key]] * 2) for key in ("weight_packed", "weight_scale"))
    weight = PackedWeight.from_nvfp4(values, scales, torch.tensor([1 / 32, 3.0]))
    same(weight.dequantize(), torch.stack([layer["dense"].float(), layer["dense"].float() * 96]))


@pytest.mark.parametrize("lead", [(), (3,), (2, 2), (0,)])
@pytest.mark.parametrize(("k", "group"), [(256, 32), (2880, 64), (2880, 128), (77, 77), (64, 64)])
@pytest.mark.parametrize("symmetric", [False, True])
def test_codes_come_back(lead, k, group, symmetric):
    codes, scales, zeros = int4(*lead, 37, k, group=group)
    zeros = None if symmetric else zeros
    same(PackedWeight.from_codes(codes, scales, zeros).dequantize(), numbers(codes, scales, zeros, group))


def test_a_weight_takes_the_checkpoints_bytes_and_padding():
    for layer in (as_gptq(*int4(256, 1024, group=group)) for group in (32, 128, 1024)):
        assert 0 <= PackedWeight.from_gptq(*layer).nbytes - sum(it.nbytes for it in layer) <= 256
    blocks, scales = torch.zeros(2, 64, 90, 16).byte(), torch.zeros(2, 64, 90).byte()
    assert PackedWeight.from_mxfp4(blocks, scales).nbytes <= 1.005 * (blocks.nbytes + scales.nbytes)


def test_the_order_changes_only_with_its_version():
    """Kernels that were built earlier read these bytes."""
    codes = torch.arange(32).byte()[None] % 16 ^ torch.arange(32).byte()[None] // 16
    weight = PackedWeight.from_codes(codes, torch.ones(1, 1).half(), torch.full((1, 1), 5).byte())
    assert weight.packing == "1 int4 1 32 0 fp16 zeros"
    assert bytes(weight.data[:16].tolist()).hex() == "80919180a2b3b3a2c4d5d5c4e6f7f7e6"
    assert weight.data[128:130].tolist() == [0, 0x3C] and weight.data[192] == 5 and weight.nbytes == 256


def test_a_weight_is_saved_moved_and_indexed():
    weight, file = made("gptq/activation order"), io.BytesIO()
    torch.save(weight, file)
    same(torch.load(io.BytesIO(file.getvalue())).dequantize(), weight.dequantize())
    moved = weight.to("meta")
    assert moved.device.type == moved.order.device.type == "meta" and moved.shape == weight.shape
    experts = made("mxfp4/gpt-oss")
    same(experts[1].dequantize(), experts.dequantize()[1])
    assert "mxfp4, shape=(1, 32, 96)" in repr(experts[1:])


@pytest.mark.parametrize(
    ("name", "key", "change", "message"),
    [
        ("gptq/groups", "qweight", torch.Tensor.long, r"qweight is torch.int64 .* int32 of shape \(..., k / 8, n\)"),
        ("gptq/groups", "scales", torch.t, r"scales is .* \(..., k / group, n\), here \(any, 32\)"),
        ("gptq/groups", "qzeros", lambda it: it[:, :2], r"qzeros is .* here \(2, 4\)"),
        ("gptq/groups", "scales", torch.Tensor.float, "scales is torch.float32 .* bfloat16 or float16"),
        ("gptq/groups", "g_idx", torch.zeros_like, "each of the groups 0 to 1 for 128 columns"),
        ("gptq/groups", "g_idx", lambda it: it.to("meta"), "use one device"),
        ("gptq/groups", "checkpoint_format", lambda _: "marlin", "'gptq' or 'gptq_v2'"),
        ("gptq/groups", "group_size", lambda _: 64, "2 groups along k = 256, and group_size is 64"),
        ("awq/groups", "qweight", torch.t, r"scales is .* here \(any, 2048\)"),
        ("awq/groups", "qzeros", lambda _: None, "qzeros is of type NoneType"),
        ("compressed_tensors/symmetric", "weight_scale", lambda it: it.repeat(1, 8), "would give 8, 4, 2 or 1"),
        ("compressed_tensors/symmetric", "weight_shape", lambda it: it * 2, "weight_shape is"),
        ("compressed_tensors/asymmetric", "weight_zero_point", torch.t, r"n / 8, k / group\), here \(4, 8\)"),
        ("compressed_tensors/nvfp4", "weight_global_scale", lambda _: None, "weight_global_scale is None"),
        ("mxfp4/gpt-oss", "scales", lambda it: it[..., :2], r"k / 32\), here \(2, 32, 3\)"),
    ],
)
def test_tensors_that_fit_no_layout_are_refused(name, key, change, message):
    with pytest.raises(ArgumentError, match=message):
        PackedWeight.dequantize(made(name, **{key: change(LAYERS[name].get(key))}))


def test_a_layer_on_the_meta_device_is_packed():
    words, scales = torch.zeros(64, 16, dtype=torch.int32), torch.ones(64, 1).half()
    words, scales, shape = (it.to("meta") for it in (words, scales, torch.tensor([64, 128])))
    weight = PackedWeight.from_compressed_tensors(words, scales, weight_shape=shape)
    assert weight.dequantize().shape == (64, 128)
    with pytest.raises(ArgumentError, match="dtype is 'bf16'"):
        weight.dequantize("bf16")


def test_codes_and_groups_outside_the_format_are_refused():
    codes, scales, _ = int4(8, 192, group=96)
    with pytest.raises(ArgumentError, match="2 groups along k = 192"):
        PackedWeight.from_codes(codes, scales)
    same(PackedWeight.from_codes(codes, scales, group_size=128).dequantize(), numbers(codes, scales, None, 128))
    with pytest.raises(ArgumentError, match="codes holds 16"):
        PackedWeight.from_codes(codes.fill_(16), scales[:, :1])


def close(got, want):
    assert got.shape == want.shape and (got.double() - want).norm() <= 2**-8 * want.norm()


def ordered(*lead, n=16, k=128):
    groups = torch.rand(*lead, k).argsort() // 32
    return PackedWeight.from_gptq(*as_gptq(*int4(*lead, n, k, group=32)), groups.int())


def test_calls_are_traced_with_their_format_and_shapes(traced_calls):
    weight, x = made("mxfp4/gpt-oss"), torch.randn(5, 96).bfloat16()
    close(cubinery.gemm(a=x, b=weight), x.double() @ weight.dequantize().double().mT)
    gate, up = (x.double() @ weight.dequantize().double().mT).unbind()
    close(cubinery.gemm_gated(x, (weight[0], weight[1]), activation="reglu"), gate.relu() * up)
    assert cubinery.gemm_gated(x.to("meta"), weight[0].to("meta")).shape == (5, 16)
    assert traced_calls[0].op == "pack_codes"
    assert traced_calls[1].entry == {"op": "gemm", "dtype": "bf16", "b_dtype": "mxfp4"}
    assert [(it.l, it.m, it.n, it.k) for it in traced_calls[1:]] == [(2, 5, 32, 96), (1, 5, 64, 96), (1, 5, 32, 96)]


def test_activation_order_follows_each_matrix(traced_calls):
    weight, x = ordered(3), torch.randn(6, 128).half()
    dense, tokens, offsets = weight.dequantize().double(), torch.tensor([5, 0, 5, 2]), torch.tensor([0, 1, 1, 4])
    close(cubinery.gemm(x, weight[2]), x.double() @ dense[2].T)
    close(cubinery.gemm(x, weight), x.double() @ dense.mT)
    want = torch.stack([dense[expert] @ x[token].double() for expert, token in zip((0, 2, 2, 2), tokens, strict=True)])
    close(cubinery.gemm(x, weight, cu_seqlens_m=offsets.int(), a_idx=tokens.int()), want)
    close(cubinery.gemm(x[tokens], weight, cu_seqlens_m=offsets.int()), want)


@pytest.mark.parametrize("weight", [ordered(), made("compressed_tensors/channel")], ids=["ordered", "plain"])
def test_a_call_compiles_whole_and_exports(weight):
    class Layer(torch.nn.Module):
        def forward(self, x, weight):
            return cubinery.gemm(x, weight).contiguous()

    weight, (n, k) = weight.to("meta"), weight.shape
    x = torch.empty(5, k, dtype=torch.bfloat16, device="meta")
    with cubinery.compile_only():
        assert torch.compile(Layer(), fullgraph=True, backend="aot_eager", dynamic=True)(x, weight).shape == (5, n)
        assert torch.export.export(Layer(), (x, weight)).module()(x, weight).shape == (5, n)


def test_calls_that_do_not_fit_are_refused(traced_calls):
    weight, x = PackedWeight.from_codes(*int4(16, 128)), torch.zeros(2, 128).half()
    newer = PackedWeight(weight.data, str(Packing.parse(weight.packing)._replace(version=2)))
    for a, b, message in (
        (x[:, :64], weight, r"a has the shape \(2, 64\) and b \(16, 128\)"),
        (x.to(torch.float8_e4m3fn), weight, "takes bf16 or fp16 activations"),
        (x, newer, "packed in order 2, and this release reads order 1"),
        (x, PackedWeight(weight.data[:-16], weight.packing), "its packing needs"),
        (x, (weight, weight.dequantize()), "packed alike"),
        (x, (ordered(), ordered()), "in the same activation order"),
    ):
        with pytest.raises(ArgumentError, match=message):
            cubinery.gemm_gated(a, b)
