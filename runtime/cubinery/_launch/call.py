"""One call's values, described so that the checks on them hold for later calls too."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from typing import Any

from cubinery._device import allocators, arrays, driver, streams
from cubinery._device.arrays import Array
from cubinery._launch.sizes import Size, Sizes

Describe = Callable[[str, Any, int, bool], Array]


class Call:
    """A value is an array, a number, the `stream`, or an option, which later calls must repeat."""

    def __init__(
        self,
        values: Mapping[str, Any],
        array_names: Collection[str],
        number_names: Collection[str],
        written: Collection[str] = (),
        describe: Describe = arrays.describe,
    ) -> None:
        self.values, self.written = values, [name for name in array_names if name in written]
        #: The first array. Its library has the current stream, and allocates.
        self.owner: str | None = next(iter(array_names), None)
        self.names_stream = values.get("stream") is not None
        self.stream = streams.handle(values["stream"]) if self.names_stream else streams.current(self.owning_array)
        self.arrays = {name: describe(name, values[name], self.stream, name in written) for name in array_names}
        self.numbers: dict[str, Any] = {name: arrays.number(values[name]) for name in number_names}
        self.device = arrays.common_device(self.arrays) if self.arrays else driver.current_ordinal()
        #: What a launch takes: each array's address, and then each number.
        self.given = {**{name: array.address for name, array in self.arrays.items()}, **self.numbers}

        self.sizes = Sizes()
        #: For each of `sizes.targets`, the name that gives it, and "shape", "strides", "bytes" or "value".
        self.reads: list[tuple[str, str]] = []
        #: What those are in this call.
        self.example: tuple = ()
        self._extents: dict[int, Size] = {}

    @property
    def owning_array(self) -> Any:
        return self.values[self.owner] if self.owner else None

    def allocate(self, wanted: Mapping[str, Array]) -> dict[str, Any]:
        allocator = allocators.of(self.owning_array)
        makers = {name: allocator.maker(name, array) for name, array in wanted.items()}
        with allocator.on(self.stream, self.device) if self.names_stream else nullcontext():
            return {name: make(*wanted[name][:2]) for name, make in makers.items()}

    def waiting(self, launch: Callable[[], Any]) -> Callable[[], Any]:
        """For a bound call, which describes no array again: it first waits for the streams that its arrays declare."""
        others = [self.values[name] for name in self.arrays if not hasattr(self.values[name], "__dlpack__")]

        def wait_and_launch() -> Any:
            stream = self.stream if self.names_stream else streams.current(self.owning_array)
            for producer in {it.__cuda_array_interface__.get("stream") for it in others} - {None}:
                streams.wait_for(producer, stream, self.device)
            return launch()

        return wait_and_launch if others else launch

    def generalise(self, name: str, axes: Collection[int], alignment: int) -> None:
        """Lets these extents of an array change, with the strides that step over them, and its address's high bits.

        An extent of 0 or 1 stays as it is, since it changes what the strides mean.
        """
        shape, strides, dtype, device, address = self.arrays[name]
        free = [axis for axis in axes if shape[axis] > 1]
        outer = [
            axis
            for axis, stride in enumerate(strides)
            if shape[axis] > 1 and any(other != axis and 0 < strides[other] <= stride for other in free)
        ]
        # The least aligned address that has this one's low bits.
        address = address % alignment or alignment
        if len(free) == 1 and 0 not in shape and arrays.is_torch(self.values[name]):
            # A tensor tells its size in bytes in half the time of its shape.
            step = self.values[name].nbytes // shape[free[0]]
            size = self.sizes.symbol(self.values[name].nbytes)
            self._read(name, "bytes", size.text, size.value)
            extents = tuple(size // step if axis in free else extent for axis, extent in enumerate(shape))
        else:
            extents = self._free(name, "shape", shape, free)
        shared = (self._shared(extent) if axis in free else extent for axis, extent in enumerate(extents))
        self.arrays[name] = Array(tuple(shared), self._free(name, "strides", strides, outer), dtype, device, address)

    def _shared(self, extent: Any) -> Any:
        """Equal extents share one symbol, so that the plan computes once with it. The comparisons leave the guards."""
        first = self._extents.setdefault(extent.value, extent)
        return first if first > 1 and first == extent else extent

    def symbol(self, name: str) -> Any:
        """A number, or an array's address, as a size."""
        size = self.sizes.symbol(self.given[name])
        self._read(name, "value", size.text, size.value)
        return size

    def _free(self, name: str, part: str, values: tuple, axes: Collection[int]) -> tuple:
        if not axes:
            return values
        found = [self.sizes.symbol(value) if axis in axes else value for axis, value in enumerate(values)]
        self._read(name, part, f"[{', '.join(it.text if isinstance(it, Size) else '_' for it in found)}]", values)
        return tuple(found)

    def _read(self, name: str, part: str, target: str, value: Any) -> None:
        self.reads.append((name, part))
        self.sizes.targets.append(target)
        self.example += (value,)
