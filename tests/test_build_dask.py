"""Builds on a real scheduler and real workers, each in a folder of its own and listening on loopback only."""

import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

import build_process
from build_process import PATH, environment, has_ended, running, until
from build_support import ROOT, contents, project_fixture, run_without  # noqa: F401
from cubinery._store.artifact import Index
from cubinery_aot import building, toolchain
from cubinery_aot.building import cluster as cluster_module
from cubinery_aot.printing import as_entry

distributed = pytest.importorskip("distributed")
psutil = pytest.importorskip("psutil")

# The HTTP server starts even with no dashboard.
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def listens_on_loopback(process):
    return {c.laddr.ip for c in psutil.Process(process.pid).net_connections() if c.status == "LISTEN"} == {"127.0.0.1"}


class Cluster:
    def __init__(self, folder, stack):
        self.folder, file = folder, folder / "scheduler.json"
        command = ["-m", "distributed.cli.dask_scheduler", *LOOPBACK, "--port", 0, "--scheduler-file", file]
        self.scheduler = stack.enter_context(running(*command, cwd=folder, env=environment()))
        until(lambda: file.exists() and file.read_text().endswith("}"))
        assert listens_on_loopback(self.scheduler)
        self.address = json.loads(file.read_text())["address"]
        self.client = stack.enter_context(distributed.Client(self.address, set_as_default=False))

    @contextmanager
    def worker(self, name, **variables):
        (self.folder / name).mkdir()
        count = len(self.client.nthreads())
        command = ["-m", "distributed.cli.dask_worker", self.address, *LOOPBACK, "--no-nanny", "--nthreads", 1]
        options = {"cwd": self.folder / name, "env": environment(**variables)}
        with running(*command, "--local-directory", ".", **options) as process:
            until(lambda: len(self.client.nthreads()) > count)
            assert listens_on_loopback(process)
            yield process
        if self.scheduler.poll() is None:
            until(lambda: len(self.client.nthreads()) <= count)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ExitStack() as stack:
        yield Cluster(tmp_path_factory.mktemp("cluster"), stack)


@pytest.fixture(autouse=True)
def importable_compiler(project, monkeypatch):
    project.toolchain = toolchain.toolchain()
    project.edit("cuda: 12\n", "")
    monkeypatch.setattr(building, "_import_compiler", build_process.load_compiler)


def test_a_build_survives_losing_a_worker_and_gives_the_bytes_of_a_local_one(project, cluster):
    with ThreadPoolExecutor() as threads, cluster.worker("doomed", STALL="bf16 fp16") as doomed:
        build = threads.submit(project.counts, "--dask", cluster.address)
        stalled = cluster.folder / "doomed/stalled"
        until(stalled.exists)
        doomed.kill()
        until(lambda: has_ended(stalled.read_text()) and not cluster.client.nthreads())
        with cluster.worker("relief"):
            assert build.result(60) == (3, 0)
    assert project.counts("-o", "local", "--cache", "empty") == (3, 0)
    assert contents(project.artifacts) == contents(Path("local"))
    assert project.counts("--dask", cluster.address) == (0, 3)


def test_the_real_compiler_and_its_failures_come_back_as_they_are_locally(project, cluster, folder, monkeypatch):
    local = Index.read(folder)
    kernel = min(local.kernels, key=lambda kernel: kernel.cubin_bytes)
    with cluster.worker("real"):
        project.manifest.write_text("kernels: {bad: {op: gemm, dtype: bf16, tile: 64x64, layout: kkm}}")
        assert "ValueError: no such layout" in project.run("build", "--dask", cluster.address, status=1).stderr
        monkeypatch.undo()
        project.manifest.write_text(f"kernels: {{one: {as_entry(kernel.variant)}}}")
        options = [project.manifest, "-o", project.artifacts, "--cache", project.cache, "--dask", cluster.address]
        assert project.counts(*options) == (1, 0)
    remote = Index.read(project.artifacts)
    assert [(k.cubin_sha256, k.json_sha256) for k in remote.kernels] == [(kernel.cubin_sha256, kernel.json_sha256)]


def test_a_worker_with_other_sources_or_another_toolchain_is_refused(project, cluster, monkeypatch):
    other = Path(shutil.copytree(ROOT / "aot", "other")).absolute()
    with (other / "cubinery_aot/hopper/mainloop.py").open("a") as file:
        file.write("# edited\n")
    with cluster.worker("different", path=[other, *PATH], CUTE_DSL_LINEINFO="1"):
        (address,) = cluster.client.nthreads()
        installed, project.toolchain["dsl"] = project.toolchain["dsl"], "4.8.0"
        reason = (
            f"other sources (mainloop.py); other toolchain (dsl is {installed}, not 4.8.0); "
            "other environment (CUTE_DSL_LINEINFO is 1, not unset)"
        )
        assert f"{address}: {reason}" in project.run("build", "--dask", cluster.address, status=1).stderr
        # As if it had joined after the build began.
        monkeypatch.setattr(cluster_module, "_check", lambda client, fingerprints: None)
        assert reason in project.run("build", "--dask", cluster.address, status=1).stderr
    assert not project.cache.exists() and not contents(project.artifacts)


def test_a_cluster_with_no_worker_is_not_waited_for_forever(project, cluster):
    assert "no worker for 1 s" in project.run("build", "--dask", cluster.address, "--timeout", 1, status=1).stderr


def test_losing_the_scheduler_is_an_error(project, tmp_path):
    with ThreadPoolExecutor() as threads, ExitStack() as stack:
        own = Cluster(tmp_path, stack)
        build = threads.submit(project.run, "build", "--dask", own.address, "--timeout", 2, status=1)
        until(lambda: own.client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)) == 3)
        own.client.close()
        own.scheduler.kill()
        assert "lost the dask scheduler" in build.result(60).stderr


def test_bad_addresses_and_options(project):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        assert "cannot reach a dask" in project.run("build", "--dask", address, "--timeout", 1, status=1).stderr
        assert "does not apply" in project.run("build", "--dask", address, "-j", 2, status=2).stderr
        assert "cubinery[dask]" in run_without(["distributed"], "build", "--dask", address).stderr
    assert "--dask is empty" in project.run("build", "--dask", "", status=2).stderr
