"""`convert`: which of a model's modules are taken over, and how."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from torch import nn

from cubinery.errors import ArgumentError
from cubinery.library import Library, named
from cubinery.torch import _experts, _fp8_layers
from cubinery.torch._extensions import (
    Conv1D,
    Extension,
    FusedMLP,
    Projection,
    can_extend,
    extend,
    linear_cases,
    own_class_of,
)
from cubinery.torch._findings import attributes
from cubinery.torch._fusion import fusion_cases
from cubinery.torch._gradients import Settings
from cubinery.torch._linear import Linear, redirect, shallow_copy
from cubinery.torch._modules import GatedMLP, ThreeProjections, become_gated, what_gating_loses
from cubinery.torch._norms import FusedNorm, may_be_a_norm
from cubinery.torch._patches import PatchEmbedding, embeds_patches
from cubinery.torch._proof.formulas import prove
from cubinery.torch._proof.interpreter import Unproven
from cubinery.torch._proof.norms import prove_norm
from cubinery.torch._served import Cases, Kernels
from cubinery.torch._weights import Form, Weight

_PROJECTIONS: tuple[type[Projection], ...] = (
    Conv1D,
    _fp8_layers.FineGrainedLinear,
    _fp8_layers.RowScaledLinear,
    _fp8_layers.CompressedLinear,
)
#: It cannot fail. It changes a module's class and not the object, to which hooks, optimisers and wrappers refer.
Change = Callable[[], None]


def convert(
    model: nn.Module,
    *,
    gated: Sequence[type] = (),
    skip: Sequence[str] = (),
    library: Library | None = None,
    batch_invariant: bool = False,
) -> nn.Module:
    """Put a model's linear layers, MLPs and experts on cubinery's kernels, in place.

    Each plain `torch.nn.Linear` becomes a `Linear`. MLPs, GPT-2's `Conv1D`, FP8 layers and transformers' experts are
    taken over where the library has their kernels; `cubinery trace --model NAME` writes a manifest of those. With
    any of those, an image's patch embedding becomes a GEMM, and RMSNorms that the model writes out go to torch's fused
    kernel.

    The model computes what it did. Its modules keep their identity, attributes, hooks and state-dict keys, and torch
    runs the calls that the kernels do not take, such as those on the CPU or of fp32 LoRA factors. An error leaves the
    model unchanged. A second `convert` keeps the first one's `library` and `batch_invariant` unless it gives its own.

    Args:
        model: Any module. The kernels take bf16 and fp16, after autocast.
        gated: Classes whose modules become a `GatedMLP` whether the library has the kernels or not. One whose `forward`
            is no gated MLP gets a warning.
        skip: Modules to leave with all that they hold, as in `["lm_head", "layers.0.*"]`. Each is a whole name or its
            end, in which `*` matches anything. One that matches nothing is an error.
        library: From `cubinery.load`. By default the installed kernels.
        batch_invariant: Make each token's bits in the forward GEMMs independent of the other tokens.

    Returns:
        The model, or its replacement if it is itself a `torch.nn.Linear` or of a `gated` class.

    Example:
        model = cubinery.torch.convert(model)
        print(cubinery.torch.coverage(model))
    """
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"model is of type {type(model).__name__}; it must be a torch.nn.Module")
    classes = list(gated) if isinstance(gated, Iterable) else None
    if classes is None or not all(isinstance(it, type) for it in classes):
        raise ArgumentError(f"gated is {gated!r}; it must be a list of classes, such as [LlamaMLP]")
    settings = partial(_settings, Settings.of(library, batch_invariant), library is not None)
    ours = (it for it in model.modules() if isinstance(it, (Linear, GatedMLP, Extension)))
    how = settings(next((it for it in ours if vars(it).get("_converted")), None))
    kernels = Kernels(library or named(how.library_name), how)
    if is_unquantized(model) or type(model) in classes:
        model = shallow_copy(model)
        model._modules.update({key: shallow_copy(it) for key, it in model._modules.items() if is_unquantized(it)})

    skipped, changes = _skipped(model, skip), list[Change]()
    compressed = list(filter(_fp8_layers.is_compressed, model.modules()))
    # compressed-tensors widens all of a model's layers or none.
    if not all(id(it) not in skipped and _as_projection(it, kernels) for it in compressed):
        skipped.update(map(id, compressed))
    refusals: dict[str, str] = {}
    patches: list[Change] = []
    for path, module in model.named_modules():
        if id(module) in skipped:
            continue
        if is_unquantized(module):
            changes.append(partial(_become_linear, module, how))
        elif isinstance(module, (Linear, GatedMLP)):
            changes.append(partial(module.__dict__.update, settings(module).attributes))
        elif projection_of(module):
            changes += _as_projection(module, kernels)
        elif embeds_patches(module):
            patches += _as_patch_embedding(module, kernels)
        elif any(id(it) in skipped for it in module.children()):
            continue
        elif "forward" in vars(module):
            # A wrapper, such as accelerate's, may still call ours.
            changes += _as_fused(module, kernels) if isinstance(module, FusedMLP) else []
        elif own_class_of(module) in classes:
            try:
                changes.append(_as_gated(module, how))
            except Unproven as why:
                refusals.setdefault(str(why), path)
        else:
            changes += _as_fused(module, kernels)
    changes += _as_experts(model, skipped, kernels)
    if compressed and id(compressed[0]) not in skipped:
        changes.append(partial(_fp8_layers.keep_compressed, model))
    for reason, path in refusals.items():
        warnings.warn(f"{path or 'The model'} is not fused: {reason}. Only its Linears are converted.", stacklevel=2)
    norms = [change for it in model.modules() if id(it) not in skipped for change in _as_norm(it)]
    for change in changes:
        change()
    # A library of plain GEMMs changes only the Linears.
    if any(isinstance(it, Extension) or "_cubinery" in vars(it) for it in model.modules()):
        for change in (*norms, *patches):
            change()
    return model


def _settings(given: Settings, names_library: bool, earlier: Any) -> Settings:
    """What a second `convert` does not say stays as a module that was taken over before has it."""
    if earlier is None:
        return given
    return Settings(given[0] if names_library else earlier._library_name, given[1] or earlier._batch_invariant)


def is_unquantized(module: nn.Module) -> bool:
    """Whether it is a `torch.nn.Linear` that multiplies by its weight as it is."""
    return type(module) is nn.Linear and not _fp8_layers.is_compressed(module)


def projection_of(module: nn.Module) -> type[Projection] | None:
    if isinstance(module, Projection):
        return type(module)
    return next((it for it in _PROJECTIONS if it.stands_for(module)), None)


def stored_weight(module: Any) -> Weight | None:
    """Of a linear layer of any kind, whatever hooks it has."""
    if type(module) in (nn.Linear, Linear) and not _fp8_layers.is_compressed(module):
        return Weight(module.weight, module.bias)
    return kind._weight(module) if (kind := projection_of(module)) else None


def _skipped(model: nn.Module, names: Sequence[str]) -> set[int]:
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else None
    if listed is None or not all(isinstance(it, str) for it in listed):
        raise ArgumentError(f"skip is {names!r}; it must be a list of modules' names, such as ['lm_head']")
    found: set[int] = set()
    for name in listed:
        modules = model.named_modules(remove_duplicate=False)
        matches = [it for path, it in modules if fnmatchcase(path, name) or fnmatchcase(path, f"*.{name}")]
        if not matches:
            raise ArgumentError(f"skip has {name!r}, and no module has that name; model.named_modules() lists them")
        found.update(id(inner) for it in matches for inner in it.modules())
    return found


def _become_linear(linear: nn.Module, how: Settings) -> None:
    linear.__class__ = Linear
    vars(linear).update(how.attributes, _converted=True)
    redirect(linear, lambda function: function is nn.Linear.forward)


def _as_gated(module: nn.Module, how: Settings) -> Change:
    own = own_class_of(module)
    own = ThreeProjections if own.forward is nn.Module.forward else own
    if loss := what_gating_loses(own, module):
        raise Unproven(f"{own.__name__} {loss}")
    try:
        return partial(become_gated, module, GatedMLP, own, prove(own, module), {**how.attributes, "_converted": True})
    except Unproven as why:
        raise Unproven(f"{own.__name__}'s forward {why}") from None


def _extended(
    module: Any, extension: type[Extension], kernels: Kernels, served: Cases, form: Form, formulas: tuple = ()
) -> list[Change]:
    given = {**kernels.how.attributes, "_converted": True, **attributes(served, form, formulas)}
    return [partial(extend, module, extension, **given)] if served or isinstance(module, extension) else []


def _as_projection(module: nn.Module, kernels: Kernels) -> list[Change]:
    if not (kind := projection_of(module)) or not (weight := stored_weight(module)):
        return []
    return _extended(module, kind, kernels, linear_cases(Form.of(weight), kernels), Form.of(weight))


def _as_patch_embedding(module: nn.Module, kernels: Kernels) -> list[Change]:
    form = Form(biased=module.bias is not None)
    return _extended(module, PatchEmbedding, kernels, linear_cases(form, kernels), form)


def _as_fused(module: nn.Module, kernels: Kernels) -> list[Change]:
    own, projections = own_class_of(module), sum(stored_weight(it) is not None for it in module.children())
    if 1 <= projections <= 3 and _is_extensible(own):
        with suppress(Unproven):
            formulas = prove(own, module, gated=False)
            if weight := stored_weight(module._modules[formulas[0].gate]):
                served = fusion_cases(formulas[0], form := Form.of(weight), kernels)
                return _extended(module, FusedMLP, kernels, served, form, formulas)
    return []


def _as_norm(module: nn.Module) -> list[Change]:
    if may_be_a_norm(module) and _is_extensible(own := own_class_of(module)):
        with suppress(Unproven):
            return [partial(extend, module, FusedNorm, **attributes(formulas=prove_norm(own, module)))]
    return []


def _is_extensible(cls: type) -> bool:
    """Torch's own modules are known to other code by their exact classes."""
    return not cls.__module__.startswith("torch.") and can_extend(cls)


def _as_experts(model: nn.Module, skipped: set[int], kernels: Kernels) -> Iterator[Change]:
    """The implementation is named in a config, which many modules share."""
    sharing: dict[int, list[Any]] = {}
    for module in filter(_experts.is_experts, model.modules()):
        sharing.setdefault(id(module.config), []).append(module)
    for modules in sharing.values():
        if any(map(_experts.obstacle, modules)):
            continue
        left = _experts.Takeover(kernels.how)
        plans = [left if id(it) in skipped else _experts.plan(it, kernels) for it in modules]
        if any(it.served for it in plans):
            yield from (partial(setattr, it, "_cubinery", plan) for it, plan in zip(modules, plans, strict=True))
            name = _experts.name_over(_experts.stock_of(modules[0]))
            # The public attribute would also set it for the configs inside this one.
            yield partial(setattr, modules[0].config, "_experts_implementation_internal", name)
