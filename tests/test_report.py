"""`cubinery report`, and its page in a real browser. Every figure and pass here is made up."""

import json
import math
import os
import random
import shutil
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest

from build_support import project_fixture, run_without  # noqa: F401
from cubinery._store.artifact import Index
from cubinery.errors import ArtifactError
from cubinery_aot import pool
from cubinery_aot.bench import report as bench
from cubinery_aot.bench.suites import SUITES
from cubinery_aot.report import charts
from cubinery_aot.report.page import render
from cubinery_aot.verify import record
from json_support import ABSENT, FIXTURE, paths, replaced

MARKUP = "</td></script><img src=x onerror=\"document.title='ran'\"> {{ 7*7 }} &amp; ../'"
MANIFEST = f"""\
package: {{name: acme-kernels, version: 1.10}}
defaults: {{op: gemm, dtype: bf16}}
kernels:
  linear: {{dtype: [bf16, fp16], tile: [128x128, 64x64]}}
  {json.dumps(MARKUP)}: {{op: gemm_gated, tile: 128x256}}
"""


@pytest.fixture(scope="module")
def browser():
    found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not found:
        (pytest.fail if os.environ.get("CUBINERY_TEST_NEEDS_BROWSER") else pytest.skip)("needs Chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        # The page needs no network, so the browser gets none.
        flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = playwright.chromium.launch(executable_path=found, args=flags)
        yield browser
        browser.close()


@pytest.fixture
def built(project):
    project.manifest.write_text(MANIFEST)
    project.run("build")
    index = Index.read(project.artifacts)
    first, second, *_ = index.kernels
    passes = {(first.cubin_sha256, first.json_sha256): True, (second.cubin_sha256, "another plan"): True}
    record.update(project.artifacts, "Made-up GPU", passes)
    return index


@pytest.fixture
def results(built, monkeypatch):
    """A file as `cubinery bench` writes it."""

    def measured(ratio, artifact):
        timings = {"cubinery": {"microseconds": 10, "spread": 0.02}, MARKUP: {"microseconds": 10 * ratio, "spread": 0}}
        return [{"timings": timings, "ratio": ratio, "tflops": 700, "terabytes_per_second": 1, "artifact": artifact}]

    tasks = [*(("large", problem) for problem in SUITES["large"][:3]), ("fp8", SUITES["fp8"][0])]

    def outcomes(*args, **options):
        yield pool.Outcome(tasks[0], "Made-up GPU", measured(1.2, built.kernels[0].name))
        yield pool.Outcome(tasks[1], "Made-up GPU", measured(0.6, "an-older-kernel"))
        yield pool.Outcome(tasks[2], "Made-up GPU", crash=MARKUP)
        yield pool.Outcome(tasks[3], "Made-up GPU", measured(9, None))

    with monkeypatch.context() as patch:
        patch.setattr(pool, "run", outcomes)
        bench.run(tasks, None, timeout=1, output=Path("results.json"), as_json=False)
    return Path("results.json")


@pytest.fixture
def show(project, browser):
    """Opens the report. It must raise no error, break none of its own policy and request nothing."""
    pages, events = [], []

    def show(*arguments, **options):
        project.run("report", *arguments, "-o", "out/page.html")
        pages.append(page := browser.new_page(**options))
        page.on("pageerror", lambda error: events.append(error))
        page.on("console", lambda message: events.append(message.text))
        page.on("request", lambda request: request.is_navigation_request() or events.append(request.url))
        page.goto(Path("out/page.html").absolute().as_uri())
        return page

    yield show
    for page in pages:
        page.close()
    assert events == []


def column(page, heading):
    number = page.locator("#kernels th").all_inner_texts().index(heading) + 1
    return page.locator(f"#kernels tbody tr:visible td:nth-child({number})").all_inner_texts()


def test_the_table_shows_each_kernel_even_without_scripts(built, show):
    page = show(java_script_enabled=False)
    assert column(page, "Kernel") == [kernel.name for kernel in built.kernels]
    assert column(page, "Cubin bytes") == [str(kernel.cubin_bytes) for kernel in built.kernels]
    assert (column(page, "Registers"), column(page, "Shared bytes")) == (["168"] * 5, ["4,096"] * 5)
    assert column(page, "Hardware") == ["passed on Made-up GPU", *["not run"] * 4]
    assert "Benchmarks" not in page.inner_text("body") and not page.is_visible("input")


def test_sorting_and_filtering(built, show):
    page = show("artifacts")
    tiles = [*["64x64x64"] * 2, *["128x128x64"] * 2, "128x256x64"]
    page.get_by_role("button", name="Tile").click()
    assert column(page, "Tile") == tiles
    page.keyboard.press("Enter")
    assert column(page, "Tile") == tiles[::-1]
    page.get_by_role("button", name="Stages").click()
    assert list(map(int, column(page, "Stages"))) == sorted(kernel.variant.stages for kernel in built.kernels)

    page.fill("input", " LINEAR  64x64x ")
    assert column(page, "Tile") == tiles[:2]
    page.select_option("[name=dtype]", "fp16")
    assert column(page, "Kernel") == [built.kernels[3].name] and page.inner_text("output") == "1 of 5 shown"
    page.select_option("[name=hardware]", "passed")
    assert column(page, "Kernel") == []
    page.fill("input", "")
    page.select_option("[name=dtype]", "")
    assert column(page, "Kernel") == [built.kernels[0].name]


def test_each_suite_of_each_file_has_a_chart(results, show):
    page = show("--bench", results, "--bench", shutil.copy(results, "second.json"))
    titles = [
        f"{suite} on Made-up GPU, from {file}.json" for file in ("results", "second") for suite in ("large", "fp8")
    ]
    assert page.locator("h3").all_inner_texts() == titles
    large, fp8 = page.locator(".chart").all()[:2]
    assert "geometric mean 0.849, from 2 of 3 rows" in large.inner_text() and "fp8 (large)" in fp8.inner_text()
    ahead, behind = (bar.bounding_box() for bar in large.locator("rect").all())
    par = large.locator("line").first.bounding_box()["x"] - ahead["x"]
    assert [ahead["width"] / par, behind["width"] / par] == pytest.approx([1.2, 0.6], rel=0.01)
    first, second, third = large.locator("tbody tr").all_inner_texts()
    assert "1.20 10.0 700 1.00 2%" in " ".join(first.split()) and "not among" not in first
    assert "an-older-kernel (not among the kernels above)" in second and "not measured" in third


def test_names_stay_text_in_the_page(results, show):
    page = show("--bench", results)
    assert column(page, "Entries")[-1] == MARKUP and page.inner_text(".error") == f"worker: {MARKUP}"
    assert page.locator("img").count() == 0 and page.title() == "acme-kernels 1.10: cubinery report"


def test_names_reach_no_file_name_and_no_wheel_metadata(project, built):
    project.run("wheel")
    with zipfile.ZipFile(next(Path("dist").glob("*.whl"))) as wheel:
        assert [Path(name).name for name in wheel.namelist() if b"onerror" in wheel.read(name)] == ["index.json"]
        assert not any("onerror" in name for name in (*wheel.namelist(), *map(str, Path().rglob("*"))))


def test_several_packages_share_a_page(project, built, show, monkeypatch):
    folders = [project.artifacts.rename(project.artifacts.with_name("moved")), FIXTURE / "artifacts"]
    monkeypatch.setenv("CUBINERY_PATH", os.pathsep.join(map(str, folders)))
    page = show()
    page.select_option("[name=package]", "format-one")
    assert column(page, "Entries") == ["linear", "squares"]


def test_the_page_is_the_same_from_anywhere_and_needs_no_compiler(project, built):
    project.run("report")
    result = run_without(["cutlass", "torch", "yaml"], "report", shutil.copytree("artifacts", "copy"), "-o", "b.html")
    assert result.returncode == 0, result.stderr
    assert Path("b.html").read_bytes() == Path("report.html").read_bytes()


def test_bad_input_is_named_and_nothing_is_overwritten(project, results):
    Path("report.html").write_text("old")
    assert "cubinery bench -o" in project.run("report", "--bench", "artifacts/index.json", status=1).stderr
    assert "absent/index.json" in project.run("report", "absent", status=1).stderr
    assert "results.html" in project.run("report", "-o", results, status=2).stderr
    assert Path("report.html").read_text() == "old" and json.loads(results.read_text())["rows"]


def test_any_edit_of_the_results_is_refused_or_drawn(built, results):
    good, rng, drawn = json.loads(results.read_text()), random.Random(0), 0
    for path in paths(good):
        results.write_text(
            json.dumps(replaced(good, path, rng.choice([ABSENT, None, 0, math.nan, 10**400, "a", [], {}])))
        )
        with suppress(ArtifactError):
            drawn += b"</html>" in render([built], [charts.read(results)])
    assert 0 < drawn < len(list(paths(good)))
