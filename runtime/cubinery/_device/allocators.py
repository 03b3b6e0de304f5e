"""Results and scratch memory, from the library that made a call's first operand."""

import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

from cubinery._device import arrays, streams, torch_private
from cubinery._device.arrays import Array
from cubinery._device.frameworks import is_cupy, is_torch
from cubinery._device.torch_private import imported_torch
from cubinery.errors import ArgumentError

_TORCH_NAMES = {ours: theirs for theirs, ours in arrays.TORCH_DTYPES.items()}


class Allocator(NamedTuple):
    #: From a result's name and description, a function that makes one like it with any shape and strides.
    maker: Callable[[str, Array], Callable[[tuple, tuple], Any]]
    address: Callable[[Any], int]
    #: From a stream and a device: within it, what is allocated belongs to that stream.
    on: Callable[[int, int], AbstractContextManager]


def serves(operand: Any) -> bool:
    return is_torch(operand) or is_cupy(operand)


def of(operand: Any) -> Allocator:
    if is_torch(operand):
        return Allocator(_torch_maker, imported_torch().Tensor.data_ptr, _on_torch_stream)
    maker = _cupy_maker if is_cupy(operand) else _refuse
    return Allocator(maker, operator.attrgetter("data.ptr"), _on_cupy_stream)


def torch_dtype(name: str) -> Any:
    return getattr(imported_torch(), _TORCH_NAMES.get(name, name))


def _torch_maker(name: str, array: Array) -> Callable[[tuple, tuple], Any]:
    return torch_private.empty_strided(torch_dtype(array.dtype), array.device)


def _refuse(name: str, array: Array, cause: str = "cubinery allocates only for torch tensors and CuPy arrays") -> Any:
    raise ArgumentError(f"{cause}: pass {name}= with the shape {array.shape} and dtype {array.dtype}")


def _cupy_maker(name: str, array: Array) -> Callable[[tuple, tuple], Any]:
    cupy = sys.modules["cupy"]
    try:
        # NumPy knows bfloat16 once ml_dtypes is imported.
        dtype = cupy.dtype("uint8" if array.dtype == "e2m1" else _TORCH_NAMES.get(array.dtype, array.dtype))
    except TypeError:
        _refuse(name, array, f"CuPy has no type for {array.dtype}")

    def make(shape: tuple, strides: tuple) -> Any:
        padded = (*shape[:-1], strides[-2]) if len(shape) > 1 else shape
        with cupy.cuda.Device(array.device):
            made = cupy.empty(padded, dtype)
        return made if padded == shape else made[..., : shape[-1]]

    return make


def _on_torch_stream(stream: int, ordinal: int) -> AbstractContextManager:
    """Torch reuses freed memory at once on the stream that it was allocated for, so that must be the launch's."""
    cuda = imported_torch().cuda
    # Torch takes no odd handle as an external one.
    is_default = stream in (0, streams.LEGACY)
    return cuda.stream(cuda.default_stream(ordinal) if is_default else cuda.ExternalStream(stream, ordinal))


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
