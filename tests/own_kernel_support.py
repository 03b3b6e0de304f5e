"""A project with kernels of its own, some of them wrong."""

import json
import shutil
from pathlib import Path

from command_support import run
from cubinery_aot import manifest

EXAMPLE = Path(__file__).parents[1] / "examples" / "own_kernel"

MODULE = """
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor, nullptr

import settings


class Options(NamedTuple):
    count: Int32
    scale: Float32


@cute.kernel
def fill(out: cute.Pointer, x: cute.Tensor, seed: Int32, scale: Float32):
    cute.make_tensor(out, cute.make_layout(1))[0] = x[0, 0] * scale + seed + settings.OFFSET


@cute.jit
def host(x: cute.Tensor, out: cute.Pointer, options: Options, threads: cutlass.Constexpr, stream, seed: Int32 = 11):
    if options.count > 0:
        fill(out, x, seed, options.scale).launch(grid=[options.count, 1, 1], block=[threads, 1, 1], stream=stream)


def build(width, threads=32):
    shape = (cute.sym_int(divisibility=2), width)
    x = make_fake_tensor(Float32, shape, (cute.sym_int64(divisibility=4), 1), assumed_align=16)
    out = nullptr(Float32, cutlass.AddressSpace.gmem, assumed_align=4)
    return host, (x, out, Options(Int32(1), Float32(1)), threads, make_fake_stream(), Int32(0))


@cute.jit
def peeks(x: cute.Tensor, stream):
    fill(x.iterator, x, 0, 1.0).launch(grid=[Int32(x[0, 0]), 1, 1], block=[32, 1, 1], stream=stream)


def reads_on_the_host():
    return peeks, {"x": make_fake_tensor(Float32, (4, 4), (4, 1)), "stream": make_fake_stream()}


@cute.jit
def misspells(x: cute.Tensor, stream):
    fill(x.iterator, x, 0, 1.0).launch(grid=[x.shap[0], 1, 1], block=[32, 1, 1], stream=stream)


@cute.jit
def counts(x: cute.Tensor, stream):
    count = cutlass.utils.HardwareInfo().get_device_multiprocessor_count()
    fill(x.iterator, x, 0, 1.0).launch(grid=[count, 1, 1], block=[32, 1, 1], stream=stream)


def has_a_typo():
    return misspells, reads_on_the_host()[1]


def asks_the_gpu():
    return counts, reads_on_the_host()[1]


def returns_nothing():
    pass


def raises():
    return 1 / 0
"""


def build(root, *arguments, status=0):
    return json.loads(
        run(root, "build", "src/kernels.yaml", "--cache", "cache", "--json", *arguments, status=status).stdout
    )


def write_sources(root, manifest):
    (root / "src").mkdir()
    for name, text in (("mine.py", MODULE), ("settings.py", "OFFSET = 1\n"), ("kernels.yaml", manifest)):
        (root / "src" / name).write_text(text)
    shutil.copy(EXAMPLE / "scale_add.py", root / "src")


def read(tmp_path, entry):
    (tmp_path / "kernels.yaml").write_text(f"arch: [sm_90a, sm_100a]\nkernels:\n  k: {entry}\n")
    return manifest.read(tmp_path / "kernels.yaml")
