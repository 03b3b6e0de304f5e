"""Folders of artifacts, and the operations that run from them."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from cubinery import calls, discovery, driver, selection
from cubinery.arrays import stream_handle
from cubinery.artifact import Index
from cubinery.errors import ArgumentError, NoKernelError
from cubinery.kernel import Kernel
from cubinery.operations import Form, Operations
from cubinery.problem import Problem
from cubinery.selection import Candidate, Explanation
from cubinery.variant import CHOICES

#: Serving sees thousands of values of M. Past this many, the oldest shape is forgotten.
_CACHE_ENTRIES = 4096
_Value = TypeVar("_Value")

#: By device and content, so that libraries which share an artifact load it once.
_kernels: dict[tuple[int, str, str], Kernel] = {}
_lock = threading.Lock()


def _kernel(candidate: Candidate, device: driver.Device) -> Kernel:
    key = (device.ordinal, candidate.entry.cubin_sha256, candidate.entry.json_sha256)
    with _lock:
        if key not in _kernels:
            _kernels[key] = Kernel(*candidate, device)
        return _kernels[key]


def _remember(cache: dict[Any, _Value], key: Hashable, value: _Value) -> _Value:
    with _lock:
        if len(cache) >= _CACHE_ENTRIES:
            del cache[next(iter(cache))]
        cache[key] = value
    return value


class Library(Operations):
    """Get one from `cubinery.load`. It can be shared between threads and devices."""

    def __init__(self, find: Callable[[], Sequence[Index]]) -> None:
        self._find = find
        self._calls: dict[tuple, calls.Call] = {}
        self._fits: dict[tuple, list[Candidate]] = {}

    @cached_property
    def indexes(self) -> list[Index]:
        """The folders' indexes, in order of precedence."""
        return list(self._find())

    @cached_property
    def _candidates(self) -> list[Candidate]:
        return [Candidate(index, entry) for index in self.indexes for entry in index.kernels]

    def only(self, name: str) -> Library:
        """A library of the one artifact with this name, as `cubinery list` and `explain` give it."""
        for index, entry in self._candidates:
            if entry.name == name:
                one = Index(folder=index.folder, package=index.package, version=index.version, kernels=(entry,))
                return Library(lambda: [one])  # noqa: B023
        raise NoKernelError(f"no artifact is named {name!r}; `cubinery list` shows the names")

    def preload(self, *, device: int | None = None) -> None:
        """Check and load every artifact for a device, the current one by default. No call then reads a file."""
        if device is not None and not (type(device) is int and 0 <= device < 2**31):
            raise ArgumentError(f"device is {device!r}; it must be a GPU's number, such as 0")
        target = driver.device(driver.current_ordinal() if device is None else device)
        for candidate in self._candidates:
            if candidate.entry.variant.arch == target.arch:
                _kernel(candidate, target)

    def bind(self, op: str, *arguments: Any, **options: Any) -> Callable[[], Any]:
        """Check a call once. The function returned launches it on the same tensors, and returns its results."""

        def bind(form: Form, values: tuple, options: tuple, stream: int | None) -> Callable[[], Any]:
            call = self._prepare(form, values, options, stream)
            return call.bind(values, calls.summarise(form, values, options, stream)[1], stream)

        return _Redirected(bind).operation(op)(*arguments, **options)

    def explain(self, op: str, *arguments: Any, **options: Any) -> Explanation:
        """Which artifact a call would use, and why each other one would not. Launches nothing."""

        def explain(form: Form, values: tuple, options: tuple, stream: int | None) -> Explanation:
            problem = calls.check(form, values, options, stream)
            return selection.explain(self._candidates, problem, driver.device(problem.device))

        return _Redirected(explain).operation(op)(*arguments, **options)

    def _dispatch(self, form: Form, values: tuple, options: tuple, stream: Any) -> Any:
        if stream is not None:
            stream = stream_handle(stream)
        try:
            key, given = calls.summarise(form, values, options, stream)
            call = self._calls.get(key)
        except (TypeError, RuntimeError):
            # An option is a list, a tensor is sparse, or the like. The checks name it.
            calls.check(form, values, options, stream)
            raise
        if call is None:
            call = _remember(self._calls, key, self._prepare(form, values, options, stream))
        return call.run(values, given, stream)

    def _prepare(self, form: Form, values: tuple, options: tuple, stream: int | None) -> calls.Call:
        problem = calls.check(form, values, options, stream)
        return calls.Call(form, values, problem, None if problem.empty else self._select(problem))

    def _select(self, problem: Problem) -> Kernel:
        device = driver.device(problem.device)
        key = (problem.requests, problem.config, device.arch)
        fits = self._fits.get(key) or _remember(self._fits, key, selection.fitting(self._candidates, problem, device))
        if not fits:
            raise selection.miss(self._candidates, problem, device)
        return _kernel(selection.fastest(fits, problem, device), device)


class _Redirected(Operations):
    """The operations' signatures, with something else to do with the arguments."""

    def __init__(self, action: Callable[[Form, tuple, tuple, int | None], Any]) -> None:
        self._action = action

    def operation(self, op: str) -> Callable[..., Any]:
        if op not in CHOICES["op"]:
            raise ArgumentError(f"the operation is {op!r}; it must be one of {', '.join(CHOICES['op'])}")
        return getattr(self, op)

    def _dispatch(self, form: Form, values: tuple, options: tuple, stream: Any) -> Any:
        return self._action(form, values, options, None if stream is None else stream_handle(stream))


def _read(folders: Sequence[str | os.PathLike | None]) -> list[Index]:
    named = [folder for folder in folders if folder is not None]
    for folder in named:
        if not isinstance(folder, (str, os.PathLike)):
            raise ArgumentError(f"a folder is {folder!r}; pass each as a path of its own: load('one', 'two')")
    return [Index.read(Path(folder).absolute()) for folder in named or discovery.folders()]


def load(*folders: str | os.PathLike | None) -> Library:
    """The artifacts in these folders; without any, those of `CUBINERY_PATH` or else of the installed kernel wheels.

    Only the indexes are read. A cubin is read, and its checksum checked, when a call first needs it.
    """
    indexes = _read(folders)
    return Library(lambda: indexes)


#: What `cubinery.gemm` and its siblings run from. It looks for kernels on the first call.
DEFAULT = Library(lambda: _read(()))
