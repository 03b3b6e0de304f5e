"""Twelve architectures of transformers, small, and a comparison of a converted model with the stock one."""

import copy

import torch
import transformers

from cubinery.torch import convert

_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
_DECODER = {**_SIZES, "num_key_value_heads": 2, "head_dim": 16, "vocab_size": 128, "max_position_embeddings": 64}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_EXPERTS = {**_DECODER, **_TOKENS, "num_local_experts": 4, "num_experts_per_tok": 4}
_WHISPER = {
    f"{side}_{key}": it for side in ("encoder", "decoder") for key, it in (("layers", 1), ("attention_heads", 4))
}
_WHISPER |= {"d_model": 64, "vocab_size": 128, "max_source_positions": 8, "decoder_start_token_id": 1, **_TOKENS}
#: Every expert is chosen, since a choice between two close scores would differ with the last bits.
ARCHITECTURES = {
    "LlamaForCausalLM": _DECODER,
    "Qwen2ForCausalLM": _DECODER,
    "Qwen3ForCausalLM": _DECODER,
    "Qwen3MoeForCausalLM": {**_EXPERTS, "moe_intermediate_size": 48},
    "MixtralForCausalLM": _EXPERTS,
    "GptOssForCausalLM": {**_EXPERTS, "max_position_embeddings": 131072},
    "Gemma3ForCausalLM": _DECODER,
    "Phi3ForCausalLM": {**_DECODER, **_TOKENS},
    "GPT2LMHeadModel": {"n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": 128, **_TOKENS},
    "BertForMaskedLM": {**_SIZES, "vocab_size": 128},
    "ViTForImageClassification": {**_SIZES, "image_size": 32, "num_labels": 16},
    "WhisperForConditionalGeneration": _WHISPER,
}


def make(name, **keys):
    """In evaluation, with weights that make every activation bend."""
    cls = getattr(transformers, name)
    model = cls(cls.config_class(**{**ARCHITECTURES[name], **keys})).eval()
    for key, parameter in model.named_parameters():
        if parameter.dim() > 1 or "bias" in key:
            torch.nn.init.normal_(parameter, std=0.1)
    return model.bfloat16()


def outcome(model, trains):
    torch.manual_seed(1)
    weight, name = next(model.parameters()), type(model).__name__
    inputs = {"input_ids": torch.randint(3, 128, (2, 12))}
    if "ViT" in name:
        inputs = {"pixel_values": torch.randn(8, 3, 32, 32).bfloat16().to(weight.dtype)}
    if "Whisper" in name:
        inputs = {
            "input_features": torch.randn(2, 80, 16).bfloat16().to(weight.dtype),
            "decoder_input_ids": inputs["input_ids"],
        }
    with torch.set_grad_enabled(trains):
        logits = model(**{key: it.to(weight.device) for key, it in inputs.items()}).logits.float()
    if not trains:
        return logits
    (logits * torch.randn(logits.shape).to(logits.device)).sum().backward()
    return torch.cat([it.grad.float().flatten() for it in model.parameters() if it.grad is not None])


def converted_and_as_close_to_fp32(stock, **options):
    exact, ours = copy.deepcopy(stock).float(), convert(copy.deepcopy(stock), **options)
    exact.set_experts_implementation("eager")
    for trains in (False, True):
        want = outcome(exact, trains)
        ours_off, stock_off = (float((outcome(it, trains) - want).norm()) for it in (ours, stock))
        # Both are noise from roundings, so either may be the larger by a little.
        assert ours_off <= 1.25 * stock_off, (trains, ours_off, stock_off)
    return ours
