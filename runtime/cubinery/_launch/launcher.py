"""Launching a checked call: its sizes pick a frame, into which its addresses and scalars are written."""

from __future__ import annotations

import math
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

from cubinery._device import allocators, arrays, driver, streams, torch_private, views
from cubinery._device.arrays import Array
from cubinery._launch import overlap
from cubinery._launch.binding import WORKSPACE, Binding
from cubinery._launch.call import Call
from cubinery._launch.frames import Frame, Layout
from cubinery._launch.kernel import Kernel
from cubinery._launch.sizes import Size
from cubinery._plan.plan import Plan
from cubinery._plan.source import SMALL, Inputs
from cubinery.errors import ArgumentError, gradient_refusal

#: For each kernel of a signature, so many sizes keep a frame. A new size takes the oldest over.
_KEPT_SIZES = 4
#: Frames that threads have put back late, and those of a bound call's streams, are dropped beyond this.
_MOST_FRAMES = 256


class SizedFrame(Frame):
    """A frame, and what else depends on a call's sizes."""

    sizes: tuple
    #: Each is a function, and the shape and strides to call it with.
    allocations: tuple
    #: Each is a place in the launch's list, and an offset from that address or a number of bytes to zero there.
    derived: tuple
    zeroed: tuple
    #: See `overlap.pairs`.
    apart: tuple
    #: The launch that is just tried, if there is one.
    only: tuple | None


class KernelCall:
    """A signature's way into one kernel.

    A launch takes one list: the call's addresses and numbers, then the allocations' addresses, then derived ones.
    """

    def __init__(self, launcher: Launcher, kernel: Kernel | None, binding: Binding) -> None:
        found, allocations = dict(launcher.arrays), dict(launcher.allocations)
        workspace = found.pop(WORKSPACE, None)
        if binding.workspace_bytes:
            scratch = Array((binding.workspace_bytes,), (1,), "uint8", launcher.device.ordinal, 0)
            if workspace:
                _check_workspace(workspace, binding.workspace_bytes)
                found[WORKSPACE] = scratch._replace(address=workspace.address)
            else:
                allocations[WORKSPACE] = scratch
        places = [*launcher.given, *allocations]
        varying = [name if name in binding.varying else f"unused {i}" for i, name in enumerate(places)]
        derived = []
        for name, (source, offset, alignment) in binding.addresses.items():
            if source in found and 0 in found[source].shape:
                # An empty array may be null. It is never read, but a descriptor needs a real address.
                source, offset = "out", 0
            elif source in found and (found[source].address + offset) % alignment:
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
        used = {source for source, _, _ in binding.addresses.values()}
        self.resolve = launcher.sizes.function(
            (
                tuple(self._fixed[group[0]] for group in groups),
                tuple((launcher.allocator.maker(name, array), *array[:2]) for name, array in allocations.items()),
                tuple(derived),
                tuple((varying.index(name), size) for name, size in binding.zeroed),
                tuple(overlap.pairs({name: found[name] for name in found if name in used}, launcher.written, places)),
            )
        )
        self.frames: deque[SizedFrame] = deque()

    def new_frame(self) -> SizedFrame:
        return SizedFrame(self._layout, self._inputs, self._fixed)


def _check_workspace(given: Array, size: int) -> None:
    views.packed(WORKSPACE, given, given.dtype)
    if (held := math.prod(given.shape) * arrays.item_bytes(given.dtype)) < size:
        raise ArgumentError(f"workspace has {held} bytes; this call needs {size}")


class Launcher:
    """All calls with one signature, from any thread. It keeps none of their arrays."""

    #: From a call's sizes, or `None` if they need another run of the checks. Whoever has checked the call sets it.
    select: Callable[[tuple], KernelCall | None]

    def __init__(self, call: Call, allocations: Mapping[str, Array] | None = None) -> None:
        self.sizes, self.arrays, self.allocations = call.sizes, call.arrays, allocations or {}
        self.given, self.written = list(call.given), call.written
        self.device, self.allocator = driver.device(call.device), allocators.of(call.owning_array)
        wanting = [
            name for name in call.arrays if arrays.is_torch(call.values[name]) and call.values[name].requires_grad
        ]
        #: Whoever launches calls these first.
        self.hooks = [partial(_expect_no_gradient, name) for name in wanting[:1]]
        self._names_stream = call.names_stream
        self._launch = driver.api().cuLaunchKernelEx
        self._frames: dict[tuple, SizedFrame] = {}
        self._lock = threading.Lock()
        #: Asking for the thread's context costs a tenth of a launch. So a frame's only launch is just tried, and is
        #: repeated with the context pushed if the driver refuses it.
        self._tries_first = self.device.is_current()

    def connect(self, kernel: Kernel | None, bind: Callable[[], Binding]) -> KernelCall:
        """`bind` runs alone, so that the guards that it leaves are this kernel's."""
        with self._lock:
            try:
                return KernelCall(self, kernel, bind())
            finally:
                self.sizes.forget()

    def launch(self, sizes: tuple, given: list[Any], stream: int) -> Collection[Any] | None:
        """Gives what it allocated, or `None` if these sizes need another run of the checks."""
        frame = self._frames.pop(sizes, None) or self.frame_for(sizes)
        if frame is None:
            return None
        for one, other, low, high, details in frame.apart:
            if low < given[one] - given[other] < high:
                overlap.expect_apart(given[one] - given[other], *details)
        made = self._complete(frame, given, stream) if frame.allocations or frame.derived else ()
        frame.patch(given)
        if stream != frame.stream:
            frame.set_stream(stream)
        if frame.only is None or self._launch(*frame.only)[0]:
            self._launch_in_context(frame, given)
        self._frames[sizes] = frame
        return made

    def frame_for(self, sizes: tuple) -> SizedFrame | None:
        kernel = self.select(sizes)
        if kernel is None or (resolved := kernel.resolve(sizes)) is None:
            return None
        frame = None
        if len(kernel.frames) >= _KEPT_SIZES:
            # Another thread may have it.
            frame = self._frames.pop((oldest := kernel.frames.popleft()).sizes, None)
            frame = frame if frame is oldest else None
        if frame is None:
            frame = kernel.new_frame()
            if len(self._frames) > _MOST_FRAMES:
                self._frames.clear()
        inputs, frame.allocations, frame.derived, frame.zeroed, frame.apart = resolved
        frame.resize(inputs)
        # A memset in the wrong context might not be refused.
        frame.only = frame.launches[0] if self._tries_first and len(frame.launches) == 1 and not frame.zeroed else None
        frame.sizes = sizes
        kernel.frames.append(frame)
        return frame

    def _complete(self, frame: SizedFrame, given: list[Any], stream: int) -> list[Any]:
        """Adds the addresses that are allocated or derived. What it returns must outlive the launch call."""
        if self._names_stream and frame.allocations:
            with self.allocator.on(stream, self.device.ordinal):
                made = [make(shape, strides) for make, shape, strides in frame.allocations]
        else:
            made = []
            for make, shape, strides in frame.allocations:
                made.append(make(shape, strides))
        given += map(self.allocator.address, made)
        for source, offset in frame.derived:
            given.append(given[source] + offset)
        return made

    def _launch_in_context(self, frame: SizedFrame, given: list[Any]) -> None:
        if frame.only:
            frame.only, self._tries_first = None, False
        with _CURRENT if self.device.is_current() else self.device.current():
            for at, size in frame.zeroed:
                driver.call("cuMemsetD8Async", given[at], 0, size, frame.stream)
            for launch in frame.launches:
                driver.check("cuLaunchKernelEx", self._launch(*launch)[0])

    def bind(self, call: Call, results: Any) -> Callable[[], Any]:
        """The function returned launches this very call, and keeps its arrays alive."""
        for hook in self.hooks:
            hook()
        sizes, given, owner = call.example, list(call.given.values()), call.owning_array
        current: Callable[[Any], int]
        current, of = (int, call.stream) if call.names_stream else (streams.current, owner)
        if arrays.is_torch(owner) and not call.names_stream:
            current, of = torch_private.current_stream(), call.device
        written = tuple(filter(arrays.is_torch, map(call.values.get, call.written)))
        increment, launch = torch_private.increment_version() if written else len, self._launch
        first = self.frame_for(sizes)
        assert first
        for one, other, _, _, details in first.apart:
            overlap.expect_apart(given[one] - given[other], *details)

        def general(_kept: Any = call.values) -> Any:
            # Scratch that was kept from call to call would be shared by graphs that replay at the same time.
            self.launch(sizes, list(given), current(of))
            increment(written)
            return results

        if first.only is None or first.allocations:
            return general
        self._complete(first, given, 0)
        #: Each stream has a frame that is never written again, so threads need no lock.
        frames: dict[int, SizedFrame] = {}

        def new_frame(stream: int) -> SizedFrame:
            frame = self.frame_for(sizes)
            assert frame
            frame.patch(given)
            frame.set_stream(stream)
            if len(frames) > _MOST_FRAMES:
                frames.clear()
            return frames.setdefault(stream, frame)

        def single(_kept: Any = call.values) -> Any:
            stream = current(of)
            frame = frames.get(stream) or new_frame(stream)
            if (only := frame.only) is None or launch(*only)[0]:
                self._launch_in_context(frame, given)
            increment(written)
            return results

        return single


_CURRENT = nullcontext()


def _expect_no_gradient(name: str) -> None:
    if sys.modules["torch"].is_grad_enabled():
        raise gradient_refusal(name)
