"""What `cute.compile` returns under `replay`: a captured kernel, which is called as the DSL's own result is."""

from __future__ import annotations

import sys
from dataclasses import is_dataclass
from typing import Any

import cutlass

from cubinery._device import arrays, driver, torch_private
from cubinery._device.frameworks import is_dynamo_tracing, is_torch
from cubinery._device.torch_private import imported_torch
from cubinery._replay.request import Request
from cubinery._spec.signature import Argument, dsl_dtype_name
from cubinery._user.arguments import members
from cubinery._user.kernels import Built, UserKernel
from cubinery.errors import ArgumentError

#: The way into a parameter: each member's place in a tuple, and its name in a dataclass.
_Steps = tuple[tuple[int, str], ...]
#: The artifacts' names, from which `verify` learns what a check has covered.
launched: set[str] = set()


class Replayed:
    def __init__(self, request: Request, built: Built) -> None:
        kernel, signature = UserKernel(request.name, [built]), built.entry.signature
        assert signature
        self._name, self._artifact, self._kernel = request.name, built.entry.name, kernel
        self._count = len(request.passed)
        parameters = [request.signature.parameters[name] for name in request.passed]
        self._signature = request.signature.replace(parameters=parameters)
        arguments = {it.name: it for it in signature.arguments}
        self._leaves = [_way_to(request, arguments[name]) for name in kernel._parameters.leaves]
        stream = next(it for it in signature.arguments if it.kind == "stream")
        self._stream = _way_to(request, stream)
        #: A host function without a stream launches on the default one.
        self._has_stream = stream.name.partition(".")[0] in request.arguments

    def to(self, device: Any = None) -> Replayed:
        """A kernel runs on the device of its tensors."""
        return self

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        if is_dynamo_tracing():
            return imported_torch().compiler.disable(self._call)(arguments, keywords)
        return self._call(arguments, keywords)

    def _call(self, arguments: tuple, keywords: dict[str, Any]) -> None:
        if keywords or len(arguments) != self._count:
            try:
                bound = self._signature.bind(*arguments, **keywords)
            except TypeError as error:
                raise ArgumentError(f"{self._name} takes ({', '.join(self._signature.parameters)}): {error}") from None
            bound.apply_defaults()
            arguments = tuple(bound.arguments.values())
        values = tuple([_plain(_find(arguments, way)) for way in self._leaves])
        others: dict[str, Any] = {}
        if self._stream or not self._has_stream:
            others["stream"] = _find(arguments, self._stream) or 0
        elif "torch" in sys.modules and not any(map(is_torch, values[:1])):
            others["stream"] = torch_private.current_stream()(driver.current_ordinal())
        if not self._kernel._launch(values, others):
            raise ArgumentError(f"{self._name} was called on tensors that have no memory")
        launched.add(self._artifact)


def _way_to(request: Request, argument: Argument) -> _Steps:
    """Empty for what a call does not pass, or need not: a constant that is no number."""
    parameter, *path = argument.name.split(".")
    if parameter not in request.passed:
        return ()
    steps, value = [(request.passed.index(parameter), parameter)], request.arguments[parameter]
    for name in path:
        inner = members(value) or {}
        steps.append((list(inner).index(name), name))
        value = inner[name]
    return () if argument.kind == "constant" and argument.value is None and value is not None else tuple(steps)


def _find(value: Any, steps: _Steps) -> Any:
    for at, name in steps:
        if value is None:
            break
        value = getattr(value, name) if not isinstance(value, tuple) and is_dataclass(value) else value[at]
    return value if steps else None


def _plain(value: Any) -> Any:
    """The DSL's wrappers, as the numbers and arrays that the runtime takes."""
    if value is None or type(value) in (int, float):
        return value
    if is_torch(value):
        # The library sees to its own gradients.
        return value.detach() if value.requires_grad else value
    if isinstance(value, cutlass.Numeric):
        return value.value
    if not hasattr(value, "_dlpack_data"):
        return getattr(value, "_pointer", value)
    shape, strides, dtype = tuple(value.shape), tuple(value.stride), dsl_dtype_name(value.element_type)
    if dtype == "e2m1":
        # The DSL counts values, and an array counts pairs.
        shape = tuple(extent // 2 if stride == 1 else extent for extent, stride in zip(shape, strides, strict=True))
        strides = tuple(stride if stride == 1 else stride // 2 for stride in strides)
    return arrays.Array(shape, strides, dtype, arrays.device_of(value.data_ptr), value.data_ptr)
