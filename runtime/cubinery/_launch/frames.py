"""The memory through which the driver reads launches. Writing its bytes is much quicker than filling in objects."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import compress
from typing import Any

from cubinery._device import driver
from cubinery._plan.plan import Plan
from cubinery._plan.records import ATTRIBUTE_BYTES, CLUSTER_ATTRIBUTE, field_bytes
from cubinery._plan.source import Inputs, compile_plan

#: `CUlaunchConfig`: grid, block, shared bytes, stream, the attributes' address and their count.
_CONFIG = struct.Struct("<7I4xQQI4x")
_STREAM_WORD, _ATTRIBUTES_WORD = 4, 5
#: `CUlaunchAttribute`: its number, and then its value.
_ATTRIBUTE = struct.Struct(f"<I4x{ATTRIBUTE_BYTES}x")


def _address(block: bytearray) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(block))


@contextmanager
def cluster_config(shape: Any) -> Iterator[Any]:
    """For asking the driver about a launch of one cluster with this `LaunchShape`."""
    block = bytearray(_CONFIG.size + _ATTRIBUTE.size)
    _CONFIG.pack_into(block, 0, *shape.cluster, *shape.block, shape.shared_bytes, 0, _address(block) + _CONFIG.size, 1)
    struct.pack_into("<I4x3I", block, _CONFIG.size, CLUSTER_ATTRIBUTE, *shape.cluster)
    yield driver.api().CUlaunchConfig(_address(block))


class Layout:
    """Where a plan's values lie in a frame. Each launch has its configuration, its attributes, its parameters'
    addresses and its parameters."""

    def __init__(self, plan: Plan, functions: Mapping[str, Any]) -> None:
        #: With the plan's constants, and with offsets where `pointers` says that there are addresses.
        self.template = block = bytearray(8)
        self.pointers: list[int] = []
        #: For each launch: its function, and the offsets of its configuration and of its parameters' addresses.
        self.launches: list[tuple[Any, int, int]] = []
        fields: list[tuple[int, int, int]] = []
        for step in plan.steps:
            config = len(block)
            block += _CONFIG.pack(*[0] * 8, config + _CONFIG.size, len(step.attributes))
            fields += [(config + 4 * i, 4, node) for i, node in enumerate((*step.grid, *step.block, step.shared_bytes))]
            for number, values in step.attributes:
                block += _ATTRIBUTE.pack(number)
                fields += [(len(block) - ATTRIBUTE_BYTES + at, field_bytes(plan.nodes[i]), i) for at, i in values]
            table, params = len(block), len(block) + 8 * len(step.param_offsets)
            block += struct.pack(f"<{len(step.param_offsets)}Q", *(params + at for at in step.param_offsets))
            block += bytes(step.params_bytes + -step.params_bytes % 8)
            fields += [(params + at, field_bytes(plan.nodes[i]), i) for at, i in step.fields]
            self.pointers += [config // 8 + _ATTRIBUTES_WORD, *range(table // 8, params // 8)]
            self.launches.append((functions[step.kernel], config, table))
        for at, size, i in fields:
            if plan.nodes[i][0] == "const":
                block[at : at + size] = min(plan.nodes[i][2], 256**size - 1).to_bytes(size, "little")
        computed = [field for field in fields if plan.nodes[field[2]][0] != "const"]
        self.compiled: Callable[[Inputs], Any] = lru_cache(maxsize=256)(partial(compile_plan, plan, computed))


class Frame:
    """All the launches of one call. The driver reads it with the interpreter's lock released, so one thread has it."""

    # The launcher keeps here what else follows from the call's sizes.
    sizes: tuple
    #: Of the distances at which two arrays may overlap.
    bounds: tuple
    #: Each is a function, and the shape and strides to call it with.
    allocations: tuple
    #: Each is a place in the list for `patch`, and an offset from that address or a number of bytes to zero there.
    derived: tuple
    zeroed: tuple
    #: The launch, if it is all that there is to do.
    only: tuple

    def __init__(self, layout: Layout, inputs: Inputs, fixed: Mapping[str, Any]) -> None:
        block = bytearray(layout.template)
        base, self._words = _address(block), memoryview(block).cast("Q")
        for at in layout.pointers:
            self._words[at] += base
        config = driver.api().CUlaunchConfig
        self._all = [(config(base + at), function, base + table) for function, at, table in layout.launches]
        self._streams = [at // 8 + _STREAM_WORD for _, at, _ in layout.launches]
        self._resize = layout.compiled(inputs)(self._words, fixed)
        self.stream = 0

    def resize(self, sizes: tuple) -> None:
        """Then `patch` takes the varying inputs, and `launches` has configurations, functions and parameters."""
        self.patch, launched = self._resize(sizes)
        self.launches = self._all if all(launched) else list(compress(self._all, launched))

    def set_stream(self, stream: int) -> None:
        for at in self._streams:
            self._words[at] = stream
        self.stream = stream
