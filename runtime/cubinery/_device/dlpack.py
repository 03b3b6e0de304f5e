"""Reading an array's description through DLPack."""

from __future__ import annotations

import ctypes
from typing import Any

#: `kDLCUDA` and `kDLCUDAManaged`.
CUDA, MANAGED = 2, 13
#: By type code, bits and lanes.
_DTYPES = {
    **{(code, bits, 1): f"{kind}{bits}" for code, kind in enumerate(("int", "uint", "fp")) for bits in (8, 16, 32, 64)},
    (4, 16, 1): "bf16",
    (6, 8, 1): "bool",
    (10, 8, 1): "e4m3",
    (12, 8, 1): "e5m2",
    (14, 8, 1): "e8m0",
    (17, 4, 2): "e2m1",
}


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


#: `DLPACK_FLAG_BITMASK_READ_ONLY`, and `DLPACK_FLAG_BITMASK_IS_COPIED`, with which a write would be lost.
_UNWRITABLE = 0b11
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def read(array: Any, stream: int) -> tuple[int, tuple[int, ...], tuple[int, ...] | None, str, bool]:
    """The address, shape, strides (`None` if row-major), dtype, and whether it is read-only.

    The array's owner makes `stream` wait for it. The capsule is not consumed, so its own destructor releases it.
    """
    # DLPack calls the legacy default stream 1.
    try:
        capsule = array.__dlpack__(stream=stream or 1, max_version=(1, 1))
    except TypeError:  # The standard's way to tell a producer from before version 1.
        capsule = array.__dlpack__(stream=stream or 1)
    if (name := _capsule_name(capsule)) == b"dltensor_versioned":
        managed = _DLManagedTensorVersioned.from_address(_capsule_pointer(capsule, name))
        if managed.major != 1:
            raise BufferError(f"it comes in version {managed.major}, and cubinery reads 1")
        tensor, read_only = managed.tensor, bool(managed.flags & _UNWRITABLE)
    else:
        tensor, read_only = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor")), False
    kind = (tensor.code, tensor.bits, tensor.lanes)
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    return tensor.data + tensor.byte_offset, shape, strides, _DTYPES.get(kind, f"the DLPack type {kind}"), read_only
