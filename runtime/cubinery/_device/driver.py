"""The CUDA driver: the one place that imports it and checks its errors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from cubinery.errors import DriverError

#: The first driver release for each major version of CUDA. Within one, any driver loads any cubin.
_FIRST_RELEASE = {12: 525, 13: 580}
_OLDEST_CUDA = 12
_HINTS = {
    "CUDA_ERROR_NO_DEVICE": "no GPU is visible. Check CUDA_VISIBLE_DEVICES, and that a container was given the GPU",
    "CUDA_ERROR_NOT_INITIALIZED": (
        "CUDA cannot be used in a process that was forked after its parent used CUDA. Fork first, or use 'spawn'"
    ),
    "CUDA_ERROR_STUB_LIBRARY": "libcuda is the toolkit's stub. Take its folder out of LD_LIBRARY_PATH",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "libcuda and the kernel module differ in release. Reboot or reinstall",
}


def _needed(major: int) -> str:
    release = f" (release {_FIRST_RELEASE[major]} or later)" if major in _FIRST_RELEASE else ""
    return f"a driver for CUDA {major}{release}"


def _major(version: str | None) -> int:
    """0 if it cannot be told."""
    first = (version or "").partition(".")[0]
    return int(first) if first.isascii() and first.isdigit() else 0


def bindings_version() -> str | None:
    try:
        import cuda.bindings
    except ImportError:
        return None
    return cuda.bindings.__version__


def cuda_version() -> str:
    """The newest CUDA that the driver supports, such as "12.4". This does not initialise it."""
    bindings = bindings_version()
    if bindings is None:
        raise DriverError('cuda-bindings is not installed; launching needs it: pip install "cuda-bindings>=12.9,<14"')
    try:
        from cuda.bindings import driver

        status, number = driver.cuDriverGetVersion()
    except Exception as error:  # What the bindings raise for a missing library varies with their version.
        raise DriverError(
            f"cannot load the CUDA driver, libcuda.so.1. Launching needs an NVIDIA GPU and, with cuda-bindings "
            f"{bindings}, {_needed(_major(bindings))}. The loader said: {str(error).strip()}"
        ) from error
    check("cuDriverGetVersion", status)
    return f"{number // 1000}.{number % 1000 // 10}"


@cache
def api() -> Any:
    """`cuda.bindings.driver`, initialised."""
    found, bindings = cuda_version(), bindings_version()
    if _major(found) < _OLDEST_CUDA:
        raise DriverError(f"the driver supports CUDA {found}, and cubinery needs {_needed(_OLDEST_CUDA)}. Upgrade it.")
    if _major(found) < _major(bindings):
        raise DriverError(
            f"the driver supports CUDA {found}, and cuda-bindings {bindings} needs {_needed(_major(bindings))}. "
            f'Upgrade the driver, or run: pip install "cuda-bindings<{_major(found) + 1}"'
        )
    from cuda.bindings import driver

    check("cuInit", *driver.cuInit(0))
    return driver


def check(function: str, status: Any) -> None:
    if status:
        hint = f": {_HINTS[status.name]}." if status.name in _HINTS else ""
        raise DriverError(f"{function} failed with {status.name}{hint}")


def too_old(what: str, built_with: str | None, found: str) -> str | None:
    """Why a driver for the CUDA `found` cannot load a cubin, or `None` if it can."""
    if _major(built_with) <= _major(found):
        return None
    return (
        f"the driver supports CUDA {found}, and {what}, built with CUDA {built_with}, needs "
        f"{_needed(_major(built_with))}. Upgrade the driver, or build with `cuda: {_major(found)}` in the manifest."
    )


def load_module(cubin: bytes, name: str, built_with: str | None) -> Any:
    """Into the current context."""
    found = cuda_version()
    if reason := too_old(name, built_with, found):
        raise DriverError(reason)
    try:
        return call("cuModuleLoadData", cubin)
    except DriverError as error:
        raise DriverError(
            f"{error} for {name}, which was built with CUDA {built_with}; the driver supports CUDA {found}"
        ) from error


def call(function: str, *arguments: Any) -> Any:
    """Gives the function's result, or a list if it has none or several."""
    status, *results = getattr(api(), function)(*arguments)
    check(function, status)
    return results[0] if len(results) == 1 else results


def _attribute(ordinal: int, name: str) -> int:
    attribute = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return call("cuDeviceGetAttribute", attribute, call("cuDeviceGet", ordinal))


def identify(ordinal: int) -> tuple[str, tuple[int, int]]:
    """A GPU's name and compute capability. This makes no context."""
    name = call("cuDeviceGetName", 256, call("cuDeviceGet", ordinal)).partition(b"\0")[0].decode(errors="replace")
    return name, (_attribute(ordinal, "COMPUTE_CAPABILITY_MAJOR"), _attribute(ordinal, "COMPUTE_CAPABILITY_MINOR"))


class Device:
    """A GPU and its primary context, which is the one that torch, CuPy and JAX use."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.name, self.capability = identify(ordinal)
        self.multiprocessors = _attribute(ordinal, "MULTIPROCESSOR_COUNT")
        self.shared_bytes = _attribute(ordinal, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        #: For each microsecond, at the peak. The clock is in kHz, with two transfers to a cycle.
        self.memory_bytes = (
            _attribute(ordinal, "MEMORY_CLOCK_RATE") * _attribute(ordinal, "GLOBAL_MEMORY_BUS_WIDTH") / 4000
        )
        self.context = call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", ordinal))

    def is_current(self) -> bool:
        return int(api().cuCtxGetCurrent()[1]) == int(self.context)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes the context current, then leaves the thread's as it was found."""
        call("cuCtxPushCurrent", self.context)
        try:
            yield
        finally:
            call("cuCtxPopCurrent")


device = cache(Device)


def current_ordinal() -> int:
    """The device of the thread's context, or the first if the thread has none."""
    return int(call("cuCtxGetDevice")) if int(call("cuCtxGetCurrent")) else 0


def ordinal_of(address: int) -> int:
    return int(call("cuPointerGetAttribute", api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address))
