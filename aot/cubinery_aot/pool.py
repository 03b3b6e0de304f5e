"""Long-lived worker processes for the GPU work of `verify`, `tune` and `bench`, which may hang or fault.

Importing torch and making a context costs seconds, so a worker does many tasks. A fault spoils a context for good and
a hang never returns, so such a worker is killed and replaced, and only its task is lost.
"""

from __future__ import annotations

import multiprocessing
import signal
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Protocol

from cubinery.errors import DriverError, Error

START_SECONDS = 300


@dataclass(frozen=True)
class Step:
    """Names what a worker is about to do, and restarts its clock."""

    name: str


class Session(Protocol):
    """What a worker holds between tasks."""

    gpu: str

    def run(self, task: Any) -> Iterator[Any]:
        """Yield steps and results. Raising says that this process is no longer fit for work."""


@dataclass
class Outcome:
    task: Any
    gpu: str
    results: list[Any] = field(default_factory=list)
    #: Why the task did not reach its end, if it did not.
    crash: str | None = None


def run(start: Callable[[], Session], tasks: Sequence[Any], *, jobs: int, timeout: float) -> Generator[Outcome]:
    """Yield each task's outcome as it ends. `start` runs once in each worker; it and the tasks must pickle."""
    pending = deque(tasks)
    workers = [_Worker(start, timeout) for _ in range(min(jobs, len(pending)))]
    try:
        while workers and (pending or any(worker.outcome for worker in workers)):
            ready = wait([w.pipe for w in workers], max(0, min(w.deadline for w in workers) - time.monotonic()))
            for worker in list(workers):
                now = time.monotonic()
                if worker.pipe in ready:
                    kind, value = worker.receive()
                elif now >= worker.deadline and not worker.pipe.poll():
                    kind, value = "crash", f"hung: no answer in {timeout if worker.gpu else START_SECONDS:g} s"
                else:
                    continue
                if kind in ("step", "result"):
                    continue
                outcome, worker.outcome = worker.outcome, None
                if kind != "crash" and pending:
                    worker.assign(pending.popleft())
                else:
                    worker.stop(gently=kind != "crash")
                    workers.remove(worker)
                if kind == "crash" and outcome:
                    outcome.crash = f"{worker.step}: {value}" if worker.step else value
                    if pending:
                        workers.append(_Worker(start, timeout))
                elif kind == "crash" and not workers:
                    raise Error(f"cannot start a worker: {value}")
                if outcome:
                    yield outcome
    finally:
        for worker in workers:
            worker.stop(gently=False)


class _Worker:
    def __init__(self, start: Callable[[], Session], timeout: float) -> None:
        # A forked child cannot use CUDA if its parent has.
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(start, far_end))
        self.process.start()
        far_end.close()
        self.timeout = timeout
        self.deadline = time.monotonic() + START_SECONDS
        self.gpu = self.step = ""
        self.outcome: Outcome | None = None

    def assign(self, task: Any) -> None:
        self.outcome, self.step = Outcome(task, self.gpu), ""
        self.deadline = time.monotonic() + self.timeout
        with suppress(OSError):  # If the worker has died, `receive` says so.
            self.pipe.send(task)

    def receive(self) -> tuple[str, Any]:
        try:
            kind, value = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join(5)
            return "crash", f"the process ended with status {self.process.exitcode}"
        if kind == "ready":
            self.gpu = value
        elif kind == "step":
            self.step, self.deadline = value.name, time.monotonic() + self.timeout
        elif kind == "result" and self.outcome:
            self.outcome.results.append(value)
        return kind, value

    def stop(self, *, gently: bool) -> None:
        # An idle worker ends when its pipe closes. compute-sanitizer counts a killed process as an error.
        self.pipe.close()
        if not gently:
            self.process.kill()
            self.process.join(10)


def _serve(start: Callable[[], Session], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C, by killing its workers.
    try:
        session = start()
        pipe.send(("ready", session.gpu))
        while True:
            for item in session.run(pipe.recv()):
                pipe.send(("step" if isinstance(item, Step) else "result", item))
            pipe.send(("done", None))
    except (EOFError, ConnectionError):
        pass
    except Exception as error:
        pipe.send(("crash", describe(error)))


def cuda_device() -> Any:
    """The torch device of a worker. Its parent never imports torch."""
    import torch

    if not torch.cuda.is_available():
        raise DriverError(f"torch {torch.__version__} finds no GPU. Run this on a GPU, with a CUDA build of torch.")
    return torch.device("cuda", torch.cuda.current_device())


def describe(error: BaseException) -> str:
    """Our own errors explain themselves. Any other gets its type and the place that raised it."""
    if isinstance(error, Error):
        return str(error)
    if isinstance(error, ModuleNotFoundError) and error.name == "torch":
        return "torch is not installed. `pip install 'cubinery[torch]'` adds it."
    frames = traceback.extract_tb(error.__traceback__)
    places = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames[-4:]]
    message = " ".join(str(error).strip().splitlines()[:2])[:400]
    return f"{type(error).__name__}: {message} (at {' > '.join(places)})"
