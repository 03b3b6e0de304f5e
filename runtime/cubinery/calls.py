"""One call's arguments: what identifies its shape, and the work that is done anew for every call."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Callable
from typing import Any

from cubinery import arrays
from cubinery.errors import ArgumentError
from cubinery.kernel import Kernel
from cubinery.launcher import Launcher
from cubinery.operations import Form
from cubinery.problem import SCALARS, Problem

#: A key holds these bits of each address, so that a call which finds its key is aligned as the checked one was.
_LOW_BITS = 127
#: The classes seen so far that are torch tensors.
_torch_types: set[type] = set()


def summarise(form: Form, values: tuple, options: tuple, stream: int | None) -> tuple[tuple, list[Any]]:
    """A key that is equal for calls which need the same checks and kernel, and the addresses and numbers.

    This runs on every call.
    """
    key: list[Any] = [form, options]
    given = []
    for position, value in enumerate(values):
        if value is None:
            continue
        kind = type(value)
        if kind in _torch_types:
            address = value.data_ptr()
            key += (
                position,
                value.shape,
                value.stride(),
                value.dtype,
                value.device,
                value.requires_grad,
                address & _LOW_BITS if address else None,
            )
            given.append(address)
        elif kind is float or kind is int:
            key += position, kind, value == 0
            given.append(value)
        elif arrays.is_torch(value):
            _torch_types.add(kind)
            return summarise(form, values, options, stream)
        elif (number := _number(value)) is not None:
            key += position, type(number), number == 0
            given.append(number)
        else:
            array = arrays.describe(form.values[position], value, _stream_of(values, stream))
            key += position, array[:-1], array.address & _LOW_BITS
            given.append(array.address)
    return tuple(key), given


def _number(value: Any) -> int | float | None:
    """Also from NumPy's scalars."""
    return (
        int(value) if isinstance(value, numbers.Integral) else float(value) if isinstance(value, numbers.Real) else None
    )


def _stream_of(values: tuple, stream: int | None) -> int:
    return arrays.owner_stream(values[0]) if stream is None else stream


def check(form: Form, values: tuple, options: tuple, stream: int | None) -> Problem:
    found, scalars = {}, {}
    for name, value in zip(form.values, values, strict=True):
        if (number := _number(value)) is not None and name in SCALARS:
            scalars[name] = number
        elif value is not None or name in ("a", "b", "sfa", "sfb", *SCALARS):
            found[name] = arrays.describe(name, value, _stream_of(values, stream))
    return Problem(form.op, found, scalars, dict(zip(form.options, options, strict=True)))


class Call:
    """All calls with one key."""

    def __init__(self, form: Form, values: tuple, problem: Problem, kernel: Kernel | None) -> None:
        named = {name: value for name, value in zip(form.values, values, strict=True) if value is not None}
        from_torch = arrays.is_torch(named["a"])
        self._launcher = Launcher(problem, kernel, list(named), from_torch)
        self._results = [(name, form.values.index(name)) for name in form.results]
        self._differentiable = [name for name, value in named.items() if arrays.is_torch(value) and value.requires_grad]
        self._ordinal = problem.device
        # Unlike torch.cuda.current_stream, this makes no Stream object, which would cost as much as the launch.
        self._torch_stream = sys.modules["torch"]._C._cuda_getCurrentRawStream if from_torch else None

    def _expect_no_gradient(self) -> None:
        if sys.modules["torch"].is_grad_enabled():
            raise ArgumentError(
                f"{self._differentiable[0]} requires a gradient, which this call would drop. "
                "Call it under torch.no_grad(), or detach the tensor."
            )

    def _current_stream(self, values: tuple) -> int:
        return self._torch_stream(self._ordinal) if self._torch_stream else arrays.owner_stream(values[0])

    def _returned(self, values: tuple, made: dict[str, Any]) -> Any:
        results = [made.get(name, values[position]) for name, position in self._results]
        return results[0] if len(results) == 1 else tuple(results)

    def run(self, values: tuple, given: list[Any], stream: int | None) -> Any:
        if self._differentiable:
            self._expect_no_gradient()
        made = self._launcher.allocate(given, stream)
        self._launcher.launch(given, self._current_stream(values) if stream is None else stream)
        return self._returned(values, made)

    def bind(self, values: tuple, given: list[Any], stream: int | None) -> Callable[[], Any]:
        """Takes this object over. The closures keep the arrays alive."""
        if self._differentiable:
            self._expect_no_gradient()
        launcher = self._launcher
        made = launcher.allocate(given, stream)
        results = self._returned(values, made)
        launcher.patch(given)

        def call() -> Any:
            handle = self._current_stream(values) if stream is None else stream
            if launcher.needs_scratch:
                # Scratch kept from call to call would be shared by graphs that replay at the same time.
                renewed, _scratch = launcher.renew_scratch(given, stream)
                launcher.launch(renewed, handle)
            else:
                launcher.launch(given, handle, patched=True)
            return results

        return call
