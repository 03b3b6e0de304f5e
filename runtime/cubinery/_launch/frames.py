"""The memory through which the driver reads launches."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from cubinery._device import driver
from cubinery._plan.plan import Launch

#: `CUlaunchConfig`: grid, block, shared bytes, stream, the attributes' address and their count.
_CONFIG = struct.Struct("<7I4xQQI4x")
_STREAM_OFFSET = 32
#: `CUlaunchAttribute`: its number and its value.
_ATTRIBUTE = struct.Struct("<I4x64s")
_pack_sizes = struct.Struct("<7I").pack_into
_pack_address = struct.Struct("<Q").pack_into


@lru_cache(maxsize=256)
def _head(attributes: tuple[tuple[int, bytes], ...], parameters: int) -> tuple[struct.Struct, bytes, int]:
    """The layout of the configuration, the attributes and the parameters' addresses; the attributes; and the size."""
    packed = b"".join(_ATTRIBUTE.pack(*attribute) for attribute in attributes)
    layout = struct.Struct(f"{_CONFIG.format}{len(packed)}s{parameters}Q")
    return layout, packed, layout.size


class Frame:
    """One launch as the driver reads it. Packing these bytes is much quicker than filling the bindings' objects."""

    __slots__ = ("_block", "_layout", "_params_at", "config", "function", "params", "pointers")

    def __init__(self, function: Any, launch: Launch) -> None:
        head, attributes, params_at = _head(launch.attributes, len(launch.param_offsets))
        self._block = block = bytearray(params_at) + launch.params + bytes(-len(launch.params) % 8)
        base = ctypes.addressof(ctypes.c_char.from_buffer(block))
        sizes = (*launch.grid, *launch.block, launch.shared_bytes)
        addresses = map((base + params_at).__add__, launch.param_offsets)
        head.pack_into(block, 0, *sizes, 0, base + _CONFIG.size, len(launch.attributes), attributes, *addresses)
        self._layout = launch.kernel, launch.attributes, launch.param_offsets, len(launch.params)
        self._params_at = slice(params_at, params_at + len(launch.params))
        self.function = function
        self.config = driver.api().CUlaunchConfig(base)
        self.pointers = base + _CONFIG.size + len(attributes)
        self.params = memoryview(block)[params_at:].cast("Q")

    def refill(self, launch: Launch) -> bool:
        """Takes another launch's sizes and parameters, unless it differs in more than those."""
        if (launch.kernel, launch.attributes, launch.param_offsets, len(launch.params)) != self._layout:
            return False
        _pack_sizes(self._block, 0, *launch.grid, *launch.block, launch.shared_bytes)
        self._block[self._params_at] = launch.params
        return True

    def set_stream(self, stream: int) -> None:
        _pack_address(self._block, _STREAM_OFFSET, stream)


class Frames:
    """Those of one route. Its calls of every size share them, one at a time, so that a new size makes none."""

    __slots__ = ("_all", "_functions", "buffers", "launches", "live", "lone", "stream", "tries_first")

    def __init__(self, functions: Mapping[str, Any], tries_first: bool) -> None:
        self._functions = functions
        self._all: list[Frame] = []
        #: What the frames hold, each one's parameters, and the frames to launch.
        self.launches: list[Launch] = []
        self.buffers: list[memoryview] = []
        self.live: list[Frame] = []
        self.stream = 0
        #: Asking for the thread's context costs a tenth of a launch. So with `tries_first`, a launch that is the only
        #: one is `lone`: it is just tried, and repeated with the context pushed if the driver refuses it.
        self.tries_first = tries_first
        self.lone: Frame | None = None

    def hold(self, launches: list[Launch]) -> None:
        frames = self._all
        if len(frames) != len(launches) or not all(map(Frame.refill, frames, launches)):
            frames = [Frame(self._functions[launch.kernel], launch) for launch in launches]
            self._all, self.buffers, self.stream = frames, [frame.params for frame in frames], 0
        # The driver refuses an empty grid.
        self.live = [frame for frame, launch in zip(frames, launches, strict=True) if 0 not in launch.grid]
        self.lone = frames[0] if self.tries_first and len(self.live) == len(frames) == 1 else None
        self.launches = launches

    def set_stream(self, stream: int) -> None:
        for frame in self._all:
            frame.set_stream(stream)
        self.stream = stream
