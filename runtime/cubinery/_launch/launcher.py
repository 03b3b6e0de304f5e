"""Launching a checked call: its sizes pick a frame, into which its addresses and scalars are written."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from cubinery._device import allocators, arrays, driver, streams, torch_private
from cubinery._device.arrays import Array
from cubinery._device.torch_private import imported_torch
from cubinery._launch import overlap
from cubinery._launch.binding import Binding
from cubinery._launch.call import Call
from cubinery._launch.frames import Frame
from cubinery._launch.kernel import Kernel
from cubinery._launch.kernel_call import Arguments, KernelCall
from cubinery._launch.sizes import GuardFailed
from cubinery._plan.source import Scope
from cubinery.errors import ArgumentError, gradient_refusal

#: For each kernel of a signature, so many sizes keep a frame. A new size takes the oldest over.
_KEPT_SIZES = 4
#: Frames that threads have put back late, and those of a bound call's streams, are dropped beyond this.
_MOST_FRAMES = 256
#: In place of a frame's `only` launch.
_SEVERAL = (None, None, None)


class Launcher:
    """All calls with one signature, from any thread."""

    #: The kernel for a value of `key`. Whoever has checked the call sets it.
    select: Callable[..., KernelCall]

    def __init__(
        self, call: Call, allocations: Mapping[str, Array] | None = None, key: tuple = (), used: Collection[str] = ()
    ) -> None:
        """The checks so far hold for every kernel. `key` has the sizes that choose one, and `used` the arrays that
        must not overlap a result."""
        self.device, allocator = driver.device(call.device), allocators.of(call.owning_array)
        self._arguments = Arguments(
            call.sizes, call.arrays, list(call.given), allocations or {}, allocator, call.device
        )
        self._pairs = overlap.pairs({name: it for name, it in call.arrays.items() if name in used}, call.written)
        self._resolve = call.sizes.function((key, tuple(bound for pair in self._pairs for bound in pair.bounds)))
        self._lines: Any = self._pairs and call.sizes.function(tuple(pair.lines for pair in self._pairs))
        tensors = [name for name in call.arrays if arrays.is_torch(call.values[name])]
        self._written = [name for name in call.written if name in tensors]
        #: Whoever launches calls these first. They do nothing while gradients are off.
        self.hooks = [partial(_expect_no_gradient, name) for name in tensors if call.values[name].requires_grad][:1]
        self._names_stream = call.names_stream
        self._launch = driver.api().cuLaunchKernelEx
        #: By their sizes. A call takes its frame out, and puts it back.
        self._frames: dict[tuple, Frame] = {}
        self._lock = threading.Lock()
        #: Asking for the thread's context costs a tenth of a launch. So a frame's only launch is just tried, and is
        #: repeated with the context pushed if the driver refuses it.
        self._tries_first = self.device.is_current()

    def connect(self, kernel: Kernel | None, bind: Callable[[], Binding]) -> KernelCall:
        """`bind` runs alone, so that the guards that it leaves are this kernel's."""
        with self._lock:
            try:
                return KernelCall(self._arguments, kernel, bind())
            finally:
                self._arguments.sizes.forget()

    def source(self, scope: Scope, given: Mapping[str, str], values: Mapping[str, str]) -> Iterator[str]:
        """The statements of a launch, which stand in their caller to save a call.

        They read `sizes`, `stream`, and the variables that hold `Call.given` and `Call.values`. They leave what was
        allocated in `made`, or return `None` if these sizes need another run of the checks.
        """
        yield f"frame = {scope.name(self._frames.pop)}(sizes, None) or {scope.name(self.frame_for)}(sizes)"
        yield "if frame is None: return None"
        yield f"given = [{', '.join(given.values())}]"
        if self._pairs:
            yield f"[{', '.join(f'low{i}, high{i}' for i in range(len(self._pairs)))}] = frame.bounds"
        for i, pair in enumerate(self._pairs):
            distance = f"{given[pair.written]} - {given[pair.other]}"
            refuse = f"{scope.name(pair.expect_apart)}({distance}, *{scope.name(self._lines)}(sizes)[{i}])"
            yield f"if low{i} < {distance} < high{i}{f' and {distance}' * pair.in_place}: {refuse}"
        # The usual case of `_complete`, without its call.
        yield f"if len(frame.allocations) == 1 and not {self._names_stream or 'frame.derived'}:"
        yield "    [(make, shape, strides)] = frame.allocations"
        yield "    made = [make(shape, strides)]"
        yield f"    given.append({scope.name(self._arguments.allocator.address)}(made[0]))"
        yield f"elif frame.allocations or frame.derived: made = {scope.name(self._complete)}(frame, given, stream)"
        yield "frame.patch(given)"
        yield "if stream != frame.stream: frame.set_stream(stream)"
        yield "config, function, pointers = frame.only"
        yield f"if config is None or {scope.name(self._launch)}(config, function, pointers, 0)[0]:"
        yield f"    {scope.name(self._launch_in_context)}(frame, given)"
        yield f"{scope.name(self._frames)}[sizes] = frame"
        if self._written:
            written = ", ".join(values[name] for name in self._written)
            yield f"{scope.name(torch_private.increment_version())}(({written},))"

    def frame_for(self, sizes: tuple) -> Frame | None:
        """`None` if a guard fails."""
        try:
            key, bounds = self._resolve(sizes)
            kernel = self.select(*key)
            inputs, allocations, derived, zeroed = kernel.resolve(sizes)
        except (GuardFailed, ArgumentError):
            # A kernel is connected with the first call's sizes, so this call's own check may yet pass.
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
        frame.resize(inputs)
        frame.sizes, frame.bounds = sizes, bounds
        frame.allocations, frame.derived, frame.zeroed = allocations, derived, zeroed
        # A memset in the wrong context might not be refused.
        frame.only = frame.launches[0] if self._tries_first and len(frame.launches) == 1 and not zeroed else _SEVERAL
        kernel.frames.append(frame)
        return frame

    def _complete(self, frame: Frame, given: list[Any], stream: int | None) -> list[Any]:
        """Adds the addresses that are allocated or derived. What it returns must outlive the launch call."""
        allocator, made = self._arguments.allocator, []
        if self._names_stream and stream is not None and frame.allocations:
            with allocator.on(stream, self.device.ordinal):
                return self._complete(frame, given, None)
        for make, shape, strides in frame.allocations:
            made.append(array := make(shape, strides))
            given.append(allocator.address(array))
        for source, offset in frame.derived:
            given.append(given[source] + offset)
        return made

    def _launch_in_context(self, frame: Frame, given: Sequence[Any]) -> None:
        if frame.only is not _SEVERAL:
            frame.only, self._tries_first = _SEVERAL, False
        if not self.device.is_current():
            with self.device.current():
                return self._launch_in_context(frame, given)
        for at, size in frame.zeroed:
            driver.call("cuMemsetD8Async", given[at], 0, size, frame.stream)
        for config, function, pointers in frame.launches:
            driver.check("cuLaunchKernelEx", self._launch(config, function, pointers, 0)[0])

    def bind(self, call: Call, results: Any) -> Callable[[], Any]:
        """The function returned launches this very call, and keeps its arrays alive."""
        for hook in self.hooks:
            hook()
        sizes, given, written = call.example, list(call.given.values()), [call.values[it] for it in self._written]
        for pair, lines in zip(self._pairs, self._pairs and self._lines(sizes), strict=True):
            pair.expect_apart(call.given[pair.written] - call.given[pair.other], *lines)
        current: Callable[[Any], int]
        current, of = (int, call.stream) if call.names_stream else (streams.current, call.owning_array)
        if arrays.is_torch(call.owning_array) and not call.names_stream:
            current, of = torch_private.current_stream(), call.device
        first = self.frame_for(sizes)
        assert first
        if first.only is _SEVERAL or first.allocations:
            # Scratch that was kept from call to call would be shared by graphs that replay at the same time.
            scope = Scope()
            names = ({name: scope.name(value) for name, value in it.items()} for it in (call.given, call.values))
            header = ["():", f"sizes, stream = {scope.name(sizes)}, {scope.name(current)}({scope.name(of)})"]
            return scope.define([*header, *self.source(scope, *names), f"return {scope.name(results)}"])

        self._complete(first, given, None)
        increment, launch = torch_private.increment_version() if written else len, self._launch
        #: Each stream has a frame that is never written again, so threads need no lock.
        frames: dict[int, Frame] = {}

        def new_frame(stream: int) -> Frame:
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
            config, function, pointers = frame.only
            if config is None or launch(config, function, pointers, 0)[0]:
                self._launch_in_context(frame, given)
            increment(written)
            return results

        return single


def _expect_no_gradient(name: str) -> None:
    if imported_torch().is_grad_enabled():
        raise gradient_refusal(name)
