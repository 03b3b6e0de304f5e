"""Hands the problems to a worker and prints each row as it comes."""

from __future__ import annotations

import json
import statistics
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import click

from cubinery_aot import pool
from cubinery_aot.bench.chart import draw
from cubinery_aot.bench.suites import Problem

#: Under this many operations for each byte, an H100 is bound by memory, and the table gives TB/s.
MEMORY_BOUND = 200
#: A row with this ratio is level with its peer, within the noise of a short race.
LEVEL = 0.97
_WORST_SHOWN = 10

Row = dict[str, Any]


def start(folder: Path | None, quack: Path | None, back_to_back: bool, batch_invariant: bool) -> pool.Session:
    """Runs in the worker, so that the parent never imports torch."""
    from cubinery_aot.bench import session

    return session.start(folder, quack, back_to_back, batch_invariant)


def run(
    tasks: Sequence[tuple[str, Problem]],
    start: Callable[[], pool.Session],
    *,
    timeout: float,
    output: Path | None,
    as_json: bool,
    chart: Path | None = None,
) -> bool:
    """Whether every row has a ratio. A task is a suite's name and a problem."""
    say = partial(click.echo, err=as_json)
    rows: list[Row] = []
    document = ""
    for path in filter(None, (output, chart)):
        path.touch()  # A bad path should fail before the GPU has worked.
    with closing(pool.run(start, tasks, jobs=1, timeout=timeout)) as outcomes:
        for outcome in outcomes:
            suite, problem = outcome.task
            if not rows:
                say(f"{outcome.gpu}. Ratio: the fastest peer's time over ours. Spread: the range over the rounds.")
            if not rows or rows[-1]["suite"] != suite:
                say(f"\n{suite:<34} {'µs':>8} {'rate':>12} {'ratio':>5} {'spread':>6}  peers (µs), artifact")
            row = {"suite": suite, "name": problem.name, "part": problem.part, "timings": {}, "errors": {}}
            row.update(model=problem.model, band=problem.band)
            row.update(*outcome.results)
            if outcome.crash:
                row["errors"]["worker"] = outcome.crash
            rows.append(row)
            say(_text(row))
            document = json.dumps({"gpu": outcome.gpu, "rows": rows, "means": _means(rows)}, indent=1)
            if output:
                output.write_text(document + "\n")
            if chart:
                chart.write_text(draw(outcome.gpu, rows), encoding="utf-8")
    say("")
    for line in _summary(rows):
        say(line)
    if as_json:
        click.echo(document)
    return all("ratio" in row for row in rows)


def _means(rows: list[Row]) -> dict[str, dict[str, Any]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row["suite"], []).append(row)
        if row["part"]:
            groups.setdefault(f"{row['suite']} ({row['part']})", []).append(row)
        if row["band"]:
            groups.setdefault(f"{row['suite']} ({row['part']}, {row['band']})", []).append(row)
    means = {}
    for name, members in groups.items():
        ratios = [row["ratio"] for row in members if "ratio" in row]
        quack = [row["quack_ratio"] for row in members if "quack_ratio" in row]
        means[name] = {
            "ratio": statistics.geometric_mean(ratios) if ratios else None,
            "worst": min(ratios, default=None),
            "share_level": sum(ratio >= LEVEL for ratio in ratios) / len(members),
            "measured": len(ratios),
            "rows": len(members),
            "quack_ratio": statistics.geometric_mean(quack) if quack else None,
        }
    return means


def _summary(rows: list[Row]) -> Iterator[str]:
    for name, mean in _means(rows).items():
        figure = f"{mean['ratio']:.3f}" if mean["ratio"] else "none"
        worst = f"; {mean['share_level']:.0%} at {LEVEL} or better; worst {mean['worst']:.2f}" if mean["worst"] else ""
        quack = f"; against quack {mean['quack_ratio']:.3f}" if mean["quack_ratio"] else ""
        yield f"{name}: geometric mean {figure}, from {mean['measured']} of {mean['rows']} rows{worst}{quack}"
    for suite in dict.fromkeys(row["suite"] for row in rows if row["model"]):
        measured = [row for row in rows if row["suite"] == suite and "ratio" in row]
        yield f"\nThe worst of {suite}:"
        for row in sorted(measured, key=lambda row: row["ratio"])[:_WORST_SHOWN]:
            yield f"{row['ratio']:.2f}  {row['name']:<34} {row['model']:<18} {row['artifact']}"


def _text(row: Row) -> str:
    times = {name: timing["microseconds"] for name, timing in row["timings"].items()}
    ours = f"{times.pop('cubinery'):.1f}" if "cubinery" in times else "-"
    rate = "-"
    if "tflops" in row:
        tflops, terabytes = row["tflops"], row["terabytes_per_second"]
        rate = f"{terabytes:.2f} TB/s" if tflops < MEMORY_BOUND * terabytes else f"{tflops:.0f} TFLOP/s"
    ratio = f"{row['ratio']:.2f}" if "ratio" in row else "-"
    spread = f"{max(timing['spread'] for timing in row['timings'].values()):.0%}" if row["timings"] else "-"
    notes = [*(f"{name} {time:.1f}" for name, time in times.items()), row.get("artifact")]
    lines = [
        f"{row['name']:<34} {ours:>8} {rate:>12} {ratio:>5} {spread:>6}  {', '.join(filter(None, notes))}".rstrip()
    ]
    return "\n".join([*lines, *(textwrap.indent(f"{name}: {error}", "    ") for name, error in row["errors"].items())])
