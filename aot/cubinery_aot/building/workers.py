"""Compiling each variant in a fork of its own.

A symbol's name can depend on what the process compiled before, so a fork is never reused. It also keeps a compiler
that crashes or hangs from taking other variants with it.
"""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import signal
import sys
import tempfile
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import nullcontext
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

from cubinery._spec.user_variant import AnyVariant, UserVariant
from cubinery._store.artifact import Artifact
from cubinery.errors import ArtifactError, Error
from cubinery_aot.blame import explained
from cubinery_aot.building import imports, origins
from cubinery_aot.building.cache import Compiled
from cubinery_aot.errors import BuildError

Compile = Callable[[AnyVariant], tuple[Artifact, bytes]]
#: Each variant as it finishes, with its files or with why it failed.
Outcomes = Generator[tuple[AnyVariant, Compiled | str], None, None]
_Result = TypeVar("_Result")

LOG_TAIL_BYTES = 4000
_PR_SET_PDEATHSIG = 1


def compile_all(
    compile_kernel: Compile, variants: Iterable[AnyVariant], jobs: int, timeout: float, folder: Path = Path()
) -> Outcomes:
    """Users' kernels are found in `folder`. Closing the generator ends the workers."""
    return run_all(partial(_compile, compile_kernel, folder), variants, jobs, timeout, folder)


def _compile(compile_kernel: Compile, folder: Path, variant: AnyVariant) -> Compiled:
    # A captured kernel's key has its sources already.
    tracking: Any = imports.tracked(folder) if type(variant) is UserVariant else nullcontext({})
    with tracking as used, origins.compiling(variant) as modules:
        artifact, cubin = compile_kernel(variant)
    record = artifact.dump()
    try:
        Artifact.parse(record, Path(variant.name))
    except ArtifactError as error:
        raise BuildError(f"the runtime could not launch it: {error.__cause__}") from None
    return Compiled(record, cubin, used, sorted(modules))


def run_all(
    task: Callable[[Any], _Result], variants: Iterable[AnyVariant], jobs: int, timeout: float, folder: Path
) -> Generator[tuple[AnyVariant, _Result | str], None, None]:
    """Each variant as it finishes, with the task's result or with why it failed."""
    waiting = deque(variants)
    running: dict[Any, _Worker] = {}
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                worker = _Worker(task, waiting.popleft(), timeout, folder)
                running[worker.results] = worker
            for ready in wait(list(running)):
                outcome = running[ready].outcome()
                worker = running.pop(ready)
                worker.close()
                yield worker.variant, outcome
    finally:
        for worker in running.values():
            worker.close()


def die_with_parent() -> None:
    """Have Linux end this process when its parent ends, even by `kill -9`."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


class _Worker:
    def __init__(self, task: Callable[[Any], Any], variant: AnyVariant, timeout: float, folder: Path) -> None:
        self.variant = variant
        self._timeout, self._folder = timeout, folder
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.results, sender = multiprocessing.Pipe(duplex=False)
        # Once only the fork holds the sending end, its death reads as the end of the pipe.
        with sender:
            self._process = multiprocessing.get_context("fork").Process(target=self._run, args=(task, sender))
            self._process.start()

    def _run(self, task: Callable[[Any], Any], sender: Connection) -> None:
        die_with_parent()
        # Ctrl-C reaches the forks too. The build ends them, and must not take that for a crash.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        # The alarm's default action ends the fork even inside native code.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, self._timeout)
        self.results.close()
        for descriptor in (1, 2):
            os.dup2(self._log.fileno(), descriptor)
        sys.stdout = sys.stderr = open(2, "w", buffering=1, errors="replace", closefd=False)  # noqa: SIM115
        # Upstream kernels raise dozens of these, which would bury the cause of a failure.
        warnings.filterwarnings("ignore", message="(?s).*deprecated")
        try:
            if isinstance(self.variant, UserVariant):
                imports.allow_from(self._folder)
            sender.send(task(self.variant))
        except Exception as error:
            sender.send(str(error) if isinstance(error, Error) else explained(error))

    def outcome(self) -> Any:
        try:
            outcome = self.results.recv()
        except (EOFError, OSError):
            outcome = self._cause_of_death()
        if not isinstance(outcome, str):
            return outcome
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - LOG_TAIL_BYTES))
        return f"{outcome}\n{self._log.read().decode(errors='replace')}".strip()

    def _cause_of_death(self) -> str:
        self._process.join()
        status = self._process.exitcode or 0
        if status == -signal.SIGALRM:
            return f"the compiler did not finish in {self._timeout:g} s. Raise --timeout if it needs longer."
        if status == -signal.SIGKILL:
            return "the compiler was killed. If memory ran out, lower --jobs."
        return f"the compiler crashed ({signal.strsignal(-status) if status < 0 else f'exit status {status}'})."

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._process.close()
        self.results.close()
        self._log.close()
