"""Gives a model on the meta device the layers that `from_pretrained` makes of a 4-bit checkpoint."""

from __future__ import annotations

import re
from typing import Any

from cubinery._user import small
from cubinery.torch import PackedLinear, _experts
from cubinery.torch._convert import stored_weight
from cubinery.torch._four_bit.layers import pack_experts
from cubinery.torch._four_bit.weight import placeholder


def format_of(settings: dict[str, Any]) -> str | None:
    """None if the checkpoint's weights are not of 4 bits."""
    method = settings["quant_method"]
    if method in ("gptq", "awq"):
        return "int4" if settings.get("bits", settings.get("w_bit", 4)) == 4 else None
    if method == "mxfp4" or settings.get("quant_algo") == "NVFP4":
        return "mxfp4" if method == "mxfp4" else "nvfp4"
    schemes = [it.get("weights") or {} for it in (settings.get("config_groups") or {}).values()]
    if not schemes or any(it.get("num_bits") != 4 for it in schemes):
        return None
    return "int4" if schemes[0].get("type") != "float" else "nvfp4" if schemes[0].get("group_size") == 16 else "mxfp4"


def with_packed_layers(model: Any, settings: dict[str, Any]) -> Any:
    """Each layer that the settings do not list is packed. gpt-oss's method packs only experts, and GPTQ the decoder."""
    format, method, head = str(format_of(settings)), settings["quant_method"], model.get_output_embeddings()
    small.record("pack_codes", {})
    listed = [it for key in ("ignore", "modules_to_not_convert", "exclude_modules") for it in settings.get(key) or ()]
    patterns = [it[3:] if it.startswith("re:") else re.escape(it).replace(r"\*", ".*") + r"(\.|$)" for it in listed]
    reached = set((model.get_decoder() if method == "gptq" else model).modules()) - {head}
    reached |= {head} if settings.get("lm_head") else set()
    for path, module in list(model.named_modules()):
        # transformers may put a prefix before the checkpoint's names.
        if module not in reached or any(re.match(rf"(.*\.)?(?:{it})", path) for it in patterns):
            continue
        if (dense := stored_weight(module)) and method != "mxfp4":
            model.set_submodule(path, PackedLinear(placeholder(format, *dense.matrix.shape), dense.bias))
        elif _experts.is_experts(module):
            names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
            for name, weight in zip(names, _experts.weights_of(module), strict=True):
                pack_experts(module, name, [placeholder(format, *weight.matrix.shape)])
    return model
