"""A call whose shapes are settled. Running it allocates, writes addresses and scalars into frames, and launches."""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Sequence
from typing import Any

from cubinery import driver, views
from cubinery.arrays import TORCH_DTYPES, Array, allocating_on, item_bytes
from cubinery.binding import WORKSPACE, Binding
from cubinery.errors import ArgumentError
from cubinery.kernel import Frame, Kernel
from cubinery.problem import Problem

_TORCH_NAMES = {ours: theirs for theirs, ours in TORCH_DTYPES.items()}


class Launcher:
    """`given` names the values that `run` receives: the address of each array and the value of each number.

    The addresses of what `run` allocates follow them, then addresses at an offset from any of those.
    """

    def __init__(self, problem: Problem, kernel: Kernel | None, given: Sequence[str], allocates: bool) -> None:
        """`kernel` is `None` if there is nothing to compute. `allocates` says whether the arrays are torch's."""
        self._device = driver.device(problem.device)
        self._sources = list(given)
        self._allocations = dict(problem.allocations)
        self._derived: list[tuple[int, int]] = []
        self._zeroed: list[tuple[int, int]] = []
        self._frames: list[Frame] = []
        self._sources += self._allocations
        if kernel:
            self._prepare(problem, kernel)
        else:
            # Sums and maxima over nothing.
            reductions = (view for name, view in problem.views.items() if name in ("sum_sq", "amax") and not view.empty)
            self._zeroed = [(self._sources.index(view.source), 4 * math.prod(view.shape)) for view in reductions]
        if problem.options.get("keeps_amax"):
            self._zeroed = [it for it in self._zeroed if it[0] != self._sources.index("amax_out")]
        if self._allocations and not allocates:
            name, array = next(iter(self._allocations.items()))
            raise ArgumentError(
                f"cubinery allocates only for torch tensors: "
                f"pass {name}= with the shape {array.shape} and dtype {array.dtype}"
            )
        self._recipes = [self._recipe(name, array) for name, array in self._allocations.items()]
        self.needs_scratch = WORKSPACE in self._allocations
        self._buffers = [frame.params for frame in self._frames]
        self._stream = 0
        self._lock = threading.Lock()
        self._context = int(self._device.context)
        self._get_context, self._launch = driver.api().cuCtxGetCurrent, driver.api().cuLaunchKernelEx

    def _prepare(self, problem: Problem, kernel: Kernel) -> None:
        binding = Binding(kernel, problem.views, {"max_swizzle_size": problem.config.max_swizzle_size})
        if binding.workspace_bytes:
            self._find_workspace(problem.arrays.get(WORKSPACE), binding.workspace_bytes, problem.device)
        inputs = [name if name in problem.numbers else f"unused {i}" for i, name in enumerate(self._sources)]
        for name, (source, offset, alignment) in binding.addresses.items():
            array = problem.arrays.get(source)
            if array and 0 in array.shape:
                # An empty array may be null. It is never read, but a descriptor needs a real address.
                source, offset = "out", 0
            elif array and (array.address + offset) % alignment:
                raise ArgumentError(f"{source} is misaligned: its address must be a multiple of {alignment}. Clone it.")
            at = self._sources.index(source)
            if offset or inputs[at] in binding.addresses:
                self._derived.append((at, offset))
                inputs.append(name)
            else:
                inputs[at] = name
        self._zeroed = [(inputs.index(name), size) for name, size in binding.zeroed]
        launches, self._patch = kernel.artifact.plan.specialise(inputs, binding.addresses)(binding.fixed)
        self._frames = [Frame(kernel.functions[launch.kernel], launch) for launch in launches]

    def _find_workspace(self, given: Array | None, size: int, device: int) -> None:
        if given is None:
            self._allocations[WORKSPACE] = Array((size,), (1,), "uint8", device, 0)
            self._sources.append(WORKSPACE)
            return
        views.packed(WORKSPACE, given, given.dtype)
        if (held := math.prod(given.shape) * item_bytes(given.dtype)) < size:
            raise ArgumentError(f"workspace has {held} bytes; this call needs {size}")

    def _recipe(self, name: str, array: Array) -> tuple:
        torch = sys.modules["torch"]
        dtype = getattr(torch, _TORCH_NAMES.get(array.dtype, array.dtype))
        return name, torch.empty_strided, array.shape, array.strides, dtype, torch.device("cuda", array.device)

    def allocate(self, values: list[Any], stream: int | None, first: int = 0) -> dict[str, Any]:
        """Completes `values`, from allocation number `first`. The arrays must outlive the launch call.

        `stream` is the launch's, or `None` for the current one.
        """
        if stream is not None and self._recipes:
            with allocating_on(stream, self._device.ordinal):
                return self.allocate(values, None, first)
        made = {}
        for name, empty, shape, strides, dtype, device in self._recipes[first:]:
            made[name] = array = empty(shape, strides, dtype=dtype, device=device)
            values.append(array.data_ptr())
        for source, offset in self._derived:
            values.append(values[source] + offset)
        return made

    def renew_scratch(self, values: list[Any], stream: int | None) -> tuple[list[Any], Any]:
        """A copy of completed values with a new workspace, which is always the last allocation, and that workspace."""
        renewed = values[: len(self._sources) - 1]
        return renewed, self.allocate(renewed, stream, -1)

    def patch(self, values: list[Any]) -> None:
        if self._frames:
            self._patch(self._buffers, *values)

    def launch(self, values: list[Any], stream: int, patched: bool = False) -> None:
        if int(self._get_context()[1]) != self._context:
            with self._device.current():
                return self.launch(values, stream, patched)
        # The driver reads the frames with the interpreter's lock released.
        with self._lock:
            if stream != self._stream:
                for frame in self._frames:
                    frame.set_stream(stream)
                self._stream = stream
            if not patched:
                self.patch(values)
            for at, size in self._zeroed:
                driver.call("cuMemsetD8Async", values[at], 0, size, stream)
            for frame in self._frames:
                if status := self._launch(frame.config, frame.function, frame.pointers, 0)[0]:
                    driver.check("cuLaunchKernelEx", status)
