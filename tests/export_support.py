"""Exported C, compiled against a libcuda that records what it is given."""

import ctypes
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from build_support import invoke
from stand_in import Recorded, _attributes, bindings

TESTS = Path(__file__).parent
STRICT = ("-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-pedantic", "-Werror", "-O1", "-fPIC")
TYPES = {"float": ctypes.c_float, "int32_t": ctypes.c_int32, "uint32_t": ctypes.c_uint32, "size_t": ctypes.c_size_t}


class Tensor(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("shape", ctypes.c_int64 * 3), ("stride", ctypes.c_int64 * 3))


class Status(ctypes.Structure):
    _fields_ = (("error", ctypes.c_char_p), ("driver", ctypes.c_int))


def export(*arguments, status=0):
    return invoke("export-c", *arguments, status=status)


@pytest.fixture(scope="module", name="exported")
def exported_fixture(folder, tmp_path_factory):
    root = tmp_path_factory.mktemp("c")
    export(folder, "-o", root, "--name", "k")
    command = ["gcc", "-std=c99", *STRICT, "-shared", "-Wl,-z,defs", "-o", "k.so", "k.c", TESTS / "recording_driver.c"]
    subprocess.run(command, cwd=root, check=True)
    return root


@pytest.fixture(name="c")
def c_fixture(exported, gpu):
    """`launch(name, **arguments)` gives the error, and fills `launches` and `memsets` as the Python stand-in does."""
    library, header = ctypes.CDLL(str(exported / "k.so")), (exported / "k.h").read_text()
    found = SimpleNamespace(launches=[], memsets=[], capability=(ctypes.c_int * 2).in_dll(library, "capability"))
    found.capability[:] = (9, 0)

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p, ctypes.POINTER(ctypes.c_void_p))
    def on_launch(address, kernel, pointers):
        it, size = bindings.CUlaunchConfig(address), len(gpu.launches[len(found.launches)].params)
        grid, block = (it.gridDimX, it.gridDimY, it.gridDimZ), (it.blockDimX, it.blockDimY, it.blockDimZ)
        rest = (it.sharedMemBytes, int(it.hStream), _attributes(it), ctypes.string_at(pointers[0], size), 100)
        found.launches.append(Recorded(kernel.decode(), grid, block, *rest))

    @ctypes.CFUNCTYPE(None, ctypes.c_uint64, ctypes.c_size_t)
    def on_memset(address, size):
        found.memsets.append((address, size))

    for name, callback in (("on_launch", on_launch), ("on_memset", on_memset)):
        ctypes.c_void_p.in_dll(library, name).value = ctypes.cast(callback, ctypes.c_void_p).value

    def launch(name, **arguments):
        body = header.partition(f"}} k_{name}_args;")[0].rpartition("typedef struct {")[2]
        members = re.findall(r"^  (.+?[ *])(\w+);", body, re.MULTILINE)
        fields = [(it, {**TYPES, "k_tensor": Tensor}.get(kind.strip(), ctypes.c_void_p)) for kind, it in members]
        defaults, load, run = (getattr(library, f"k_{name}_{it}") for it in ("defaults", "load", "launch"))
        defaults.restype, load.restype, run.restype = (
            type("Args", (ctypes.Structure,), {"_fields_": fields}),
            Status,
            Status,
        )
        args, kernel = defaults(), ctypes.create_string_buffer(256)
        for key, value in arguments.items():
            setattr(args, key, value)
        error = load(kernel).error or run(kernel, ctypes.byref(args), ctypes.c_void_p(7)).error
        return error and error.decode()

    found.launch, found.callbacks = launch, (on_launch, on_memset)
    return found


def tensor(array, *shape, strides=None, offset=0):
    rows = strides or (shape[-2] * shape[-1], shape[-1], 1)[-len(shape) :]
    return Tensor(array.address + offset, shape, rows)
