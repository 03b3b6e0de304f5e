"""Builds that are killed, run out of disk, or meet each other in one folder."""

import itertools
import json
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

import build_process
from build_process import environment, has_ended, running, until
from build_support import contents, project_fixture  # noqa: F401
from cubinery._store.artifact import INDEX, Index
from cubinery_aot.building import output

FORKS = multiprocessing.get_context("fork")
SHARED = Path("shared")


@pytest.fixture
def packages(project, monkeypatch):
    """Three packages of two kernels, of which each pair shares one."""
    made = []
    for name, layouts in (("a", "kkn, knn"), ("b", "knn, mnn"), ("c", "mnn, kkn")):
        project.manifest.write_text(f"kernels: {{k: {{op: gemm, dtype: bf16, tile: 64x64, layout: [{layouts}]}}}}")
        project.run("build", "-o", name)
        made.append(Index.read(Path(name)))
    monkeypatch.setattr(output, "_FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    return made


def publish(package):
    output.publish(replace(package, folder=SHARED), output.kernel_files(package))


def start_from(package):
    shutil.rmtree(SHARED, ignore_errors=True)
    shutil.copytree(package.folder, SHARED)


def held():
    """The kernels in the shared folder, after checking all their files."""
    index = Index.read(SHARED)
    output.kernel_files(index)
    return index.kernels


def holds_only(package):
    return contents(SHARED) == contents(package.folder) and not list(SHARED.glob(".*"))


def publish_in_steps(package, step, action):
    """In a fork, which runs `action` just before its `step`th change to the folder. Gives the fork's exit code."""

    def run():
        steps = itertools.count()

        def hook(event, arguments):
            if event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir") and next(steps) == step:
                action()

        sys.addaudithook(hook)
        publish(package)
        sys.exit(0 if next(steps) > step else 100)

    process = FORKS.Process(target=run)
    process.start()
    process.join()
    return process.exitcode


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def test_kill_9_at_any_step_leaves_a_whole_package_and_the_next_build_tidies_up(packages):
    old, new, later = packages
    seen = set()
    for step in itertools.count():
        start_from(old)
        if (status := publish_in_steps(new, step, kill)) == 100:
            break
        assert status == -signal.SIGKILL
        seen.add(held())
        publish(later)
        assert holds_only(later), step
    assert seen == {old.kernels, new.kernels}


@pytest.mark.parametrize("other", [0, 2], ids=["restores the old package", "brings a third"])
def test_a_build_overtaken_at_any_step_damages_nothing(packages, other):
    old, slow, fast = packages[0], packages[1], packages[other]

    def overtake():
        publish(fast)
        assert held() == fast.kernels
        # A failure from here on is the overtaken build's doing.
        sys.addaudithook(lambda event, arguments: event in ("os.rename", "os.remove") and held())

    for step in itertools.count():
        start_from(old)
        if (status := publish_in_steps(slow, step, overtake)) == 100:
            break
        assert status == 0 and (holds_only(slow) or holds_only(fast)), step
    assert step > 10


def test_builds_that_race_keep_the_folder_whole_at_every_moment(packages):
    start_from(packages[0])
    stop = FORKS.Event()

    def keep_publishing(package):
        while not stop.is_set():
            publish(package)
            time.sleep(0.005)

    processes = [FORKS.Process(target=keep_publishing, args=(package,), daemon=True) for package in packages]
    for process in processes:
        process.start()
    seen, chance, deadline = [], random.Random(8), time.monotonic() + 60
    try:
        while len(seen) < 150 or len(set(seen)) < 3:
            assert time.monotonic() < deadline
            time.sleep(chance.uniform(0, 0.005))
            for process in processes:
                os.kill(process.pid, signal.SIGSTOP)
                os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            seen.append(held())
            for process in processes:
                os.kill(process.pid, signal.SIGCONT)
    finally:
        for process in processes:
            os.kill(process.pid, signal.SIGCONT)
        stop.set()
        for process in processes:
            process.join()
    assert [process.exitcode for process in processes] == [0, 0, 0]
    assert any(map(holds_only, packages))


def test_a_ledger_cannot_name_a_file_outside_the_folder(packages):
    old, new, _ = packages
    start_from(old)
    kernel = old.kernels[0]
    (SHARED / output._LEDGER).write_text(json.dumps([[f"../a/{kernel.stem}.cubin", kernel.cubin_sha256]]))
    publish(new)
    assert old.cubin(kernel) and holds_only(new)


@pytest.mark.parametrize(
    ("end", "status"),
    [(lambda pid: os.kill(pid, signal.SIGKILL), -signal.SIGKILL), (lambda pid: os.killpg(pid, signal.SIGINT), 1)],
    ids=["kill -9", "Ctrl-C"],
)
def test_a_build_ended_while_compiling_leaves_no_compiler_and_loses_no_work(project, end, status):
    project.run("build")
    before = contents(project.artifacts)
    project.edit("128x128", "64x64")
    options = {"env": environment(STALL="fp16"), "stderr": subprocess.PIPE, "text": True}
    with running(build_process.__file__, "build", "-j", 1, **options) as build:
        until(Path("stalled").exists)
        end(build.pid)
        assert build.wait(20) == status
        until(lambda: has_ended(Path("stalled").read_text()))
        printed = build.stderr.read()
    assert "Traceback" not in printed and "failed" not in printed
    assert contents(project.artifacts) == before
    assert project.counts() == (2, 1)


def test_two_commands_share_a_folder_and_a_cache(project):
    Path("other.yaml").write_text(project.manifest.read_text().replace("mnn", "knn"))
    with (
        running(build_process.__file__, "build", env=environment()) as one,
        running(build_process.__file__, "build", "other.yaml", env=environment()) as two,
    ):
        assert (one.wait(60), two.wait(60)) == (0, 0)
    assert project.counts("-o", "one") == project.counts("other.yaml", "-o", "two") == (0, 3)
    assert contents(project.artifacts) in (contents(Path("one")), contents(Path("two")))


def test_a_really_full_disk_keeps_the_old_package_until_there_is_room(project):
    private = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    mount = "mount -t tmpfs -o size=256k tmpfs disk"
    Path("disk").mkdir()
    if not shutil.which("unshare") or subprocess.run([*private, mount], capture_output=True).returncode:
        pytest.skip("cannot mount a small file system here")
    project.run("build", "-o", "old")
    project.edit("128x128", "64x64")
    script = f"""{mount}
        cp -R old disk/artifacts
        head -c 16384 /dev/zero > disk/room
        cat /dev/zero > disk/filler || rm disk/room
        "$@" 2> full.log || echo $? > full.status
        cp -R disk/artifacts full
        rm disk/filler
        "$@" --json > again.json
        cp -R disk/artifacts mended"""
    build = [sys.executable, build_process.__file__, "build", "-o", "disk/artifacts"]
    subprocess.run([*private, script, "sh", *build], env=environment(), check=True)

    assert Path("full.status").read_text() == "1\n"
    assert Path("full.log").read_text().endswith("No space left on device.\n")
    assert contents(Path("full")).items() > contents(Path("old")).items()
    assert json.loads(Path("again.json").read_text())["cached"] == 3
    project.run("build")
    assert contents(Path("mended")) == contents(project.artifacts) and INDEX in contents(Path("mended"))
