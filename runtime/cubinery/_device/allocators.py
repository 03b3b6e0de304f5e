"""Results and scratch memory, from the library that made a call's first operand."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from cubinery._device import arrays
from cubinery._device.arrays import Array
from cubinery.errors import ArgumentError

_TORCH_NAMES = {ours: theirs for theirs, ours in arrays.TORCH_DTYPES.items()}


class Allocator(NamedTuple):
    #: From a result's name and description, a function that makes a new one each time.
    recipe: Callable[[str, Array], Callable[[], Any]]
    address: Callable[[Any], int]
    #: From a stream and a device: within it, what is allocated belongs to that stream.
    on: Callable[[int, int], AbstractContextManager]


def of(operand: Any) -> Allocator:
    if arrays.is_torch(operand):
        return Allocator(_torch_recipe, sys.modules["torch"].Tensor.data_ptr, arrays.allocating_on)
    recipe = _cupy_recipe if arrays.is_cupy(operand) else _refuse
    return Allocator(recipe, operator.attrgetter("data.ptr"), _on_cupy_stream)


def torch_dtype(name: str) -> Any:
    return getattr(sys.modules["torch"], _TORCH_NAMES.get(name, name))


def _torch_recipe(name: str, array: Array) -> Callable[[], Any]:
    torch = sys.modules["torch"]
    device = torch.device("cuda", array.device)
    return partial(torch.empty_strided, array.shape, array.strides, dtype=torch_dtype(array.dtype), device=device)


def _refuse(name: str, array: Array, cause: str = "cubinery allocates only for torch tensors and CuPy arrays") -> Any:
    raise ArgumentError(f"{cause}: pass {name}= with the shape {array.shape} and dtype {array.dtype}")


def _cupy_recipe(name: str, array: Array) -> Callable[[], Any]:
    cupy = sys.modules["cupy"]
    try:
        # NumPy knows bfloat16 once ml_dtypes is imported.
        dtype = cupy.dtype("uint8" if array.dtype == "e2m1" else _TORCH_NAMES.get(array.dtype, array.dtype))
    except TypeError:
        _refuse(name, array, f"CuPy has no type for {array.dtype}")
    padded = (*array.shape[:-1], array.strides[-2]) if len(array.shape) > 1 else array.shape

    def make() -> Any:
        with cupy.cuda.Device(array.device):
            made = cupy.empty(padded, dtype)
        return made if padded == array.shape else made[..., : array.shape[-1]]

    return make


@contextmanager
def _on_cupy_stream(stream: int, ordinal: int) -> Iterator[None]:
    cuda = sys.modules["cupy"].cuda
    with cuda.Device(ordinal):
        if not stream:
            wrapped = cuda.Stream.null
        elif hasattr(cuda.Stream, "from_external"):
            wrapped = cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream)))
        else:
            wrapped = cuda.ExternalStream(stream)
        with wrapped:
            yield
