"""Faster `forward`s for other libraries' modules. Such a module gets a subclass of its class, so `isinstance` holds."""

from __future__ import annotations

from abc import ABCMeta
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import Any, Generic

from torch import Tensor, nn

from cubinery.torch import _gradients
from cubinery.torch._exported import differentiable_gate, differentiable_linear
from cubinery.torch._formulas import Formula, prove
from cubinery.torch._gradients import Settings
from cubinery.torch._interpreter import Unproven, is_unhooked
from cubinery.torch._modules import Linear, fused_gate, has_global_hooks
from cubinery.torch._operands import prepare
from cubinery.torch._served import Cases, Kernels

Empty = Callable[..., Tensor]


class Extension(nn.Module):
    _own_class: type
    _how = Settings("", False)
    #: In any other case, the `forward` of the module's own class runs.
    _served: Cases = ()
    #: Whether those are the cases with a bias.
    _biased = False

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return _new, type(self).__bases__, self.__getstate__()


@cache
def _subclass(extension: Any, own: Any) -> type:
    # Export and fx read the signature.
    @wraps(own.forward)
    def forward(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        return extension.forward(self, *arguments, **keywords)

    return type(own.__name__, (extension, own), {"_own_class": own, "forward": forward})


def _new(extension: type, own: type) -> Any:
    return object.__new__(_subclass(extension, own))


def can_extend(cls: type) -> bool:
    """To make a subclass must run none of the user's code."""
    hooked = (it for it in cls.__mro__ if "__init_subclass__" in vars(it) and it not in (object, Generic))
    return type(cls) in (type, ABCMeta) and not any(hooked)


def extend(module: nn.Module, extension: type[Extension], **attributes: Any) -> None:
    if not isinstance(module, extension):
        module.__class__ = type(_new(extension, type(module)))
    vars(module).update(attributes)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, differentiates: bool, how: Settings) -> Tensor:
    if differentiates:
        return differentiable_linear(x, weight, bias, *how)
    return _gradients.multiply(*how, "gemm", x, weight, rowvec_bias=bias)


def probe_linear(empty: Empty, differentiates: bool, how: Settings, transposed: bool, biased: bool) -> Tensor:
    weight = empty(8, 8).mT if transposed else empty(8, 8)
    return _linear(empty(8, 8), weight, empty(8) if biased else None, differentiates, how)


class Conv1D(Extension):
    """GPT-2's linear layer, whose weight is `(in, out)`."""

    def forward(self, x: Tensor) -> Tensor:
        prepared = prepare((x, self.weight.mT, self.bias), True)
        served = self._served if self._biased or self.bias is None else ()
        if prepared is None or (prepared[1][0].dtype, prepared[0]) not in served:
            return super().forward(x)
        differentiates, (x, weight, bias) = prepared
        return _linear(x, weight, bias, differentiates, self._how).contiguous()


class FusedMLP(Extension):
    """Its gate, or in inference its activation, runs in the epilogue of the projection before it."""

    _formulas: tuple[Formula, ...] = ()

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        children = self._modules
        for it in self._formulas if len(arguments) == 1 and not keywords else ():
            if not it.guard(self, it.constants) or (not self._biased and has_bias(children.get(it.gate))):
                continue
            if it.up is None:
                hidden = self._activated(arguments[0], children.get(it.gate), it.activation)
            else:
                projections = children.get(it.gate), children.get(it.up)
                hidden = fused_gate(arguments[0], *projections, it.activation, it.gate_half, self._how, self._served)
            if hidden is not None:
                return hidden.contiguous() if it.down is None else children[it.down](hidden)
        return super().forward(*arguments, **keywords)

    def _activated(self, x: Tensor, child: Any, activation: str) -> Tensor | None:
        if not is_projection(child) or not is_unhooked(child) or has_global_hooks():
            return None
        prepared = prepare((x, child.weight.mT if isinstance(child, Conv1D) else child.weight, child.bias), True)
        if prepared is None or prepared[0] or (prepared[1][0].dtype, False) not in self._served:
            return None
        x, weight, bias = prepared[1]
        return _gradients.multiply(*self._how, "gemm_act", x, weight, activation=activation, rowvec_bias=bias)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "_formulas"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The formulas are proved again, since the class may have changed since this was saved."""
        super().__setstate__(state)
        with suppress(Unproven):
            self._formulas = prove(self._own_class, self, gated=False)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, (super().extra_repr(), *(f"fused={it.activation}" for it in self._formulas[:1]))))


def has_bias(module: Any) -> bool:
    return getattr(module, "_parameters", {}).get("bias") is not None


def is_projection(module: Any) -> bool:
    return type(module) is Linear or type(module).__bases__[:1] == (Conv1D,)


def _probe_gate(empty: Empty, differentiates: bool, how: Settings, activation: str, biased: bool) -> Tensor:
    x, gate, up, bias = empty(8, 8), empty(8, 8), empty(8, 8), empty(16) if biased else None
    if differentiates:
        return differentiable_gate(x, gate, up, bias, activation, *how)
    return _gradients.multiply(*how, "gemm_gated", x, (gate, up), activation=activation, rowvec_bias=bias)


def _probe_activation(
    empty: Empty, differentiates: bool, how: Settings, activation: str, biased: bool, transposed: bool
) -> Tensor:
    weight, bias = empty(8, 8).mT if transposed else empty(8, 8), empty(8) if biased else None
    if differentiates:
        return _linear(empty(8, 8), weight, bias, True, how)
    return _gradients.multiply(*how, "gemm_act", empty(8, 8), weight, activation=activation, rowvec_bias=bias)


def fusion_cases(module: nn.Module, formula: Formula, kernels: Kernels) -> Cases:
    first = module._modules[formula.gate]
    biased = has_bias(first)
    if formula.up is not None:
        return kernels.cases(_probe_gate, formula.activation, biased)
    cases = kernels.cases(_probe_activation, formula.activation, biased, not isinstance(first, nn.Linear))
    return tuple((dtype, differentiates) for dtype, differentiates in cases if not differentiates)
