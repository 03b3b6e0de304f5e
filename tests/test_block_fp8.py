"""Block-scaled FP8, `out_scale` and masked rows: their checks, their way to a kernel, and what `verify` asks of one."""

import pytest

import cubinery
from command_support import CHECK_PLANS, really_built
from cubinery import ArgumentError, Config, NoKernelError
from cubinery._gemm import dispatcher
from cubinery._spec.variant import Variant
from export_support import c_fixture, exported_fixture, tensor  # noqa: F401
from stand_in import Array

torch = pytest.importorskip("torch")

from cubinery_aot.verify import reference  # noqa: E402
from cubinery_aot.verify.cases import Case  # noqa: E402
from cubinery_aot.verify.check import check  # noqa: E402
from fp8_support import E4M3, exact_operand, numbers  # noqa: E402

MANIFEST = """
package: {name: block-fp8, version: 1.0}
defaults: {op: gemm, dtype: e4m3, b_scale: 128x128}
kernels:
  masked: {ragged: masked, tile: [64x128, 128x256]}
  gated: {op: gemm_gated, gate_layout: concat, epilogue: out_scale, tile: 64x256}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return really_built(tmp_path_factory.mktemp("block_fp8"), MANIFEST, *CHECK_PLANS)


def masked_call(lib, **options):
    a, b = Array(4, 16384, 4096, dtype="e4m3"), Array(4, 1024, 4096, dtype="e4m3")
    scales = {"a_scale": Array(4, 16384, 32, dtype="fp32"), "b_scale": Array(4, 8, 32, dtype="fp32")}
    return lib.gemm(a, b, out=Array(4, 16384, 1024), **{**scales, "masked_m": Array(4, dtype="int32"), **options})


def test_expected_m_chooses_the_kernel_without_a_new_check(lib, gpu, monkeypatch):
    masked_call(lib, expected_m=8)
    monkeypatch.setattr(dispatcher, "Problem", None)
    for rows in (16000, 12):
        masked_call(lib, expected_m=rows)
    assert ["64x128" in launch.kernel for launch in gpu.launches] == [True, False, True]


def test_a_limit_on_the_multiprocessors_narrows_the_grid(lib, gpu):
    for config in (None, Config(max_sms=100), Config(max_sms=500)):
        masked_call(lib, config=config)
    assert [launch.grid[0] for launch in gpu.launches] == [132, 100, 132]


def test_a_kernel_with_scales_does_not_serve_a_call_without(lib):
    with pytest.raises(NoKernelError, match="b_scale is 128x128, and the call needs none"):
        masked_call(lib, a_scale=None, b_scale=None)


def test_pairs_of_scales_reach_the_kernel_at_any_number_of_tokens(lib, gpu, monkeypatch):
    weights, scales = (
        tuple(Array(*shape, dtype=it) for _ in "gu") for *shape, it in ((200, 256, "e4m3"), (2, 2, "fp32"))
    )
    for m in (40, 72):
        a_scale, out_scale = (Array(m, 2, dtype="fp32", strides=(1, m)) for _ in range(2))
        out = Array(m, 200, dtype="e4m3", strides=(208, 1))
        lib.gemm_gated(
            Array(m, 256, dtype="e4m3"), weights, a_scale=a_scale, b_scale=scales, out=out, out_scale=out_scale
        )
        assert all(gpu.launches[-1].holds("<Q", it.address) for it in (*scales, a_scale, out_scale))
        monkeypatch.setattr(dispatcher, "Problem", None)


def test_exported_c_gives_the_same_bytes_and_checks_the_scales(lib, gpu, c):
    shapes = {
        "a": (40, 256),
        "b": (512, 256),
        "out": (40, 256),
        "a_scale": (40, 2),
        "b_scale": (4, 2),
        "out_scale": (40, 2),
    }
    arrays = {name: Array(*it, dtype="fp32" if "scale" in name else "e4m3") for name, it in shapes.items()}
    lib.gemm_gated(**arrays, gate_layout="concat", stream=7)
    given = {name: tensor(it, 1, *shapes[name]) for name, it in arrays.items()}
    halves = {name: tensor(arrays["b"], 1, 256, 256, offset=at) for name, at in (("b", 0), ("b_up", 256 * 256))}
    given |= {**halves, "b_up_scale": given["b_scale"]}
    assert not c.launch("gated", **given) and c.launches == gpu.launches
    short = tensor(arrays["b_scale"], 1, 1, 2)
    assert "b_scale does not have the rows" in c.launch("gated", **given | {"b_scale": short, "b_up_scale": short})
    assert "out_scale needs a column" in c.launch(
        "gated", **given | {"out_scale": tensor(arrays["out_scale"], 1, 40, 1)}
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a_scale": None}, r"pass a_scale too, as fp32 with the shape \(2, 5, 3\)"),
        ({"b_scale": None}, r"pass b_scale too, as fp32 with the shape \(2, 3\) or \(200, 3\)"),
        ({"a_scale": torch.ones(2, 5, 2)}, r"a_scale has the shape \(2, 5, 2\); .* must be \(2, 5, 3\)"),
        ({"b_scale": torch.ones(3, 2)}, r"must be \(2, 3\) or \(200, 3\)"),
        ({"b_scale": torch.ones(2, 3).bfloat16()}, r"b_scale is bf16; it must be fp32 with the shape \(2, 3\)"),
        ({"b_scale": torch.ones(2, 3, device="meta")}, "b_scale on meta"),
        ({"accumulate": "fast"}, "no fast accumulation"),
        ({"out_scale": torch.ones(2, 5, 1)}, r"must be \(2, 5, 2\)"),
        ({"out_scale": torch.ones(2, 5, 2), "out_dtype": "bf16"}, "with out_scale the output is e4m3"),
        ({"out_scale": torch.ones(1, 1, 2).expand(2, 5, 2)}, "out_scale is written, but its strides"),
        ({"masked_m": torch.ones(3, dtype=torch.int32)}, r"must be \(2,\)"),
        ({"masked_m": torch.ones(2, dtype=torch.int64)}, "must be int32"),
        ({"expected_m": 4}, "goes with masked_m"),
    ],
)
def test_bad_arguments(traced_calls, changes, message):
    (a, a_scale), (b, b_scale) = exact_operand(2, 5, 304), exact_operand(200, 304, rows=128)
    with pytest.raises(ArgumentError, match=message):
        cubinery.gemm_act(a, b, **{"a_scale": a_scale, "b_scale": b_scale, **changes})


@pytest.mark.parametrize(("n", "rows", "kind"), [(512, 128, "128x128"), (400, 128, "1x128"), (512, 1, "1x128")])
def test_a_gate_whose_up_half_starts_inside_a_block_needs_the_kernel_for_single_rows(traced_calls, n, rows, kind):
    a, b = exact_operand(5, 144), exact_operand(n, 144, rows=rows)
    got = cubinery.gemm_gated(a[0], b[0], a_scale=a[1], b_scale=b[1], gate_layout="concat", activation="reglu")
    gate, up = (numbers(a) @ numbers(b).T).chunk(2, 1)
    assert got.equal((gate.relu() * up).bfloat16()) and traced_calls[0].entry["b_scale"] == kind


def test_a_graph_has_every_argument():
    def layer(x, weights, scales, counts, expected_m):
        a, a_scale = cubinery.quantize_fp8(x)
        out_scale = a_scale.new_empty(*x.shape[:2], 2)
        options = {"masked_m": counts, "expected_m": expected_m, "out_scale": out_scale}
        return cubinery.gemm_gated(a, weights, a_scale=a_scale, b_scale=scales, **options), out_scale

    with cubinery.compile_only() as calls, torch.device("meta"):
        weight, scale = torch.empty(3, 256, 384, dtype=E4M3), torch.empty(3, 2, 3)
        arguments = torch.empty(3, 8, 384), (weight, weight.clone()), (scale, scale.clone()), torch.empty(3).int(), 2
        out, _ = torch.compile(layer, backend="aot_eager", fullgraph=True)(*arguments)
    assert (out.shape, out.dtype) == ((3, 8, 256), E4M3)
    assert {it.op for it in calls} == {"quantize_fp8", "gemm_gated"}
    assert {"ragged": "masked", "epilogue": "out_scale", "b_scale": "128x128"}.items() <= calls[-1].entry.items()


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (lambda options: None, None),
        (lambda options: options.update(b_scale=options["b_scale"].flip(-2)), "elements wrong"),
        (lambda options: options.update(a_scale=options["a_scale"].roll(1, -2)), "elements wrong"),
        (lambda options: options["out"][1, -1].zero_(), "beyond masked_m"),
    ],
)
def test_verify_finds_a_misplaced_scale_or_a_row_too_many(traced_calls, monkeypatch, fault, complaint):
    class Faulty:
        def gemm(self, *arguments, **options):
            fault(options)
            cubinery.gemm(*arguments, **options)

    monkeypatch.setattr(reference, "FULL_SIZE", 64)
    variant = Variant.create(op="gemm", dtype="e4m3", b_scale="128x128", ragged="masked")
    problems = check(Faulty(), variant, Case(name="test", l=4, m=9, n=200, k=300), torch.device("cpu"))
    assert complaint in "".join(problems) if complaint else not problems


@pytest.mark.parametrize("wrong", [{"a_scale": 1.0}, {"b_scale": Array(4, 8, 32, dtype="fp32", device=1)}])
def test_a_scale_that_is_no_array_on_the_device_is_told_its_shape(lib, wrong):
    with pytest.raises(ArgumentError, match=r"_scale.*shape \(4, 16384, 32\), and b_scale with \(4, 8, 32\)"):
        masked_call(lib, **wrong)


def test_activations_that_are_not_quantised_are_told_how(lib):
    with pytest.raises(ArgumentError, match=r"a is bf16.*quantize_fp8\(a\)"):
        lib.gemm(Array(4, 128), Array(8, 128, dtype="e4m3"), b_scale=Array(1, 1, dtype="fp32"))
