"""The experts implementation "cubinery" in transformers' registry. transformers is never imported here."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

import torch
from torch import Tensor, nn

from cubinery._traced.operators import is_exporting
from cubinery.torch._formulas import Formula, prove_gate
from cubinery.torch._gradients import Settings
from cubinery.torch._interpreter import Unproven
from cubinery.torch._moe import layer
from cubinery.torch._operands import prepare
from cubinery.torch._served import EVERY_CASE, Cases, Kernels

NAME = "cubinery"
_REGISTRY = "transformers.integrations.moe"
_PARAMETERS = {"gate_up_proj", "up_proj", "down_proj", "gate_up_proj_bias", "up_proj_bias", "down_proj_bias"}


class Takeover:
    """How one experts module runs: with the gate in the epilogue, else in torch, else as it did before."""

    def __init__(self, how: Settings, fused: Cases = (), unfused: Cases = ()) -> None:
        self.how, self.fused, self.unfused = how, fused, unfused
        #: Empty if the gate is none of the kernels'. `None` until the first call of a copy has proved it again.
        self.formulas: tuple[Formula, ...] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "formulas": None}


def is_experts(module: nn.Module) -> bool:
    """Whether its `forward` asks the registry."""
    asks = hasattr(type(module).forward, "__wrapped__") and hasattr(module, "_apply_gate")
    return asks and hasattr(module, "is_transposed") and hasattr(module, "config")


def obstacle(module: nn.Module) -> str | None:
    """Why the kernels cannot take such a module."""
    if getattr(module, "has_post_expert_norm", False):
        return "it has a norm after each expert"
    for name, parameter in module.named_parameters():
        if name not in _PARAMETERS:
            return f"it also holds {name}"
        if parameter.element_size() < 2 or not parameter.is_floating_point():
            return f"its weights are {parameter.dtype}"
        if any(size % 8 for size in parameter.shape[1:]):
            return "its sizes are not multiples of 8"
    return None


def _operands(module: Any) -> tuple:
    up = "gate_up_proj" if module.has_gate else "up_proj"
    w_up, w_down = getattr(module, up), module.down_proj
    biases = (getattr(module, f"{up}_bias"), module.down_proj_bias) if module.has_bias else (None, None)
    return (w_up.mT, w_down.mT, *biases) if module.is_transposed else (w_up, w_down, *biases)


def _formulas(module: Any) -> tuple[Formula, ...]:
    with suppress(Unproven):
        return prove_gate(module, "_apply_gate") if module.has_gate else ()
    return ()


def _probe(
    empty: Callable[..., Tensor], differentiates: bool, how: Settings, gate: str | None, transposed: bool, biased: bool
) -> Tensor:
    weights = (empty(2, k, n).mT if transposed else empty(2, n, k) for n, k in ((16, 8), (8, 8)))
    operands = (empty(8, 8), *weights, *((empty(2, 16), empty(2, 8)) if biased else (None, None)))
    ids = torch.empty(8, 2, dtype=torch.int64, device="meta")
    return layer(operands, ids, empty(8, 2), (gate, "concat") if gate else _first_half, differentiates, how)


def _first_half(rows: Tensor) -> Tensor:
    return rows[:, :8]


def plan(module: Any, kernels: Kernels) -> Takeover:
    made = Takeover(kernels.how)
    made.formulas, layout = _formulas(module), (bool(module.is_transposed), bool(module.has_bias))
    made.fused = kernels.cases(_probe, made.formulas[0].activation, *layout) if made.formulas else ()
    made.unfused = kernels.cases(_probe, None, *layout)
    return made


def name_over(stock: str) -> str:
    """Registers the implementation that `convert` sets. Other models may share the config, and keep to `stock`."""
    name = f"{NAME} over {stock}"
    sys.modules[_REGISTRY].ALL_EXPERTS_FUNCTIONS.register(name, forward)
    return name


def is_chosen(module: Any) -> bool:
    name = module.config._experts_implementation or ""
    return name == NAME or (name.startswith(NAME) and "_cubinery" in module.__dict__)


def stock_of(module: Any) -> str:
    name = module.config._experts_implementation
    return "eager" if name in (None, NAME) else name.removeprefix(f"{NAME} over ")


def takeover_of(module: nn.Module) -> Takeover:
    """Without `convert`, the user has asked for this implementation by name, so a missing kernel is an error."""
    if "_cubinery" not in module.__dict__:
        cases = () if obstacle(module) else EVERY_CASE
        module._cubinery = Takeover(Settings("", False), cases, cases)
    return module._cubinery


def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if is_chosen(self) and (out := _run(self, hidden_states, top_k_index, top_k_weights)) is not None:
        return out
    stock = sys.modules[_REGISTRY].ALL_EXPERTS_FUNCTIONS.get(stock_of(self), type(self).forward.__wrapped__)
    return stock(self, hidden_states, top_k_index, top_k_weights)


def _run(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor | None:
    takeover = takeover_of(self)
    if takeover.formulas is None and not torch.compiler.is_compiling():
        takeover.formulas = _formulas(self)
    takes = (takeover.fused or takeover.unfused) and hidden_states.dim() == 2
    prepared = prepare((hidden_states, *_operands(self)), True) if takes else None
    if prepared is not None and not (prepared[0] and is_exporting()):
        differentiates, operands = prepared
        case, gate = (operands[0].dtype, differentiates), None
        if case in takeover.unfused:
            gate = self._apply_gate if self.has_gate else self.act_fn
        for it in (takeover.formulas or ()) if case in takeover.fused else ():
            if it.guard(self, it.constants):
                gate = it.activation, "concat"
        if gate is not None:
            out = layer(operands, top_k_index, top_k_weights, gate, differentiates, takeover.how)
            return out.to(hidden_states.dtype)
    return None


def _register(registry: Any) -> None:
    if hasattr(registry, "ALL_EXPERTS_FUNCTIONS"):
        # A pickled model may name any of these.
        for name in (NAME, *(f"{NAME} over {stock}" for stock in ("eager", *registry.ALL_EXPERTS_FUNCTIONS))):
            registry.ALL_EXPERTS_FUNCTIONS.register(name, forward)


class _OnImport:
    """A finder that waits for the registry's module, since to import it here would take seconds."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _REGISTRY else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_register(module: Any) -> None:
                execute(module)
                _register(module)

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


if _REGISTRY in sys.modules:
    _register(sys.modules[_REGISTRY])
else:
    sys.meta_path.insert(0, _OnImport())
