"""The tensors of a Hugging Face checkpoint folder, and the 4-bit weights among them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cubinery.errors import ArgumentError
from cubinery.library import Library
from cubinery.torch._four_bit.weight import PackedWeight

_BY_COLUMNS = {"qweight": -1, "qzeros": -1, "scales": -1}
#: For each method, the ends of a weight's names, the codes' first. Each has its axis along n, if it has one.
_PARTS: dict[str, dict[str, int | None]] = {
    "gptq": {**{f".{name}": axis for name, axis in _BY_COLUMNS.items()}, ".g_idx": None},
    "awq": {f".{name}": axis for name, axis in _BY_COLUMNS.items()},
    "compressed-tensors": {
        **dict.fromkeys((".weight_packed", ".weight_scale", ".weight_zero_point"), -2),
        **dict.fromkeys((".weight_g_idx", ".weight_shape", ".weight_global_scale")),
    },
    "mxfp4": {"_blocks": -3, "_scales": -2},
    "modelopt": {".weight_scale_2": None, ".weight": -2, ".weight_scale": -2},
}
#: Activations and the cache stay in 16 bits.
_UNUSED = (".input_scale", ".input_global_scale", ".input_zero_point", ".k_scale", ".v_scale")
#: Where older tools left their settings, and the method that each file implies.
_SETTINGS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}


def _json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ArgumentError(f"{path} cannot be read as a JSON object: {error}") from None


def settings_of(config: dict[str, Any], folder: Path) -> dict[str, Any] | None:
    """How a checkpoint is quantised, if it is. They always have a `quant_method`, in lower case."""
    found = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    for name, method in _SETTINGS_FILES.items():
        if not found and (folder / name).exists():
            stored = _json(folder / name)
            found = {"quant_method": method, **stored.get("quantization", stored)}
    if not found:
        return None
    method = found.get("quant_method", "modelopt" if "quant_algo" in found else None)
    return {**found, "quant_method": str(method).lower()}


def _unsupported(method: str, settings: dict[str, Any]) -> str | None:
    """What the settings ask for, if the weights would be misread."""
    if method not in _PARTS:
        return f"quant_method {method!r}, and not one of {', '.join(_PARTS)}"
    schemes = [it.get("weights") or {} for it in (settings.get("config_groups") or {}).values() if isinstance(it, dict)]
    overrides = [it for it in (settings.get("dynamic") or {}).values() if isinstance(it, dict)]
    for it in (settings, *schemes, *overrides):
        if (bits := it.get("bits", it.get("w_bit", it.get("num_bits", 4)))) != 4:
            return f"weights of {bits} bits"
    if (
        method == "awq"
        and str(version := settings.get("version") or settings.get("format") or "gemm").lower() != "gemm"
    ):
        return f"AWQ's version {version!r}, and not 'gemm'"
    if settings.get("is_marlin_format") or settings.get("transform_config") or settings.get("rotation"):
        return "weights that are rotated, or in Marlin's order"
    return None


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        from safetensors import SafetensorError, safe_open

        if not (settings := settings_of(_json(path := folder / "config.json"), folder)):
            raise ArgumentError(f"{path} has no quantization_config. Load it with transformers, and convert it.")
        self.settings, self.method = settings, settings["quant_method"]
        if what := _unsupported(self.method, self.settings):
            raise ArgumentError(f"{folder} has {what}; cubinery loads only plain 4-bit weights")
        paths = sorted(folder.glob("*.safetensors"))
        if (index := folder / "model.safetensors.index.json").exists():
            paths = [folder / name for name in sorted(set(_json(index).get("weight_map", {}).values()))]
        elif folder / "model.safetensors" in paths:
            paths = [folder / "model.safetensors"]
        self._files: dict[str, Any] = {}
        for path in paths:
            try:
                file = safe_open(path, "pt")
            except (OSError, SafetensorError) as error:
                raise ArgumentError(f"{path} cannot be read: {error}") from None
            self._files.update(dict.fromkeys(file.keys(), file))
        self._parts = _PARTS[self.method]
        mark = next(iter(self._parts))
        #: The names of the 4-bit weights, without their parts' ends.
        self.weights = [key.removesuffix(mark) for key in self._files if key.endswith(mark)]
        if not self.weights:
            raise ArgumentError(f"{folder} has no .safetensors file with a tensor named *{mark}, as {self.method} has")

    def dense_name(self, weight: str) -> str:
        """What it is called in a checkpoint that is not quantised."""
        return weight if self.method == "mxfp4" else f"{weight}.weight"

    def get(self, key: str) -> Tensor | None:
        return self._files[key].get_tensor(key) if key in self._files else None

    def others(self) -> list[str]:
        """The tensors that are neither part of a 4-bit weight nor its bias."""
        taken = {weight + end for weight in self.weights for end in (*self._parts, ".bias")}
        return [key for key in self._files if key not in taken and not key.endswith(_UNUSED)]

    def read(self, weights: Sequence[str], stacked: bool, device: torch.device) -> dict[str, Tensor]:
        """The parts of one weight, or those of several along a new first dimension."""
        found = {}
        for end in self._parts:
            present = [it for weight in weights if (it := self.get(weight + end)) is not None]
            if present and (len(present) < len(weights) or any(it.shape != present[0].shape for it in present)):
                raise ArgumentError(f"the experts from {weights[0]} on differ in their {end[1:]}")
            if present:
                found[end] = torch.stack([it.to(device) for it in present]) if stacked else present[0].to(device)
        return found

    def joined(self, gate: dict[str, Tensor], up: dict[str, Tensor]) -> dict[str, Tensor] | None:
        """One weight with the gate's rows and then the up's; None if they differ in what all rows share."""
        if gate.keys() != up.keys() or any(gate[end].shape != up[end].shape for end in gate):
            return None
        shared = [end for end in gate if self._parts[end] is None]
        # Zero points come in words of eight rows.
        rows = next((gate[end].shape[self._parts[end] or 0] for end in (".scales", ".weight_scale") if end in gate), 0)
        if rows % 8 or not all(torch.equal(gate[end], up[end]) for end in shared):
            return None
        found = {
            end: gate[end] if end in shared else torch.cat((gate[end], up[end]), self._parts[end] or 0) for end in gate
        }
        if ".weight_shape" in found:
            found[".weight_shape"] = found[".weight_shape"] * found[".weight_shape"].new_tensor([2, 1])
        return found

    def pack(self, name: str, parts: dict[str, Tensor], dtype: torch.dtype, library: Library | None) -> PackedWeight:
        """Scales in fp32 are rounded to `dtype`."""
        options: dict[str, Any] = {"library": library}
        for end in (".scales", ".weight_scale"):
            if end in parts and parts[end].dtype == torch.float32:
                parts = {**parts, end: parts[end].to(dtype)}
        given: list[Any] = [parts.get(end) for end in self._parts]
        if self.method in ("gptq", "awq") and not self.settings.get("dynamic"):
            options["group_size"] = self.settings.get("group_size", self.settings.get("q_group_size"))
        if self.method == "gptq":
            options["checkpoint_format"] = (
                self.settings.get("checkpoint_format") or self.settings.get("format") or "gptq"
            )
        make: Any = {
            "gptq": PackedWeight.from_gptq,
            "awq": PackedWeight.from_awq,
            "compressed-tensors": PackedWeight.from_compressed_tensors,
            "mxfp4": PackedWeight.from_mxfp4,
            "modelopt": lambda factor, values, scales, **more: PackedWeight.from_nvfp4(values, scales, factor, **more),
        }[self.method]
        try:
            return make(*given, **options)
        except ArgumentError as error:
            raise ArgumentError(f"{name}: {error}") from None
