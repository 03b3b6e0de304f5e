"""`GatedMLP`, which is made from three Linears or takes the place of a module's class."""

from __future__ import annotations

import inspect
import warnings
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from cubinery.errors import ArgumentError
from cubinery.library import Library
from cubinery.torch._extensions import own_class_of
from cubinery.torch._findings import Examined, attributes, findings_of
from cubinery.torch._fusion import run_fused
from cubinery.torch._gates import GATES, expect_gate
from cubinery.torch._gradients import Settings
from cubinery.torch._linear import Linear, expect_plain, is_plain, shallow_copy
from cubinery.torch._proof.formulas import Formula, prove
from cubinery.torch._proof.interpreter import Unproven
from cubinery.torch._served import EVERY_CASE

_ABSENT = object()
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
#: The formula of one that is made from three Linears, for each gate.
_BY_NAME = {it: (Formula(*_PROJECTIONS, it, None, lambda module, constants: True, ()),) for it in GATES}
#: What a class may define, though `GatedMLP` has its own.
_REPLACEABLE = {"__init__", "forward", "extra_repr", "activation", "__module__", "__doc__", "__annotations__"}
_REPLACEABLE |= {"__firstlineno__", "__static_attributes__", "__dict__", "__weakref__"}


class GatedMLP(Examined):
    """`down_proj(gate(gate_proj(x)) * up_proj(x))` in two launches, with gradients.

    It treats its input as `Linear` does. While `gate_proj` or `up_proj` is wrapped or has a hook, as with LoRA, each is
    called as a module, and torch applies the gate.

    Args:
        gate_proj, up_proj, down_proj: Plain `torch.nn.Linear`s, whose parameters it shares. The first two are alike.
        activation: "swiglu", "geglu", "reglu" or "glu", as in `cubinery.gemm_gated`.
        library: From `cubinery.load`. By default the installed kernels.
        batch_invariant: Make each token's bits in the forward pass independent of the other tokens.
    """

    _converted = _batch_invariant = False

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
            expect_plain(name, linear)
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
        """One that shares another module's parameters and buffers, and has its attributes and present hooks.

        Args:
            mlp: A module whose `forward` is a gated MLP, such as transformers' `LlamaMLP`.
            activation: A gate to take the place of its `act_fn`. By default the one that it computes.
            library, batch_invariant: As for the class.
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
            if is_plain(child):
                made._modules[name] = Linear.from_module(child, library=library, batch_invariant=batch_invariant)
        become_gated(made, cls, own_class, formulas, Settings.of(library, batch_invariant).attributes)
        return made

    def forward(self, x: Any = _ABSENT, *arguments: Any, **keywords: Any) -> Any:
        own_class, served = self._own_class, EVERY_CASE if self._converted else None
        is_usual = x is not _ABSENT and not arguments and not keywords
        if own_class is not None:
            if is_usual and (out := run_fused(self, findings_of(self).formulas, x, served)) is not None:
                return out
            return own_class.forward(self, *(() if x is _ABSENT else (x,)), *arguments, **keywords)
        if not is_usual:
            raise TypeError("GatedMLP.forward() takes one argument, x")
        if (out := run_fused(self, _BY_NAME[self.activation], x, served)) is not None:
            return out
        return self.down_proj(GATES[self.activation][0](self.gate_proj(x)) * self.up_proj(x))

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
                    return self.__dict__.update(vars(changed), **attributes(formulas=formulas), activation=value)
            raise ArgumentError(f"the forward of {self._own_class.__name__} does not take its gate from act_fn")
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_library_name" not in state:
            self._library_name = self.gate_proj._library_name

    def _prove(self) -> tuple:
        return prove(self._own_class, self)

    def extra_repr(self) -> str:
        if self._own_class is None:
            return f"activation={self.activation}"
        return next((f"activation={it.activation}" for it in self._findings.formulas), "not fused")


class ThreeProjections(nn.Module):
    """What a module with no `forward` of its own is taken to compute."""

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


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
    vars(module).update(settings, _own_class=own_class, **attributes(formulas=formulas))
