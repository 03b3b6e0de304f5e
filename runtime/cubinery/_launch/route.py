"""How a checked call's values reach a kernel's plan: which are patched in, derived, allocated or zeroed."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from cubinery._device import allocators, arrays, driver, views
from cubinery._device.arrays import Array
from cubinery._launch.binding import WORKSPACE, Binding
from cubinery._launch.frames import Frames
from cubinery._launch.kernel import Kernel
from cubinery._launch.summaries import is_array
from cubinery._plan.plan import Prepared
from cubinery.errors import ArgumentError


def _nothing(*_: Any) -> None:
    """What a call with no launch patches, and what one with no result returns."""


class Route:
    """A launch takes one list: the call's addresses and numbers, then those of the allocations, then derived ones.

    It launches nothing until `connect` gives it a kernel, and it keeps none of the call's arrays.
    """

    def __init__(
        self, values: Mapping[str, Any], ordinal: int, allocations: Mapping[str, Array], results: Sequence[str]
    ) -> None:
        """`values` has all of the call's names, in order."""
        self.ordinal, self.device = ordinal, driver.device(ordinal)
        self.allocations = dict(allocations)
        self.sources = [*(name for name, value in values.items() if value is not None), *allocations]
        #: A source's place in the list and an offset from it; a place in the list and a size.
        self.derived: list[tuple[int, int]] = []
        self.zeroed: list[tuple[int, int]] = []
        self.functions: dict[str, Any] = {}
        self.fixed: dict[str, Any] = {}
        self.prepare: Callable[[Mapping[str, Any]], Prepared] = lambda fixed: Prepared([], _nothing)

        places = {name: place for place, name in enumerate((*values, *allocations))}
        self.result_places = tuple(places[name] for name in results)
        self.results = operator.itemgetter(*self.result_places) if results else _nothing
        wanting = (name for name, value in values.items() if arrays.is_torch(value) and value.requires_grad)
        self.differentiable = next(wanting, None)
        owner = next(filter(is_array, values.values()), None)
        self.allocator = allocators.of(owner)
        self.address = self.allocator.address
        # Unlike torch.cuda.current_stream, this makes no Stream object, which would cost as much as the launch.
        self.torch_stream: Any = sys.modules["torch"]._C._cuda_getCurrentRawStream if arrays.is_torch(owner) else None
        self.launch = driver.api().cuLaunchKernelEx
        #: The driver reads frames with the interpreter's lock released. So a call takes a set out, and puts it back.
        self.idle: list[Frames] = []
        #: See `Frames`.
        self.tries_first = False

    def connect(self, kernel: Kernel, binding: Binding, found: Mapping[str, Array], varying: Collection[str]) -> None:
        """`found` describes the arrays, and `varying` names the numbers that are patched in."""
        if binding.workspace_bytes:
            self._find_workspace(found.get(WORKSPACE), binding.workspace_bytes)
        inputs = [name if name in varying else f"unused {i}" for i, name in enumerate(self.sources)]
        for name, (source, offset, alignment) in binding.addresses.items():
            array = found.get(source)
            if array and 0 in array.shape:
                # An empty array may be null. It is never read, but a descriptor needs a real address.
                source, offset = "out", 0
            elif array and (array.address + offset) % alignment:
                raise ArgumentError(f"{source} is misaligned: its address must be a multiple of {alignment}. Clone it.")
            at = self.sources.index(source)
            if offset or inputs[at] in binding.addresses:
                self.derived.append((at, offset))
                inputs.append(name)
            else:
                inputs[at] = name
        self.zeroed = [(inputs.index(name), size) for name, size in binding.zeroed]
        self.functions = kernel.functions
        # A memset in the wrong context might not be refused.
        self.tries_first = self.device.is_current() and not self.zeroed
        self.fixed = {**binding.fixed, **dict.fromkeys(binding.cluster_counts, kernel.resident_clusters)}
        aligned = [name for name, (_, _, alignment) in binding.addresses.items() if alignment % 16 == 0]
        self.prepare = kernel.artifact.plan.specialise(inputs, binding.addresses, aligned)

    def new_frames(self) -> Frames:
        return Frames(self.functions, self.tries_first)

    def _find_workspace(self, given: Array | None, size: int) -> None:
        if given is None:
            self.allocations[WORKSPACE] = Array((size,), (1,), "uint8", self.ordinal, 0)
            self.sources.append(WORKSPACE)
            return
        views.packed(WORKSPACE, given, given.dtype)
        if (held := math.prod(given.shape) * arrays.item_bytes(given.dtype)) < size:
            raise ArgumentError(f"workspace has {held} bytes; this call needs {size}")
