"""Other libraries' arrays, in our terms."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

from cubinery._device import driver, streams
from cubinery._device.frameworks import is_jax, is_torch
from cubinery._device.torch_private import imported_torch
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
    strides, step = [], 1
    for extent in shape[::-1]:
        strides.append(step)
        step = step * extent
    return tuple(strides[::-1])


def dtype_name(dtype: Any) -> str:
    """From our name, torch's, or a torch or NumPy dtype."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    return TORCH_DTYPES.get(name, name)


def number(value: Any) -> int | float | None:
    """Also from NumPy's scalars."""
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else None


def describe(name: str, value: Any, stream: int, written: bool) -> Array:
    """Work on `stream` then waits for the array, if its interface offers that."""
    if is_torch(value):
        return _from_torch(name, value)
    if type(value) is Array:
        return value
    if hasattr(value, "__dlpack__"):
        return _from_dlpack(name, value, stream, written)
    if (interface := getattr(value, "__cuda_array_interface__", None)) is not None:
        return _from_interface(name, interface, stream, written)
    raise ArgumentError(
        f"{name} is of type {type(value).__name__}; it must be a torch tensor, or offer DLPack or the CUDA array "
        "interface"
    )


def _from_torch(name: str, value: Any) -> Array:
    if not value.is_cuda:
        traces = ", or trace the call under cubinery.compile_only()" if value.is_meta else ""
        raise ArgumentError(f"{name} is on {value.device}; move it to a CUDA device{traces}")
    if value.is_nested or value.layout != imported_torch().strided:
        raise ArgumentError(f"{name} is a sparse or nested tensor; it must be a dense one")
    if value.is_neg():
        raise ArgumentError(f"{name} is negated lazily, so its memory has the other sign; pass {name}.resolve_neg()")
    if not has_memory(value):
        raise ArgumentError(f"{name} has no memory: its storage was freed, or it only wraps other tensors")
    return Array(tuple(value.shape), value.stride(), dtype_name(value.dtype), value.get_device(), value.data_ptr())


def has_memory(tensor: Any) -> bool:
    try:
        # Torch adds a view's offset to a null address too.
        return tensor.data_ptr() != tensor.storage_offset() * tensor.element_size() or not tensor.numel()
    except RuntimeError:
        # The tensors inside torch.func's transforms have no storage to ask.
        return False


def _from_dlpack(name: str, value: Any, stream: int, written: bool) -> Array:
    from cubinery._device import dlpack  # Torch's tensors never need it, and a process starts sooner without.

    kind, ordinal = value.__dlpack_device__()
    if kind not in (dlpack.CUDA, dlpack.MANAGED):
        raise ArgumentError(f"{name} is not in GPU memory; move it to a CUDA device")
    try:
        address, shape, strides, dtype, read_only = dlpack.read(value, stream)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"{name} cannot be exported through DLPack: {error}") from error
    # JAX's arrays are immutable, but it exports them in the old form, which has no flag for that.
    _expect_writable(name, written, read_only or is_jax(value))
    if kind == dlpack.MANAGED:
        # DLPack gives all managed memory the device 0.
        ordinal = device_of(address)
    return Array(shape, strides or row_major(shape), dtype, ordinal, address)


def _from_interface(name: str, interface: Mapping[str, Any], stream: int, written: bool) -> Array:
    typestr, shape, (address, read_only) = interface["typestr"], tuple(interface["shape"]), interface["data"]
    if interface.get("mask") is not None:
        raise ArgumentError(f"{name} has a mask, which kernels would ignore; fill in its masked elements")
    _expect_writable(name, written, read_only)
    size = int(typestr[2:])
    if any(stride % size for stride in interface.get("strides") or ()):
        raise ArgumentError(f"{name} has the byte strides {interface['strides']}, which split its elements; copy it")
    strides = tuple(stride // size for stride in interface.get("strides") or ()) or row_major(shape)
    dtype = typestr if typestr[0] == ">" else _TYPESTRS.get(typestr[1:], typestr)
    ordinal = device_of(address)
    if (producer := interface.get("stream")) is not None:
        streams.wait_for(producer, stream, ordinal)
    return Array(shape, strides, dtype, ordinal, address)


def _expect_writable(name: str, written: bool, read_only: bool) -> None:
    if written and read_only:
        raise ArgumentError(f"{name} is read-only, and the call writes it; pass a writable array")


def device_of(address: int) -> int:
    return driver.ordinal_of(address) if address else driver.current_ordinal()


def common_device(found: Mapping[str, Array]) -> int:
    (first, one), *others = found.items()
    for name, array in others:
        if array.device != one.device:
            raise ArgumentError(f"{first} is on device {one.device} and {name} on {array.device}; use one device")
    return one.device
