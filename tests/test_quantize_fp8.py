"""`quantize_fp8`, and with it the way to our kernels that are no GEMMs."""

from functools import partial

import pytest

import cubinery
from command_support import CHECK_PLANS, really_built
from cubinery import ArgumentError, NoKernelError, _quantize, _small
from stand_in import disguise_torch

torch = pytest.importorskip("torch")

from fp8_support import E4M3  # noqa: E402


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    entry = '{entry: "cubinery:quantize_fp8", params: {dtype: bf16, block: 128}}'
    return really_built(tmp_path_factory.mktemp("quantize"), f"kernels:\n  any_name: {entry}\n", *CHECK_PLANS)


@pytest.fixture
def lib(built, gpu, monkeypatch):
    empty_strided = torch.empty_strided
    disguise_torch(monkeypatch)
    # Dynamo needs the real one.
    monkeypatch.setattr(torch, "empty_strided", empty_strided)
    return cubinery.load(built)


def test_one_launch_writes_values_with_aligned_rows_and_scales_contiguous_in_m(lib, gpu):
    x = torch.empty(2, 9, 600, dtype=torch.bfloat16)
    values, scales = lib.quantize_fp8(x)
    assert (values.shape, values.stride(), values.dtype) == (x.shape, (9 * 608, 608, 1), E4M3)
    assert (scales.shape, scales.stride(), scales.dtype) == ((2, 9, 5), (9, 1, 18), torch.float32)
    (launch,) = gpu.launches
    assert launch.grid == (3 * 2, 1, 1) and all(launch.holds("<Q", it.data_ptr()) for it in (x, values, scales))
    assert lib.quantize_fp8(x[:0])[1].shape == (0, 9, 5) and len(gpu.launches) == 1


def test_later_calls_skip_the_checks_and_launch_the_same(lib, gpu, monkeypatch):
    wide = torch.empty(3, 40, 640, dtype=torch.bfloat16)
    monkeypatch.setattr(
        torch, "empty_strided", lambda *sizes, dtype, device: wide.new_empty_strided(*sizes, dtype=dtype)
    )
    lib.quantize_fp8(wide[:2, :, :600])
    with monkeypatch.context() as patch:
        patch.setattr(_quantize, "_checked_call", None)
        values, scales = lib.quantize_fp8(x := wide[..., 1:601])
    assert (values.stride(), scales.shape, scales.stride()) == ((40 * 608, 608, 1), (3, 40, 5), (40, 1, 120))
    lib.quantize_fp8(x, out=values, out_scale=scales)
    assert gpu.launches[-1] == gpu.launches[-2]
    # Its rows do not merge, so it is copied.
    lib.quantize_fp8(x := wide[:, :30, :600])
    assert not gpu.launches[-1].holds("<Q", x.data_ptr())


def test_a_missing_variant_is_named_as_a_manifest_entry(lib):
    assert _small.has(lib, "quantize_fp8", {"dtype": "bf16", "block": 128})
    assert not _small.has(lib, "quantize_fp8", {"dtype": "bf16", "block": None})
    with pytest.raises(
        NoKernelError, match=r'entry: "cubinery:quantize_fp8", params: {"block": null, "dtype": "bf16"}'
    ):
        lib.quantize_fp8(torch.empty(2, 8, dtype=torch.bfloat16), block=None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block": 64}, "block is 64"),
        ({"power_of_two": 1}, "power_of_two is 1"),
        ({"out": torch.empty(4, 200)}, r"out must be a tensor of torch.float8_e4m3fn with the shape \(4, 200\)"),
        ({"out_scale": torch.empty(4, 1)}, r"out_scale must be a tensor of torch.float32 with the shape \(4, 2\)"),
        ({"out_scale": torch.empty(4, 2, device="meta")}, "on cpu"),
    ],
)
def test_bad_arguments(traced_calls, options, message):
    with pytest.raises(ArgumentError, match=message):
        cubinery.quantize_fp8(torch.zeros(4, 200), **options)


def test_it_is_one_operator_of_a_graph_with_any_number_of_rows(lib, gpu):
    compiled = torch.compile(lambda x: lib.quantize_fp8(x), backend="aot_eager", fullgraph=True, dynamic=True)
    assert [compiled(torch.empty(rows, 256, dtype=torch.bfloat16))[1].shape for rows in (8, 24)] == [(8, 2), (24, 2)]
    assert [launch.grid[0] for launch in gpu.launches] == [1, 3]


def test_a_call_is_listed_without_artifacts():
    with cubinery.compile_only() as calls:
        _, scales = cubinery.quantize_fp8(torch.empty(3, 5, 300, device="meta"), block=None)
    assert scales.shape == (3, 5)
    assert [(it.op, it.entry["params"]) for it in calls] == [("quantize_fp8", '{"block": null, "dtype": "fp32"}')]


def test_the_scales_that_the_twin_gives(traced_calls):
    x = torch.zeros(3, 130)
    x[0, 5], x[0, 129], x[2, 0] = -896, 3, torch.nan
    values, scales = cubinery.quantize_fp8(x)
    assert scales[:2].tolist() == [[2, pytest.approx(3 / 448)], [0, 0]] and scales[2].isnan().tolist() == [True, False]
    assert values.float()[0, [5, 129]].tolist() == [-448, 448] and not values.float()[1].any()
    assert cubinery.quantize_fp8(x, power_of_two=True)[1][0].tolist() == [2, 2**-7]


def test_the_check_refuses_a_kernel_that_ignores_an_argument():
    from cubinery_aot.verify.small import quantize_fp8

    twin = partial(quantize_fp8.twin, dtype="bf16", block=128)
    quantize_fp8.check(twin, "bf16", 128, "cpu")
    with pytest.raises(AssertionError, match="power_of_two=True"):
        quantize_fp8.check(lambda x, out, scale, _: twin(x, out, scale, 0), "bf16", 128, "cpu")
