"""What a call costs the host, and the time to a process's first result."""

from __future__ import annotations

import itertools
import json
import os
import random
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from cubinery._device import driver
from cubinery._gemm.problem import Problem as Checked
from cubinery._gemm.problem import describe
from cubinery._spec.operations import OPERATIONS
from cubinery.errors import Error
from cubinery_aot.bench import host_forms
from cubinery_aot.bench.contests import Contest, Contests, mismatch
from cubinery_aot.bench.race import HOST_CALLS, HOST_ROUNDS, Timing, race_host
from cubinery_aot.bench.suites import NEW_M, Problem

OURS = "cubinery"
_POINTER_SETS = 16
_PROCESSES = 3
#: The context exists, and has run a kernel, before either clock starts.
_FIRST_RESULT = """
import json, sys, time, torch
x = torch.randn(64, 64, device="cuda", dtype=torch.bfloat16)
torch.cuda.synchronize()
began = time.perf_counter()
import cubinery
ours = cubinery.load(*sys.argv[1:]).gemm(x, x)
torch.cuda.synchronize()
middle = time.perf_counter()
theirs = torch.mm(x, x.T)
torch.cuda.synchronize()
ended = time.perf_counter()
torch.testing.assert_close(ours, theirs)
print(json.dumps([middle - began, ended - middle]))
"""

Contenders = dict[str, Callable[[], Any]]


def measure(contests: Contests, problem: Problem) -> dict[str, Timing]:
    """Ours first, then the peer."""
    library = contests.library
    if problem.form == "first result":
        return _first_result([str(index.folder) for index in library.indexes])
    x, w = contests.random(problem.m, problem.k), contests.weight(problem.n, problem.k)
    if wrong := mismatch(library.gemm(x, w), x.float() @ w.float().T, Contest.tolerance):
        raise Error(wrong)
    if problem.form == "allocating":
        gemm = library.gemm
        return race_host({OURS: lambda: gemm(x, w), "F.linear": lambda: F.linear(x, w)})
    if problem.form.startswith(NEW_M):
        return race_host(_new_rows(contests, x, w, problem.form.removeprefix(NEW_M)))
    return race_host({"out": _new_pointers, "bound": _bound}[problem.form](contests, x, w))


def _new_pointers(contests: Contests, x: torch.Tensor, w: torch.Tensor) -> Contenders:
    sets = [(x.clone(), w.clone(), x.new_empty(len(x), len(w))) for _ in range(_POINTER_SETS)]
    ours, theirs = itertools.cycle(sets).__next__, itertools.cycle([(x, w.T, out) for x, w, out in sets]).__next__
    gemm, mm = contests.library.gemm, torch.mm

    def call_ours() -> None:
        x, w, out = ours()
        gemm(x, w, out=out)

    def call_theirs() -> None:
        x, w, out = theirs()
        mm(x, w, out=out)

    return {OURS: call_ours, "mm(out=)": call_theirs}


def _new_rows(contests: Contests, x: torch.Tensor, w: torch.Tensor, name: str) -> Contenders:
    """Each of our calls has a number of tokens of its own. The peer is the same call with one number."""
    count = (HOST_ROUNDS + 1) * HOST_CALLS
    form = host_forms.forms(contests.random(2 * (len(x) + count + 1), x.shape[1]), w)[name]
    method = getattr(contests.library, form(len(x))[0])

    def through(rows: list[int]) -> Callable[[], None]:
        following = itertools.cycle([form(m) for m in rows]).__next__

        def call() -> None:
            _, arguments, keywords = following()
            method(*arguments, **keywords)

        return call

    unseen = random.Random(0).sample(range(len(x) + 1, len(x) + 1 + count), count)
    return {OURS: through(unseen), "repeated": through([len(x)] * _POINTER_SETS)}


def _bound(contests: Contests, x: torch.Tensor, w: torch.Tensor) -> Contenders:
    """The peer launches the same kernel, from bytes that are ready."""
    library, out = contests.library, x.new_empty(len(x), len(w))
    operation, alone = OPERATIONS["gemm"], library.only(library.explain("gemm", x, w, out=out).chosen)
    call = describe(operation, {"a": x, "b": w, "out": out})
    frame = alone._launcher(Checked(operation, call), call).frame_for(call.example)
    frame.patch(list(call.given.values()))
    launch, ((config, function, pointers),) = driver.api().cuLaunchKernelEx, frame.launches

    def bare(_kept: Any = (frame, out)) -> None:
        launch(config, function, pointers, 0)

    return {OURS: library.bind("gemm", x, w, out=out), "cuLaunchKernelEx": bare}


def _first_result(folders: list[str]) -> dict[str, Timing]:
    samples = []
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    for _ in range(_PROCESSES):
        command = [sys.executable, "-c", _FIRST_RESULT, *folders]
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        if done.returncode:
            raise Error(f"the new process failed: {done.stderr[-400:]}")
        samples.append(json.loads(done.stdout.splitlines()[-1]))
    columns = zip((OURS, "first mm"), zip(*samples, strict=True), strict=True)
    return {name: Timing.of([1e6 * seconds for seconds in column]) for name, column in columns}
