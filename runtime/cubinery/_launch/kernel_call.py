"""How the calls of one signature reach one kernel's plan: which inputs are fixed, sized, patched in or derived."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cubinery._device import views
from cubinery._device.allocators import Allocator
from cubinery._device.arrays import Array, item_bytes
from cubinery._launch.binding import WORKSPACE, Binding
from cubinery._launch.frames import Frame, Layout
from cubinery._launch.kernel import Kernel
from cubinery._launch.sizes import Size, Sizes
from cubinery._plan.plan import Plan
from cubinery._plan.source import SMALL, Inputs
from cubinery.errors import ArgumentError


class Arguments(NamedTuple):
    """What is kept of a call: none of its arrays."""

    sizes: Sizes
    arrays: Mapping[str, Array]
    #: The names of `Call.given`.
    given: Sequence[str]
    #: The results that each call allocates.
    allocations: Mapping[str, Array]
    allocator: Allocator
    device: int


class KernelCall:
    """A frame is patched from one list: what the call gives, then the allocations' addresses, then derived ones."""

    def __init__(self, call: Arguments, kernel: Kernel | None, binding: Binding) -> None:
        allocations = dict(call.allocations)
        if binding.workspace_bytes and WORKSPACE in call.arrays:
            _check_workspace(call.arrays[WORKSPACE], binding.workspace_bytes)
        elif binding.workspace_bytes:
            allocations[WORKSPACE] = Array((binding.workspace_bytes,), (1,), "uint8", call.device, 0)
        places = [*call.given, *allocations]
        varying = [name if name in binding.varying else f"unused {i}" for i, name in enumerate(places)]
        derived = []
        for name, (source, offset, alignment) in binding.addresses.items():
            if (array := call.arrays.get(source)) and 0 in array.shape:
                # An empty array may be null. It is never read, but a descriptor needs a real address.
                source, offset = "out" if "out" in places else WORKSPACE, 0
            elif array and (array.address + offset) % alignment:
                raise ArgumentError(f"{source} is misaligned: its address must be a multiple of {alignment}. Clone it.")
            at = places.index(source)
            if offset or varying[at] in binding.addresses:
                derived.append((at, offset))
                varying.append(name)
            else:
                varying[at] = name

        self._fixed = {**binding.fixed, **dict.fromkeys(binding.cluster_counts, kernel and kernel.resident_clusters)}
        sized: dict[str, list[str]] = {}
        for name, value in self._fixed.items():
            if isinstance(value, Size):
                sized.setdefault(value.text, []).append(name)
        groups = tuple(map(tuple, sized.values()))
        extents = (name for group in groups for name in group if ".shape." in name)
        small = frozenset(name for name in extents if 0 <= self._fixed[name] < SMALL)
        aligned = frozenset(name for name, (_, _, alignment) in binding.addresses.items() if alignment % 16 == 0)
        self._inputs = Inputs(groups, tuple(varying), small, frozenset(binding.addresses), aligned)
        self._layout = kernel.layout if kernel else Layout(Plan(nodes=(), guards=(), steps=(), stream=""), {})
        #: From a call's sizes to the plan's, and to a frame's `allocations`, `derived` and `zeroed`.
        self.resolve = call.sizes.function(
            (
                tuple(self._fixed[group[0]] for group in groups),
                tuple((call.allocator.maker(name, array), *array[:2]) for name, array in allocations.items()),
                tuple(derived),
                tuple((varying.index(name), size) for name, size in binding.zeroed),
            )
        )
        #: Oldest first.
        self.frames: deque[Frame] = deque()

    def new_frame(self) -> Frame:
        return Frame(self._layout, self._inputs, self._fixed)


def _check_workspace(given: Array, size: int) -> None:
    views.packed(WORKSPACE, given, given.dtype)
    if (held := math.prod(given.shape) * item_bytes(given.dtype)) < size:
        raise ArgumentError(f"workspace has {held} bytes; this call needs {size}")
