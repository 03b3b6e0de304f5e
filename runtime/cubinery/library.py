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
    """The kernels of some folders. Get one from `cubinery.load`. It can be shared between threads and devices.

    Its methods are the GEMMs, `quantize_fp8`, `bind`, `explain`, `preload` and `replay`. The functions of those names
    in `cubinery` are those of a default library, which is `load()` at its first use.
    """

    #: Python would otherwise iterate by calling `__getitem__` with 0, 1, ...
    __iter__ = None

    def __reduce__(self) -> tuple:
        return named, (self._name,)

    @cached_property
    def _user_kernels(self) -> dict[str, UserKernel | FunctionCall]:
        return {}

    def __getitem__(self, name: str) -> Any:
        """`library[name]`: the call of a manifest entry that has an `entry:` or a `function:`.

        Args:
            name: The entry's name, or "package:entry" where packages share it. An epilogue function is also found by
                its "module:function".

        Returns:
            A `UserKernel` for an `entry:`, or a `FunctionCall` for a `function:`.

        Example:
            y = cubinery.load()["soft_cap"](x, w, bias=bias, cap=30.0)
        """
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
        """Quantise activations to e4m3, in one launch.

        A scale is its block's largest magnitude over 448, and at least 2⁻¹²⁶. A value is `x / scale`, rounded to
        nearest. A block of zeros has zeros and the scale 0, and one with a NaN or an infinity has NaNs. The manifest
        entry is `{entry: "cubinery:quantize_fp8", params: {dtype: [bf16], block: [128, null]}}`.

        Args:
            x: A torch tensor `(..., k)` of bf16, fp16 or fp32. It is copied first if it is not contiguous in k, or if
                its leading dimensions do not merge.
            block: 128 gives scales `(..., ceil(k / 128))`, for `a_scale`. They are contiguous along the rows, as
                `torch._scaled_mm` takes them. `None` gives one for each row, `(...)`, for `colvec_scale`.
            power_of_two: Round each scale up to a power of two.
            out, out_scale: Where to write the values and the scales. By default they are allocated.
            stream: As in `gemm`.

        Returns:
            `(values, scales)`: e4m3 of `x`'s shape, and the fp32 scales that multiply them.

        Example:
            xq, xs = cubinery.quantize_fp8(x)
            y = cubinery.gemm(xq, w, a_scale=xs, b_scale=weight_scale_inv)
        """
        from cubinery._quantize import quantize_fp8

        return quantize_fp8(self, x, block, power_of_two, out, out_scale, stream)

    def replay(self, *, on_miss: str = "error") -> Replay:
        """From now on, and in all threads, `cute.compile` looks its kernel up among those of `capture:` entries.

        Call it before the captured library first compiles. It needs the DSL installed, and never runs its compiler.

        Args:
            on_miss: "error" raises `NoKernelError` for a kernel that was not captured. "compile" compiles it, with a
                warning of the logger "cubinery".

        Returns:
            What ends this, by its `close()` or as the context of a `with` block.
        """
        try:
            from cubinery._replay.lookup import Replay
        except ModuleNotFoundError as error:
            raise NoKernelError(
                f"replay is for libraries that import the CuTe DSL, and needs it too: {error}"
            ) from None
        return Replay(self.indexes, on_miss)

    def only(self, name: str) -> Library:
        """A library of the one kernel with this `name`, as `cubinery list` and `explain` give it."""
        index = only_artifact(self.indexes, name)
        library = Library([str(index.folder)], name)
        library._opened = [index]
        return library

    def preload(self, *, device: int | None = None) -> None:
        """Check and load every kernel for a GPU. No call then reads a file or loads a module.

        Args:
            device: The GPU's number. By default that of the thread's context, or else 0.
        """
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
        """Check a call and choose its kernel once, for the least cost on the host.

        Args:
            op: A GEMM's name, such as "gemm", or that of an entry with a `function:`.
            arguments, options: That call's.

        Returns:
            A function of no arguments, which keeps the tensors alive. It launches on the same memory, on the stream
            that is current then, and returns the same results. Bind again if a tensor's memory is replaced, as by
            `resize_` or `module.to`.

        Example:
            step = cubinery.bind("gemm", x, w, out=y)
            step()
        """
        if function := self._function(op):
            return function.bind(*arguments, **options)
        return self._bound(OPERATIONS[op], arguments, options)

    def explain(self, op: str, *arguments: Any, **options: Any) -> Explanation:
        """Which kernel a call would use, and why each other one would not. It launches nothing.

        Args:
            op: A GEMM's name, such as "gemm", or that of an entry with a `function:`.
            arguments, options: That call's.

        Returns:
            What prints as a list. Its `chosen` is a kernel's name, or `None`. By name, `rejected` has a reason for each
            other kernel, and `microseconds` the time expected of each that fits.

        Example:
            print(cubinery.explain("gemm", x, w))
        """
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
    """Open built kernels. This does not touch the driver.

    Only the indexes are read. A cubin is read, and its checksum checked, when a call first needs it.

    Args:
        folders: What `cubinery build` wrote, in order of precedence; `~` is expanded. Without any, the folders in
            `CUBINERY_PATH` if that is set, and otherwise every installed kernel wheel, in order of name.

    Returns:
        A `Library`, whose methods are the GEMMs.

    Raises:
        ArtifactError: A folder is missing, damaged or of a newer format.

    Example:
        y = cubinery.load("artifacts").gemm(x, w)
    """
    given = [folder for folder in folders if folder is not None]
    for folder in given:
        if not isinstance(folder, (str, os.PathLike)):
            raise ArgumentError(f"a folder is {folder!r}; pass each as a path of its own: load('one', 'two')")
    library = Library(list(map(str, discovery.folders(*given))))
    if not tracing.recordings:
        library._opened  # noqa: B018
    return library


def expect_library(given: Any) -> None:
    if given is not None and not isinstance(given, Library):
        raise ArgumentError(f"library is {given!r}; it must be what cubinery.load(folder) returns, or None")


def named(name: str) -> Library:
    """What a pickle calls."""
    return Library.named(name)


#: What `cubinery.gemm` and its siblings run from. It looks for kernels on the first call.
DEFAULT = Library(None)
