"""A Hugging Face model's calls, from its config alone.

Its `forward` would need inputs of its own kind, and values where it branches. A converted layer needs only its width.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from cubinery.torch import Linear, _experts, convert, coverage
from cubinery.torch._convert import stored_weight
from cubinery.torch._extensions import FusedMLP, Projection
from cubinery.torch._four_bit.checkpoint import settings_of
from cubinery.torch._four_bit.layers import PackedExperts
from cubinery_aot.errors import BuildError
from cubinery_aot.trace import packed_models

#: The numbers of tokens that go into the list of shapes, from decode to prefill.
TOKENS = (8, 128, 4096)


def run_layers(name: str, train: bool) -> str:
    """Calls each distinct layer under the caller's `compile_only`. Gives a line for each weight left to torch."""
    model, seen = convert(_on_meta(name)), set()
    for module in model.modules():
        weights = tuple((key, it.shape, it.dtype) for key, it in module.state_dict(keep_vars=True).items())
        formulas = module._findings.formulas if isinstance(module, FusedMLP) else ()
        if (kind := (type(module), weights, *(it.activation for it in formulas))) in seen:
            continue
        seen.add(kind)
        # Torch alone gives the gradients of packed experts, and it needs the ids' values.
        for trains in (False, True) if train and not isinstance(module, PackedExperts) else (False,):
            module.train(trains)
            for inputs in _inputs(module, _dtype(model.config)):
                with torch.set_grad_enabled(trains):
                    out = module(*inputs)
                if trains:
                    out.backward(torch.empty_like(out))
    return "\n".join(f"{it.name} is left to torch: {it.reason}" for it in coverage(model).rows if it.reason)


def _dtype(config: Any) -> torch.dtype:
    return torch.float16 if config.dtype == torch.float16 else torch.bfloat16


def _on_meta(name: str) -> nn.Module:
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise BuildError(f"cannot read the config of {name}: {error}") from None
    quantize = _quantizer(name, settings_of(config.to_dict(), Path(name)))
    classes = (getattr(transformers, it, None) for it in config.architectures or ())
    build = cls._from_config if (cls := next(filter(None, classes), None)) else transformers.AutoModel.from_config
    try:
        with torch.device("meta"):
            return quantize(build(config, dtype=_dtype(config)))
    except Exception as error:
        raise BuildError(f"transformers cannot make {name} from its config: {error!r}") from None


def _quantizer(name: str, stated: dict[str, Any] | None) -> Callable[[nn.Module], nn.Module]:
    """What gives a model its checkpoint's layers. Those of compressed-tensors in FP8 need the same kernels as these."""
    if not stated:
        return lambda model: model
    if packed_models.format_of(stated):
        return partial(packed_models.with_packed_layers, settings=stated)
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    groups = list((stated.get("config_groups") or {}).values())
    formats = [it.get(key) or {} for it in groups for key in ("weights", "input_activations")]
    if stated["quant_method"] == "fp8":
        block, left = stated.get("weight_block_size"), stated.get("modules_to_not_convert") or []
    elif formats and all((it.get("type"), it.get("num_bits")) == ("float", 8) for it in formats):
        # transformers widens such experts as it loads them.
        block, left = formats[0].get("block_structure"), [*(stated.get("ignore") or []), ".*experts"]
    else:
        raise BuildError(f"{name} is a quantised checkpoint, whose layers `cubinery.torch.convert` does not take over.")
    settings = transformers.FineGrainedFP8Config()
    settings.weight_block_size, left = block, [it.removeprefix("re:") for it in (*left, "lm_head")]
    return partial(replace_with_fp8_linear, modules_to_not_convert=left, quantization_config=settings)


def _inputs(module: Any, dtype: torch.dtype) -> Iterator[tuple[torch.Tensor, ...]]:
    if is_experts := _experts.is_experts(module) and "_cubinery" in vars(module):
        weight = _experts.weights_of(module)[0]
    elif isinstance(module, (Linear, Projection, FusedMLP)):
        weight = stored_weight(
            module.get_submodule(module._findings.formulas[0].gate) if isinstance(module, FusedMLP) else module
        )
    else:
        return
    empty = partial(torch.empty, device="meta", dtype=dtype, requires_grad=module.training)
    for tokens in TOKENS:
        x = empty(tokens, weight.matrix.shape[-1])
        if not is_experts:
            yield (x,)
        else:
            choices = getattr(module.config, "num_experts_per_tok", None) or 2
            ids = torch.empty(tokens, choices, dtype=torch.int64, device="meta")
            # A router gives its weights in one type or the other.
            yield from ((x, ids, empty(tokens, choices, dtype=it)) for it in (dtype, torch.float32))
