import errno
import multiprocessing
import os
import resource
import signal
import time
from pathlib import Path

import pytest

from build_support import contents, project_fixture, substitute  # noqa: F401
from cubinery._store.artifact import Index
from cubinery_aot import building
from cubinery_aot.building.progress import progress
from cubinery_aot.providers import native


def whole(folder):
    """The folder's variants, after checking every file that its index lists."""
    index = Index.read(folder)
    for kernel in index.kernels:
        assert index.artifact(kernel).variant == kernel.variant
        assert index.cubin(kernel) == substitute(kernel.variant)[1]
    return [(kernel.variant.dtype, kernel.variant.layout) for kernel in index.kernels]


def test_a_build_writes_a_package_and_the_next_compiles_nothing(project):
    first = project.run("build")
    assert "3 kernels in artifacts: 3 compiled, 0 cached, 0 failed (DSL 4.9.0, CUDA 12.9)" in first.stdout
    assert "[3/3] compiled gemm-" in first.stderr
    assert whole(project.artifacts) == [("bf16", "kkn"), ("fp16", "kkn"), ("bf16", "mnn")]
    assert len(contents(project.cache / "cubinery")) == 3

    written = {path: path.stat().st_mtime_ns for path in project.artifacts.rglob("*.*")}
    project.compiler = None
    assert project.counts() == (0, 3)
    assert written == {path: path.stat().st_mtime_ns for path in project.artifacts.rglob("*.*")}


def test_the_output_does_not_depend_on_the_folder_or_the_jobs(project):
    assert project.counts("-j", 1, "-o", "one", "--cache", "first") == (3, 0)
    assert project.counts("-j", 3, "-o", "deep/three", "--cache", "second") == (3, 0)
    assert contents(Path("one")) == contents(Path("deep/three"))
    assert not project.cache.exists()


def test_each_variant_has_a_fresh_process_and_they_overlap(project):
    everyone, seen = multiprocessing.Barrier(3), []

    def compiler(variant):
        assert not seen
        seen.append(variant)
        everyone.wait(20)
        return substitute(variant)

    project.compiler = compiler
    project.edit("[bf16, fp16]", "[bf16, fp16], layout: [kkn, knn]")
    project.edit("layout: mnn", "layout: [mnn, mnm]")
    assert project.counts("-j", 3) == (6, 0)


def test_only_what_changed_is_compiled(project, monkeypatch):
    source = Path("kernel.py")
    source.write_text("one")
    monkeypatch.setattr(native, "files", lambda: [source])
    assert project.counts() == (3, 0)
    project.edit("mnn", "knn")
    assert project.counts() == (1, 2)

    project.edit("wgrad", "dgrad")
    project.edit("1.10", "2.0")
    source.touch()
    monkeypatch.setenv("CUTE_DSL_LOG_LEVEL", "10")
    assert project.counts() == (0, 3)

    source.write_text("two")
    assert project.counts() == (3, 0)
    project.toolchain["dsl"] = "4.9.1"
    assert project.counts() == (3, 0)
    monkeypatch.setenv("CUTE_DSL_LINEINFO", "1")
    assert project.counts() == (3, 0)


def test_a_source_edited_during_a_build_does_not_poison_the_cache(project, monkeypatch):
    source = Path("kernel.py")
    source.write_text("one")
    monkeypatch.setattr(native, "files", lambda: [source])
    project.compiler = lambda variant: (source.write_text("two"), substitute(variant))[1]
    project.run("build")
    source.write_text("one")
    project.compiler = substitute
    assert project.counts() == (3, 0)


def test_damaged_cache_entries_are_rebuilt_and_damaged_output_is_mended(project):
    project.run("build")
    good = contents(project.artifacts)
    first, second, third = (path for path in project.cache.rglob("*") if path.is_file())
    first.write_bytes(first.read_bytes()[:-1])
    second.write_bytes(third.read_bytes())
    next(project.artifacts.rglob("*.cubin")).write_bytes(b"damaged")
    (project.artifacts / "index.json").write_bytes(good["index.json"][:40])
    assert project.counts() == (2, 1)
    assert contents(project.artifacts) == good


def test_only_our_own_stale_files_are_removed(project):
    project.run("build")
    _, fp16, wgrad = (kernel.stem for kernel in Index.read(project.artifacts).kernels)
    theirs = dict.fromkeys(["verified.json", "README.md", "sm_90a/mine-0123456789ab.cubin", f"{wgrad}.json"], b"mine")
    for name, data in theirs.items():
        (project.artifacts / name).write_bytes(data)
    project.edit("[bf16, fp16]", "bf16")
    project.edit("mnn", "knn")
    project.run("build")
    left = contents(project.artifacts)
    assert left.items() >= theirs.items()
    assert not left.keys() & {f"{fp16}.cubin", f"{fp16}.json", f"{wgrad}.cubin"}
    assert whole(project.artifacts) == [("bf16", "kkn"), ("bf16", "knn")]


def test_another_programs_index_is_not_overwritten(project):
    Path("index.json").write_text('{"pages": []}')
    assert "is not a cubinery index" in project.run("build", "-o", ".", status=1).stderr
    assert Path("index.json").read_text() == '{"pages": []}'


def raises(variant):
    print("the compiler's last words")
    raise ValueError("no such layout")


def crashes(variant):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)
    signal.raise_signal(signal.SIGSEGV)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (raises, """raise ValueError("no such layout")\n  the compiler's last words"""),
        (crashes, "the compiler crashed (Segmentation fault)"),
        (lambda variant: os._exit(3), "the compiler crashed (exit status 3)"),
        (lambda variant: time.sleep(60), "the compiler did not finish in 2 s"),
        (lambda variant: substitute(variant, spill_bytes=136), "it spills 136 bytes"),
    ],
    ids=["raises", "crashes", "exits", "hangs", "spills"],
)
def test_a_failed_variant_is_named_and_the_rest_are_kept(project, fault, reason):
    project.compiler = lambda variant: (fault if variant.dtype == "fp16" else substitute)(variant)
    result = project.run("build", "--timeout", 2, status=1)
    assert "FAILED gemm-fp16-kkn-128x128" in result.stderr and reason in result.stderr
    assert "2 compiled, 0 cached, 1 failed" in result.stdout
    assert whole(project.artifacts) == [("bf16", "kkn"), ("bf16", "mnn")]


def test_a_small_spill_is_a_warning(project):
    project.compiler = lambda variant: substitute(variant, spill_bytes=24)
    result = project.run("build")
    assert result.stderr.count("spills 24 bytes") == 3 and "0 failed" in result.stdout


def test_a_build_in_which_everything_fails_keeps_the_old_package_and_is_tried_again(project):
    project.run("build")
    before = contents(project.artifacts)
    project.edit("128x128", "64x64")
    project.compiler = raises
    assert [failure["entries"] for failure in project.data("build", status=1)["failed"]] == [["linear"]] * 2 + [
        ["wgrad"]
    ]
    assert contents(project.artifacts) == before
    project.compiler = substitute
    assert project.counts() == (3, 0)


def test_an_interrupt_ends_the_compilers_and_keeps_finished_work(project, monkeypatch):
    put = building.cache.put

    def put_then_interrupt(*arguments):
        put(*arguments)
        raise KeyboardInterrupt

    project.compiler = lambda variant: time.sleep(60) if variant.dtype == "fp16" else substitute(variant)
    with monkeypatch.context() as patch:
        patch.setattr(building.cache, "put", put_then_interrupt)
        project.run("build", "-j", 2, status=1)
    assert not multiprocessing.active_children()
    project.compiler = substitute
    assert project.counts() == (2, 1)


@pytest.mark.parametrize("writes", [0, 3, 6])
def test_a_full_disk_leaves_the_old_package_whole(project, monkeypatch, writes):
    project.run("build")
    before = contents(project.artifacts)
    project.edit("128x128", "64x64")
    project.run("build", "-o", "elsewhere")
    room = iter(range(writes))

    def fsync(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    assert "No space left on device" in project.run("build", status=1).stderr
    assert contents(project.artifacts).items() >= before.items()
    assert not list(project.artifacts.rglob("*.partial"))


def test_an_unusable_cache_names_the_option(project):
    project.cache.write_text("a file")
    assert "Pass --cache DIR" in project.run("build", status=1).stderr


def test_another_cuda_is_refused_unless_the_manifest_names_none(project):
    project.toolchain["cuda"] = "13.1"
    assert "`cuda: 12`, but the installed DSL compiles with CUDA 13.1" in project.run("build", status=1).stderr
    assert not project.artifacts.exists()
    project.edit("cuda: 12\n", "")
    assert "CUDA 13.1" in project.run("build").stdout


@pytest.mark.parametrize(("ci", "bar"), [("", True), ("true", False)])
def test_a_terminal_gets_a_bar_except_in_ci(monkeypatch, capsys, ci, bar):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    with progress(2) as advance:
        advance("compiled [one]")
    printed = capsys.readouterr().err
    assert "1/2" in printed and "compiled [one]" in printed
    assert ("\x1b[" in printed) == bar
