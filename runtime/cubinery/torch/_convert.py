"""`convert`: which of a model's modules are taken over, and how."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

from cubinery.errors import ArgumentError
from cubinery.library import Library, named
from cubinery.torch import _experts
from cubinery.torch._extensions import (
    Conv1D,
    Extension,
    FusedMLP,
    can_extend,
    extend,
    fusion_cases,
    has_bias,
    probe_linear,
)
from cubinery.torch._formulas import prove
from cubinery.torch._gradients import Settings
from cubinery.torch._interpreter import Unproven
from cubinery.torch._modules import (
    GatedMLP,
    Linear,
    ThreeProjections,
    become_gated,
    own_class_of,
    shallow_copy,
    what_gating_loses,
)
from cubinery.torch._served import Cases, Kernels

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
    """In place, put a model's linear layers, MLPs and experts on cubinery's kernels.

    Each plain `torch.nn.Linear` becomes a `Linear`. MLPs, GPT-2's `Conv1D` and transformers' experts are taken over
    where `library` has their kernels. A module of a `gated` class becomes a `GatedMLP` whether it has them or not, or
    gets a warning if its `forward` is no gated MLP. `skip` names modules to leave with all that they hold: a whole
    name or its end, such as "lm_head", in which `*` matches anything. `coverage` then tells what runs where.

    The model computes what it did: the modules keep their identity, attributes and hooks, and torch runs whatever the
    kernels do not take. Returns the model, or its replacement if it is itself a `torch.nn.Linear` or of a `gated`
    class. An error leaves the model unchanged.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"model is of type {type(model).__name__}; it must be a torch.nn.Module")
    classes = list(gated) if isinstance(gated, Iterable) else None
    if classes is None or not all(isinstance(it, type) for it in classes):
        raise ArgumentError(f"gated is {gated!r}; it must be a list of classes, such as [LlamaMLP]")
    kernels = _kernels(model, library, batch_invariant)
    if type(model) is nn.Linear or type(model) in classes:
        model = shallow_copy(model)
        model._modules.update({key: shallow_copy(it) for key, it in model._modules.items() if type(it) is nn.Linear})

    skipped, changes = _skipped(model, skip), list[Change]()
    refusals: dict[str, str] = {}
    for path, module in model.named_modules():
        if id(module) in skipped:
            continue
        if type(module) is nn.Linear:
            changes.append(partial(_become_linear, module, kernels.how))
        elif isinstance(module, (Linear, GatedMLP)):
            # What is not given stays as the module has it.
            given = zip(kernels.how.attributes.items(), (library is not None, batch_invariant), strict=True)
            changes.append(partial(module.__dict__.update, [setting for setting, is_given in given if is_given]))
        elif is_conv1d(module):
            served = kernels.cases(probe_linear, True, has_bias(module))
            changes += _extended(module, Conv1D, kernels, served, _biased=has_bias(module))
        elif "forward" in vars(module) or any(id(it) in skipped for it in module.children()):
            continue
        elif own_class_of(module) in classes:
            try:
                changes.append(_as_gated(module, kernels.how))
            except Unproven as why:
                refusals.setdefault(str(why), path)
        else:
            changes += _as_fused(module, kernels)
    changes += _as_experts(model, skipped, kernels)
    for reason, path in refusals.items():
        warnings.warn(f"{path or 'The model'} is not fused: {reason}. Only its Linears are converted.", stacklevel=2)
    for change in changes:
        change()
    return model


def _kernels(model: nn.Module, library: Library | None, batch_invariant: bool) -> Kernels:
    """What a second `convert` does not say stays as the first had it."""
    how = Settings.of(library, batch_invariant)
    for module in model.modules():
        if isinstance(module, Linear) and module._converted:
            how = Settings(module._library_name if library is None else how[0], how[1] or module._batch_invariant)
            return Kernels(library or named(how.library_name), how)
    return Kernels(library, how)


def is_conv1d(module: nn.Module) -> bool:
    return own_class_of(module) is getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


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
    # A wrapper that replaced `forward`, as accelerate's hooks do, keeps the method that it calls.
    torch_s, ours = MethodType(nn.Linear.forward, linear), MethodType(Linear.forward, linear)
    vars(linear).update({key: ours for key, it in vars(linear).items() if type(it) is MethodType and it == torch_s})


def _as_gated(module: nn.Module, how: Settings) -> Change:
    own = own_class_of(module)
    own = ThreeProjections if own.forward is nn.Module.forward else own
    if loss := what_gating_loses(own, module):
        raise Unproven(f"{own.__name__} {loss}")
    try:
        return partial(become_gated, module, GatedMLP, own, prove(own, module), {**how.attributes, "_converted": True})
    except Unproven as why:
        raise Unproven(f"{own.__name__}'s forward {why}") from None


def _extended(module: Any, extension: type[Extension], kernels: Kernels, served: Cases, **more: Any) -> list[Change]:
    takes = served or isinstance(module, extension)
    return [partial(extend, module, extension, _how=kernels.how, _served=served, **more)] if takes else []


def _as_fused(module: nn.Module, kernels: Kernels) -> list[Change]:
    own, projections = (
        own_class_of(module),
        [it for it in module.children() if type(it) in (nn.Linear, Linear) or is_conv1d(it)],
    )
    # torch's own modules are known to other code by their exact classes.
    if 1 <= len(projections) <= 3 and not own.__module__.startswith("torch.") and can_extend(own):
        with suppress(Unproven):
            formulas = prove(own, module, gated=False)
            served, biased = fusion_cases(module, formulas[0], kernels), has_bias(module._modules[formulas[0].gate])
            return _extended(module, FusedMLP, kernels, served, _formulas=formulas, _biased=biased)
    return []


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
        if any(it.fused or it.unfused for it in plans):
            yield from (partial(setattr, it, "_cubinery", plan) for it, plan in zip(modules, plans, strict=True))
            name = _experts.name_over(_experts.stock_of(modules[0]))
            # The public attribute would also set it for the configs inside this one.
            yield partial(setattr, modules[0].config, "_experts_implementation_internal", name)
