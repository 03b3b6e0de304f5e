"""What the worker of `bench` does with each problem."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import cubinery
from cubinery_aot.bench.contests import Contest, Contests, mismatch
from cubinery_aot.bench.race import Timing, input_sets, race, race_host
from cubinery_aot.bench.suites import Problem
from cubinery_aot.verify.pool import describe
from cubinery_aot.verify.session import cuda_device

OURS = "cubinery"


@dataclass
class Session:
    library: Any
    device: torch.device
    gpu: str

    def run(self, task: tuple[str, Problem]) -> Iterator[dict[str, Any]]:
        problem = task[1]
        try:
            row = self._host(problem) if problem.kind == "host" else self._kernel(problem)
        except Exception as error:
            row = {"errors": {OURS: describe(error)}}
        yield row
        torch.cuda.synchronize()  # After a fault this raises, which ends the worker.
        torch.cuda.empty_cache()  # The graphs' memory is not reused otherwise.

    def _kernel(self, problem: Problem) -> dict[str, Any]:
        contest: Contest = getattr(Contests(self.library, self.device), problem.kind)(problem)
        sets = input_sets(contest.make)

        def ours(*inputs: Any) -> Any:
            args, options = contest.arguments(*inputs)
            return getattr(self.library, contest.op)(*args, **options)

        args, options = contest.arguments(*sets[0])
        artifact = self.library.explain(contest.op, *args, **options).chosen
        if artifact is None:
            ours(*sets[0])  # Raises the miss, with the entry to add, before any peer is compiled.
        expected = contest.expected(*sets[0])

        def check(name: str, result: Any) -> str | None:
            return None if name in contest.bounds else mismatch(result, expected, contest.tolerance)

        results = race({OURS: ours, **contest.peers, **contest.bounds}, sets, check=check)
        row = _row(results, list(contest.peers), artifact)
        if isinstance(timing := results[OURS], Timing):
            row["tflops"] = 2 * problem.m * problem.n * problem.k / timing.microseconds / 1e6
            row["terabytes_per_second"] = contest.bytes / timing.microseconds / 1e6
        return row

    def _host(self, problem: Problem) -> dict[str, Any]:
        contests, gemm = Contests(self.library, self.device), self.library.gemm
        x, w = contests.random(problem.m, problem.k), contests.weight(problem.n, problem.k)
        out, transposed = contests.random(problem.m, problem.n), w.T
        if problem.form == "allocating":
            contenders = {OURS: lambda: gemm(x, w), "F.linear": lambda: F.linear(x, w)}
        else:
            ours = self.library.bind("gemm", x, w, out=out) if problem.form == "bound" else lambda: gemm(x, w, out=out)
            contenders = {OURS: ours, "mm(out=)": lambda: torch.mm(x, transposed, out=out)}
        result = contenders[OURS]()
        got = result if problem.form == "allocating" else out
        if wrong := mismatch(got, x.float() @ transposed.float(), Contest.tolerance):
            return {"errors": {OURS: wrong}}
        return _row(race_host(contenders), list(contenders)[1:], self.library.explain("gemm", x, w).chosen)


def start(folder: Path | None) -> Session:
    device = cuda_device()
    return Session(cubinery.load(folder), device, torch.cuda.get_device_name(device))


def _row(results: Mapping[str, Timing | str], peers: list[str], artifact: str | None) -> dict[str, Any]:
    timings = {name: result for name, result in results.items() if isinstance(result, Timing)}
    row: dict[str, Any] = {
        "artifact": artifact,
        "timings": {name: asdict(timing) for name, timing in timings.items()},
        "errors": {name: result for name, result in results.items() if isinstance(result, str)},
    }
    peer_times = [timings[name].microseconds for name in peers if name in timings]
    if peer_times and OURS in timings:
        row["ratio"] = min(peer_times) / timings[OURS].microseconds
    return row
