"""Gives a model on the meta device the layers that `from_pretrained` makes of a 4-bit checkpoint."""

from __future__ import annotations

import re
from typing import Any

from torch import nn

from cubinery.torch import PackedLinear, _experts
from cubinery.torch._four_bit.layers import pack_experts
from cubinery.torch._four_bit.weight import placeholder


def format_of(settings: dict[str, Any]) -> str | None:
    """From a config's `quantization_config`; None if its weights are not of 4 bits."""
    method = str(settings.get("quant_method")).lower()
    if method in ("gptq", "awq"):
        return "int4" if settings.get("bits", 4) == 4 else None
    if method == "mxfp4" or settings.get("quant_algo") == "NVFP4":
        return "mxfp4" if method == "mxfp4" else "nvfp4"
    schemes = [it.get("weights") or {} for it in (settings.get("config_groups") or {}).values()]
    if not schemes or any(it.get("num_bits") != 4 for it in schemes):
        return None
    return "int4" if schemes[0].get("type") != "float" else "nvfp4" if schemes[0].get("group_size") == 16 else "mxfp4"


def with_packed_layers(model: Any, settings: dict[str, Any]) -> Any:
    """gpt-oss's method packs only experts. The others also pack each linear layer that their settings do not list."""
    format, head = str(format_of(settings)), model.get_output_embeddings()
    listed = [it for key in ("ignore", "modules_to_not_convert", "exclude_modules") for it in settings.get(key) or ()]
    patterns = [it[3:] if it.startswith("re:") else rf"(.*\.)?{re.escape(it)}$".replace(r"\*", ".*") for it in listed]
    for path, module in list(model.named_modules()):
        if any(re.match(it, path) for it in patterns) or (module is head and not settings.get("lm_head")):
            continue
        if isinstance(module, nn.Linear) and settings["quant_method"] != "mxfp4":
            model.set_submodule(path, PackedLinear(placeholder(format, *module.weight.shape), module.bias))
        elif _experts.is_experts(module):
            names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
            for name, weight in zip(names, _experts.weights_of(module), strict=True):
                pack_experts(module, name, [placeholder(format, *weight.matrix.shape)])
    return model
