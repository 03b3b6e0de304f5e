"""`Linear`, which takes over the weights of torch's."""

from __future__ import annotations

import copy
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from cubinery.errors import ArgumentError
from cubinery.library import Library
from cubinery.torch import _gradients
from cubinery.torch._exported import differentiable_linear
from cubinery.torch._gradients import Settings
from cubinery.torch._operands import prepare


class Linear(nn.Linear):
    """`torch.nn.Linear` on cubinery's kernels, with the same parameters and state-dict keys, and with gradients.

    It takes bf16 or fp16, follows CUDA autocast, and makes a padded copy of an operand that is misaligned. The output's
    rows are padded to 16 bytes, so it may not be contiguous, except after `convert`. There is no second derivative.

    Args:
        arguments, keywords: Those of `torch.nn.Linear`: `in_features`, `out_features`, `bias`, `device` and `dtype`.
        library: From `cubinery.load`. By default the installed kernels.
        batch_invariant: Make each token's bits in the forward pass independent of the other tokens.
    """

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
        """One that shares another's parameters and buffers, so tied weights and optimisers go on working.

        Args:
            linear: A plain `torch.nn.Linear`. The result has its attributes, and the hooks that it has now.
            library, batch_invariant: As for the class.
        """
        expect_plain("the module", linear)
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
        elif bias is None:
            out = _gradients.multiply(self._library_name, self._batch_invariant, "gemm", x, weight)
        else:
            out = _gradients.multiply(self._library_name, self._batch_invariant, "gemm", x, weight, rowvec_bias=bias)
        return out.contiguous() if self._converted else out


def is_plain(module: Any) -> bool:
    return type(module) in (nn.Linear, Linear) and "forward" not in vars(module)


def expect_plain(name: str, linear: nn.Module) -> None:
    if not is_plain(linear):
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


def redirect(module: Any, is_old: Callable[[Any], bool]) -> None:
    """A wrapper that replaced `forward`, as accelerate's hooks do, keeps the old method. It gets the class's."""
    cls: Any = type(module)
    for key, it in list(vars(module).items()):
        if (
            type(it) is MethodType
            and it.__self__ is module
            and type(it.__func__) is FunctionType
            and is_old(it.__func__)
        ):
            if key == "forward":
                del vars(module)[key]
            else:
                vars(module)[key] = MethodType(cls.forward, module)
