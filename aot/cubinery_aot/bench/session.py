"""What the worker of `bench` does with each problem."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

import cubinery
from cubinery_aot.bench import cold_start, host, tilings
from cubinery_aot.bench.block_fp8 import BlockFp8Contests
from cubinery_aot.bench.contests import Contest, Contests, mismatch
from cubinery_aot.bench.four_bit import FourBitContests
from cubinery_aot.bench.host import OURS
from cubinery_aot.bench.race import Timing, input_sets, race
from cubinery_aot.bench.suites import Problem
from cubinery_aot.pool import cuda_device, describe

QUACK = "quack"
#: The suites of models have hundreds of rows, and so get shorter races.
_SHORT_ROUNDS, _SHORT_SECONDS = 4, 0.012
#: A call with this many products takes so long that a graph needs only a few.
_LONG_CALL, _FEW_CALLS = 5e10, 3


class _AllContests(BlockFp8Contests, FourBitContests):
    """A method for each kind of problem."""


@dataclass
class Session:
    library: Any
    device: torch.device
    gpu: str
    #: A library of quack's kernels, whose best for each problem joins the race.
    quack: Any = None
    back_to_back: bool = False
    batch_invariant: bool = False

    def run(self, task: tuple[str, Problem]) -> Iterator[dict[str, Any]]:
        problem = task[1]
        try:
            row = {"host": self._host, "cold_start": self._cold_start}.get(problem.kind, self._kernel)(problem)
        except Exception as error:
            row = {"errors": {OURS: describe(error)}}
        yield row
        torch.cuda.synchronize()  # After a fault this raises, which ends the worker.
        torch.cuda.empty_cache()  # The graphs' memory is not reused otherwise.

    def _kernel(self, problem: Problem) -> dict[str, Any]:
        contest: Contest = getattr(_AllContests(self.library, self.device), problem.kind)(problem)
        if self.batch_invariant:
            contest.arguments = partial(_batch_invariant, contest.arguments)
        sets = input_sets(contest.make)
        ours = contest.ours or tilings.caller(self.library, contest.op, contest.arguments)
        args, options = contest.arguments(*sets[0])
        artifact = self.library.explain(contest.op, *args, **options).chosen if contest.op else None
        if artifact is None:
            ours(*sets[0])  # Raises the miss, with the entry to add, before any peer is compiled.
        expected = contest.expected(*sets[0])

        def check(name: str, result: Any) -> str | None:
            if name in contest.bounds:
                return None
            return mismatch(contest.compared(name, result), expected, contest.tolerance)

        best = None
        if self.quack and problem.races_quack and self.quack.explain(contest.op, *args, **options).chosen:
            best = tilings.heats(self.quack, contest.op, contest.arguments, sets, self.back_to_back)[0]
        others = {**contest.peers, **({QUACK: best.call} if best else {}), **contest.bounds}
        pace: dict[str, Any] = {}
        if problem.model:
            calls = _FEW_CALLS if problem.products > _LONG_CALL else None
            pace = {"rounds": _SHORT_ROUNDS, "round_seconds": _SHORT_SECONDS, "calls": calls}
        results = race({OURS: ours, **others}, sets, check=check, back_to_back=self.back_to_back, **pace)
        row = _row(results, list(contest.peers), artifact)
        if best:
            row["quack_tiling"] = best.label
        if isinstance(timing := results[OURS], Timing):
            row["tflops"] = 2 * problem.products / timing.microseconds / 1e6
            row["terabytes_per_second"] = contest.bytes / timing.microseconds / 1e6
        return row

    def _host(self, problem: Problem) -> dict[str, Any]:
        results = host.measure(Contests(self.library, self.device), problem)
        return _row(results, list(results)[1:], None)

    def _cold_start(self, problem: Problem) -> dict[str, Any]:
        seconds = cold_start.seconds([str(index.folder) for index in self.library.indexes])
        return _row({name: Timing.of([1e6 * it]) for name, it in seconds.items()}, list(seconds)[1:], None)


def start(folder: Path | None, quack: Path | None, back_to_back: bool, batch_invariant: bool) -> Session:
    device = cuda_device()
    gpu = torch.cuda.get_device_name(device)
    return Session(cubinery.load(folder), device, gpu, quack and cubinery.load(quack), back_to_back, batch_invariant)


def _batch_invariant(arguments: tilings.Arguments, *inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    positional, options = arguments(*inputs)
    return positional, {**options, "batch_invariant": True}


def _row(results: Mapping[str, Timing | str], peers: list[str], artifact: str | None) -> dict[str, Any]:
    timings = {name: result for name, result in results.items() if isinstance(result, Timing)}
    row: dict[str, Any] = {
        "artifact": artifact,
        "timings": {name: asdict(timing) for name, timing in timings.items()},
        "errors": {name: result for name, result in results.items() if isinstance(result, str)},
    }
    peer_times = [timings[name].microseconds for name in peers if name in timings]
    if peer_times and OURS in timings:
        row.update(peer=peers[0], ratio=min(peer_times) / timings[OURS].microseconds)
    if QUACK in timings and OURS in timings:
        row["quack_ratio"] = timings[QUACK].microseconds / timings[OURS].microseconds
    return row
