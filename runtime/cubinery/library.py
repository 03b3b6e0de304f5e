"""Folders of artifacts, and all that can be called on them."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from cubinery import tracing
from cubinery._device import driver
from cubinery._device.frameworks import is_dynamo_tracing
from cubinery._gemm.api import Operations
from cubinery._gemm.dispatcher import only_artifact
from cubinery._gemm.selection import Explanation
from cubinery._launch import kernel
from cubinery._spec import architectures
from cubinery._spec.operations import OPERATIONS, Operation
from cubinery._store import discovery
from cubinery.errors import ArgumentError, ArtifactError, NoKernelError

if TYPE_CHECKING:
    from cubinery._gemm.functions import FunctionCall
    from cubinery._replay.lookup import Replay
    from cubinery._user.kernels import UserKernel


class Library(Operations):
    """Get one from `cubinery.load`. It can be shared between threads and devices."""

    #: Python would otherwise iterate by calling `__getitem__` with 0, 1, ...
    __iter__ = None

    def __reduce__(self) -> tuple:
        return named, (self._name,)

    @cached_property
    def _user_kernels(self) -> dict[str, UserKernel | FunctionCall]:
        return {}

    def __getitem__(self, name: str) -> Any:
        """The call of an entry with an `entry:` or a `function:`, by its name or, where packages share that, by
        `package:name`. An epilogue function is also found by its `module:function`."""
        if is_dynamo_tracing():
            return _traced_kernel(self._name, name)
        if name not in self._user_kernels:
            from cubinery._user import kernels

            self._user_kernels[name] = kernels.find_any(self, name, partial(_traced_kernel, self._name, name))
        return self._user_kernels[name]

    def quantize_fp8(
        self,
        x: Any,
        *,
        block: int | None = 128,
        power_of_two: bool = False,
        out: Any = None,
        out_scale: Any = None,
        stream: Any = None,
    ) -> tuple[Any, Any]:
        """`x`, a torch tensor `(..., k)` of bf16, fp16 or fp32, as e4m3 values and the fp32 scales that multiply them.

        The scales are `(..., ceil(k / 128))`, for a GEMM's `a_scale`. With `block=None` they are `(...)`, one for each
        row, for `colvec_scale`. A scale is its block's largest magnitude over 448, or with `power_of_two` the next
        power of two. A block of zeros has the scale 0, and a block with a NaN is all NaN.
        """
        from cubinery._quantize import quantize_fp8

        return quantize_fp8(self, x, block, power_of_two, out, out_scale, stream)

    def replay(self, *, on_miss: str = "error") -> Replay:
        """From now on, `cute.compile` looks its kernel up among those that `capture:` entries built.

        A miss raises `NoKernelError`; with `on_miss="compile"` it is logged and compiled. Use the result in a `with`
        block, or call its `close`, to end this. It needs the DSL installed.
        """
        try:
            from cubinery._replay.lookup import Replay
        except ModuleNotFoundError as error:
            raise NoKernelError(
                f"replay is for libraries that import the CuTe DSL, and needs it too: {error}"
            ) from None
        return Replay(self.indexes, on_miss)

    def only(self, name: str) -> Library:
        """A library of the one artifact with this name, as `cubinery list` and `explain` give it."""
        index = only_artifact(self.indexes, name)
        library = Library([str(index.folder)], name)
        library.indexes = [index]
        return library

    def preload(self, *, device: int | None = None) -> None:
        """Check and load every artifact for a device, the current one by default. No call then reads a file."""
        if device is not None and not (type(device) is int and 0 <= device < 2**31):
            raise ArgumentError(f"device is {device!r}; it must be a GPU's number, such as 0")
        if tracing.recordings:
            return
        target = driver.device(driver.current_ordinal() if device is None else device)
        self._table(target)
        for index in self.indexes:
            for entry in index.kernels:
                if architectures.runs_on(entry.variant.arch, target.capability):
                    kernel.loaded(index, entry, target)

    def bind(self, op: str, *arguments: Any, **options: Any) -> Callable[[], Any]:
        """Check a call once. The function returned launches it on the same tensors, and returns its results."""
        if function := self._function(op):
            return function.bind(*arguments, **options)
        return self._bound(OPERATIONS[op], arguments, options)

    def explain(self, op: str, *arguments: Any, **options: Any) -> Explanation:
        """Which artifact a call would use, and why each other one would not. Launches nothing."""
        if function := self._function(op):
            return function.explain(*arguments, **options)
        return self._explain(OPERATIONS[op], OPERATIONS[op].name_arguments(arguments, options))

    def _function(self, op: str) -> FunctionCall | None:
        """`bind` and `explain` take an operation's name, or what `library[name]` takes for an epilogue function."""
        if isinstance(op, str) and op in OPERATIONS:
            return None
        with suppress(NoKernelError, ArtifactError):
            if isinstance(op, str) and hasattr(found := self[op], "explain"):
                return found
        listed = ", ".join(OPERATIONS)
        raise ArgumentError(f"the operation is {op!r}; it must be one of {listed}, or an entry that has a function")

    def _trace(self, operation: Operation, arguments: tuple, keywords: dict[str, Any]) -> Any:
        from cubinery._traced import operators

        return operators.call(self._name, operation, arguments, keywords, realign=False)


def _traced_kernel(library: str, name: str, selected: tuple = ()) -> Any:
    from cubinery._traced import user_operator

    return user_operator.TracedKernel(library, name, selected)


def load(*folders: str | os.PathLike | None) -> Library:
    """The artifacts in these folders; without any, those of `CUBINERY_PATH` or else of the installed kernel wheels.

    Only the indexes are read. A cubin is read, and its checksum checked, when a call first needs it.
    """
    given = [folder for folder in folders if folder is not None]
    for folder in given:
        if not isinstance(folder, (str, os.PathLike)):
            raise ArgumentError(f"a folder is {folder!r}; pass each as a path of its own: load('one', 'two')")
    library = Library(list(map(str, discovery.folders(*given))))
    if not tracing.recordings:
        library._opened  # noqa: B018
    return library


def named(name: str) -> Library:
    """What a pickle calls."""
    return Library.named(name)


#: What `cubinery.gemm` and its siblings run from. It looks for kernels on the first call.
DEFAULT = Library(None)
