"""Hard places: processes, threads, contexts and graphs."""

import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytest.importorskip("torch")

import torch

import cubinery
from cubinery._device import driver
from cubinery._gemm.dispatcher import Dispatcher

from .conftest import PACKAGE
from .support import assert_exact, ints, nans, product

pytestmark = pytest.mark.gpu

ROOT = Path(__file__).parents[2]
PRELUDE = """
import os, torch, cubinery
def ints(*shape): return torch.randint(-2, 3, shape, device="cuda").bfloat16()
def check(out, a, b): assert torch.equal(out, (a.float() @ b.float().T).bfloat16())
"""


def python(*arguments, **options):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_call_with_new_rows_is_not_checked_again_with_this_torch(lib, monkeypatch):
    for _ in range(2):
        lib.gemm(ints(72, 64), ints(40, 64))
    monkeypatch.delattr(Dispatcher, "_first_call")
    a, b = ints(75, 64), ints(40, 64)
    assert_exact(lib.gemm(a, b), product(a, b))


def test_the_legacy_stream_and_torchs_generic_one_are_taken(lib):
    a, b = ints(72, 64), ints(40, 64)
    for stream in (1, torch.accelerator.current_stream()):
        assert_exact(lib.gemm(a, b, stream=stream), product(a, b))


def test_import_then_fork_then_launch_in_the_child():
    script = """
lib = cubinery.load()
if (child := os.fork()) == 0:
    a = ints(100, 64)
    check(lib.gemm(a, a), a, a)
    print("launched", flush=True)
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
"""
    assert python("-c", PRELUDE + script) == "launched\n"


def test_a_read_only_install_with_no_home_folder(lib, tmp_path):
    (index,) = (it for it in lib.indexes if it.package == PACKAGE)
    shutil.copytree(ROOT / "runtime", tmp_path / "site", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(index.folder, tmp_path / "kernels")
    subprocess.run(["chmod", "-R", "a-w", tmp_path], check=True)
    before = set(tmp_path.rglob("*"))
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("HOME", "XDG_"))}
    environment.update(PYTHONPATH=str(tmp_path / "site"), CUBINERY_PATH=str(tmp_path / "kernels"))
    # The superuser may write anyway, so the script also refuses every attempt.
    script = """
import sys
a = ints(100, 64)
def refuse(event, arguments):
    assert not (event == "os.mkdir" or event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)), arguments
sys.addaudithook(refuse)
check(cubinery.gemm(a, a), a, a)
print(cubinery.__file__, flush=True)
os._exit(0)
"""
    printed = python("-B", "-c", PRELUDE + script, env=environment, cwd=tmp_path)
    subprocess.run(["chmod", "-R", "u+w", tmp_path], check=True)
    assert printed.startswith(str(tmp_path)) and set(tmp_path.rglob("*")) == before


def test_the_first_call_of_a_process_is_captured_and_replayed_with_changed_inputs():
    script = """
a, b, graph = ints(300, 64), ints(200, 64), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out, (again, sums) = cubinery.gemm(a, b), cubinery.gemm_sq_reduce(a, b)
for _ in range(2):
    a.copy_(ints(300, 64))
    graph.replay()
    check(out, a, b), check(again, a, b)
    assert torch.equal(sums, out.float().square().sum(1))
print("replayed")
"""
    assert python("-c", PRELUDE + script) == "replayed\n"


@pytest.mark.parametrize("bound", [False, True])
def test_a_new_thread_with_no_context_is_left_with_none(lib, bound):
    a, b, out = ints(130, 64), ints(72, 64), nans(130, 72)
    call = lib.bind("gemm", a, b, out=out) if bound else lambda: lib.gemm(a, b, out=out)
    call()
    out.fill_(torch.nan)

    def work():
        before = int(driver.call("cuCtxGetCurrent"))
        call()
        return before, int(driver.call("cuCtxGetCurrent"))

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() == (0, 0)
    assert_exact(out, product(a, b))


@pytest.mark.parametrize("bound", [False, True])
@pytest.mark.parametrize("side", [False, True], ids=["default stream", "side stream"])
def test_another_context_is_left_current(lib, bound, side):
    """As for tensors on a device that is not current, which takes two GPUs to show."""
    a, b, out = ints(131 + side, 64), ints(72, 64), nans(131 + side, 72)
    stream = torch.cuda.Stream().cuda_stream if side else 0
    call = lib.bind("gemm", a, b, out=out, stream=stream) if bound else lambda: lib.gemm(a, b, out=out, stream=stream)
    torch.cuda.synchronize()
    call()
    torch.cuda.synchronize()
    out.fill_(torch.nan)
    torch.cuda.synchronize()
    parameters = [None] * (not driver.bindings_version().startswith("12"))
    other = driver.call("cuCtxCreate", *parameters, 0, driver.call("cuDeviceGet", 0))
    try:
        call()
        assert int(driver.call("cuCtxGetCurrent")) == int(other)
    finally:
        driver.call("cuCtxDestroy", other)
    torch.cuda.synchronize()
    assert_exact(out, product(a, b))


def test_eight_threads_on_eight_streams(lib):
    b, start = ints(264, 128), threading.Barrier(8)
    jobs = [(ints(40, 200, 128), nans(40, 200, 264), torch.cuda.Stream()) for _ in range(8)]
    torch.cuda.synchronize()

    def work(job):
        with torch.cuda.stream(job[2]):
            start.wait()
            for a, out in zip(*job[:2], strict=True):
                lib.gemm(a, b, out=out)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, jobs))
    torch.cuda.synchronize()
    for a, out, _ in jobs:
        assert_exact(out, product(a, b))


def test_calls_that_differ_only_in_their_rows(lib):
    a, b, c, scale = ints(700, 72), ints(264, 72), ints(700, 264), ints(700).float()
    for m in (300, 299, 2, 17, 16, 1, 129, 700, 3):
        assert_exact(lib.gemm(a[:m], b), product(a[:m], b))
        out = nans(700, 264)
        lib.gemm(a[:m], b, c=c[:m], colvec_scale=scale[:m], out=out[:m])
        assert_exact(out[:m], product(a[:m], b) * scale[:m, None] + c[:m])
        assert out[m:].isnan().all()


def test_a_profile_shows_the_operation_types_and_tile(lib):
    x, config = ints(64, 64), cubinery.Config(tile=(128, 128))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        lib.gemm_act(x, x, activation="relu", config=config)
        torch.cuda.synchronize()
    names = [event.name for event in profile.events()]
    assert any(all(part in name for part in ("gemm_act", "relu", "bf16", "128x128")) for name in names), names


def test_doctor_finds_nothing_wrong():
    printed = python("-m", "cubinery_aot", "doctor")
    assert torch.cuda.get_device_name() in printed and "No problems." in printed


@pytest.mark.parametrize(("script", "says"), [("moe.py", "largest error"), ("with_cupy.py", "torch loaded: False")])
def test_an_example_checks_its_results(lib, script, says):
    if "cubinery-kernels" not in [index.package for index in lib.indexes]:
        pytest.skip("needs the default build on CUBINERY_PATH")
    if "cupy" in script:
        pytest.importorskip("cupy")
    assert says in python(ROOT / "examples" / script)


def test_the_c_example_checks_its_results(lib, tmp_path):
    folder = next((index.folder for index in lib.indexes if index.package == "example-c"), None)
    if folder is None:
        pytest.skip("needs the build of examples/c/kernels.yaml on CUBINERY_PATH")
    python("-m", "cubinery_aot", "export-c", folder, "--name", "gemms", "-o", tmp_path)
    sources = [ROOT / "examples/c/main.c", "gemms.c"]
    subprocess.run(["cc", "-Wall", "-Wextra", "-Werror", "-I.", *sources, "-l:libcuda.so.1"], cwd=tmp_path, check=True)
    printed = subprocess.run(["./a.out"], cwd=tmp_path, capture_output=True, text=True)
    assert printed.stdout.startswith("0 wrong values") and "agree on k" in printed.stdout, printed
