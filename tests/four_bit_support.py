"""Random 4-bit weights, and checkpoints of small models that hold them."""

import json
import math

import torch
from safetensors.torch import load_file, save_file

from cubinery.torch import dequantize, quantize


def int4(*shape, group=128, dtype=torch.float16):
    """Codes, scales and zero points."""
    groups = (*shape[:-1], math.ceil(shape[-1] / group))
    return torch.randint(16, shape).byte(), (torch.rand(groups) / 64 + 0.01).to(dtype), torch.randint(16, groups).byte()


def numbers(codes, scales, zeros, group=128):
    columns = torch.arange(codes.shape[-1], device=codes.device) // group
    return ((codes - (8.0 if zeros is None else zeros[..., columns].float())) * scales[..., columns]).to(scales.dtype)


def words(nibbles, order=range(8)):
    """Eight to an int32, along the last dimension."""
    return sum(nibbles[..., at::8].int() << 4 * place for place, at in enumerate(order)).int().contiguous()


def as_gptq(codes, scales, zeros, offset=1):
    """GPTQModel takes the offset off whole words."""
    return words(codes).mT.contiguous(), words(zeros.mT) - offset * 0x11111111, scales.mT.contiguous()


def _gptq(n, k, shuffled=False):
    codes, scales, zeros = int4(n, k, group=32, dtype=torch.bfloat16)
    zeros = zeros % 3 + 7
    order = torch.randperm(k) if shuffled else torch.arange(k)
    stored = dict(zip((".qweight", ".qzeros", ".scales"), as_gptq(codes[:, order], scales, zeros), strict=True))
    return {**stored, ".g_idx": (order // 32).int()}, numbers(codes, scales, zeros, 32)[:, order]


def _awq(n, k):
    (codes, scales, zeros), order = int4(n, k, group=32, dtype=torch.bfloat16), (0, 2, 4, 6, 1, 3, 5, 7)
    zeros = zeros % 3 + 7
    stored = {".qweight": words(codes.T, order), ".qzeros": words(zeros.T, order), ".scales": scales.T}
    return stored, numbers(codes, scales, zeros, 32)


def _compressed(n, k):
    codes, scales, _ = int4(n, k, group=32, dtype=torch.bfloat16)
    stored = {".weight_packed": words(codes), ".weight_scale": scales, ".weight_shape": torch.tensor([n, k])}
    return stored, numbers(codes, scales, None, 32)


def _modelopt(n, k):
    (values, scales), factor = quantize(torch.randn(n, k), "nvfp4"), 2.0 ** -torch.randint(3, 5, ())
    stored = {".weight": values, ".weight_scale": scales, ".weight_scale_2": factor, ".input_scale": torch.ones(())}
    return stored, dequantize(values, scales, "nvfp4") * factor


def _mxfp4(experts, k, n):
    values, scales = quantize(torch.randn(experts, n, k) / 10, "mxfp4")
    stored = {"_blocks": values.unflatten(-1, (-1, 16)), "_scales": scales.view(torch.uint8)}
    return stored, dequantize(values, scales, "mxfp4").mT


METHODS = {
    "gptq": (_gptq, {"quant_method": "gptq", "bits": 4, "group_size": 32}),
    "ordered": (lambda n, k: _gptq(n, k, True), {"quant_method": "gptq", "bits": 4, "desc_act": True}),
    "awq": (_awq, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}),
    "compressed": (_compressed, {"quant_method": "compressed-tensors", "format": "pack-quantized"}),
    "modelopt": (_modelopt, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "mxfp4": (_mxfp4, {"quant_method": "mxfp4"}),
}


def checkpoints(model, method, root):
    """A folder with new 4-bit weights in the model's layers, and a dense one with the numbers that they stand for."""
    (make, settings), packed, dense = METHODS[method], root / "packed", root / "dense"
    for folder in (packed, dense):
        model.save_pretrained(folder)
    stored, plain = {}, load_file(dense / "model.safetensors")
    for key, tensor in plain.items():
        is_layer = tensor.dim() == 2 and tensor.shape[0] % 8 == 0 and ".layers." in key and key.endswith(".weight")
        if tensor.dim() == 3 if method == "mxfp4" else is_layer:
            parts, values = make(*tensor.shape)
            stored.update({key.removesuffix(".weight") + end: it.contiguous() for end, it in parts.items()})
            plain[key] = values.to(tensor.dtype).contiguous()
        else:
            stored[key] = tensor
    save_file(plain, dense / "model.safetensors", {"format": "pt"})
    save_file(stored, packed / "model.safetensors", {"format": "pt"})
    config = json.loads((packed / "config.json").read_text())
    (packed / "config.json").write_text(json.dumps({**config, "quantization_config": settings}))
    return packed, dense


CHECKPOINTS = [
    *(("LlamaForCausalLM", method) for method in ("gptq", "ordered", "compressed")),
    ("Qwen2ForCausalLM", "awq"),
    ("Phi3ForCausalLM", "modelopt"),
    *(("Qwen3MoeForCausalLM", method) for method in ("gptq", "ordered", "compressed")),
    *(("MixtralForCausalLM", method) for method in ("awq", "modelopt")),
    ("GptOssForCausalLM", "mxfp4"),
]


def assert_as_close_to_fp32(model, dense):
    """As the stock model is, with the dense folder's weights in the same type."""
    stock = type(model).from_pretrained(dense, dtype=model.dtype, experts_implementation="eager").to(model.device)
    tokens = torch.randint(3, 128, (4, 24), generator=torch.Generator().manual_seed(1)).to(model.device)
    with torch.no_grad():
        ours, theirs, want = model(tokens).logits, stock(tokens).logits, stock.float()(tokens).logits
    # Both are noise from roundings, so either may be the larger by a little.
    assert (ours - want).norm() <= 1.25 * (theirs - want).norm()
