"""The races and their report, on CPU torch with a stand-in for CUDA's graphs and events."""

import contextlib
import json
import sys
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

pytest.importorskip("torch")

import torch

import cubinery
from cubinery._spec.variant import Variant
from cubinery_aot import pool
from cubinery_aot.bench import block_fp8, chart, contests, host, peers, race, report, tilings
from cubinery_aot.bench.contests import mismatch
from cubinery_aot.bench.session import Session
from cubinery_aot.bench.suites import SUITES, Problem
from torch_twin import CPU, Twin


class Clock:
    """A GPU on which a captured call takes the milliseconds that it passes to `work`, and a graph at least one."""

    def __init__(self):
        self.now, self.captured, self.replayed = 0.0, None, []

    def work(self, label, milliseconds):
        if self.captured is not None:
            self.captured.append((label, milliseconds))

    def graph(self):
        calls = []

        def replay():
            self.now += max(1, sum(milliseconds for _, milliseconds in calls))
            self.replayed += calls

        return SimpleNamespace(
            capture_begin=lambda **_: setattr(self, "captured", calls),
            capture_end=lambda: setattr(self, "captured", None),
            replay=replay,
        )

    def event(self, enable_timing):
        event = SimpleNamespace(elapsed_time=lambda end: end.time - event.time)
        event.record = lambda: setattr(event, "time", self.now)
        return event


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    fakes = {"CUDAGraph": clock.graph, "Event": clock.event, "synchronize": lambda: None}
    for name, fake in {**fakes, "stream": contextlib.nullcontext}.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(race, "_stream", lambda: None)
    monkeypatch.setattr(race, "_spacer", lambda: lambda: clock.work("spacer", 0))
    monkeypatch.setattr(race, "ROTATION_BYTES", 1)
    monkeypatch.setattr(race, "CALLS_IN_GRAPH", 2)
    for module in (race, host):
        monkeypatch.setattr(module, "HOST_CALLS", 3)
    return clock


def test_a_race_alternates_rotates_and_survives_bad_contenders(clock):
    contenders = {
        "slow": lambda index: clock.work(("slow", index), 5),
        "raises": lambda index: 1 / 0,
        "raises in capture": lambda index: 1 / (clock.captured is None),
        "wrong": lambda index: "junk",
        "fast": lambda index: clock.work(("fast", index), 1),
    }
    results = race.race(contenders, [(0,), (1,)], check=lambda name, got: "bad" if got == "junk" else None, rounds=2)
    assert (results["slow"], results["fast"]) == (race.Timing(5000, 0), race.Timing(1000, 0))
    assert results["wrong"] == "bad"
    assert "ZeroDivisionError" in results["raises"] and "ZeroDivisionError" in results["raises in capture"]
    slow, fast = [(("slow", 0), 5), (("slow", 1), 5)] * 5, [(("fast", 0), 1), (("fast", 1), 1)] * 25
    assert clock.replayed[17::2] == slow + fast + fast + slow + slow + fast
    assert set(clock.replayed[::2]) == {("spacer", 0)}


def test_back_to_back_leaves_the_small_kernel_out(clock):
    race.race({"only": lambda: clock.work("only", 1)}, [()], back_to_back=True)
    assert set(clock.replayed) == {("only", 1)}


def test_the_held_out_models_share_no_layer_with_the_fit():
    def layers(problems):
        return {{"kkn": (p.n, p.k), "knn": (p.k, p.n), "mnn": (p.m, p.n)}[p.form] for p in problems if p.l == 1}

    held_out, fitted = SUITES["models"], SUITES["fitted"]
    assert not layers(held_out) & layers(fitted)
    assert not {p.model for p in held_out} & {p.model for p in fitted}
    assert len({p.name for p in held_out}) == 300 and len({p.band for p in held_out if p.part == "forward"}) == 4
    assert all(size % 8 == 0 for layer in layers(held_out + fitted) for size in layer)


@pytest.mark.parametrize("form", ["kkn", "knn"])
def test_batches_are_raced_against_bmm(clock, form):
    result = row(Problem("gemm", 24, 32, 64, form, l=3, model="some"), Twin())
    assert result["errors"] == {} and result["peer"] == "cuBLAS"


@pytest.mark.parametrize("wanted", [False, True])
def test_batch_invariance_reaches_our_call(clock, wanted):
    seen = set()

    class Watched(Twin):
        def gemm(self, a, b, batch_invariant=False):
            seen.add(batch_invariant)
            return super().gemm(a, b)

    session = Session(Watched(), CPU, "Twin GPU", batch_invariant=wanted)
    (result,) = session.run(("suite", Problem("gemm", 24, 32, 64, "kkn")))
    assert result["errors"] == {} and seen == {wanted}


def test_the_chart_has_few_lines_and_cuts_no_ratio_off():
    rows = [
        {"suite": suite, "part": p.part, "band": p.band, "peer": "cuBLAS", "ratio": (0.25, 1, 4)[at % 3]}
        for suite, problems in SUITES.items()
        for at, p in enumerate(problems)
    ]
    picture = ElementTree.fromstring(chart.draw("GPU", rows))
    assert sum(element.text == "against cuBLAS" for element in picture.iter()) == 8
    left, middle, right = sorted({float(element.get("cx")) for element in picture.iter() if element.get("cx")})
    assert middle - left == pytest.approx(right - middle, abs=0.2)


def test_input_sets_outgrow_l2():
    assert len(race.input_sets(lambda: (torch.empty(30_000_000, dtype=torch.uint8, device="meta"), "text"))) == 7


KINDS = {
    (problem.kind, problem.form): problem
    for suite, problems in SUITES.items()
    for problem in problems
    if problem.l == 1 and suite != "block_fp8"
}
#: These reach into the real runtime, so only a GPU runs them.
del KINDS["host", "bound"], KINDS["host", "first result"]


def small(problem):
    m, k = (256, 64) if problem.kind.startswith("moe") else (24, 128)
    return replace(problem, m=24, n=32, k=2048) if problem.kind == "moe_wgrad" else replace(problem, m=m, n=32, k=k)


@pytest.fixture
def traced(monkeypatch):
    """Traces the peers as torch.compile does, without generating code. The list gets one item for each trace."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch._dynamo.reset()
    monkeypatch.setattr(peers, "compiled", cache(lambda f: torch.compile(f, backend=backend, fullgraph=True)))
    return graphs


def row(problem, library):
    (result,) = Session(library, CPU, "Twin GPU").run(("suite", problem))
    return result


@pytest.mark.parametrize("kind", KINDS, ids=" ".join)
def test_every_contender_computes_the_same(clock, traced, kind):
    result = row(small(KINDS[kind]), Twin())
    assert result["errors"] == {}
    assert result["ratio"] > 0 and result["artifact"] == (None if kind[0] == "host" else "twin")


@pytest.mark.parametrize("kind", ["block_fp8", "fp8_contiguous", "fp8_masked", "fp8_experts", "quantize_fp8"])
def test_block_fp8_contenders_compute_the_same(traced_calls, monkeypatch, kind):
    """Our own module of DeepGEMM's signatures stands in for it. The expert layer's Triton kernel needs a GPU."""
    from cubinery.compat import deep_gemm

    monkeypatch.setitem(sys.modules, "deep_gemm", deep_gemm)
    problem = Problem(kind, 20, 384, 256, l=3 if kind.startswith("fp8") else 1)
    contest = getattr(block_fp8.BlockFp8Contests(cubinery.library.DEFAULT, CPU), kind)(problem)
    ours, inputs = contest.ours or tilings.caller(cubinery, contest.op, contest.arguments), contest.make()
    contenders = {"cubinery": ours, **(contest.peers if contest.op else {})}
    assert len(contenders) == 1 + bool(contest.op)
    for name, call in contenders.items():
        assert not mismatch(contest.compared(name, call(*inputs)), contest.expected(*inputs), contest.tolerance), name


def test_a_contest_takes_the_form_that_was_built(clock):
    built = Variant.create(op="gemm_gated", dtype="bf16", ragged="m+gather")
    library = Twin(indexes=[SimpleNamespace(kernels=[SimpleNamespace(variant=built)])])
    problem = small(KINDS["moe_gather", "skewed"])
    assert contests.Contests(library, CPU).moe_gather(problem).op == "gemm_gated"
    assert row(problem, library)["errors"] == {}


def test_one_compilation_serves_every_layer(clock, traced):
    for n, k in [(64, 128), (96, 128), (64, 256)]:
        assert row(Problem("amax", 16, n, k, "nvfp4"), Twin())["errors"] == {}
    assert len(traced) == 1


@pytest.mark.parametrize("kind", [("gemm", "kkn"), ("host", "out")], ids=" ".join)
def test_a_wrong_result_is_not_timed(clock, kind):
    result = row(small(KINDS[kind]), Twin("drops the last of k"))
    assert result["errors"]["cubinery"].startswith("wrong result")
    assert "ratio" not in result


def test_the_best_of_a_peers_tilings_joins_the_race(clock):
    class Tilings(Twin):
        def explain(self, op, *args, **options):
            return SimpleNamespace(chosen="64", microseconds={"64": 1.0, "128": 1.2, "256": 99.0})

        def only(self, name):
            return SimpleNamespace(gemm=lambda *args: clock.work(name, 256 / int(name)) or Twin().gemm(*args))

    tiled = [Variant.create(op="gemm", dtype="bf16", tile=(size, 64), cluster=(1, 1)) for size in (64, 128, 256)]
    quack = Tilings(
        indexes=[SimpleNamespace(kernels=[SimpleNamespace(name=str(it.tile[0]), variant=it) for it in tiled])]
    )
    (result,) = Session(Twin(), CPU, "Twin GPU", quack).run(("suite", small(KINDS["gemm", "mnn"])))
    assert result["quack_tiling"].startswith("128x64") and result["quack_ratio"] == 4


def test_group_sizes_add_up():
    groups = contests.Contests(Twin(), CPU)._groups
    assert groups(256, "even")[0] == [2] * 128
    sizes, offsets = groups(65536, "skewed", unit=8, least=8)
    assert offsets[-1] == 65536 and max(sizes) > 20 * 512 and all(size and size % 8 == 0 for size in sizes)


def test_the_report_keeps_the_rows_around_a_crash(monkeypatch, tmp_path, capsys):
    def measured(ratio):
        timings = {"cubinery": {"microseconds": 10, "spread": 0.02}, "peer": {"microseconds": 10 * ratio, "spread": 0}}
        return [
            {
                "timings": timings,
                "ratio": ratio,
                "peer": "<peer>",
                "tflops": 700,
                "terabytes_per_second": 1,
                "artifact": "name",
            }
        ]

    tasks, output = [("fp8", SUITES["fp8"][position]) for position in (0, 1, -1)], tmp_path / "out.json"

    def outcomes(*args, **options):
        yield pool.Outcome(tasks[0], "GPU", measured(2))
        assert len(json.loads(output.read_text())["rows"]) == 1
        yield pool.Outcome(tasks[1], "GPU", crash="hung")
        yield pool.Outcome(tasks[2], "GPU", measured(8))

    monkeypatch.setattr(pool, "run", outcomes)
    assert not report.run(tasks, None, timeout=1, output=output, as_json=True, chart=tmp_path / "chart.svg")
    texts = [element.text for element in ElementTree.parse(tmp_path / "chart.svg").iter() if element.text]
    assert {"FP8", "against <peer>", "4.00×"} <= set(texts)
    printed = capsys.readouterr()
    assert json.loads(printed.out) == json.loads(output.read_text())
    assert "10.0 700 TFLOP/s 2.00 2% peer 20.0, name" in " ".join(printed.err.split())
    assert "worker: hung" in printed.err
    assert "fp8: geometric mean 4.000, from 2 of 3 rows" in printed.err
    assert "fp8 (large): geometric mean 2.000, from 1 of 2 rows" in printed.err
