"""Users' kernels while torch traces them. The stand-in for the driver records what is then launched."""

import gc
import io
import shutil
from dataclasses import dataclass
from typing import NamedTuple

import pytest

torch = pytest.importorskip("torch")

import cubinery  # noqa: E402
from command_support import run  # noqa: E402
from cubinery import ArgumentError  # noqa: E402
from own_kernel_support import build, write_sources  # noqa: E402
from stand_in import disguise_torch  # noqa: E402

MANIFEST = """
package: {name: mine, version: 1}
kernels:
  fill: {entry: "mine:build", params: {width: 8}}
  scale_add: {entry: "scale_add:build", writes: [out], params: {dtype: fp32, adds: true, clamps: [false, true]}}
"""
SCRIPT = """
import torch, cubinery
x, out = torch.empty(2, 4, 8, device="meta")
kernels = cubinery.load("artifacts")
kernels["scale_add"](x, out, x, 2.0, clamps=True)
kernels["fill"](x, out, (1, 0.5))
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("operator")
    write_sources(root, MANIFEST)
    build(root)
    return root


@pytest.fixture
def mine(project, gpu, monkeypatch):
    allocate = torch.empty_strided
    disguise_torch(monkeypatch)
    monkeypatch.setattr(torch, "empty_strided", allocate)
    torch._dynamo.reset()
    return cubinery.load(project / "artifacts")


class Model(torch.nn.Module):
    def __init__(self, library):
        super().__init__()
        self.library = library

    def forward(self, x):
        out = torch.empty_like(x)
        self.library["scale_add"].select(clamps=True)(x, out, x, scale=0.25)
        return out


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles_whole_with_no_eager_call_before(mine, gpu, dynamic):
    compiled = torch.compile(Model(mine), fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for rows in (3, 5):
        compiled(x := torch.zeros(rows, 8))
        launch = gpu.launches[-1]
        assert launch.grid[0] == rows and launch.holds("<Q", x.data_ptr()) and launch.holds("<f", 0.25)
    mine["scale_add"](x, x, x, 1.0, clamps=True)
    assert len(gpu.launches) == 3 and len(gpu.modules) == 1


class Named(NamedTuple):
    count: int
    scale: float


@dataclass
class Fields:
    scale: float
    count: int


@pytest.mark.parametrize("options", [lambda n: (n, 0.5), lambda n: Named(n, 0.5), lambda n: Fields(0.5, n)])
def test_tuples_and_symbolic_integers_reach_the_launch(mine, gpu, options):
    fill = mine["fill"]
    compiled = torch.compile(
        lambda x, out: fill.bind(x, out, options(len(x) + 1), seed=7)(),
        fullgraph=True,
        dynamic=True,
        backend="aot_eager",
    )
    for rows in (4, 6):
        compiled(torch.zeros(rows, 8), torch.zeros(1))
    assert [it.grid[0] for it in gpu.launches] == [5, 7] and gpu.launches[0].holds("<f", 0.5)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_keeps_the_call_and_knows_what_it_writes(mine, gpu, strict):
    with cubinery.compile_only() as calls:
        program = torch.export.export(Model(mine), (torch.zeros(4, 8),), strict=strict)
    assert {(it.op, it.kernel) for it in calls} == {("user", "scale_add")} and not gpu.launches
    [node] = (it for it in program.graph.nodes if it.target is torch.ops.cubinery.user_kernel.default)
    assert [len(tensors) for tensors in node.args[1:3]] == [2, 1]
    torch.export.save(program, saved := io.BytesIO())
    out = torch.export.load(saved).module()(torch.zeros(4, 8))
    assert gpu.launches[0].holds("<Q", out.data_ptr())


def test_a_kernel_outlives_its_library(mine, gpu, project, tmp_path):
    fill = cubinery.load(shutil.copytree(project / "artifacts", tmp_path / "copy"))["fill"]
    gc.collect()
    torch.compile(lambda x: fill(x, x[0].clone(), (3, 1.0)) or x + 1, fullgraph=True, backend="eager")(
        torch.zeros(4, 8)
    )
    assert gpu.launches[0].grid[0] == 3


def test_without_writes_every_tensor_counts_as_changed(mine):
    from torch.fx.experimental.proxy_tensor import make_fx

    traced = make_fx(lambda x, out: mine["fill"](x, out, (1, 1.0)), tracing_mode="fake")
    [node] = (it for it in traced(torch.zeros(4, 8), torch.zeros(1)).graph.nodes if it.op == "call_function")
    assert [len(tensors) for tensors in node.args[1:3]] == [0, 2]


def test_an_eager_call_tells_autograd_what_it_wrote(mine):
    x, out = torch.zeros(4, 8), torch.zeros(4, 8)
    mine["scale_add"](x, out, x, 1.0, clamps=True)
    assert (x._version, out._version) == (0, 1)


def test_compile_only_checks_and_lists(mine, gpu):
    x, scale_add = torch.empty(4, 8, device="meta"), mine["scale_add"].select(clamps=False)
    with cubinery.compile_only() as calls:
        scale_add.bind(x, x, x, 1.0)()
        for arguments, message in (
            ((x, x.half(), x), "out is fp16; scale_add needs fp32"),
            ((x, x[:2], x), r"out\.shape\.0 is 2"),
            ((x, 4096, x), "writes no tensor"),
            ((x.clone().requires_grad_(), x, x), "x requires a gradient"),
        ):
            with pytest.raises(ArgumentError, match=message):
                scale_add(*arguments, 1.0)
    assert [it.entry["params"] for it in calls] == ['{"adds": true, "clamps": false, "dtype": "fp32"}']
    assert not gpu.modules


def test_trace_writes_their_entries_and_checks_them(project, tmp_path):
    root = shutil.copytree(project, tmp_path / "copy")
    (root / "model.py").write_text(SCRIPT)
    run(root, "trace", "model.py", "-o", "src/traced.yaml")
    assert (
        "2 kernels in fewer: 0 compiled"
        in run(root, "build", "src/traced.yaml", "-o", "fewer", "--cache", "cache").stdout
    )
    assert "serves all 2 distinct calls" in run(root, "trace", "model.py", "--check", "fewer").stdout
    (root / "src/kernels.yaml").write_text(MANIFEST.replace("[false, true]", "false"))
    build(root, "-o", "other")
    assert "has no variant with clamps=True" in run(root, "trace", "model.py", "--check", "other", status=1).stderr


def test_writes_must_name_an_array(project, tmp_path):
    root = shutil.copytree(project, tmp_path / "copy")
    (root / "src/kernels.yaml").write_text(MANIFEST.replace("[out]", "[uot]"))
    assert "writes names uot, which is no tensor" in build(root, status=1)["failed"][0]["reason"]
