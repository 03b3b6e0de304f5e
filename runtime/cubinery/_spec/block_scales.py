"""FP8 with fp32 scales, as DeepSeek-V3 has it: `a_scale`, `b_scale`, `out_scale` and `quantize_fp8`."""

from typing import Any

#: So many values along a row share a scale.
SCALE_BLOCK = 128
#: The values of the variant's key `b_scale`: the rows of B, and the values along k, that share a scale.
B_SCALES = ("128x128", "1x128")


def blocks(extent: Any) -> Any:
    """`extent` may be a symbol."""
    return (extent + SCALE_BLOCK - 1) // SCALE_BLOCK
