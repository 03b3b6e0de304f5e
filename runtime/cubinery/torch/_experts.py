"""The experts implementation "cubinery" in transformers' registries. transformers is never imported here."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

import torch
from torch import Tensor, nn

from cubinery._device.torch_private import is_exporting
from cubinery._spec.block_scales import SCALE_BLOCK
from cubinery.torch._fp8_layers import FINEGRAINED, scaled
from cubinery.torch._gates import Gate
from cubinery.torch._gradients import Settings
from cubinery.torch._moe.layer import MANY_ROWS, can_fuse, layer
from cubinery.torch._operands import transposed
from cubinery.torch._proof.formulas import GateFormula, prove_gate
from cubinery.torch._proof.interpreter import Unproven
from cubinery.torch._served import EVERY_CASE, Cases, Kernels
from cubinery.torch._weights import FP8, Form, Weight, prepare_layer

NAME = "cubinery"
_MOE = "transformers.integrations.moe"
_REGISTRIES = {_MOE: "ALL_EXPERTS_FUNCTIONS", FINEGRAINED: "ALL_FP8_EXPERTS_FUNCTIONS"}
_PARAMETERS = {
    f"{matrix}_proj{part}"
    for matrix in ("gate_up", "up", "down")
    for part in ("", "_bias", "_scale_inv", "_activation_scale")
}


class Takeover:
    """How one experts module runs: with the gate in the epilogue, else in torch, else as it did before."""

    def __init__(self, how: Settings, fused: Cases | None = (), unfused: Cases = ()) -> None:
        """Without `fused`, each call looks for the gate's kernels."""
        self.how, self.fused, self.unfused = how, fused, unfused
        #: Empty if the gate is none of the kernels'. `None` until the first call of a copy has proved it again.
        self.formulas: tuple[GateFormula, ...] | None = None

    @property
    def served(self) -> Cases:
        return (self.fused or ()) + self.unfused

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "formulas": None}


def is_experts(module: nn.Module) -> bool:
    """Whether its `forward` asks the registry."""
    asks = hasattr(module, "_apply_gate") and hasattr(type(module).forward, "__wrapped__")
    return asks and hasattr(module, "is_transposed") and hasattr(module, "config")


def obstacle(module: Any) -> str | None:
    """Why the kernels cannot take such a module."""
    if getattr(module, "has_post_expert_norm", False):
        return "it has a norm after each expert"
    if hasattr(module, "_weights"):
        return None
    for name, parameter in module.named_parameters():
        if name not in _PARAMETERS:
            return f"it also holds {name}"
        is_matrix, is_scaled = name.endswith("proj"), hasattr(module, f"{name}_scale_inv")
        if is_matrix and is_scaled and parameter.dtype == FP8:
            if None in weights_of(module) or any(size % SCALE_BLOCK for size in parameter.shape[1:]):
                return f"its FP8 weights are not made of blocks of {SCALE_BLOCK}x{SCALE_BLOCK}"
        elif is_matrix and (parameter.element_size() < 2 or not parameter.is_floating_point()):
            return f"its weights are {parameter.dtype}"
        elif is_matrix and any(size % 8 for size in parameter.shape[1:]):
            return "its sizes are not multiples of 8"
    return None


def weights_of(module: Any) -> tuple:
    """The first weight and the second, each None if the kernels cannot take it. A module may state its own."""
    if hasattr(module, "_weights"):
        return module._weights()
    return _weight(module, "gate_up_proj" if module.has_gate else "up_proj"), _weight(module, "down_proj")


def _weight(module: Any, name: str) -> Weight | None:
    matrix, bias = getattr(module, name), getattr(module, f"{name}_bias") if module.has_bias else None
    if matrix.dtype == FP8:
        return scaled(matrix, bias, getattr(module, f"{name}_scale_inv"), module.block_size)
    return Weight(transposed(matrix) if module.is_transposed else matrix, bias)


def _formulas(module: Any) -> tuple[GateFormula, ...]:
    with suppress(Unproven):
        return prove_gate(module, "_apply_gate") if module.has_gate else ()
    return ()


def _probe(
    empty: Callable[..., Tensor], differentiates: bool, how: Settings, gate: Gate | None, form: Form, tokens: int
) -> Tensor:
    up, down = (form.example(empty, 2, n, SCALE_BLOCK) for n in (2 * SCALE_BLOCK, SCALE_BLOCK))
    ids, chosen = torch.empty(tokens, 2, dtype=torch.int64, device="meta"), gate or Gate("swiglu").in_torch
    return layer(empty(tokens, SCALE_BLOCK), up, down, ids, empty(tokens, 2), chosen, differentiates, how)


def plan(module: Any, kernels: Kernels) -> Takeover:
    def cases(gate: Gate | None) -> Cases:
        """The kernels for few tokens also serve many, and but for FP8 the reverse."""
        return tuple({it: None for tokens in (8, MANY_ROWS) for it in kernels.cases(_probe, gate, form, tokens)})

    formulas, form = _formulas(module), Form.of(weights_of(module)[0])
    made = Takeover(kernels.how, cases(formulas[0].activation) if formulas else (), cases(None))
    made.formulas = formulas
    return made


def name_over(stock: str) -> str:
    """Registers the implementation that `convert` sets. Other models may share the config, and keep to `stock`."""
    name = f"{NAME} over {stock}"
    for home, registry in _REGISTRIES.items():
        if hasattr(sys.modules.get(home), registry):
            getattr(sys.modules[home], registry).register(name, forward)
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
        how = Settings("", False)
        module._cubinery = Takeover(how) if obstacle(module) else Takeover(how, None, EVERY_CASE)
    return module._cubinery


def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if is_chosen(self) and (out := run(self, hidden_states, top_k_index, top_k_weights)) is not None:
        return out
    # The class of FP8 experts is wrapped once for each of its modules.
    own = asking = type(self).forward
    while own.__code__ is asking.__code__:
        own = own.__wrapped__
    # These are loaded already, and dynamo must not meet `sys.modules`.
    if hasattr(self, "down_proj_scale_inv"):
        from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS as registry
    else:
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS as registry
    return registry.get(stock_of(self), own)(self, hidden_states, top_k_index, top_k_weights)


def run(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor | None:
    takeover = takeover_of(self)
    if takeover.formulas is None and not torch.compiler.is_compiling():
        takeover.formulas = _formulas(self)
    if not takeover.served or hidden_states.dim() != 2:
        return None
    up, down = weights_of(self)
    if up is None or down is None or (prepared := prepare_layer(hidden_states, (up, down), True)) is None:
        return None
    (differentiates, x, (up, down)), how = prepared, takeover.how
    differentiates = differentiates or (top_k_weights.requires_grad and torch.is_grad_enabled())
    if differentiates and (is_exporting() or not isinstance(up.matrix, Tensor)):
        return None
    case, gate = (x.dtype, differentiates), None
    if case in takeover.unfused:
        gate = self._apply_gate if self.has_gate else self.act_fn
    for it in takeover.formulas or ():
        fused = takeover.fused
        served = can_fuse(how, x, up, down, it.activation, differentiates) if fused is None else case in fused
        if served and it.guard(self, it.constants):
            gate = it.activation
            break
    if gate is None:
        return None
    return layer(x, up, down, top_k_index, top_k_weights, gate, differentiates, how).to(hidden_states.dtype)


def _register(home: Any) -> None:
    if registry := getattr(home, _REGISTRIES[home.__name__], None):
        # A pickled model may name any of these.
        for name in (NAME, *(f"{NAME} over {it}" for it in ("eager", *registry) if not it.startswith(NAME))):
            registry.register(name, forward)


class _OnImport:
    """A finder that waits for the registries' modules, since to import them here would take seconds."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _REGISTRIES else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_register(module: Any) -> None:
                execute(module)
                _register(module)

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


for _home in filter(None, map(sys.modules.get, _REGISTRIES)):
    _register(_home)
if not sys.modules.keys() >= _REGISTRIES.keys():
    sys.meta_path.insert(0, _OnImport())
