"""Folders of artifacts, and the operations that run from them."""

from __future__ import annotations

import json
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from cubinery import tracing
from cubinery._device import driver
from cubinery._device.arrays import stream_handle
from cubinery._gemm import calls, families, selection
from cubinery._gemm.api import UNPACKED, Form, Operations, unpack
from cubinery._gemm.problem import Problem
from cubinery._gemm.selection import Candidate, Explanation
from cubinery._launch import kernel, shortcuts, summaries
from cubinery._launch.caches import remember
from cubinery._launch.launcher import Launcher
from cubinery._spec import architectures
from cubinery._store import discovery, tuning
from cubinery._store.artifact import Index
from cubinery.errors import ArgumentError, NoKernelError

if TYPE_CHECKING:
    from cubinery._user.kernels import UserKernel

_modules = sys.modules
#: A torch operator's arguments are plain values, so it is given its library by name.
_named: weakref.WeakValueDictionary[str, Library] = weakref.WeakValueDictionary()
#: Each shortcut that is tried in vain costs time.
_MOST_ALIKE = 4
_Operation = TypeVar("_Operation", bound=Callable[..., Any])


def _with_shortcuts(operation: _Operation) -> _Operation:
    @wraps(operation)
    def call(self: Library, *arguments: Any, **keywords: Any) -> Any:
        if (compiler := _modules.get("torch.compiler")) and compiler.is_dynamo_compiling():
            return operation(self, *arguments, **keywords)
        try:
            sizes = operation, arguments[0].nbytes, getattr(arguments[1], "nbytes", 0)
            alike = self._shortcuts.get(sizes, ())
        except (AttributeError, IndexError, TypeError, RuntimeError):
            sizes = None
        else:
            for shortcut in alike:
                if (results := shortcut(arguments, keywords)) is not None:
                    return results
        form, values, options, stream = operation(UNPACKED, *arguments, **keywords)
        return self._run(form, values, options, stream, sizes and (sizes, arguments, keywords))

    return cast(_Operation, call)


class Library(Operations):
    """Get one from `cubinery.load`. It can be shared between threads and devices."""

    gemm = _with_shortcuts(Operations.gemm)
    gemm_act = _with_shortcuts(Operations.gemm_act)
    gemm_gated = _with_shortcuts(Operations.gemm_gated)
    gemm_sq_reduce = _with_shortcuts(Operations.gemm_sq_reduce)
    gemm_amax = _with_shortcuts(Operations.gemm_amax)
    #: Python would otherwise iterate by calling `__getitem__` with 0, 1, ...
    __iter__ = None

    def __init__(self, name: str, find: Callable[[], Sequence[Index]]) -> None:
        self._name, self._find = name, find
        self._launchers: dict[tuple, Launcher] = {}
        #: By the operation and the sizes of A and B in bytes, the newest first.
        self._shortcuts: dict[tuple, tuple[shortcuts.Shortcut, ...]] = {}
        self._families: dict[tuple, families.Family] = {}
        self._fits: dict[tuple, list[Candidate]] = {}
        self._tables: dict[str, tuning.Times] = {}
        self._user_kernels: dict[str, UserKernel] = {}
        _named[name] = self

    def __reduce__(self) -> tuple:
        return named, (self._name,)

    @cached_property
    def indexes(self) -> list[Index]:
        """The folders' indexes, in order of precedence."""
        return list(self._find())

    @cached_property
    def _candidates(self) -> list[Candidate]:
        return selection.candidates_of(self.indexes)

    def __getitem__(self, name: str) -> UserKernel:
        """A user's kernel, by its entry's name, or by `package:name` where packages share that."""
        if name not in self._user_kernels:
            from cubinery._user import kernels as user_kernels

            self._user_kernels[name] = user_kernels.find(self.indexes, name)
        return self._user_kernels[name]

    def only(self, name: str) -> Library:
        """A library of the one artifact with this name, as `cubinery list` and `explain` give it."""
        for index in self.indexes:
            for entry in index.kernels:
                if entry.name == name:
                    one = replace(index, kernels=(entry,), tuning={})
                    return Library(json.dumps([[str(index.folder)], name]), lambda: [one])  # noqa: B023
        raise NoKernelError(f"no artifact is named {name!r}; `cubinery list` shows the names")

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

        form, values, chosen, stream = unpack(op, arguments, options)
        if tracing.diverts(values[0]):
            results = self._trace(form, values, chosen, None)
            return lambda: results
        launcher = self._prepare(form, values, chosen, stream, None)
        return launcher.bind(values, form.summaries.summarise(values, chosen, stream)[1], stream)

    def explain(self, op: str, *arguments: Any, **options: Any) -> Explanation:
        """Which artifact a call would use, and why each other one would not. Launches nothing."""

        problem = calls.check(*unpack(op, arguments, options))
        device = driver.device(problem.device)
        return selection.explain(self._candidates, problem, device, self._table(device))

    def _dispatch(self, form: Form, values: tuple, options: tuple, stream: Any) -> Any:
        # Dynamo traces this far.
        if (compiler := _modules.get("torch.compiler")) and compiler.is_dynamo_compiling():
            return self._trace(form, values, options, stream)
        return self._run(form, values, options, stream, None)

    def _run(self, form: Form, values: tuple, options: tuple, stream: Any, written: tuple | None) -> Any:
        """`written` has the call's place among the shortcuts, and its positional and keyword arguments."""
        if stream is not None:
            stream = stream_handle(stream)
        try:
            key, given = form.summaries.summarise(values, options, stream)
            launcher = self._launchers.get(key)
        except summaries.Traced:
            return self._trace(form, values, options, stream)
        except (TypeError, RuntimeError):
            # An option is a list, a tensor is sparse, or the like. The checks name it.
            calls.check(form, values, options, stream)
            raise
        if launcher is None:
            if tracing.diverts(values[0]):
                return self._trace(form, values, options, None)
            launcher = remember(self._launchers, key, self._first_call(form, values, options, stream, key))
        elif written:
            self._add_shortcut(launcher, form, values, *written)
        return launcher.run(values, given, stream)

    def _add_shortcut(self, launcher: Launcher, form: Form, values: tuple, sizes: tuple, *written: Any) -> None:
        # The attempts thin out, since some calls can take no shortcut.
        launcher.repeats += 1
        if launcher.repeats.bit_count() == 1 and (made := shortcuts.make(launcher, form.values, values, *written)):
            remember(self._shortcuts, sizes, (made, *self._shortcuts.get(sizes, ()))[:_MOST_ALIKE])

    def _trace(self, form: Form, values: tuple, options: tuple, stream: Any) -> Any:
        from cubinery.torch import _operators

        return _operators.call(self._name, form, values, options, stream, realign=False)

    def _first_call(self, form: Form, values: tuple, options: tuple, stream: int | None, key: tuple) -> Launcher:
        kin, m = summaries.without_rows(key)
        family = self._families.get(kin) if kin else None
        return (family and family.launcher(m)) or self._prepare(form, values, options, stream, kin)

    def _prepare(self, form: Form, values: tuple, options: tuple, stream: int | None, kin: tuple | None) -> Launcher:
        """The full check. `kin` is the key of the call's family, if it may have one."""
        problem = calls.check(form, values, options, stream)
        if problem.empty:
            route, _ = calls.route(form, values, problem, None)
            return Launcher(route, route.fixed, route.allocations)
        device = driver.device(problem.device)
        fits, shape, table = self._fitting(problem, device), selection.shape_of(problem), self._table(device)

        def choose(m: int) -> Candidate:
            return selection.ranked(fits, shape._replace(m=m), device, table)[0][0]

        chosen = choose(problem.m)
        route, binding = calls.route(form, values, problem, kernel.loaded(chosen.folder, chosen.entry, device))
        if kin and binding and families.admits(problem, binding):
            family = self._families.get(kin) or remember(self._families, kin, families.Family(choose))
            family.add(chosen, route, binding)
        return Launcher(route, route.fixed, route.allocations)

    def _fitting(self, problem: Problem, device: driver.Device) -> list[Candidate]:
        key = (problem.requests, problem.config, device.capability)
        if key not in self._fits:
            remember(self._fits, key, selection.fitting(self._candidates, problem, device.capability))
        if fits := [it for it in self._fits.get(key, ()) if not selection.refusal(it.variant, problem)]:
            return fits
        raise selection.miss(self._candidates, problem, device)

    def _table(self, device: driver.Device) -> tuning.Times:
        if device.name not in self._tables:
            self._tables[device.name] = tuning.read(self.indexes, device.name)
        return self._tables[device.name]


def _paths(folders: Sequence[str | os.PathLike | None]) -> list[Path]:
    given = [folder for folder in folders if folder is not None]
    for folder in given:
        if not isinstance(folder, (str, os.PathLike)):
            raise ArgumentError(f"a folder is {folder!r}; pass each as a path of its own: load('one', 'two')")
    return [Path(folder).absolute() for folder in given or discovery.folders()]


def load(*folders: str | os.PathLike | None) -> Library:
    """The artifacts in these folders; without any, those of `CUBINERY_PATH` or else of the installed kernel wheels.

    Only the indexes are read. A cubin is read, and its checksum checked, when a call first needs it.
    """
    paths = _paths(folders)
    library = Library(json.dumps([list(map(str, paths)), None]), lambda: list(map(Index.read, paths)))
    if not tracing.recordings:
        library.indexes  # noqa: B018
    return library


#: The libraries that `named` had to load, which nothing else keeps alive.
_loaded_by_name: list[Library] = []


def named(name: str) -> Library:
    """The library that a graph or a pickle names: the latest of that name in this process, or else a new one."""
    if (found := _named.get(name)) is None:
        folders, only = json.loads(name)
        found = load(*folders).only(only) if only else load(*folders)
        _loaded_by_name.append(found)
    return found


#: What `cubinery.gemm` and its siblings run from. It looks for kernels on the first call.
DEFAULT = Library("", lambda: list(map(Index.read, _paths(()))))
