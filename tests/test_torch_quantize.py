"""Scale packing and the reference quantiser."""

import itertools
import math

import pytest

pytest.importorskip("torch")

import torch

from cubinery.errors import ArgumentError
from cubinery.torch import dequantize, pack_scales, quantize

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.float8_e8m0fnu, torch.float8_e4m3fn])
def test_each_scale_lands_in_its_place_and_the_rest_is_zero(dtype):
    plain = torch.randint(1, 256, (2, 5, 131), dtype=torch.uint8).mT
    packed = pack_scales(plain.view(dtype))
    assert (packed.shape, packed.dtype, packed.is_contiguous()) == ((2, 2, 2, 32, 4, 4), dtype, True)
    want = torch.zeros(packed.shape, dtype=torch.uint8)
    for l, r, s in itertools.product(*map(range, plain.shape)):
        want[l, r // 128, s // 4, r % 32, r % 128 // 32, s % 4] = plain[l, r, s]
    assert torch.equal(packed.view(torch.uint8), want)
    assert torch.equal(pack_scales(plain[0]), want[:1])


def test_e2m1_packs_the_low_nibble_first():
    x = torch.tensor([*E2M1, *(-float(value) for value in E2M1)])
    values, scales = quantize(x, "mxfp4")
    assert values.tolist() == [0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]
    assert scales.view(torch.uint8).tolist() == [127]
    assert torch.equal(dequantize(values.view(torch.float4_e2m1fn_x2), scales, "mxfp4"), x)


def test_e2m1_ties_go_to_even():
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6])
    assert dequantize(*quantize(ties, "mxfp4"), "mxfp4").tolist() == [0, 1, 1, 2, 2, 4, 4, 6]
    below = torch.nextafter(ties, torch.tensor(0.0))
    assert dequantize(*quantize(below, "mxfp4"), "mxfp4").tolist() == E2M1


@pytest.mark.parametrize(
    ("format", "block", "error", "reach"), [("mxfp8", 32, 2**-4, 60), ("mxfp4", 32, 1 / 4, 60), ("nvfp4", 16, 0.18, 3)]
)
def test_a_round_trip_keeps_each_block_near(format, block, error, reach):
    torch.manual_seed(0)
    x = torch.randn(2, 9, 100) * 2.0 ** torch.randint(-reach, reach, (2, 9, 1))
    values, scales = quantize(x, format)
    assert (values.shape[-1], scales.shape) == (100 if format == "mxfp8" else 50, (2, 9, math.ceil(100 / block)))
    for got, want in zip(dequantize(values, scales, format).split(block, -1), x.split(block, -1), strict=True):
        assert ((got - want).abs() <= error * want.abs().amax(-1, keepdim=True)).all()


@pytest.mark.parametrize(("largest", "scale"), [(448, 1), (449, 2), (224, 0.5), (7 / 8, 2**-9)])
def test_an_mx_scale_is_the_least_that_fits(largest, scale):
    assert quantize(torch.tensor([-largest, 0.0]), "mxfp8")[1].float().item() == scale


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4"])
def test_zeros_nans_and_empty_tensors(format):
    x = torch.zeros(3, 16)
    x[1, 0], x[2, 5] = math.nan, math.inf
    back = dequantize(*quantize(x, format), format)
    assert (back[0] == 0).all() and back[1:].isnan().all()
    for shape in [(0, 32), (4, 0)]:
        values, scales = quantize(torch.zeros(shape), format)
        assert dequantize(values, scales, format).shape == shape
        assert pack_scales(scales).numel() == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pack_scales(torch.zeros(4, 4)), "float32"),
        (lambda: pack_scales(torch.zeros(4, dtype=torch.uint8)), r"shape \(4,\)"),
        (lambda: quantize(torch.zeros(4), "fp4"), "mxfp8, mxfp4, nvfp4"),
        (lambda: quantize(torch.zeros(3), "nvfp4"), "pad it"),
        (lambda: quantize(torch.zeros(4, dtype=torch.int32), "mxfp8"), "floating-point"),
        (lambda: dequantize(*quantize(torch.zeros(64), "mxfp4"), "nvfp4"), r"shape \(4,\)"),
        (lambda: dequantize(*quantize(torch.zeros(64), "mxfp4"), "mxfp8"), "values is torch.uint8"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(ArgumentError, match=message):
        call()
