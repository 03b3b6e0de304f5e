"""A transformers model from a 4-bit checkpoint. transformers names its weights, and loads those that are dense."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn

from cubinery.errors import ArgumentError
from cubinery.library import Library
from cubinery.torch import _experts
from cubinery.torch._convert import convert
from cubinery.torch._four_bit.checkpoint import Checkpoint
from cubinery.torch._four_bit.layers import PackedExperts, PackedLinear, pack_experts
from cubinery.torch._gradients import Settings
from cubinery.torch._operands import HALVES

#: transformers' options that would be ignored here, or would make the weights dense.
_REPLACED = {
    "device_map": "pass device=",
    "torch_dtype": "pass dtype=",
    "quantization_config": "the folder's config has it",
}
#: For a parameter: the checkpoint's weights that make up each of its halves, by the number of the expert.
Sources = dict[int, dict[int | None, str]]


def from_pretrained(
    folder: str | os.PathLike,
    *,
    device: torch.device | str | int = "cuda",
    dtype: torch.dtype | None = None,
    library: Library | None = None,
    batch_invariant: bool = False,
    **options: Any,
) -> Any:
    """The transformers model of a 4-bit checkpoint, frozen and converted.

    It takes GPTQ, AWQ, compressed-tensors, gpt-oss's MXFP4 and ModelOpt's NVFP4, dense or with experts. It needs
    transformers 5, and no quantisation package. Each weight is packed as it is read, and none of a linear layer or an
    expert is ever dense. `cubinery trace --model FOLDER` writes the manifest that it needs.

    Args:
        folder: With `config.json` and safetensors files, as `huggingface_hub.snapshot_download` gives one.
        device: Where to put the model.
        dtype: Of the activations and the other weights: `torch.bfloat16` or `torch.float16`. By default the config's.
        library, batch_invariant: As in `convert`.
        options: For transformers' `from_pretrained`, such as `attn_implementation`. Not `device_map`, `torch_dtype` or
            `quantization_config`.
    """
    import transformers

    if not (Path(folder) / "config.json").is_file():
        raise ArgumentError(f"{folder} is no folder with a config.json; huggingface_hub.snapshot_download gives one")
    if dtype not in (None, *HALVES):
        raise ArgumentError(f"dtype is {dtype!r}; it must be torch.bfloat16 or torch.float16")
    for name in options.keys() & _REPLACED.keys():
        raise ArgumentError(f"from_pretrained takes no {name}; {_REPLACED[name]}")
    how, checkpoint = Settings.of(library, batch_invariant), Checkpoint(Path(folder))
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    for it in (config, config.get_text_config()):
        vars(it).pop("quantization_config", None)
    dtype = dtype or (config.dtype if config.dtype in HALVES else torch.bfloat16)
    kind: Any = getattr(transformers, (config.architectures or [""])[0], None)
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        raise ArgumentError(f"the config's architectures are {config.architectures}, which transformers does not have")
    with torch.device("meta"):
        skeleton = kind(config)
    sources = _sources(checkpoint, skeleton)

    # In place of each 4-bit weight, transformers gets a single number that is repeated.
    state = {key: checkpoint.get(key) for key in checkpoint.others()}
    for name in sources:
        state[name] = torch.zeros((), dtype=dtype).expand(skeleton.get_parameter(name).shape)
        if (bias := checkpoint.get(f"{sources[name][0].get(None)}.bias")) is not None:
            state |= {it: bias for it in [name.removesuffix("weight") + "bias"] if it in skeleton.state_dict()}
    model, report = kind.from_pretrained(
        None, config=config, state_dict=state, dtype=dtype, output_loading_info=True, **options
    )
    if missing := sorted(report["missing_keys"]):
        raise ArgumentError(f"{folder} lacks {missing[0]}, and {len(missing) - 1} more of the model's tensors")
    if scaled := [key for key in report["unexpected_keys"] if re.search(r"scales?(_inv)?$", key)]:
        raise ArgumentError(f"{folder} has {min(scaled)}, a scale that belongs to no 4-bit weight")
    for name, found in sources.items():
        _install(model, name, found, checkpoint, torch.device(device), dtype, library)
    if (Path(folder) / "generation_config.json").exists() and model.can_generate():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    for module in model.modules():
        if isinstance(module, PackedExperts):
            module.__dict__.update(how.attributes)
    model.save_pretrained = _refuse_to_save
    return convert(model.to(device).requires_grad_(False), library=library, batch_invariant=batch_invariant)


def _refuse_to_save(*arguments: Any, **options: Any) -> NoReturn:
    """Nothing could load the result, and it could take the place of the checkpoint."""
    raise ArgumentError("a model with packed weights cannot be saved, as their order is private. Keep its checkpoint.")


def _sources(checkpoint: Checkpoint, skeleton: Any) -> dict[str, Sources]:
    """By the name of the model's parameter."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms, parameters = get_model_conversion_mapping(skeleton), skeleton.state_dict()
    renamings = [it for it in transforms if isinstance(it, loading.WeightRenaming)]
    converters = [it for it in transforms if isinstance(it, loading.WeightConverter)]
    found: dict[str, Sources] = {}
    for weight in checkpoint.weights:
        key, prefix = checkpoint.dense_name(weight), skeleton.base_model_prefix
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, parameters)
        half, expert = 0, None
        if converter := next((it for it in converters if pattern in it.source_patterns), None):
            number = re.search(r"experts\.(\d+)\.", key)
            if not number or not all(
                type(it) in (loading.MergeModulelist, loading.Concatenate) for it in converter.operations
            ):
                raise ArgumentError(
                    f"transformers rearranges {key} as it loads it, which a packed weight does not allow"
                )
            half, expert = converter.source_patterns.index(pattern), int(number[1])
        if name not in parameters:
            raise ArgumentError(f"the checkpoint has the 4-bit weight {weight}, and {type(skeleton).__name__} has none")
        found.setdefault(name, {}).setdefault(half, {})[expert] = weight
    return found


def _install(
    model: Any, name: str, sources: Sources, checkpoint: Checkpoint, device: Any, dtype: Any, library: Library | None
) -> None:
    path, _, attribute = name.rpartition(".")
    module, shape = model.get_submodule(path), model.get_parameter(name).shape
    halves = [
        checkpoint.read([weights[it] for it in sorted(weights, key=lambda it: it or 0)], None not in weights, device)
        for _, weights in sorted(sources.items())
    ]
    if len(halves) == 2 and (joined := checkpoint.joined(*halves)):
        halves = [joined]
    weights = [checkpoint.pack(name, parts, dtype, library) for parts in halves]
    is_conv1d = type(module).__name__ == "Conv1D"
    *lead, n, k = (*shape[:-2], shape[-1], shape[-2]) if is_conv1d or getattr(module, "is_transposed", False) else shape
    if wrong := [it for it in weights if it.shape != (*lead, n // len(weights), k)]:
        raise ArgumentError(f"{name} is {wrong[0]!r} in the checkpoint, and {(*lead, n, k)} by the config")

    if isinstance(module, nn.Linear) or is_conv1d:
        bias = checkpoint.get(f"{sources[0][None]}.bias")
        # AutoGPTQ gives every layer a bias.
        bias = None if bias is None or (module.bias is None and not bias.any()) else bias.to(dtype)
        model.set_submodule(path, PackedLinear(weights[0], bias))
    elif _experts.is_experts(module) and not getattr(module, "has_post_expert_norm", False):
        pack_experts(module, attribute, weights)
    elif not lead:
        # A router's or an embedding's module reads its weight itself.
        setattr(module, attribute, nn.Parameter(weights[0].dequantize(dtype)))
    else:
        raise ArgumentError(f"{path} is a {type(module).__name__}, whose experts cubinery cannot run")
