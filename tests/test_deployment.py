"""Drivers, packages and processes that are not as a developer's machine has them."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from click.testing import CliRunner

import cubinery
from cubinery import DriverError
from cubinery._device import driver
from cubinery_aot.cli import main
from stand_in import Array


def operands():
    return {"a": Array(64, 64), "b": Array(64, 64), "out": Array(64, 64)}


def doctor(*arguments):
    result = CliRunner().invoke(main, ["doctor", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, result.output


def test_doctor_describes_a_sound_deployment(folder, gpu):
    status, text = doctor(folder)
    assert status == 0 and "Stand-in GPU, sm_90" in text and "9 kernels for sm_90a, CUDA 12.9" in text
    assert json.loads(doctor(folder, "--json")[1])["driver"] == "13.0"


def test_doctor_names_every_fault(folder, gpu, tmp_path, monkeypatch):
    first, second, *_ = sorted(shutil.copytree(folder, tmp_path / "copy").glob("sm_90a/*.cubin"))
    first.write_bytes(b"x"), second.unlink()
    gpu.capability = (8, 0)
    status, text = doctor(tmp_path / "copy")
    assert status == 1 and f"{first} does not match" in text and f"cannot read {second}" in text
    assert "is sm_80, and the kernels are for sm_90a" in text
    monkeypatch.delenv("CUBINERY_PATH", raising=False)
    assert "found no kernels" in doctor()[1]


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="this machine has a driver")
def test_no_driver(folder):
    script = "import sys, cubinery; cubinery.load(sys.argv[1]).preload()"
    for command in (["-c", script], ["-m", "cubinery_aot", "doctor"]):
        done = subprocess.run([sys.executable, *command, folder], capture_output=True, text=True)
        assert done.returncode == 1
        assert f"with cuda-bindings {driver.bindings_version()}, a driver for CUDA 1" in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("supported", "bindings", "built", "message"),
    [
        (11080, "12.9.1", "12.9", "supports CUDA 11.8, and cubinery needs a driver for CUDA 12 (release 525 or later)"),
        (
            12040,
            "13.0.1",
            "12.9",
            "supports CUDA 12.4, and cuda-bindings 13.0.1 needs a driver for CUDA 13 (release 580",
        ),
        (12040, "12.9.1", "13.1", "built with CUDA 13.1, needs a driver for CUDA 13 (release 580 or later)"),
    ],
    ids=["driver too old", "bindings too new", "cubin too new"],
)
def test_versions_found_and_needed(lib, folder, gpu, monkeypatch, supported, bindings, built, message):
    gpu.version = supported
    monkeypatch.setattr(driver, "bindings_version", lambda: bindings)
    read = type(lib.indexes[0]).artifact

    def artifact(index, entry):
        found = read(index, entry)
        found.toolchain["cuda"] = built
        return found

    monkeypatch.setattr(type(lib.indexes[0]), "artifact", artifact)
    with pytest.raises(DriverError) as raised:
        lib.gemm(**operands())
    status, text = doctor(folder)
    assert message in str(raised.value) and message in text and status == 1 and not gpu.modules


def test_import_and_load_leave_the_driver_to_a_forked_child(folder, gpu, monkeypatch):
    monkeypatch.setattr(gpu, "parent", os.getpid(), raising=False)
    monkeypatch.setattr("stand_in.bindings.cuInit", lambda flags: (os.getpid() == gpu.parent and 1 / 0,))
    lib = cubinery.load(folder)
    if (child := os.fork()) == 0:
        try:
            lib.gemm(**operands())
        finally:
            os._exit(len(gpu.launches))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


@pytest.mark.parametrize("bound", [False, True])
def test_a_launch_from_another_context_is_made_once_in_its_own(lib, gpu, bound):
    gpu.contexts.append(100)
    given = operands()
    call = lib.bind("gemm", **given, stream=3) if bound else lambda: lib.gemm(**given)
    call()
    gpu.contexts.append(101)
    call(), call()
    assert [launch.context for launch in gpu.launches] == [100] * 3 and gpu.contexts == [0, 100, 101]


def test_threads_that_share_a_shape_keep_their_own_addresses_and_streams(lib, gpu):
    def work(stream):
        given = operands()
        for _ in range(300):
            lib.gemm(**given, stream=stream)
        return given["out"].address

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            addresses = list(pool.map(work, range(8)))
    finally:
        sys.setswitchinterval(interval)
    assert len(gpu.launches) == 2400 and all(it.holds("<Q", addresses[it.stream]) for it in gpu.launches)


def test_wheels_side_by_side_take_precedence_by_name(folder, gpu, tmp_path, monkeypatch):
    for name in ("zeta", "alpha"):
        index = shutil.copytree(folder, tmp_path / name) / "index.json"
        index.write_text(
            index.read_text().replace("runtime-tests", name).replace('"stem":"sm_90a/', f'"stem":"sm_90a/{name}')
        )
        for path in list(index.parent.glob("sm_90a/*")):
            path.rename(path.with_name(name + path.name))
        CliRunner().invoke(main, ["wheel", str(index.parent), "-o", str(tmp_path)], catch_exceptions=False)
        install = ["-m", "pip", "install", "-q", "--no-index", "--no-deps", "--target", tmp_path / f"site-{name}"]
        subprocess.run([sys.executable, *install, *tmp_path.glob(f"{name}*.whl")], check=True)
    monkeypatch.delenv("CUBINERY_PATH", raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site-zeta"), str(tmp_path / "site-alpha"), *sys.path])
    assert [index.package for index in cubinery.load().indexes] == ["alpha", "zeta"]
    assert cubinery.load().explain("gemm", **operands()).chosen.startswith("alpha")
    monkeypatch.setenv("CUBINERY_PATH", f"{tmp_path / 'zeta'}{os.pathsep}{tmp_path / 'alpha'}")
    assert cubinery.load().explain("gemm", **operands()).chosen.startswith("zeta")
