"""Modules that take over the weights of torch's."""

from __future__ import annotations

import copy
import inspect
import warnings
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from cubinery.errors import ArgumentError
from cubinery.library import Library
from cubinery.torch._exported import differentiable_gate, differentiable_linear
from cubinery.torch._formulas import Formula, prove
from cubinery.torch._gradients import GATES, Settings, expect_gate, multiply
from cubinery.torch._interpreter import Unproven, is_unhooked
from cubinery.torch._operands import PLAIN_TENSORS, prepare
from cubinery.torch._served import EVERY_CASE

_ABSENT = object()
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
#: What a class may define, though `GatedMLP` has its own.
_REPLACEABLE = {"__init__", "forward", "extra_repr", "activation", "__module__", "__doc__", "__annotations__"}
_REPLACEABLE |= {"__firstlineno__", "__static_attributes__", "__dict__", "__weakref__"}


class Linear(nn.Linear):
    """`torch.nn.Linear` on cubinery's kernels, with the same arguments, parameters and state-dict keys."""

    #: Set by `convert`: what the kernels do not take is left to torch, and the output is contiguous.
    _converted = False
    _batch_invariant = False

    def __init__(
        self, *arguments: Any, library: Library | None = None, batch_invariant: bool = False, **keywords: Any
    ) -> None:
        super().__init__(*arguments, **keywords)
        self.__dict__.update(Settings.of(library, batch_invariant).attributes)

    @classmethod
    def from_module(cls, linear: nn.Linear, *, library: Library | None = None, batch_invariant: bool = False) -> Linear:
        """It shares the other's parameters and buffers, so tied weights and optimisers go on working.

        It has the other's attributes, and the hooks that the other has now.
        """
        _expect_plain("the module", linear)
        made = cls(linear.in_features, linear.out_features, bias=False, device="meta")
        made.__dict__.update(_state(linear), **Settings.of(library, batch_invariant).attributes)
        return made

    def forward(self, input: Tensor) -> Tensor:
        # Reading an attribute of a module costs a microsecond. A pruned or parametrized one is not among these.
        parameters = self._parameters
        weight = parameters["weight"] if "weight" in parameters else self.weight  # noqa: SIM401
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
        if (prepared := prepare((input, weight, bias), self._converted)) is None:
            return F.linear(input, weight, bias)
        differentiates, (x, weight, bias) = prepared
        if differentiates:
            out = differentiable_linear(x, weight, bias, self._library_name, self._batch_invariant)
        else:
            out = multiply(self._library_name, self._batch_invariant, "gemm", x, weight, rowvec_bias=bias)
        return out.contiguous() if self._converted else out


class GatedMLP(nn.Module):
    """`down_proj(gate(gate_proj(x), up_proj(x)))` in two launches. It shares the three modules' parameters.

    While `gate_proj` or `up_proj` is wrapped or has a hook, each is called as a module, and torch applies the gate.
    """

    _converted = _batch_invariant = False
    #: The class of the module that this was made from. Its `forward` runs when none of `_formulas` holds.
    _own_class: Any = None
    _formulas: tuple[Formula, ...] = ()

    def __init__(
        self,
        gate_proj: nn.Linear,
        up_proj: nn.Linear,
        down_proj: nn.Linear,
        *,
        activation: str = "swiglu",
        library: Library | None = None,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__()
        expect_gate(activation)
        for name, linear in zip(_PROJECTIONS, (gate_proj, up_proj, down_proj), strict=True):
            _expect_plain(name, linear)
            setattr(self, name, Linear.from_module(linear, library=library, batch_invariant=batch_invariant))
        if gate_proj.weight.shape != up_proj.weight.shape or (gate_proj.bias is None) != (up_proj.bias is None):
            raise ArgumentError(f"gate_proj is {gate_proj} and up_proj {up_proj}; they must be alike")
        self.__dict__.update(Settings.of(library, batch_invariant).attributes, activation=activation)

    @classmethod
    def from_module(
        cls,
        mlp: nn.Module,
        *,
        activation: str | None = None,
        library: Library | None = None,
        batch_invariant: bool = False,
    ) -> GatedMLP:
        """From a module whose `forward` is a gated MLP. With `activation`, that gate takes the place of `act_fn`.

        It shares the other's parameters and buffers, and has its attributes and the hooks that it has now.
        """
        made, own_class = shallow_copy(mlp), own_class_of(mlp)
        if activation is not None:
            _replace_activation(made, activation)
        if own_class is None or own_class.forward is nn.Module.forward:
            own_class = ThreeProjections
        if loss := what_gating_loses(own_class, mlp):
            raise ArgumentError(f"{type(mlp).__name__} {loss}, which a GatedMLP would lose")
        try:
            formulas = prove(own_class, made)
        except Unproven as why:
            _expect_only_the_forward_to_differ(made, why)
            warnings.warn(f"{own_class.__name__} is not fused, and runs its own forward, which {why}.", stacklevel=2)
            formulas = ()
        if formulas and activation not in (None, formulas[0].activation):
            raise ArgumentError(f"activation is {activation!r}, but the forward computes {formulas[0].activation}")
        for name, child in made._modules.items():
            if _is_plain(child):
                made._modules[name] = Linear.from_module(child, library=library, batch_invariant=batch_invariant)
        become_gated(made, cls, own_class, formulas, Settings.of(library, batch_invariant).attributes)
        return made

    def forward(self, x: Any = _ABSENT, *arguments: Any, **keywords: Any) -> Any:
        own_class, children = self._own_class, self._modules
        if own_class is None:
            if x is _ABSENT or arguments or keywords:
                raise TypeError("GatedMLP.forward() takes one argument, x")
            gate, up = children["gate_proj"], children["up_proj"]
            if (hidden := self._fused(x, gate, up, self.activation, None)) is None:
                hidden = GATES[self.activation][0](gate(x)) * up(x)
            return children["down_proj"](hidden)
        if x is _ABSENT:
            return own_class.forward(self, *arguments, **keywords)
        for gate, up, down, activation, gate_half, guard, constants in () if arguments or keywords else self._formulas:
            if guard(self, constants):
                hidden = self._fused(x, children.get(gate), children.get(up), activation, gate_half)
                if hidden is not None:
                    return children[down](hidden)
        return own_class.forward(self, x, *arguments, **keywords)

    def _fused(self, x: Tensor, gate: Any, up: Any, activation: str, gate_half: int | None) -> Tensor | None:
        how = self._library_name, self._batch_invariant
        return fused_gate(x, gate, up, activation, gate_half, how, EVERY_CASE if self._converted else None)

    def __getattr__(self, name: str) -> Any:
        """Also the methods and constants of the class that this was made from."""
        own_class = self.__dict__.get("_own_class")
        if own_class is None or name in self._modules or name.startswith("__") or not hasattr(own_class, name):
            return super().__getattr__(name)
        found = inspect.getattr_static(own_class, name)
        return found.__get__(self, own_class) if hasattr(found, "__get__") else found

    def __setattr__(self, name: str, value: Any) -> None:
        """Another `activation` takes the place of `act_fn`, as in `from_module`."""
        if name == "activation" and self._own_class is not None and vars(self).get(name) in GATES:
            changed = shallow_copy(self)
            _replace_activation(changed, value)
            with suppress(Unproven):
                if (formulas := prove(self._own_class, changed))[0].activation == value:
                    return self.__dict__.update(vars(changed), _formulas=formulas, activation=value)
            raise ArgumentError(f"the forward of {self._own_class.__name__} does not take its gate from act_fn")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "_formulas"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The formulas are proved again, since the class may have changed since this was saved."""
        super().__setstate__(state)
        if "_library_name" not in state:
            self._library_name = self.gate_proj._library_name
        if self._own_class is not None:
            with suppress(Unproven):
                self._formulas = prove(self._own_class, self)

    def extra_repr(self) -> str:
        if self._own_class is None:
            return f"activation={self.activation}"
        return f"activation={self._formulas[0].activation}" if self._formulas else "not fused"


class ThreeProjections(nn.Module):
    """What a module with no `forward` of its own is taken to compute."""

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def fused_gate(
    x: Tensor, gate: Any, up: Any, activation: str, gate_half: int | None, how: tuple[str, bool], served: tuple | None
) -> Tensor | None:
    """The gate's output, or None if the projections must be called as modules.

    `served` has the cases that the kernels take. Without it, any other is an error.
    """
    if not (_is_bare(gate) and _is_bare(up)) or has_global_hooks():
        return None
    if (weights := _weights(gate._parameters, up._parameters, gate_half)) is None:
        return None
    if (prepared := prepare((x, *weights), served is not None)) is None:
        return None
    differentiates, (x, gate, up, gate_bias, up_bias) = prepared
    if served is not None and (x.dtype, differentiates) not in served:
        return None
    bias = None if gate_bias is None else torch.cat((gate_bias, up_bias))
    if differentiates:
        return differentiable_gate(x, gate, up, bias, activation, *how)
    return multiply(*how, "gemm_gated", x, (gate, up), activation=activation, rowvec_bias=bias)


def own_class_of(module: nn.Module) -> Any:
    """The class that it had before it was taken over."""
    return module._own_class if hasattr(type(module), "_own_class") else type(module)


def _is_bare(module: Any) -> bool:
    kind = type(module)
    return (kind is Linear or kind is nn.Linear) and is_unhooked(module)


def has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def _weights(gate: dict, up: dict, gate_half: int | None) -> tuple | None:
    """From two projections' parameters: both weights and both biases, or None if they make no pair."""
    if "weight" not in gate or "bias" not in gate or "weight" not in up or "bias" not in up:
        return None
    weight, bias = gate["weight"], gate["bias"]
    if gate_half is None:
        alike = weight.shape == up["weight"].shape and (bias is None) == (up["bias"] is None)
        return (weight, up["weight"], bias, up["bias"]) if alike else None
    if type(weight) not in PLAIN_TENSORS or weight.shape[0] % 2:
        return None
    halves, biases = weight.chunk(2), (None, None) if bias is None else bias.chunk(2)
    return halves[gate_half], halves[1 - gate_half], biases[gate_half], biases[1 - gate_half]


def _is_plain(module: Any) -> bool:
    return type(module) in (nn.Linear, Linear) and "forward" not in vars(module)


def _expect_plain(name: str, linear: nn.Module) -> None:
    if not _is_plain(linear):
        what = "has a forward of its own" if "forward" in vars(linear) else f"is a {type(linear).__name__}"
        raise ArgumentError(f"{name} {what}; only a plain torch.nn.Linear can be taken over")


def _state(module: nn.Module) -> dict[str, Any]:
    """The attributes, with tables of parameters, children and hooks of their own."""
    tables, state = vars(nn.Module()), nn.Module.__getstate__(module)
    return {key: copy.copy(value) if key in tables else value for key, value in state.items()}


def shallow_copy(module: nn.Module) -> Any:
    made = object.__new__(type(module))
    vars(made).update(_state(module))
    return made


def _replace_activation(mlp: nn.Module, activation: str) -> None:
    expect_gate(activation)
    if held := [key for key in mlp.state_dict() if key.startswith("act_fn.")]:
        raise ArgumentError(f"{type(mlp).__name__} also holds {held[0]}, which a GatedMLP would lose")
    mlp.act_fn = {"swiglu": nn.SiLU(), "geglu": nn.GELU("tanh"), "reglu": nn.ReLU(), "glu": nn.Sigmoid()}[activation]


def _expect_only_the_forward_to_differ(mlp: nn.Module, why: Unproven) -> None:
    if missing := [name for name in _PROJECTIONS if not hasattr(mlp, name)]:
        raise ArgumentError(
            f"{type(mlp).__name__} has no {missing[0]}, and its forward {why}. Pass its three modules to GatedMLP."
        )
    try:
        prove(ThreeProjections, mlp)
    except Unproven:
        function = getattr(mlp, "act_fn", None)
        raise ArgumentError(
            f"act_fn is {function}, which names no gate. Pass activation=: {', '.join(GATES)}"
        ) from None


def what_gating_loses(cls: type, module: nn.Module) -> str | None:
    """What a module of this class would no longer do as a `GatedMLP`."""
    if "forward" in vars(module):
        return "has been given another forward"
    for base in (it for it in cls.__mro__ if it not in nn.Module.__mro__):
        for name, member in vars(base).items():
            calls_super = name != "__init__" and "__class__" in getattr(
                getattr(member, "__code__", None), "co_freevars", ()
            )
            is_special = name == "__slots__" or (name.startswith("__") and callable(member))
            if name not in _REPLACEABLE and (hasattr(GatedMLP, name) or is_special or getattr(member, "fset", None)):
                return f"defines {name}"
            if calls_super:
                return f"calls super() in {name}"
    return None


def become_gated(module: nn.Module, cls: type, own_class: type, formulas: tuple[Formula, ...], settings: dict) -> None:
    if formulas and not hasattr(module, "activation"):
        module.activation = formulas[0].activation
    module.__class__ = cls
    vars(module).update(settings, _own_class=own_class, _formulas=formulas)
