"""A library's kernels, captured with no adapter and replayed on the stand-in for the driver."""

import importlib
import json
import logging
import shutil
import sys
import threading
from dataclasses import make_dataclass
from functools import partial
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

import cutlass  # noqa: E402
from cutlass import Int32, cute  # noqa: E402
from cutlass.cute.runtime import from_dlpack, make_fake_tensor  # noqa: E402

import cubinery  # noqa: E402
from command_support import run  # noqa: E402
from cubinery import ArgumentError, NoKernelError  # noqa: E402
from cubinery._replay import sources  # noqa: E402
from cubinery._replay.key import Key  # noqa: E402
from cubinery._replay.request import Request  # noqa: E402
from cubinery_aot.compiler.lowering import compile_source  # noqa: E402
from cubinery_aot.compiler.oracle import NativeHost, _differences  # noqa: E402
from cubinery_aot.errors import ManifestError  # noqa: E402
from cubinery_aot.interface.base import KernelSource  # noqa: E402
from cubinery_aot.verify.session import Session  # noqa: E402
from own_kernel_support import build, read  # noqa: E402
from stand_in import MULTIPROCESSORS, disguise_torch  # noqa: E402

#: As quack calls the DSL in `scale`, and as NVIDIA's examples do in `shift`.
LIBRARY = """
from functools import cache
from typing import NamedTuple

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute
from cutlass.cute.runtime import from_dlpack, make_fake_stream, make_fake_tensor

from shop import settings


class Options(NamedTuple):
    blocks: Int32
    factor: Float32
    bias: cute.Tensor | None = None


@cute.kernel
def kernel(x: cute.Tensor, out: cute.Tensor, factor: Float32):
    row, column = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
    out[row, column] = x[row, column] * factor + settings.OFFSET


class Scale:
    def __init__(self, width):
        self.width = width

    @cute.jit
    def __call__(self, x: cute.Tensor, stream, out: cute.Tensor, options: Options):
        grid = [cutlass.min(x.shape[0], options.blocks), 1, 1]
        kernel(x, out, options.factor).launch(grid=grid, block=[self.width, 1, 1], stream=stream)


def fakes(width):
    shape = (cute.sym_int(), width)
    x, out = (make_fake_tensor(Float32, shape, (cute.sym_int64(), 1)) for _ in range(2))
    return x, make_fake_stream(use_tvm_ffi_env_stream=True), out, Options(Int32(1), Float32(1))


@cache
def compiled(width):
    return cute.compile(Scale(width), *fakes(width), options="--enable-tvm-ffi")


def scale(x, factor=2.0):
    assert x.is_cuda
    out, blocks = torch.empty_like(x), cutlass.utils.HardwareInfo().get_max_active_clusters(2)
    compiled(x.shape[1])(x, out, Options(blocks, factor))
    return out


@cute.jit
def host(x: cute.Tensor, threads: cutlass.Constexpr, stream: CUstream, factor: Float32 = 3.0):
    kernel(x, x, factor).launch(grid=[x.shape[0], 1, 1], block=[threads, 1, 1], stream=stream)


@torch.library.custom_op("shop::shift", mutates_args=["x"])
def shift(x: torch.Tensor) -> None:
    tensor = from_dlpack(x, assumed_align=16).mark_layout_dynamic()
    cute.compile[cute.OptLevel(2)](host, tensor, 32, CUstream(0))(tensor, stream=CUstream(7))


class Scaled(torch.autograd.Function):
    forward = staticmethod(lambda context, x: scale(x))

    @staticmethod
    def backward(context, gradient):
        shift(gradient := gradient.contiguous())
        return gradient
"""
WORKLOAD = """
import threading

import torch
from cutlass import cute

import shop


def run(device, width):
    for rows in (4, 9):
        shop.Scaled.apply(torch.ones(rows, width, device=device, requires_grad=True)).sum().backward()


def idles(device):
    pass


def tunes(device):
    torch.cuda.mem_get_info()


def locks(device):
    kernel = shop.Scale(8)
    kernel.lock = threading.Lock()
    try:
        cute.compile(kernel, *shop.fakes(8))
    except Exception:
        pass
"""
MANIFEST = """
package: {name: shop-kernels, version: 1}
kernels:
  shop: {capture: "workload:run", params: {width: [32, 64]}}
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("replay")
    (root / "src/shop").mkdir(parents=True)
    files = {"shop/__init__.py": LIBRARY, "shop/settings.py": "OFFSET = 1\n", "workload.py": WORKLOAD}
    for name, text in {**files, "kernels.yaml": MANIFEST}.items():
        (root / "src" / name).write_text(text)
    # Two widths, and the backward pass that they share.
    assert build(root, "--check-plans", "--trials", "100")["compiled"] == 3
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(root / "src")
        importlib.import_module("shop")
    return root


@pytest.fixture
def shop(project, gpu, monkeypatch):
    """The library, on a machine whose compiler fails the test."""
    gpu.torch = disguise_torch(monkeypatch)
    monkeypatch.setattr(type(cute.compile), "_compile", lambda *_, **__: pytest.fail("the compiler ran"))
    sys.modules["shop"].compiled.cache_clear()
    return sys.modules["shop"]


@pytest.fixture
def replaying(project, shop):
    with cubinery.load(project / "artifacts").replay() as replay:
        yield replay


def test_forward_and_backward_launch_with_nothing_compiled(shop, replaying, gpu):
    gpu.torch.stream = 5
    x = torch.ones(500, 64, requires_grad=True)
    out = shop.Scaled.apply(x)
    out.backward(torch.ones(500, 64))
    forward, backward = gpu.launches
    assert (forward.grid[0], forward.block[0], forward.stream) == (MULTIPROCESSORS // 2, 64, 5)
    assert forward.holds("<Q", x.data_ptr()) and forward.holds("<Q", out.data_ptr()) and forward.holds("<f", 2)
    assert (backward.grid[0], backward.stream) == (500, 7) and backward.holds("<f", 3)
    with pytest.raises(ArgumentError, match=r"options\.bias is given, and Scale was built without it"):
        shop.compiled(64)(x, out, shop.Options(1, 1.0, x))
    with pytest.raises(ArgumentError, match=r"Scale takes \(x, out, options\): missing"):
        shop.compiled(64)(x, out)


def test_the_launch_has_the_bytes_of_the_dsls_own_host_code(project, shop, gpu, monkeypatch):
    x = torch.ones(9, 40)[:, 8:]
    with cubinery.load(project / "artifacts").replay():
        out = shop.scale(x, 0.5)
    monkeypatch.undo()
    request = Request(cute.compile, shop.Scale(32), shop.fakes(32), {})
    compiled = compile_source(KernelSource(request.function, request.arguments), "sm_90a")
    inputs = {"stream": 0, "options.blocks": MULTIPROCESSORS // 2, "options.factor": 0.5}
    for name, tensor in (("x", x), ("out", out)):
        inputs |= {f"{name}.ptr": tensor.data_ptr(), f"{name}.shape.0": 9, f"{name}.stride.0": tensor.stride(0)}
    [native], [ours] = NativeHost(compiled).run(inputs), gpu.launches
    launch = native._replace(grid=ours.grid, block=ours.block, shared_bytes=ours.shared_bytes, params=ours.params)
    assert not list(_differences(compiled.plan, [launch], [native]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda patch, shop: patch.setattr(shop.settings, "OFFSET", 2), "shop.settings.OFFSET: 2, but captured with 1"),
        (lambda patch, shop: patch.setattr(cutlass, "__version__", "9"), "the DSL's version: 9, but"),
        (lambda patch, shop: patch.setattr(shop, "kernel", shop.host), "the functions called: "),
        (lambda patch, shop: patch.setenv("CUTE_DSL_COMPILER_OPT", "--opt-level 1"), "the options: --opt-level 1"),
    ],
)
def test_a_miss_says_what_differs(shop, replaying, monkeypatch, change, message):
    change(monkeypatch, shop)
    with pytest.raises(NoKernelError, match=f"(?s)cute.compile of Scale.\nThe nearest is Scale-.*width_32.*{message}"):
        shop.compiled(32)


def test_another_shape_gpu_or_source_is_a_miss(project, shop, gpu, replaying):
    with pytest.raises(NoKernelError, match=r"self\.width: 48, but captured with 32"):
        shop.compiled(48)
    with pytest.raises(NoKernelError, match=r"No kernel of that name was captured\. Those that were: Scale, host"):
        cute.compile(applies, None)
    (added := project / "src/shop/new.py").touch()
    try:
        sources.package_checksum.cache_clear()
        with pytest.raises(NoKernelError, match="the source of shop: "):
            shop.compiled(32)
    finally:
        added.unlink()
        sources.package_checksum.cache_clear()
    gpu.capability, gpu.contexts[:] = (10, 0), [101]
    with pytest.raises(NoKernelError, match="the architecture: sm_100, but captured with sm_90a"):
        shop.compiled(32)


def test_a_miss_may_compile_and_closing_restores_the_dsl(project, shop, monkeypatch, caplog):
    monkeypatch.setattr(type(cute.compile), "_compile", lambda *_, **__: "compiled")
    library = cubinery.load(project / "artifacts")
    with library.replay(on_miss="compile"), caplog.at_level(logging.WARNING, "cubinery"):
        assert shop.compiled(32) != "compiled" and not caplog.text
        assert shop.compiled(48) == "compiled" and "self.width: 48" in caplog.text
    assert shop.compiled(64) == "compiled"
    with pytest.raises(ArgumentError, match="on_miss is 'jit'"):
        library.replay(on_miss="jit")


def test_verify_passes_only_the_kernels_that_a_check_launches(project, shop, tmp_path):
    (checks := tmp_path / "checks.py").write_text(
        "import shop, torch\ndef check_shop(device, width): shop.scale(torch.ones(2, width))"
    )
    library = cubinery.load(project / "artifacts")
    session = Session(library, torch.device("cpu"), "", (9, 0), MULTIPROCESSORS, checks=checks)
    problems = [list(session.run((it.name, it.variant)))[-1][1] for it in library.indexes[0].kernels]
    assert problems == [[], ["check_shop never launched it"], []]


def test_the_cache_shards_and_the_other_commands_take_captures(project, tmp_path):
    root = shutil.copytree(project, tmp_path / "moved")
    (root / "src/workload.py").write_text(WORKLOAD + "# This changes no kernel.\n")
    assert [build(root, "--shard", f"{it}/2", "-o", f"part{it}")["compiled"] for it in (1, 2)] == [0, 0]
    listed = json.loads(run(root, "list", "--json").stdout)["packages"][0]["kernels"]
    run(root, "merge", "part1", "part2", "-o", "merged")
    assert (root / "merged/index.json").read_bytes() == (project / "artifacts/index.json").read_bytes()
    assert [it["variant"]["kernel"] for it in listed] == [
        "Scale",
        "host",
        "Scale",
    ]
    run(root, "report", "-o", "report.html")
    assert "Scale-workload_run-width_64" in (root / "report.html").read_text()
    run(root, "wheel")


def test_a_workload_that_cannot_be_captured_fails_with_its_cause(project, tmp_path):
    root = shutil.copytree(project, tmp_path / "copy")
    entries = "".join(f'  {name}: {{capture: "workload:{name}"}}\n' for name in ("idles", "tunes", "locks"))
    (root / "src/kernels.yaml").write_text(f"kernels:\n{entries}")
    idles, tunes, locks = (it["reason"] for it in build(root, status=1)["failed"])
    assert "a capture has none" in tunes and "in tunes" in tunes
    assert "reached no cute.compile" in idles and "Scale cannot be captured: self.lock is a lock" in locks


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ('{capture: "m:f", entry: "m:g"}', "capture does not go with entry"),
        ('{capture: "m:f", options: -O2}', "options does not go with capture"),
        ('{capture: "m:f", multiprocessors: 0}', "number of SMs"),
        ('{capture: "m:f", arch: sm_86}', "needs the GPU's number of SMs"),
    ],
)
def test_a_bad_entry_gets_the_fix(tmp_path, entry, message):
    with pytest.raises(ManifestError, match=message):
        read(tmp_path, entry)


@cute.jit
def applies(what: cutlass.Constexpr, passed=None):
    pass


def facts(what=None, passed=None, multiprocessors=1):
    return Key(Request(cute.compile, applies, (what, passed), {}), lambda: multiprocessors).facts


def adder(amount):
    return lambda x: x + amount


def flagged(flag):
    @cute.jit
    def reads():
        return reads.flag

    reads.flag = flag
    return reads


def subclass(size):
    class Made:
        SIZE = size

        def __call__(self):
            return self.SIZE

    return Made


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


def square(shared=True, stride=1, align=4, divisibility=1):
    rows = cute.sym_int(divisibility=divisibility)
    return make_fake_tensor(Int32, (rows, rows if shared else cute.sym_int()), (8, stride), assumed_align=align)


def test_values_that_could_compile_differently_have_different_keys():
    small, large = subclass(1), subclass(2)
    constants = [
        *(1, 1.0, True, "1", (1,), [1], {1}, {1: 1}, {1: 2}, 0.0, -0.0, Int32(1), Int32(2), cutlass.Int64(1), Int32),
        *(adder(1), adder(2), lambda x: x, lambda x: -x, partial(adder, 1), partial(adder, amount=1), abs, len),
        *(small(), large(), (small(), large(), small()), (small(), large(), large()), Slotted(1), Slotted(2)),
        *(SimpleNamespace(a=1), SimpleNamespace(a=2), "x" * 500 + "a", "x" * 500 + "b", torch.float16, torch.bfloat16),
        *(make_dataclass("Made", [name]) for name in "ab"),
        *(flagged(1), flagged(2)),
        *(cute.math.exp, cute.math.log, cute.ReductionOp.ADD, cute.ReductionOp.MAX),
    ]
    real = torch.zeros(4, 8)
    passed = [
        *(square(), square(shared=False), square(stride=2), square(align=16), square(divisibility=2), 1, 1.0, Int32(1)),
        *(from_dlpack(real), from_dlpack(real[:2]), from_dlpack(real, assumed_align=16), real, real.T, real.half()),
    ]
    keys = [*map(facts, constants), *(facts(passed=it) for it in passed)]
    assert len({json.dumps(it, sort_keys=True) for it in keys}) == len(keys)


def test_what_is_passed_at_run_time_is_not_in_the_key():
    for one, other in ((1, 2), (Int32(1), Int32(2)), (square(), square()), (torch.zeros(4, 8), torch.ones(6, 2))):
        assert facts(passed=one) == facts(passed=other)


def test_the_key_has_what_reachable_code_asks_of_its_surroundings(monkeypatch):
    def asks():
        import os

        return os.getenv("SHOP_MODE"), torch.cuda.get_device_properties().multi_processor_count

    before = facts(asks)
    assert facts(asks, multiprocessors=2) != before and facts(adder(1), multiprocessors=2) == facts(adder(1))
    monkeypatch.setenv("SHOP_MODE", "a secret")
    assert facts(asks) != before and "a secret" not in str(facts(asks))


@pytest.mark.parametrize(
    ("what", "message"),
    [(Slotted(torch.zeros(1)), r"what\.value is a tensor"), ({"a": threading.Lock()}, r"what\['a'\] is a lock")],
)
def test_what_cannot_be_keyed_is_refused_by_name(what, message):
    with pytest.raises(NoKernelError, match=message):
        facts(what)
