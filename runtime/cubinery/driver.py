"""The CUDA driver: the one place that imports it and checks its errors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from cubinery.errors import DriverError


@cache
def api() -> Any:
    """`cuda.bindings.driver`, initialised."""
    try:
        from cuda.bindings import driver

        (status,) = driver.cuInit(0)
    except Exception as error:  # What the bindings raise for a missing library varies with their version.
        raise DriverError(
            f"cannot load the CUDA driver; launching needs an NVIDIA GPU and its driver: {error}"
        ) from error
    check("cuInit", status)
    return driver


def check(function: str, status: Any) -> None:
    if status:
        raise DriverError(f"{function} failed with {status.name}")


def call(function: str, *arguments: Any) -> Any:
    """Gives the function's result, or a list if it has none or several."""
    status, *results = getattr(api(), function)(*arguments)
    check(function, status)
    return results[0] if len(results) == 1 else results


class Device:
    """A GPU and its primary context, which is the one that torch, CuPy and JAX use."""

    def __init__(self, ordinal: int) -> None:
        handle = call("cuDeviceGet", ordinal)

        def attribute(name: str) -> int:
            return call(
                "cuDeviceGetAttribute", getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), handle
            )

        self.ordinal = ordinal
        self.arch = f"sm_{attribute('COMPUTE_CAPABILITY_MAJOR')}{attribute('COMPUTE_CAPABILITY_MINOR')}a"
        self.multiprocessors = attribute("MULTIPROCESSOR_COUNT")
        self.shared_bytes = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.context = call("cuDevicePrimaryCtxRetain", handle)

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
