"""A recording stand-in for the CUDA driver, and arrays that exist only as descriptions."""

import ctypes
import io
import itertools
import struct
import threading
from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple

from cuda.bindings import driver as bindings

OK = bindings.CUresult.CUDA_SUCCESS
MULTIPROCESSORS = 132


class Recorded(NamedTuple):
    kernel: str
    grid: tuple
    block: tuple
    shared_bytes: int
    stream: int
    attributes: dict
    params: bytes
    context: int

    def holds(self, fmt, value):
        """Whether the parameters contain this value at an aligned offset."""
        packed = struct.pack(fmt, value)
        return any(self.params[at : at + len(packed)] == packed for at in range(0, len(self.params), 4))


def _attributes(config):
    """Each attribute's first word, read through the bindings' own idea of the layout."""
    first = ctypes.c_uint64.from_address(config.getPtr() + 40).value
    found = (bindings.CUlaunchAttribute(first + 72 * i) for i in range(config.numAttrs))
    return {int(attribute.id): attribute.value.clusterDim.x for attribute in found}


class Driver:
    """Each method stands for the function of `cuda.bindings.driver` with its name, and reads memory as that would."""

    def __init__(self):
        self.capability = (9, 0)
        self.version = 13000
        self.name = "Stand-in GPU"
        self.launch_status = OK
        self.modules, self.functions, self.launches, self.memsets = [], [], [], []
        #: The streams that are being captured, and for each wait: the stream, the other, and the launches so far.
        self.capturing, self.waits, self.events = set(), [], {}
        self._thread = threading.local()

    def install(self, monkeypatch):
        for name in dir(self):
            if name.startswith("cu"):
                monkeypatch.setattr(bindings, name, getattr(self, name))

    @property
    def contexts(self):
        return vars(self._thread).setdefault("stack", [0])

    def cuInit(self, flags):
        return (OK,)

    def cuDriverGetVersion(self):
        return OK, self.version

    def cuDeviceGetCount(self):
        return OK, 1

    def cuDeviceGet(self, ordinal):
        return OK, ordinal

    def cuDeviceGetAttribute(self, attribute, device):
        return OK, {
            "COMPUTE_CAPABILITY_MAJOR": self.capability[0],
            "COMPUTE_CAPABILITY_MINOR": self.capability[1],
            "MEMORY_CLOCK_RATE": 2_619_000,
            "GLOBAL_MEMORY_BUS_WIDTH": 5120,
            "MULTIPROCESSOR_COUNT": MULTIPROCESSORS,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 227 * 1024,
        }[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDeviceGetName(self, length, device):
        return OK, self.name.encode().ljust(length, b"\0")

    def cuDevicePrimaryCtxRetain(self, device):
        return OK, 100 + device

    def cuCtxGetCurrent(self):
        return OK, self.contexts[-1]

    def cuCtxGetDevice(self):
        return OK, self.contexts[-1] - 100

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, self.contexts.pop()

    def cuPointerGetAttribute(self, attribute, address):
        return OK, address >> 48

    def cuModuleLoadData(self, cubin):
        assert cubin.startswith(b"\x7fELF") and self.contexts[-1]
        self.modules.append(cubin)
        return OK, len(self.modules) - 1

    def cuModuleGetFunction(self, module, name):
        from elftools.elf.elffile import ELFFile

        elf = ELFFile(io.BytesIO(self.modules[module]))
        constants = elf.get_section_by_name(f".nv.constant0.{name.decode()}")
        # Parameters start at this offset of the constant bank.
        start = {8: 0x160, 9: 0x210}.get(self.capability[0], 0x380)
        self.functions.append((name.decode(), constants.data_size - start, self.contexts[-1]))
        return OK, len(self.functions) - 1

    def cuFuncGetAttribute(self, attribute, function):
        return OK, 0

    def cuFuncSetAttribute(self, function, attribute, value):
        return (OK,)

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, function, threads, shared_bytes):
        return OK, 1

    def cuOccupancyMaxActiveClusters(self, function, config):
        return OK, MULTIPROCESSORS // _attributes(config)[4]

    def cuStreamIsCapturing(self, stream):
        return OK, int(stream in self.capturing)

    def cuEventCreate(self, flags):
        return OK, object()

    def cuEventRecord(self, event, stream):
        self.events[event] = stream
        return (OK,)

    def cuStreamWaitEvent(self, stream, event, flags):
        self.waits.append((stream, self.events[event], len(self.launches)))
        return (OK,)

    def cuEventDestroy(self, event):
        del self.events[event]
        return (OK,)

    def cuMemsetD8Async(self, address, value, size, stream):
        self.memsets.append((address, value, size, stream, len(self.launches)))
        return (OK,)

    def cuLaunchKernelEx(self, config, function, pointers, extra):
        name, size, context = self.functions[function]
        if self.contexts[-1] != context:
            return (bindings.CUresult.CUDA_ERROR_INVALID_HANDLE,)
        # The first parameter is at offset 0, and the runtime keeps the rest in place behind it.
        params = ctypes.string_at(ctypes.c_uint64.from_address(pointers).value, size)
        self.launches.append(
            Recorded(
                name,
                (config.gridDimX, config.gridDimY, config.gridDimZ),
                (config.blockDimX, config.blockDimY, config.blockDimZ),
                config.sharedMemBytes,
                int(config.hStream),
                _attributes(config),
                params,
                self.contexts[-1],
            )
        )
        return (self.launch_status,)


_addresses = itertools.count(0x1000_0000_0000, 1 << 35)
_CODES = {"bf16": (4, 16), "fp16": (2, 16), "fp32": (2, 32), "e4m3": (10, 8), "int32": (0, 32), "uint8": (1, 8)}
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class Array:
    """Offers DLPack."""

    def __init__(self, *shape, dtype="bf16", strides=None, offset=0, device=0):
        self.address, self.device = next(_addresses) + offset, device
        self._extents = [(ctypes.c_int64 * len(shape))(*values) for values in (shape, strides or ())]
        extents_at, strides_at = map(ctypes.addressof, self._extents)
        fields = (2, device, len(shape), *_CODES[dtype], 1, extents_at, strides_at if strides else 0)
        self._tensor = ctypes.create_string_buffer(struct.pack("<QiiiBBHQQQ", self.address - offset, *fields, offset))

    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, stream=None):
        return _new_capsule(ctypes.addressof(self._tensor), b"dltensor", None)


class VersionedArray(Array):
    """Offers DLPack 1, to those who ask for it."""

    flags = 0

    def __dlpack__(self, stream=None, max_version=None):
        if not max_version:
            return super().__dlpack__(stream)
        self._managed = ctypes.create_string_buffer(struct.pack("<IIQQQ", 1, 1, 0, 0, self.flags) + self._tensor.raw)
        return _new_capsule(ctypes.addressof(self._managed), b"dltensor_versioned", None)


def disguise_torch(monkeypatch):
    """Makes torch's CPU tensors pass for those of device 0. Gives the state of its streams, and what it allocated."""
    import torch

    state = SimpleNamespace(stream=0, allocations=[])
    empty_strided = torch.empty_strided

    def allocate(shape, strides, *, dtype, device):
        assert device == torch.device("cuda", 0)
        tensor = empty_strided(shape, strides, dtype=dtype)
        if dtype == torch.uint8:
            # Scratch counts on the alignment of CUDA's allocator.
            room = torch.empty(tensor.numel() + 512, dtype=dtype)
            tensor = room.as_strided(shape, strides, -room.data_ptr() % 512)
        state.allocations.append((tensor, state.stream))
        return tensor

    def stream(handle, device=None):
        return SimpleNamespace(cuda_stream=handle)

    @contextmanager
    def on(stream):
        before, state.stream = state.stream, stream.cuda_stream
        yield
        state.stream = before

    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: tensor.is_cpu))
    monkeypatch.setattr(torch.Tensor, "get_device", lambda tensor: 0)
    monkeypatch.setattr(torch, "empty_strided", allocate)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: state.stream, raising=False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream(state.stream))
    monkeypatch.setattr(torch.cuda, "default_stream", lambda device: stream(0))
    monkeypatch.setattr(torch.cuda, "ExternalStream", stream)
    monkeypatch.setattr(torch.cuda, "stream", on)
    return state
