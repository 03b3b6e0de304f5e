"""A call whose shapes are settled. Running it allocates, writes addresses and scalars into frames, and launches."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from itertools import starmap
from typing import Any

from cubinery._device import driver
from cubinery._device.arrays import Array
from cubinery._launch.binding import WORKSPACE
from cubinery._launch.frames import Frame
from cubinery._launch.route import Route
from cubinery._launch.summaries import default_stream
from cubinery.errors import gradient_refusal

#: A bound call keeps a frame for each of this many streams.
_MOST_STREAMS = 64


class Launcher:
    """All calls with one key."""

    __slots__ = ("_completes", "_differentiable", "_launches", "_patch", "_recipes", "_route", "repeats")

    def __init__(self, route: Route, fixed: Mapping[str, Any], allocations: Mapping[str, Array]) -> None:
        """`fixed` and `allocations` are the route's own, or those of a call that differs only in its sizes."""
        self._route = route
        self._recipes = list(starmap(route.allocator.recipe, allocations.items()))
        self._completes = bool(allocations or route.derived)
        self._differentiable = route.differentiable
        self._launches, self._patch = route.prepare(fixed)
        #: How often a call has found this object by its key.
        self.repeats = 0

    def run(self, values: tuple, given: list[Any], stream: int | None) -> Any:
        """`given` has the address or the number for each of `values` that is not `None`."""
        return self._route.results(values + self.launch(values, given, stream))

    def launch(self, values: tuple, given: list[Any], stream: int | None) -> tuple:
        """Gives what it allocated. `values` only tell the current stream of a library other than torch."""
        route = self._route
        if self._differentiable:
            self._expect_no_gradient()
        made = self._complete(given, stream) if self._completes else ()
        if stream is None:
            stream = route.torch_stream(route.ordinal) if route.torch_stream else default_stream(values)
        try:
            frames = route.idle.pop()
        except IndexError:
            frames = route.new_frames()
        if frames.launches is not self._launches:
            frames.hold(self._launches)
        self._patch(frames.buffers, given)
        if stream != frames.stream:
            frames.set_stream(stream)
        frame = frames.lone
        if frame is None or route.launch(frame.config, frame.function, frame.pointers, 0)[0]:
            if frame:
                frames.lone, frames.tries_first = None, False
            self._launch_in_context(frames.live, given, stream)
        route.idle.append(frames)
        return made

    @property
    def result_places(self) -> tuple[int, ...]:
        return self._route.result_places

    def _expect_no_gradient(self) -> None:
        if sys.modules["torch"].is_grad_enabled():
            raise gradient_refusal(str(self._differentiable))

    def _complete(self, given: list[Any], stream: int | None) -> tuple:
        """Adds the addresses that the route derives or allocates. What it returns must outlive the launch call."""
        route, made = self._route, ()
        if stream is not None and self._recipes:
            with route.allocator.on(stream, route.ordinal):
                return self._complete(given, None)
        for recipe in self._recipes:
            array = recipe()
            made += (array,)  # type: ignore[assignment]
            given.append(route.address(array))
        for source, offset in route.derived:
            given.append(given[source] + offset)
        return made

    def _launch_in_context(self, frames: list[Frame], given: list[Any], stream: int) -> None:
        route = self._route
        if not route.device.is_current():
            with route.device.current():
                return self._launch_in_context(frames, given, stream)
        for at, size in route.zeroed:
            driver.call("cuMemsetD8Async", given[at], 0, size, stream)
        for frame in frames:
            driver.check("cuLaunchKernelEx", route.launch(frame.config, frame.function, frame.pointers, 0)[0])

    def bind(self, values: tuple, given: list[Any], stream: int | None) -> Callable[[], Any]:
        """Takes this object and its route over. The function returned keeps the arrays alive."""
        route, completed = self._route, list(given)
        if self._differentiable:
            self._expect_no_gradient()
            self._differentiable = None
        made = self._complete(completed, stream)
        frames = route.new_frames()
        frames.hold(self._launches)
        if frames.lone is None or WORKSPACE in route.allocations or (stream is None and not route.torch_stream):
            # Scratch kept from call to call would be shared by graphs that replay at the same time.
            for i, name in enumerate(route.allocations):
                if name != WORKSPACE:
                    self._recipes[i] = lambda kept=made[i]: kept  # type: ignore[misc]
            return lambda: self.run(values, list(given), stream)
        return self._bind_lone(values + made, completed, stream)

    def _bind_lone(self, values: tuple, given: list[Any], stream: int | None) -> Callable[[], Any]:
        """Each stream has a frame that is never written again, so threads need no lock."""
        route, frames = self._route, dict[int, Frame]()
        launch, results = route.launch, route.results(values)
        current, which = (route.torch_stream, route.ordinal) if stream is None else (int, stream)

        def new_frame(handle: int) -> Frame:
            frame = Frame(route.functions[self._launches[0].kernel], self._launches[0])
            self._patch([frame.params], given)
            frame.set_stream(handle)
            if len(frames) >= _MOST_STREAMS:
                frames.clear()
            return frames.setdefault(handle, frame)

        def call(_kept: tuple = values) -> Any:
            handle = current(which)
            try:
                frame = frames[handle]
            except KeyError:
                frame = new_frame(handle)
            if launch(frame.config, frame.function, frame.pointers, 0)[0]:
                self._launch_in_context([frame], given, handle)
            return results

        return call
