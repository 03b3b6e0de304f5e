"""How an operand's numbers are stored: an element type and, if it is block-scaled, its scales."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cubinery._spec.packing import PACKED

BITS = {"fp32": 32, "bf16": 16, "fp16": 16, "e4m3": 8, "e5m2": 8, "e2m1": 4, **dict.fromkeys(PACKED, 4)}
HALF = ("bf16", "fp16")
FP8 = ("e4m3", "e5m2")
WIDE = (*HALF, "fp32")


class ScaleLayout(NamedTuple):
    #: The arguments that hold A's scales and B's.
    arguments: tuple[str, str]
    #: The scales' shape, from the numbers of batches, and of blocks along the rows and along k.
    shape: Callable[[Any, Any, Any], tuple]


SCALE_LAYOUTS = {
    # Blackwell's: tiles of 128 rows by 4 blocks, each 512 contiguous bytes.
    "swizzled": ScaleLayout(("sfa", "sfb"), lambda l, rows, blocks: (l, -(-rows // 128), -(-blocks // 4), 32, 4, 4)),
}


class Format(NamedTuple):
    dtype: str
    scale_dtype: str | None = None
    #: The rows and the extent along k that share a scale.
    scale_block: tuple[int, int] | None = None
    scale_layout: str | None = None

    def scale_shape(self, l: Any, rows: Any, k: Any) -> tuple:
        assert self.scale_block and self.scale_layout
        block_rows, block_k = self.scale_block
        return SCALE_LAYOUTS[self.scale_layout].shape(l, -(-rows // block_rows), -(-k // block_k))

    @property
    def scales(self) -> str:
        """In a manifest's words."""
        return f"{self.scale_dtype} scales with sf_vec_size {self.scale_block[1]}" if self.scale_block else "no scales"


#: Every format that A or B can have. The first with a type of scale gives that type's default block.
FORMATS = (
    *(Format(dtype) for dtype in (*HALF, *FP8)),
    *(Format(dtype, "e8m0", (1, 32), "swizzled") for dtype in (*FP8, "e2m1")),
    Format("e2m1", "e8m0", (1, 16), "swizzled"),
    Format("e2m1", "e4m3", (1, 16), "swizzled"),
)


def format_of(dtype: str, scale_dtype: str | None = None, block_k: int | None = None) -> Format:
    """What the keys of a variant name. It need not be among `FORMATS`."""
    usual = next(it for it in FORMATS if it.scale_dtype == scale_dtype)
    block = usual.scale_block and (usual.scale_block[0], block_k or usual.scale_block[1])
    return usual._replace(dtype=dtype, scale_block=block)


def per_unit(dtype: str) -> int:
    """How many values one element of an array holds: two of e2m1. A packed weight's shape counts its values."""
    return 1 if dtype in PACKED else max(1, 8 // BITS[dtype])
