"""The command with a substitute compiler, as a program that tests can kill and that dask workers can import."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from build_support import ROOT, TOOLCHAIN, substitute

PATH = [str(ROOT / name) for name in ("runtime", "aot", "tests")]


def load_compiler():
    return compile_or_stall


def compile_or_stall(variant):
    """Stalls on the dtypes in STALL, after writing its process id to the file `stalled`."""
    if variant.dtype in os.environ.get("STALL", ""):
        Path(f"{os.getpid()}.pid").write_text(str(os.getpid()))
        Path(f"{os.getpid()}.pid").replace("stalled")
        time.sleep(60)
    if variant.layout == "kkm":
        raise ValueError("no such layout")
    return substitute(variant)


def environment(path=PATH, **variables):
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, path)), **variables}


@contextmanager
def running(*arguments, **options):
    """Python in a process group of its own, as a shell would start it."""
    with subprocess.Popen([sys.executable, *map(str, arguments)], start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except (FileNotFoundError, ProcessLookupError):
        return True


if __name__ == "__main__":
    import signal

    from cubinery_aot import building
    from cubinery_aot.cli import main

    # Tests that run in the background inherit an ignored Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    building._import_compiler, building.toolchain = load_compiler, lambda: TOOLCHAIN
    main()
