"""Small FP8 checkpoints as transformers holds them, each beside the bf16 model with the same numbers."""

import copy

import torch
from transformers import FineGrainedFP8Config
from transformers.integrations.compressed_tensors import CompressedTensorsFP8Linear
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

from model_support import make, outcome

SIZES = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "num_hidden_layers": 1}


def quantized(weight, block):
    """Its values and scales. It is overwritten with the numbers that they stand for."""
    rows, columns = block or (1, weight.shape[-1])
    blocks = weight.data.unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows))
    # Powers of two keep those exact in bf16, and they differ from block to block.
    scales = 2.0 ** torch.randint(-12, -9, blocks[..., :1, :, :1].shape)
    values = (64 * torch.randn(blocks.shape)).clamp(-448, 448).to(torch.float8_e4m3fn)
    blocks.copy_(values.float() * scales)
    return values.view(weight.shape), scales[..., 0, :, 0]


def in_blocks(name, **keys):
    plain = make(name, **SIZES, **keys)
    model = replace_with_fp8_linear(copy.deepcopy(plain), ["lm_head"], FineGrainedFP8Config())
    state, held = {}, model.state_dict()
    for key, weight in plain.state_dict().items():
        if f"{key}_scale_inv" in held:
            state[key], state[f"{key}_scale_inv"] = quantized(weight, (128, 128))
        else:
            state[key] = weight.clone()
    model.load_state_dict(state, assign=True)
    return model.eval(), plain


def in_rows(name):
    plain = make(name, **SIZES)
    model = copy.deepcopy(plain)
    for path, linear in plain.model.named_modules():
        if type(linear) is torch.nn.Linear:
            made, (values, scales) = CompressedTensorsFP8Linear(8, 8), quantized(linear.weight, None)
            made.weight, made.weight_scale, made.bias = *map(torch.nn.Parameter, (values, scales.T)), linear.bias
            model.model.set_submodule(path, made)
    return model, plain


CHECKPOINTS = {
    "blocks": lambda: in_blocks("Qwen2ForCausalLM"),
    "blocks, one gate_up_proj": lambda: in_blocks("Phi3ForCausalLM"),
    "blocks, experts": lambda: in_blocks("Qwen3MoeForCausalLM", moe_intermediate_size=128),
    "rows": lambda: in_rows("Qwen2ForCausalLM"),
}


def expect_alike(ours, plain):
    """An activation's rounding to e4m3 is off by 2.6% on average, and a token passes through five such layers."""
    found, expected = ([outcome(it, False), _input_gradient(it)] for it in (ours, plain))
    for got, want in zip(found, expected, strict=True):
        assert (got - want).norm() <= 0.026 * 5 * want.norm(), (got - want).norm() / want.norm()


def _input_gradient(model):
    model.zero_grad()
    outcome(model, True)
    return model.get_input_embeddings().weight.grad.float()
