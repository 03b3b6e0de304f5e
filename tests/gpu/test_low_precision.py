"""FP8, block scales and amax."""

import math

import pytest

pytest.importorskip("torch")

import torch

import cubinery
from cubinery.torch import dequantize, pack_scales, quantize
from cubinery_aot.verify import formats

from .support import DEVICE, assert_exact, assert_verifies, capture, full, ints, mxfp8, nans, offsets, product

pytestmark = pytest.mark.gpu

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def test_tensor_row_and_column_scales(lib):
    a, b = ints(150, 272, dtype=E4M3), ints(90, 272, dtype=E4M3)
    row, column = ints(90, dtype=torch.float32), ints(150, dtype=torch.float32)
    out = lib.gemm(a, b, alpha=full((1,), 0.25, torch.float32), rowvec_scale=row, colvec_scale=column)
    assert out.dtype == torch.bfloat16
    assert_exact(out, 0.25 * product(a, b) * row * column[:, None])


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_fp8_outputs_saturate_and_round_to_even(lib, dtype):
    largest = torch.finfo(dtype).max
    beyond = [largest * 1.01, largest * 2, 1e30, math.inf]
    values = torch.tensor([*beyond, math.nan, *(n / 16 for n in range(100))], device=DEVICE)
    values = torch.cat((values, -values))
    a, b = full((3, 16), 1, E4M3), full((len(values), 16), 1 / 16, E4M3)
    out = lib.gemm(a, b, rowvec_scale=values, out_dtype=dtype)
    assert_exact(out, values.clamp(-largest, largest).expand(3, -1))


def test_accumulation_is_exact_unless_the_call_asks(lib):
    """The tensor core alone drops 1/64 from a sum of 32768; a second, fp32 accumulator keeps it."""
    a, b = full((128, 4096), 2**-3, E4M3), full((128, 4096), 2**-3, E4M3)
    a[:, :128] = a[:, -128:] = b[:, :128] = full((1, 128), 16, E4M3)
    b[:, -128:] = full((1, 128), -16, E4M3)
    assert_exact(lib.gemm(a, b, config=cubinery.Config(tile=(128, 128))), product(a, b))
    assert "fast" not in lib.explain("gemm", a, b).chosen
    assert "fast" in lib.explain("gemm", a, b, accumulate="fast").chosen
    assert_verifies(lib, {"dtype": "e4m3", "accumulate": "fast"}, m=200, n=200, k=1040)


@pytest.mark.parametrize("m", [16, 1300])
@pytest.mark.parametrize("scales", ["wide", "peak"])
@pytest.mark.parametrize("keys", [{"dtype": "e4m3"}, {"dtype": "e2m1", "sf_dtype": "e4m3"}], ids=["mxfp8", "nvfp4"])
def test_block_scales_by_whatever_the_selection_picks(lib, keys, scales, m):
    assert_verifies(lib, {"op": "gemm_amax", **keys}, l=2, m=m, n=1100, k=416, scales=scales, scalars="absent")


def test_quantised_tensors_in_each_spelling(lib):
    (a, sfa), (b, sfb) = (quantize(ints(rows, 160) * 3, "nvfp4") for rows in (70, 200))
    want = product(dequantize(a, sfa, "nvfp4"), dequantize(b, sfb, "nvfp4"))
    scales = pack_scales(sfa), pack_scales(sfb)
    for dtype in (torch.uint8, torch.float4_e2m1fn_x2):
        out, amax = lib.gemm_amax(a.view(dtype), b.view(dtype), *scales)
        assert_exact(out, want)
        assert_exact(amax, want.abs().max()[None])
    packed, amax = lib.gemm_amax(a, b, *scales, out_dtype="e2m1")
    assert_exact(formats.decode(packed.view(torch.uint8), "e2m1"), formats.rounded(want, "e2m1"))
    assert_exact(amax, want.abs().max()[None])

    (a, sfa, left), (b, sfb, right) = mxfp8(2, 70, 96), mxfp8(2, 130, 96)
    for dtype in (torch.int8, torch.uint8, torch.float8_e8m0fnu):
        assert_exact(lib.gemm_amax(a, b, sfa.view(dtype), sfb.view(dtype))[0], product(left, right))


def test_amax_falls_and_rises_under_graph_replay(lib):
    (a, sfa, left), (b, sfb, right) = mxfp8(1, 200, 160), mxfp8(1, 300, 160)
    values = a.float()
    graph, (out, amax) = capture(lambda: lib.gemm_amax(a, b, sfa, sfb))
    for factor in (4, 1, 0, 2):
        a.copy_(values * factor)
        graph.replay()
        want = product(left, right) * factor
        assert_exact(out, want)
        assert_exact(amax, want.abs().max()[None])


def scales(dtype, rm=1, rk=1):
    return torch.zeros(1, rm, rk, 32, 4, 4, dtype=torch.uint8, device=DEVICE).view(dtype)


def fp8():
    return ints(64, 64, dtype=E4M3)


def fp4():
    return torch.zeros(64, 32, dtype=torch.uint8, device=DEVICE)


def amax(lib, a, b, sf_dtype=torch.float8_e8m0fnu, **options):
    return lib.gemm_amax(a, b, scales(sf_dtype), scales(sf_dtype), **options)


FORBIDDEN = {
    "contiguous in k": [
        lambda lib: lib.gemm(fp8().T, fp8()),
        lambda lib: lib.gemm(fp8(), fp8().T),
        lambda lib: lib.gemm(ints(64, 64).T, ints(1, 64, 64), cu_seqlens_m=offsets([64])),
    ],
    "can be mixed": [lambda lib: lib.gemm(fp8(), ints(64, 64))],
    "fast accumulation is for FP8": [lambda lib: lib.gemm(ints(64, 64), ints(64, 64), accumulate="fast")],
    "needs a bf16 output": [lambda lib: lib.gemm(fp8(), fp8(), out_dtype=E4M3, rounding="stochastic")],
    "add_to_output": [
        lambda lib: lib.gemm(fp8(), fp8(), out=fp8(), add_to_output=True),
        lambda lib: lib.gemm(fp8(), fp8()[None], out=nans(64, 64), add_to_output=True, cu_seqlens_m=offsets([64])),
    ],
    "cu_seqlens_k": [lambda lib: lib.gemm(fp8(), fp8(), cu_seqlens_m=offsets([64]), cu_seqlens_k=offsets([64]))],
    "gated output is bf16 or fp16": [lambda lib: lib.gemm_gated(fp8(), fp8(), out=nans(64, 32, dtype=E4M3))],
    "gemm_amax takes e4m3, e5m2 or e2m1": [lambda lib: amax(lib, ints(64, 64), ints(64, 64))],
    "cannot be mixed with FP8": [lambda lib: amax(lib, fp4(), fp8())],
    "take e8m0 scales with sf_vec_size 32": [
        lambda lib: amax(lib, fp8(), fp8(), E4M3),
        lambda lib: amax(lib, fp8(), fp8(), sf_vec_size=16),
    ],
    "give an fp32, fp16 or bf16 output": [lambda lib: amax(lib, fp8(), fp8(), out_dtype=E4M3)],
    "need sf_vec_size 16": [lambda lib: amax(lib, fp4(), fp4(), E4M3, sf_vec_size=32)],
    "sfa": [lambda lib: lib.gemm_amax(fp8(), fp8(), scales(torch.int8, rk=2), scales(torch.int8))],
    "sfb": [lambda lib: lib.gemm_amax(fp8(), fp8(), scales(torch.int8), scales(torch.int8, rm=2))],
}


@pytest.mark.parametrize("rule", FORBIDDEN)
def test_a_forbidden_combination_is_refused_with_its_rule(lib, rule):
    for call in FORBIDDEN[rule]:
        with pytest.raises(cubinery.ArgumentError, match=rule):
            call(lib)
