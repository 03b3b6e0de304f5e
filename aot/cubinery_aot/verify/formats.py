"""Number formats. Values travel as fp32 or float64 tensors, and take their own dtype only in a kernel's buffers."""

from __future__ import annotations

from typing import NamedTuple

import torch

from cubinery.torch._quantize import _pack_e2m1, _unpack_e2m1


class Format(NamedTuple):
    storage: torch.dtype
    mantissa_bits: int
    smallest_normal: float
    #: Where conversion saturates; `None` if it overflows to infinity.
    largest: float | None = None


FORMATS = {
    "fp32": Format(torch.float32, 23, 2.0**-126),
    "int32": Format(torch.int32, 31, 2.0**31),
    "bf16": Format(torch.bfloat16, 7, 2.0**-126),
    "fp16": Format(torch.float16, 10, 2.0**-14),
    "e4m3": Format(torch.float8_e4m3fn, 3, 2.0**-6, 448.0),
    "e5m2": Format(torch.float8_e5m2, 2, 2.0**-14, 57344.0),
    "e2m1": Format(torch.uint8, 1, 1.0, 6.0),
}


def saturate(x: torch.Tensor, dtype: str) -> torch.Tensor:
    largest = FORMATS[dtype].largest
    return x if largest is None else x.clamp(-largest, largest)


def encode(x: torch.Tensor, dtype: str) -> torch.Tensor:
    """Round to nearest even. e2m1 halves the last dimension."""
    return _pack_e2m1(x) if dtype == "e2m1" else saturate(x, dtype).to(FORMATS[dtype].storage)


def decode(stored: torch.Tensor, dtype: str) -> torch.Tensor:
    return _unpack_e2m1(stored) if dtype == "e2m1" else stored.float()


def rounded(x: torch.Tensor, dtype: str) -> torch.Tensor:
    return decode(encode(x, dtype), dtype)


def step(x: torch.Tensor, dtype: str) -> torch.Tensor:
    """The distance between the format's two values on either side of each float64 `x`."""
    spec = FORMATS[dtype]
    size = x.abs().clamp(min=spec.smallest_normal)
    power_of_two = (size.view(torch.int64) & 0x7FF0_0000_0000_0000).view(torch.float64)
    return power_of_two * 2.0**-spec.mantissa_bits
