"""Times contenders against each other on one GPU.

The card is power-limited, so a short burst reads fast and whoever runs first has an edge. Hence long rounds, with
no pause between them and the order reversed each time.

In a model, a norm or attention stands between two GEMMs, so a call cannot hide its set-up behind the call before it.
Hence a one-block kernel before each call, whose time counts for every contender.
"""

from __future__ import annotations

import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from cubinery_aot.pool import describe

#: Input sets total at least this much, so that L2 does not serve them.
ROTATION_BYTES = 200_000_000
#: Enough to hide the cost of launching the graph.
CALLS_IN_GRAPH = 16
HOST_ROUNDS, HOST_CALLS = 15, 300

Inputs = Sequence[Any]


@dataclass(frozen=True)
class Timing:
    """Of one call: the median over the rounds, and their range as a fraction of it."""

    microseconds: float
    spread: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> Timing:
        median = statistics.median(samples)
        return cls(median, (max(samples) - min(samples)) / median)


def input_sets(make: Callable[[], Inputs]) -> list[Inputs]:
    """Call `make` until its tensors total `ROTATION_BYTES`."""
    first = make()
    size = sum(item.nbytes for item in first if isinstance(item, torch.Tensor))
    return [first, *(make() for _ in range(min(math.ceil(ROTATION_BYTES / size), 256) - 1))]


def race(
    contenders: Mapping[str, Callable[..., Any]],
    sets: Sequence[Inputs],
    *,
    check: Callable[[str, Any], str | None] | None = None,
    rounds: int = 5,
    round_seconds: float = 0.05,
    calls: int | None = None,
    back_to_back: bool = False,
) -> dict[str, Timing | str]:
    """Time `contender(*inputs)` by graph replay, rotating through `sets`.

    `check(name, result)` sees each contender's result for the first set, and returns what is wrong with it. One that
    is wrong or raises gets that text in place of a timing, and the others go on.
    """
    results: dict[str, Timing | str] = {}
    graphs: dict[str, torch.cuda.CUDAGraph] = {}
    rotation = list(sets) * math.ceil((calls or CALLS_IN_GRAPH) / len(sets))
    between = (lambda: None) if back_to_back else _spacer()
    torch.cuda.synchronize()
    with torch.cuda.stream(_stream()):
        for name, contender in contenders.items():
            try:
                # This call also compiles, loads and allocates whatever a capture must not.
                result = contender(*sets[0])
                if check and (wrong := check(name, result)):
                    results[name] = wrong
                else:
                    graphs[name] = _capture(contender, rotation, between)
            except Exception as error:
                torch.cuda.synchronize()  # After a fault this raises too: nothing can be timed in this process.
                results[name] = describe(error)

        # The first replay uploads the graph; the second says how many fill a round.
        probes = {name: [_replay(graph, 1) for _ in range(2)][1] for name, graph in graphs.items()}
        torch.cuda.synchronize()
        replays = {name: math.ceil(round_seconds * 1e6 / max(_microseconds(*probes[name]), 1)) for name in graphs}
        timed = [(name, _replay(graphs[name], replays[name])) for name in _turns(list(graphs), rounds)]
        torch.cuda.synchronize()
    for name in graphs:
        samples = [_microseconds(*events) / replays[name] / len(rotation) for runner, events in timed if runner == name]
        results[name] = Timing.of(samples[1:])
    return {name: results[name] for name in contenders}


def race_host(contenders: Mapping[str, Callable[[], Any]]) -> dict[str, Timing]:
    """Wall time of one call. The launch queue is deeper than a round, so the host never waits for the GPU."""
    rounds, calls = HOST_ROUNDS, HOST_CALLS
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for name in _turns(list(contenders), rounds):
        contender = contenders[name]
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(calls):
            contender()
        samples[name].append((time.perf_counter() - began) * 1e6 / calls)
    return {name: Timing.of(values[1:]) for name, values in samples.items()}


def _turns(names: list[str], rounds: int) -> Iterator[str]:
    """One round more than asked for, as a warm-up."""
    for number in range(rounds + 1):
        yield from reversed(names) if number % 2 else names


@functools.cache
def _stream() -> torch.cuda.Stream:
    # cuBLAS keeps a workspace for each stream that it has seen.
    return torch.cuda.Stream()


@functools.cache
def _spacer() -> Callable[[], Any]:
    spacer = functools.partial(torch.zeros(8, device="cuda").add_, 1)
    spacer()  # Loads its kernel before any capture.
    return spacer


def _capture(
    contender: Callable[..., Any], calls: Sequence[Inputs], between: Callable[[], Any]
) -> torch.cuda.CUDAGraph:
    # `torch.cuda.graph` would empty the allocator's cache for each contender.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        for inputs in calls:
            between()
            contender(*inputs)
    finally:
        graph.capture_end()
    return graph


def _replay(graph: torch.cuda.CUDAGraph, times: int) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(times):
        graph.replay()
    end.record()
    return start, end


def _microseconds(start: torch.cuda.Event, end: torch.cuda.Event) -> float:
    return 1e3 * start.elapsed_time(end)
