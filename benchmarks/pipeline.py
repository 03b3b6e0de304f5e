"""How builds, `check` and `load` scale. Needs cubinery[build] and two idle cores, and no GPU.

Prints a table, and exits with status 1 if a target is missed. docs/performance.md gives the method.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import multiprocessing
import operator
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import cubinery
from cubinery._store.artifact import INDEX, Index, sha256
from cubinery_aot import manifest
from cubinery_aot.cli import main as cli
from cubinery_aot.printing import echo_table

TESTS = Path(__file__).resolve().parents[1] / "tests"
REPEATS, ROUNDS = 5, 15

BUILT = """\
kernels:
  linear:
    op: gemm
    dtype: [bf16, fp16]
    layout: [kkn, knn, mnn]
    epilogue: [none, rowvec_bias, c+rowvec_bias]
    tile: [128x128, 128x256]
"""
#: Each entry gives 100 variants, and entries differ in one value of each of these axes.
ENTRY = "op: gemm_act, tile: [64x64, 64x128, 128x64, 128x128, 64x256], dtype: [bf16, fp16], scheduler: [static, grid]"
ENTRY += ", activation: [none, relu, silu, tanh, gelu_erf]"
LAYOUTS = ("kkn", "knn", "mkn", "mnn", "kkm", "knm", "mkm", "mnm")
TERMS = ("rowvec_bias", "colvec_bias", "rowvec_scale", "colvec_scale")
COMPARISONS = {">=": operator.ge, "<": operator.lt, "<=": operator.le, "==": operator.eq}


class Figure(NamedTuple):
    name: str
    measured: str
    value: float
    comparison: str
    target: float

    @property
    def met(self) -> bool:
        return COMPARISONS[self.comparison](self.value, self.target)


def timed_build(root: Path, name: str, jobs: int) -> tuple[float, dict[str, Any]]:
    options = ["-o", name, "--cache", f"{name}-cache", "-j", str(jobs), "--json"]
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "cubinery_aot", "build", *options], cwd=root, capture_output=True)
    seconds = time.perf_counter() - start
    if done.returncode:
        sys.exit(f"the build failed:\n{done.stderr.decode()}")
    return seconds, json.loads(done.stdout)


def builds(root: Path) -> list[Figure]:
    (root / "kernels.yaml").write_text(BUILT)
    # So that the first timed build does not pay for a cold disk or for byte-compiling.
    subprocess.run([sys.executable, "-c", "import cubinery_aot.compiler"], check=True)
    one, report = timed_build(root, "one", jobs=1)
    two, _ = timed_build(root, "two", jobs=2)
    idle, idle_report = min((timed_build(root, "two", jobs=2) for _ in range(REPEATS)), key=operator.itemgetter(0))
    if idle_report["compiled"] or (root / "one" / INDEX).read_bytes() != (root / "two" / INDEX).read_bytes():
        sys.exit("the builds did not do the same work, so their times cannot be compared")
    return [
        Figure(
            f"one job / two jobs, {report['compiled']} variants", f"{one:.1f} s / {two:.1f} s", one / two, ">=", 1.7
        ),
        Figure("nothing to do / cold, two jobs", f"{idle:.2f} s / {two:.1f} s", idle / two, "<", 0.05),
    ]


def write_manifest(path: Path, count: int) -> Path:
    lines = ["kernels:"]
    for number in range(count // 100):
        # Stepping by 7 of 128 gives a small manifest the same mix of layouts and terms as a large one.
        choice, layout = divmod(number * 7 % 128, len(LAYOUTS))
        epilogue = "+".join(term for bit, term in enumerate(TERMS) if choice >> bit & 1) or "none"
        lines.append(f"  entry{number}: {{{ENTRY}, layout: {LAYOUTS[layout]}, epilogue: {epilogue}}}")
    path.write_text("\n".join(lines))
    return path


def write_package(folder: Path, built: Index, count: int) -> Path:
    """An index of `count` kernels. Those of `built` are real; the others are listed, and reading one would fail."""
    folder.mkdir()
    kernels = list(built.kernels)
    for kernel in kernels:
        for name in (f"{kernel.stem}.cubin", f"{kernel.stem}.json"):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes((built.folder / name).read_bytes())
    listed = manifest.read(write_manifest(folder / "kernels.yaml", count)).variants
    for variant, entries in list(listed.items())[len(kernels) :]:
        cubin, record = (sha256(f"{kind}{variant}".encode()) for kind in ("cubin", "json"))
        names: dict = {
            "stem": f"{variant.arch}/{variant.name}-{record[:12]}",
            "cubin_sha256": cubin,
            "json_sha256": record,
        }
        kernels.append(replace(kernels[0], variant=variant, entries=entries, **names))
    (folder / INDEX).write_bytes(replace(built, kernels=tuple(kernels)).dump())
    return folder


def check(path: Path) -> int:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        cli(["check", str(path)], standalone_mode=False)
    return int(printed.getvalue().partition(" distinct")[0].split()[-1].replace(",", ""))


def load(folder: Path) -> int:
    return len(cubinery.load(folder).indexes[0].kernels)


def seconds(action: Callable[[Path], int], path: Path, count: int) -> float:
    start = time.process_time()
    found = action(path)
    elapsed = time.process_time() - start
    if found != count:
        sys.exit(f"{path} holds {found} variants, not {count}")
    return elapsed


def peak_bytes(action: Callable[[Path], int], path: Path, count: int) -> float:
    tracemalloc.start()
    action(path)
    return tracemalloc.get_traced_memory()[1]


def fresh(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call in a new interpreter, in which nothing is remembered from an earlier call."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def scaling(action: Callable[[Path], int], make: Callable[[int], Path], count: int) -> list[Figure]:
    cases = [(action, make(size), size) for size in (count, count // 10)]
    rounds = [[fresh(seconds, *case) for case in cases] for _ in range(ROUNDS)]
    # On a shared machine, a short run fits into a quiet moment and a long one does not, so the best times are unlike.
    slow, fast = map(statistics.median, zip(*rounds, strict=True))
    large, small = (fresh(peak_bytes, *case) for case in cases)
    name = f"{action.__name__}, {count:,} / {count // 10:,} variants"
    return [
        Figure(f"{name}: time", f"{slow * 1e3:.0f} ms / {fast * 1e3:.1f} ms", slow / fast, "<=", 12),
        Figure(f"{name}: memory", f"{large / 1e6:.1f} MB / {small / 1e6:.2f} MB", large / small, "<=", 12),
    ]


def first_call(folder: Path) -> Figure:
    sys.path.insert(0, str(TESTS))
    import stand_in

    gpu, opened = stand_in.Driver(), []
    gpu.install(SimpleNamespace(setattr=setattr))
    sys.addaudithook(lambda event, arguments: opened.append(str(arguments[0])) if event == "open" else None)
    library = cubinery.load(folder)
    library.gemm(stand_in.Array(4096, 512), stand_in.Array(4096, 512), out=stand_in.Array(4096, 4096))
    if len(gpu.launches) != 1:
        sys.exit(f"the call made {len(gpu.launches)} launches, not one")
    cubins = sum(path.endswith(".cubin") for path in opened)
    return Figure("cubins read by a first call", f"{cubins} of {len(library.indexes[0].kernels):,}", cubins, "==", 1)


def report(figures: list[Figure]) -> int:
    rows = [
        (f.name, f.measured, f"{f.value:.3g}", f"{f.comparison} {f.target:g}", "met" if f.met else "MISSED")
        for f in figures
    ]
    echo_table([("figure", "measured", "value", "target", ""), *rows])
    return 0 if all(figure.met for figure in figures) else 1


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(f"{len(os.sched_getaffinity(0))} cores, load average {os.getloadavg()[0]:.1f}. Allow three minutes.")
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        figures = builds(root)
        built = Index.read(root / "one")
        figures += scaling(check, lambda count: write_manifest(root / f"{count}.yaml", count), 10_000)
        figures += scaling(load, lambda count: write_package(root / str(count), built, count), 5_000)
        figures.append(fresh(first_call, root / "5000"))
    return report(figures)


if __name__ == "__main__":
    sys.exit(main())
