"""Other libraries' streams, as the driver's handles."""

from __future__ import annotations

import sys
from typing import Any

from cubinery._device import driver
from cubinery._device.frameworks import is_cupy, is_torch
from cubinery._device.torch_private import imported_torch
from cubinery.errors import ArgumentError

#: `CU_STREAM_LEGACY`, another name for the stream 0.
LEGACY = 1


def handle(stream: Any) -> int:
    """From an integer, or a stream of torch, CuPy, cuda.core or cuda.bindings."""
    if hasattr(stream, "__cuda_stream__"):
        return stream.__cuda_stream__()[1]
    found = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    integral = hasattr(found, "__int__") and not isinstance(found, (bool, float)) and not hasattr(found, "__len__")
    if integral and 0 <= int(found) < 2**64:
        return int(found)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(stream, torch.Stream) and stream.device.type == "cuda":
        # What torch.accelerator gives. Older releases tell its handle only through CUDA's own class.
        identity = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
        return torch.cuda.Stream(**identity).cuda_stream
    raise ArgumentError(f"stream is {stream!r}; it must be a stream object or its handle as an integer")


def current(array: Any) -> int:
    """The current stream of the library that made an array; the legacy default stream if it does not say."""
    if is_torch(array):
        return imported_torch().cuda.current_stream(array.device).cuda_stream if array.is_cuda else 0
    if is_cupy(array):
        with array.device:
            return sys.modules["cupy"].cuda.get_current_stream().ptr
    if hasattr(array, "__dlpack__"):
        return 0
    return getattr(array, "__cuda_array_interface__", {}).get("stream") or 0


def wait_for(producer: int, stream: int, ordinal: int) -> None:
    """Orders later work on `stream` behind all that `producer` holds now."""
    if (producer or LEGACY) == (stream or LEGACY):
        return
    with driver.device(ordinal).current():
        # A graph cannot depend on work outside it.
        if driver.call("cuStreamIsCapturing", stream) and not driver.call("cuStreamIsCapturing", producer):
            return
        event = driver.call("cuEventCreate", driver.api().CUevent_flags.CU_EVENT_DISABLE_TIMING)
        try:
            driver.call("cuEventRecord", event, producer)
            driver.call("cuStreamWaitEvent", stream, event, 0)
        finally:
            driver.call("cuEventDestroy", event)
