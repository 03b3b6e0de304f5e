"""Hands the artifacts to the workers, prints what they find and records it."""

from __future__ import annotations

import textwrap
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from cubinery._store.artifact import Index
from cubinery.errors import Error
from cubinery_aot import pool
from cubinery_aot.printing import echo_json
from cubinery_aot.verify import record
from cubinery_aot.verify.user_checks import UNCHECKED

#: Failed cases that the text shows in full for one artifact. The JSON has them all.
SHOWN = 3
_STATUSES = ("passed", "failed", UNCHECKED, "skipped")


def start(folder: Path | None, quick: bool, checks: Path | None) -> pool.Session:
    """Runs in the worker, so that the parent never imports torch."""
    from cubinery_aot.verify import session

    return session.start(folder, quick, checks)


def run(
    indexes: Sequence[Index],
    start: Callable[[], pool.Session],
    patterns: Sequence[str],
    *,
    jobs: int,
    timeout: float,
    record_passes: bool,
    as_json: bool,
) -> bool:
    """Whether every artifact for this GPU passed."""
    kernels = {
        kernel.name: kernel
        for index in reversed(indexes)
        for kernel in index.kernels
        if not patterns or any(pattern in kernel.name for pattern in patterns)
    }
    if not kernels:
        raise click.UsageError(f"no artifact's name holds {' or '.join(patterns)}" if patterns else "DIR is empty")
    say = partial(click.echo, err=as_json)
    tasks = [(name, kernel.variant) for name, kernel in kernels.items()]
    rows: list[dict[str, Any]] = []
    verdicts: dict[record.Checksums, bool] = {}
    gpu, began = "", time.monotonic()
    try:
        with closing(pool.run(start, tasks, jobs=jobs, timeout=timeout)) as outcomes:
            for outcome in outcomes:
                gpu, row = outcome.gpu, _row(outcome)
                rows.append(row)
                if row["status"] != "skipped":
                    say(_text(row))
                if row["status"] == "failed" or (row["status"] == "passed" and record_passes):
                    verdicts[record.checksums_of(kernels[row["name"]])] = row["status"] == "passed"
    finally:
        for index in indexes:
            _record(index, gpu, verdicts)

    counts = {status: sum(row["status"] == status for row in rows) for status in _STATUSES}
    if counts["skipped"] == len(rows):
        built = ", ".join(sorted({kernel.variant.arch for kernel in kernels.values()}))
        raise Error(f"the artifacts are for {built}, and none runs on the {gpu}. Build for its architecture.")
    rows.sort(key=lambda row: row["name"])
    for row in rows:
        if row["status"] == "failed":
            say(f"failed: {row['name']}")
    skipped = f", {counts['skipped']} for other architectures" if counts["skipped"] else ""
    skipped += f", {counts['unchecked']} unchecked" if counts["unchecked"] else ""
    say(f"{counts['passed']} passed, {counts['failed']} failed{skipped} on {gpu} in {time.monotonic() - began:.0f} s")
    if as_json:
        echo_json({"gpu": gpu, **counts, "artifacts": rows})
    return not counts["failed"]


def _row(outcome: pool.Outcome) -> dict[str, Any]:
    if outcome.results == [UNCHECKED]:
        return {**_row(replace(outcome, results=[])), "status": UNCHECKED}
    failures = [{"case": case, "problems": problems} for case, problems in outcome.results if problems]
    return {
        "name": outcome.task[0],
        "status": "failed" if failures or outcome.crash else "passed" if outcome.results else "skipped",
        "passed_cases": [case for case, problems in outcome.results if not problems],
        "failed_cases": failures,
        "crash": outcome.crash,
    }


def _text(row: dict[str, Any]) -> str:
    if row["status"] == "passed":
        return f"ok    {row['name']}"
    if row["status"] == UNCHECKED:
        return f"none  {row['name']}: a kernel of your own needs a function in the file of --checks"
    lines = [f"FAIL  {row['name']}"]
    for number, failure in enumerate(row["failed_cases"]):
        problems = "\n".join(failure["problems"])
        if number < SHOWN:
            lines += [f"  {failure['case']}", textwrap.indent(problems, "    ")]
        else:
            lines.append(f"  {failure['case']}: {problems.splitlines()[0]}")
    if row["crash"]:
        lines.append(f"  {row['crash']}")
    if row["passed_cases"]:
        lines.append(f"  passed: {', '.join(case.partition(' (')[0] for case in row['passed_cases'])}")
    return "\n".join(lines)


def _record(index: Index, gpu: str, verdicts: dict[record.Checksums, bool]) -> None:
    own = {record.checksums_of(kernel) for kernel in index.kernels} & verdicts.keys()
    try:
        if own:
            record.update(index.folder, gpu, {checksums: verdicts[checksums] for checksums in own})
    except (OSError, Error) as error:
        click.echo(f"The results are not recorded in {index.folder}: {error}", err=True)
