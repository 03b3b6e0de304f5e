"""Faster `forward`s for other libraries' modules. Such a module gets a subclass of its class, so `isinstance` holds."""

from __future__ import annotations

import sys
from abc import ABCMeta
from collections.abc import Callable
from functools import cache, wraps
from types import FunctionType
from typing import Any, Generic

from torch import Tensor, nn

from cubinery._device.torch_private import is_exporting
from cubinery.torch._findings import Examined, findings_of
from cubinery.torch._fusion import run_fused
from cubinery.torch._gradients import Settings
from cubinery.torch._linear import redirect
from cubinery.torch._operands import transposed
from cubinery.torch._proof.formulas import prove
from cubinery.torch._served import Cases, Kernels
from cubinery.torch._weights import Form, Weight, linear, prepare_layer


class Extension(Examined):
    #: As that class had it when this one was made.
    _own_forward: Any
    _library_name, _batch_invariant = "", False

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return _new, type(self).__bases__, self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # As earlier releases pickled them.
        if how := state.pop("_how", None):
            state.update(how.attributes, _converted=True, _form=Form(biased=state.pop("_biased", False)))
        if "_findings" not in state and "_served" in state:
            state["_findings"] = state.pop("_served"), state.pop("_form", ())
        super().__setstate__(state)


@cache
def _subclass(extension: Any, own: Any) -> type:
    # Export and fx read the signature. A wrapper in place of this copy would cost each call time, compiled or not.
    shared = extension.forward
    forward = wraps(own.forward)(FunctionType(shared.__code__, shared.__globals__, closure=shared.__closure__))
    weight = {"_weight": extension._weight} if issubclass(extension, Projection) else {}
    members = {"_own_class": own, "_own_forward": own.forward, "forward": forward, **weight}
    return type(own.__name__, (extension, own), members)


def _new(extension: type, own: type) -> Any:
    return object.__new__(_subclass(extension, own))


def can_extend(cls: type) -> bool:
    """To make a subclass must run none of the user's code."""
    hooked = (it for it in cls.__mro__ if "__init_subclass__" in vars(it) and it not in (object, Generic))
    return type(cls) in (type, ABCMeta) and not any(hooked)


def extend(module: nn.Module, extension: type[Extension], **attributes: Any) -> None:
    if not isinstance(module, extension):
        old, module.__class__ = type(module).forward, type(_new(extension, type(module)))
        redirect(module, lambda function: function is old)
    vars(module).update(attributes)


def own_class_of(module: nn.Module) -> Any:
    """The class that it had before it was taken over."""
    return module._own_class if isinstance(module, Examined) else type(module)


def has_class(module: nn.Module, home: str, name: str) -> bool:
    """Of a library that may not be imported."""
    return own_class_of(module) is getattr(sys.modules.get(home), name, NotImplemented)


def _probe(empty: Callable[..., Tensor], differentiates: bool, how: Settings, form: Form) -> Tensor:
    return linear(how, empty(8, 16), form.example(empty, 16, 16), differentiates)


def linear_cases(form: Form, kernels: Kernels) -> Cases:
    return kernels.cases(_probe, form)


class Projection(Extension):
    """A linear layer that is no plain `torch.nn.Linear`. `convert` also calls these methods on the module as it was."""

    @staticmethod
    def stands_for(module: nn.Module) -> bool:
        return False

    def _weight(self) -> Weight | None:
        """None if the kernels cannot take it."""
        raise NotImplementedError

    def _in_torch(self, x: Tensor) -> Tensor:
        return super().forward(x)

    def forward(self, *arguments: Any, **keywords: Any) -> Tensor:
        [x], weight, found = (*arguments, *keywords.values()), self._weight(), findings_of(self)
        if weight is None or not found.form.serves(weight) or (prepared := prepare_layer(x, (weight,), True)) is None:
            return self._in_torch(x)
        differentiates, taken, (weight,) = prepared
        # An exported program would lose the gradient of a quantised layer's input.
        if (taken.dtype, differentiates) not in found.served or (
            differentiates and weight.is_quantized and is_exporting()
        ):
            return self._in_torch(x)
        return linear(Settings(self._library_name, self._batch_invariant), taken, weight, differentiates).contiguous()


class Conv1D(Projection):
    """GPT-2's linear layer, whose weight is `(in, out)`."""

    @staticmethod
    def stands_for(module: nn.Module) -> bool:
        return has_class(module, "transformers.pytorch_utils", "Conv1D")

    def _weight(self) -> Weight | None:
        return Weight(transposed(self.weight), self.bias) if self.weight.dim() == 2 else None


class FusedMLP(Extension):
    """Its gate or its activation runs in the epilogue of the projection before it."""

    def _prove(self) -> tuple:
        return prove(self._own_class, self, gated=False)

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        is_usual, found = len(arguments) == 1 and not keywords, findings_of(self)
        out = run_fused(self, found.formulas, arguments[0], found.served, found.form) if is_usual else None
        return super().forward(*arguments, **keywords) if out is None else out

    def extra_repr(self) -> str:
        fused = [f"fused={it.activation}" for it in self._findings.formulas[:1]]
        return ", ".join(filter(None, (super().extra_repr(), *fused)))
