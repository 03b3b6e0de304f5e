"""Arrays and streams of other libraries, in our terms. No framework is imported here: the caller already has."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from cubinery._device import dlpack, driver
from cubinery.errors import ArgumentError

#: Our name for each of torch's. A packed pair of e2m1 values is one element.
TORCH_DTYPES = {
    "float64": "fp64",
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "float8_e8m0fnu": "e8m0",
    "float4_e2m1fn_x2": "e2m1",
}
_NUMBERS = [
    (letter, kind, size) for letter, kind in (("f", "fp"), ("i", "int"), ("u", "uint")) for size in (1, 2, 4, 8)
]
_TYPESTRS = {"b1": "bool", **{f"{letter}{size}": f"{kind}{8 * size}" for letter, kind, size in _NUMBERS}}
_ITEM_BYTES = {"bf16": 2, **{f"{kind}{8 * size}": size for _, kind, size in _NUMBERS}}
#: The arguments that the operations write.
WRITTEN = ("out", "preact_out", "sum_sq_out", "amax_out", "workspace")


class Array(NamedTuple):
    shape: tuple[int, ...]
    #: In elements.
    strides: tuple[int, ...]
    dtype: str
    device: int
    address: int


def item_bytes(dtype: str) -> int:
    return _ITEM_BYTES.get(dtype, 1)


def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))


def dtype_name(dtype: Any) -> str:
    """From our name, torch's, or a torch or NumPy dtype."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    return TORCH_DTYPES.get(name, name)


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_cupy(value: Any) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, cupy.ndarray)


def describe(name: str, value: Any, stream: int) -> Array:
    if is_torch(value):
        return _from_torch(name, value)
    if hasattr(value, "__dlpack__"):
        return _from_dlpack(name, value, stream)
    if (interface := getattr(value, "__cuda_array_interface__", None)) is not None:
        return _from_interface(name, interface)
    raise ArgumentError(
        f"{name} is of type {type(value).__name__}; it must be a torch tensor, or offer DLPack or the CUDA array "
        "interface"
    )


def _from_torch(name: str, value: Any) -> Array:
    if not value.is_cuda:
        traces = ", or trace the call under cubinery.compile_only()" if value.is_meta else ""
        raise ArgumentError(f"{name} is on {value.device}; move it to a CUDA device{traces}")
    if value.is_nested or value.layout != sys.modules["torch"].strided:
        raise ArgumentError(f"{name} is a sparse or nested tensor; it must be a dense one")
    if value.is_neg():
        raise ArgumentError(f"{name} is negated lazily, so its memory has the other sign; pass {name}.resolve_neg()")
    if not _has_memory(value):
        raise ArgumentError(f"{name} has no memory: its storage was freed, or it only wraps other tensors")
    return Array(tuple(value.shape), value.stride(), dtype_name(value.dtype), value.get_device(), value.data_ptr())


def _has_memory(tensor: Any) -> bool:
    try:
        # Torch adds a view's offset to a null address too.
        return tensor.data_ptr() != tensor.storage_offset() * tensor.element_size() or not tensor.numel()
    except RuntimeError:
        # The tensors inside torch.func's transforms have no storage to ask.
        return False


def _from_dlpack(name: str, value: Any, stream: int) -> Array:
    kind, ordinal = value.__dlpack_device__()
    if kind not in (dlpack.CUDA, dlpack.MANAGED):
        raise ArgumentError(f"{name} is not in GPU memory; move it to a CUDA device")
    try:
        address, shape, strides, dtype = dlpack.read(value, stream)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"{name} cannot be exported through DLPack: {error}") from error
    if kind == dlpack.MANAGED:
        # DLPack gives all managed memory the device 0.
        ordinal = _device_of(address)
    return Array(shape, strides or row_major(shape), dtype, ordinal, address)


def _from_interface(name: str, interface: Mapping[str, Any]) -> Array:
    typestr, shape, (address, read_only) = interface["typestr"], tuple(interface["shape"]), interface["data"]
    if interface.get("mask") is not None:
        raise ArgumentError(f"{name} has a mask, which kernels would ignore; fill in its masked elements")
    if read_only and name in WRITTEN:
        raise ArgumentError(f"{name} is read-only, and the call writes it; pass a writable array")
    size = int(typestr[2:])
    if any(stride % size for stride in interface.get("strides") or ()):
        raise ArgumentError(f"{name} has the byte strides {interface['strides']}, which split its elements; copy it")
    strides = tuple(stride // size for stride in interface.get("strides") or ()) or row_major(shape)
    dtype = typestr if typestr[0] == ">" else _TYPESTRS.get(typestr[1:], typestr)
    return Array(shape, strides, dtype, _device_of(address), address)


def _device_of(address: int) -> int:
    return driver.ordinal_of(address) if address else driver.current_ordinal()


def common_device(found: Mapping[str, Array]) -> int:
    (first, one), *others = found.items()
    for name, array in others:
        if array.device != one.device:
            raise ArgumentError(f"{first} is on device {one.device} and {name} on {array.device}; use one device")
    return one.device


def stream_handle(stream: Any) -> int:
    """From an integer, or a stream of torch, CuPy, cuda.core or cuda.bindings."""
    if hasattr(stream, "__cuda_stream__"):
        return stream.__cuda_stream__()[1]
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    integral = hasattr(handle, "__int__") and not isinstance(handle, (bool, float)) and not hasattr(handle, "__len__")
    if integral and 0 <= int(handle) < 2**64:
        return int(handle)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(stream, torch.Stream) and stream.device.type == "cuda":
        # What torch.accelerator gives. Older releases tell its handle only through CUDA's own class.
        identity = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
        return torch.cuda.Stream(**identity).cuda_stream
    raise ArgumentError(f"stream is {stream!r}; it must be a stream object or its handle as an integer")


def allocating_on(stream: int, ordinal: int) -> AbstractContextManager:
    """Torch reuses freed memory at once on the stream that it was allocated for, so that must be the launch's."""
    cuda = sys.modules["torch"].cuda
    # 1 is CU_STREAM_LEGACY, another name for torch's default stream. Torch takes no odd handle as an external one.
    return cuda.stream(cuda.default_stream(ordinal) if stream in (0, 1) else cuda.ExternalStream(stream, ordinal))


def owner_stream(value: Any) -> int:
    """The current stream of the library that made an array; the legacy default stream if it does not say."""
    if is_torch(value):
        return sys.modules["torch"].cuda.current_stream(value.device).cuda_stream if value.is_cuda else 0
    if is_cupy(value):
        with value.device:
            return sys.modules["cupy"].cuda.get_current_stream().ptr
    if hasattr(value, "__dlpack__"):
        return 0
    return getattr(value, "__cuda_array_interface__", {}).get("stream") or 0
