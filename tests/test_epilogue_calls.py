"""An entry with a function is a call like the built-in ones. The stand-in for the driver records what is launched."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

import cubinery  # noqa: E402
from command_support import really_built  # noqa: E402
from cubinery import ArgumentError, ArtifactError, Config, NoKernelError  # noqa: E402
from cubinery._store import tuning  # noqa: E402
from cubinery_aot.tune import operands  # noqa: E402
from cubinery_aot.verify import reference  # noqa: E402
from cubinery_aot.verify.cases import cases  # noqa: E402
from cubinery_aot.verify.check import check  # noqa: E402
from export_support import STRICT, export  # noqa: E402
from stand_in import disguise_torch  # noqa: E402

MANIFEST = """
package: {name: mine, version: 1}
defaults: {op: gemm, dtype: bf16, tile: 64x32}
kernels:
  soft_cap: {function: "fusions:soft_cap", out_dtype: fp32}
  sums: {function: "fusions:only_reductions", ragged: m+gather}
  gate: {function: "fusions:gate_with_sums", gate_layout: concat}
  backward: {op: gemm_dgated, gate_layout: concat, epilogue: colvec_scale+postact+colvec_reduce+limit}
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The module is gone afterwards, as in a deployment."""
    root = tmp_path_factory.mktemp("functions")
    shutil.copy(Path(__file__).parent / "gpu/fusions.py", root)
    folder = really_built(root, MANIFEST)
    (root / "fusions.py").unlink()
    return folder


@pytest.fixture
def mine(built, gpu, monkeypatch):
    allocate = torch.empty_strided
    disguise_torch(monkeypatch)
    disguised = torch.empty_strided
    monkeypatch.setattr(
        torch,
        "empty_strided",
        lambda *a, **k: (disguised if k.get("device") == torch.device("cuda", 0) else allocate)(*a, **k),
    )
    torch._dynamo.reset()
    return cubinery.load(built)


def half(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def test_a_call_passes_its_inputs_and_has_the_entrys_type(mine, gpu):
    x, w, bias = half(2, 5, 16), half(24, 16), half(24)
    for cap in (30.0, 50.0):
        y = mine["soft_cap"](x, w, bias=bias, cap=cap)
        assert (y.shape, y.dtype) == ((2, 5, 24), torch.float32)
        assert gpu.launches[-1].holds("<f", cap) and gpu.launches[-1].holds("<Q", bias.data_ptr())
    on_device = torch.ones(1)
    assert mine.bind("soft_cap", x, w, bias=bias, cap=on_device, out=y)() is y
    assert len(gpu.launches) == 3 and gpu.launches[-1].holds("<Q", on_device.data_ptr())
    assert "soft_cap" in mine["mine:soft_cap"].explain(x, w, bias=bias, cap=1.0).chosen
    assert "soft_cap" in mine.explain("fusions:soft_cap", x, w, bias=bias, cap=1.0).chosen
    with pytest.raises(NoKernelError, match="its function is fusions:soft_cap, and the call's is None"):
        mine.gemm(x, w, out_dtype=torch.float32)
    with pytest.raises(NoKernelError, match=r'\{op: gemm, .*function: "fusions:soft_cap", tile: 128x128\}'):
        mine["soft_cap"](x, w, bias=bias, cap=1.0, config=Config(tile=(128, 128)))
    with pytest.raises(NoKernelError, match="with a `function:` are: soft_cap, sums, gate"):
        mine["softcap"]


def test_results_come_in_the_functions_order_and_each_reduction_has_a_launch(mine, gpu):
    out, whole, top = mine["gate"](half(5, 16), (half(24, 16), half(24, 16)), mask=half(5, 24))
    assert [it.shape for it in (out, whole, top)] == [(5, 24), (5, 48), (5,)] and len(gpu.launches) == 2
    groups = {"cu_seqlens_m": torch.tensor([0, 3, 7]).int(), "a_idx": torch.zeros(7).int()}
    for k in (16, 0):
        given = torch.zeros(7)
        lse, picked = mine["sums"](half(5, k), half(2, 24, k), label=torch.zeros(7).int(), out1=given, **groups)
        assert lse.shape == (7,) and picked is given and gpu.launches[-1].holds("<Q", given.data_ptr())
    with pytest.raises(ArgumentError, match="b has no rows, so there is no logsumexp for out0"):
        mine["sums"](half(5, 16), half(2, 0, 16), label=torch.zeros(7).int(), **groups)


@pytest.mark.parametrize(
    ("change", "error", "told"),
    [
        ({"bias": half(23)}, ArgumentError, r"bias has the shape \(23,\)"),
        ({"bias": half(24).float()}, ArgumentError, "bias is fp32; it must be bf16"),
        ({"bias": None}, ArgumentError, "bias is"),
        ({"cap": None}, ArgumentError, "cap is"),
        ({"cap": "30"}, ArgumentError, "cap is"),
        ({"cap": torch.zeros(2)}, ArgumentError, "cap has the shape"),
        ({"cap": ...}, TypeError, r"fusions:soft_cap\(\) is missing the argument 'cap'"),
        ({"caps": 1.0}, TypeError, "unexpected keyword argument 'caps'"),
    ],
)
def test_a_wrong_argument_is_named(mine, gpu, change, error, told):
    right = {"bias": half(24), "cap": 30.0}
    mine["soft_cap"](half(5, 16), half(24, 16), **right)
    with pytest.raises(error, match=told):
        mine["soft_cap"](half(5, 16), half(24, 16), **{k: v for k, v in (right | change).items() if v is not ...})
    assert len(gpu.launches) == 1


def test_a_gates_gradient_can_replace_its_preact_and_a_limit_is_never_dropped(mine, gpu):
    a, b, preact, options = half(5, 16), half(24, 16), half(5, 48), {"gate_layout": "concat", "limit": 7.0}
    assert mine.gemm_dgated(a, b, preact, out=preact, **options) is preact and len(gpu.launches) == 1
    mine.gemm_dgated(a, b, preact, colvec_reduce_out=torch.zeros(5), **options)
    assert len(gpu.launches) == 3 and gpu.launches[1].holds("<f", 7.0)
    with pytest.raises(NoKernelError, match="it always has limit"):
        mine.gemm_dgated(a, b, preact, gate_layout="concat", limit=None)
    with pytest.raises(ArgumentError, match=r"preact has the shape \(5, 24\); .* \(5, 48\)"):
        mine.gemm_dgated(a, b, half(5, 24), **options)
    with pytest.raises(ArgumentError, match="preact must be contiguous in its last dimension"):
        mine.gemm_dgated(half(8, 16), b, half(48, 8).T, **options)


def test_it_compiles_into_one_graph(mine, gpu):
    held = mine["gate"]

    def model(x, w, bias, mask):
        y = mine["soft_cap"](x, w, bias=bias, cap=30.0, config=Config(tile=(64, 32)))
        return y, *held(x, w, mask=mask)

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    results = compiled(half(5, 16), half(32, 16), half(32), half(5, 16))
    assert [it.shape for it in results] == [(5, 32), (5, 16), (5, 32), (5,)] and results[0].dtype == torch.float32
    assert len(gpu.launches) == 3 and gpu.launches[0].holds("<f", 30.0)


def test_tune_can_make_each_call_and_store_its_row(mine):
    for kernel in mine.indexes[0].kernels:
        shape = tuning.Shape(kernel.variant.untiled(), 2 if kernel.variant.ragged_axis else 1, 40, 64, 32)
        arguments, options = operands.make(shape, torch.device("cpu"))
        assert mine.explain(shape.request.operation.label, *arguments, **options).chosen == kernel.name
        assert tuning.parse(tuning.dump("GPU", {shape: {"a": 1.0}}), Path())[1] == {shape: {"a": 1.0}}


def test_exported_c_compiles_and_checks_the_widths(built, tmp_path):
    export(built, "-o", tmp_path, "--name", "k")
    subprocess.run(["gcc", "-std=c99", *STRICT, "-fsyntax-only", "k.c"], cwd=tmp_path, check=True)
    assert (
        "float cap;" in (tmp_path / "k.h").read_text() and "out_cols must be twice n" in (tmp_path / "k.c").read_text()
    )


def test_verify_passes_what_is_right_and_finds_a_wrong_output(built, traced_calls, monkeypatch):
    from cubinery_aot.trace import cpu_twin

    monkeypatch.setattr(reference, "FULL_SIZE", 0)
    library, right = cubinery.load(built), cpu_twin._results
    for kernel in library.indexes[0].kernels:
        case = cases(kernel.variant, 2, quick=True)[1]
        assert not check(library, kernel.variant, case, torch.device("cpu"))
        for name in (it for it in kernel.variant.operation.written if it not in ("workspace", "out_scale")):
            with monkeypatch.context() as patch:
                patch.setattr(cpu_twin, "_results", lambda *a, name=name: right(*a) | {name: right(*a)[name] * 1.03})
                assert check(library, kernel.variant, case, torch.device("cpu"))[0].startswith(f"{name}: ")


@pytest.mark.parametrize("damage", ["text", ["a:b", [], [], False, "x"], ["a:b", [["a", "scalar", "fp32", False]]]])
def test_a_damaged_record_is_refused(built, tmp_path, damage):
    index = json.loads((built / "index.json").read_text())
    index["kernels"][0]["variant"]["function"] = damage
    (tmp_path / "index.json").write_text(json.dumps(index))
    with pytest.raises(ArtifactError, match="function of a variant"):
        cubinery.load(tmp_path)["soft_cap"]
