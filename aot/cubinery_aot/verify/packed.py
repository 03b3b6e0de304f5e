"""Random packed weights, and the numbers that they stand for, worked out apart from the packer."""

from __future__ import annotations

from typing import NamedTuple

import torch

from cubinery._spec.packing import PACKED
from cubinery._spec.variant import Variant
from cubinery.torch import PackedWeight
from cubinery_aot.verify import formats

#: Cases take these in turn, since one kernel serves them all: the group (0 for all of k), whether there are zero
#: points, and whether the scales have the activations' type.
INT4_FORMS = [(32, True, True), (128, False, False), (64, True, False), (0, True, True), (128, True, True)]
INT4_FORMS += [(32, False, False), (64, False, True), (0, False, False)]


class Quantized(NamedTuple):
    format: str
    group: int
    #: `(l, n, k)`, a byte each.
    codes: torch.Tensor
    #: `(l, n, groups)`, as they are stored.
    scales: torch.Tensor
    zeros: torch.Tensor | None = None
    #: `(l, 1, 1)`.
    factors: torch.Tensor | None = None

    def dense(self, dtype: str) -> torch.Tensor:
        """In fp32, as a kernel for activations of this type multiplies them."""
        k = self.codes.shape[2]

        def spread(values: torch.Tensor) -> torch.Tensor:
            return values.float().repeat_interleave(self.group or k, 2)[..., :k]

        if self.format == "int4":
            values = self.codes - (8.0 if self.zeros is None else spread(self.zeros))
        else:
            values = formats.decode(self.codes, "e2m1")[..., ::2]
        return formats.rounded(values * spread(self.scales), dtype) * (1 if self.factors is None else self.factors)

    def pack(self, rows: slice | torch.Tensor = slice(None), batched: bool = True) -> PackedWeight:
        """Unless `batched`, the weight is the first matrix."""
        # Torch cannot index its one-byte floats.
        bits = self.scales if self.format == "int4" else self.scales.view(torch.uint8)
        codes, scales, zeros = (
            it if it is None else it[:, rows][slice(None) if batched else 0] for it in (self.codes, bits, self.zeros)
        )
        assert codes is not None and scales is not None
        if self.format == "int4":
            return PackedWeight.from_codes(codes, scales, zeros, group_size=self.group or -1)
        pairs = codes[..., 0::2] + 16 * codes[..., 1::2]
        if self.factors is None:
            return PackedWeight.from_mxfp4(pairs, scales)
        return PackedWeight.from_nvfp4(pairs, scales, self.factors if batched else self.factors[0])


def draw(variant: Variant, form: int, l: int, n: int, k: int, size: float, generator: torch.Generator) -> Quantized:
    """The weights are of about this `size`. Scales differ by up to a factor of 4, so that a wrong one shows."""
    format, device = variant.b_dtype, generator.device
    group, has_zeros, own_type = INT4_FORMS[form % len(INT4_FORMS)]
    group = group if format == "int4" else PACKED[format].groups[0]

    def nibbles(*shape: int) -> torch.Tensor:
        return torch.randint(16, shape, dtype=torch.uint8, device=device, generator=generator)

    shape = (l, n, -(-k // group) if group else 1)
    spread = (2 * torch.rand(shape, device=device, generator=generator) - 1).exp2()
    if format == "int4":
        dtype = variant.dtype if own_type else {"bf16": "fp16", "fp16": "bf16"}[variant.dtype]
        # Scales of the other type are rounded to the activations', so these are exact in both.
        scales = formats.rounded(spread * (size / 6), variant.dtype if own_type else "bf16")
        return Quantized(
            format, group, nibbles(l, n, k), formats.encode(scales, dtype), nibbles(*shape) if has_zeros else None
        )
    if format == "mxfp4":
        exponents = ((spread * (size / 3)).log2().round() + 127).to(torch.uint8)
        return Quantized(format, group, nibbles(l, n, k), exponents.view(torch.float8_e8m0fnu))
    # The scales reach e4m3's subnormals or its largest exponent. Factors of two bits keep each weight exact in bf16.
    reach = torch.tensor([2.0 ** (7, -7, 0)[(form + it) % 3] for it in range(l)], device=device)[:, None, None]
    factors = 1.5 * (size / 4 / reach).log2().round().exp2()
    return Quantized(format, group, nibbles(l, n, k), formats.encode(spread * reach, "e4m3"), None, factors)
