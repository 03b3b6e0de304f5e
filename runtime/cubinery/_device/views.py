"""Callers' arrays, seen with the dimensions that kernels take. Nothing here copies."""

import math
from itertools import pairwise
from typing import NamedTuple

from cubinery._device.arrays import Array, item_bytes, row_major
from cubinery.errors import ArgumentError

#: Of a matrix's address and strides, in bytes.
ALIGNMENT = 16
#: Room is left for a kernel to round an extent up to whole tiles in 32 bits.
MAX_EXTENT = 2**31 - 2**12
#: The length of the window through which a kernel sees a group.
MAX_RAGGED_EXTENT = 2**30
#: TMA's limit, in bytes.
MAX_STRIDE = 2**40


class View(NamedTuple):
    """Memory at `offset` bytes from the start of the call's argument `source`."""

    source: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    offset: int = 0

    @property
    def empty(self) -> bool:
        return 0 in self.shape


def padded(extent: int, element_bytes: int) -> int:
    """The stride of lines of this many elements that keeps each one aligned. `extent` may be one of torch's symbols."""
    unit = ALIGNMENT // element_bytes
    return (extent + unit - 1) // unit * unit


def expect_shape(name: str, array: Array, *shapes: tuple[int, ...]) -> None:
    if array.shape not in shapes:
        wanted = " or ".join(dict.fromkeys(map(str, shapes)))
        raise ArgumentError(f"{name} has the shape {array.shape}; with these operands it must be {wanted}")


def expect_dtype(name: str, dtype: str, *dtypes: str) -> None:
    if dtype not in dtypes:
        raise ArgumentError(f"{name} is {dtype}; it must be {' or '.join(dtypes)}")


def packed(name: str, array: Array, *dtypes: str) -> View:
    """For an argument that a kernel takes as a bare pointer."""
    expect_dtype(name, array.dtype, *dtypes)
    strides = zip(array.shape, array.strides, row_major(array.shape), strict=True)
    if 0 not in array.shape and any(extent > 1 and stride != wanted for extent, stride, wanted in strides):
        raise ArgumentError(f"{name} has the strides {array.strides}; it must be contiguous")
    return View(name, array.shape, array.strides, array.dtype)


def broadcast(name: str, array: Array, shape: tuple[int, ...]) -> View:
    """Missing leading dimensions repeat the array, and so does a dimension of size 1 if it is stretched later."""
    strides = tuple(0 if extent == 1 else stride for extent, stride in zip(array.shape, array.strides, strict=True))
    return View(name, shape, (0,) * (len(shape) - len(strides)) + strides, array.dtype)


def fold(view: View, split: int, kept: int) -> View | None:
    """Merges the dimensions before `split` into one, and those up to the last `kept` into another, if strides allow."""
    end = len(view.shape) - kept
    shape, strides = [], []
    for part in (slice(0, split), slice(split, end)):
        dims = [
            (extent, stride) for extent, stride in zip(view.shape[part], view.strides[part], strict=True) if extent > 1
        ]
        steps = pairwise(dims)
        if not view.empty and any(outer != extent * inner for (_, outer), (extent, inner) in steps):
            return None
        shape.append(math.prod(view.shape[part]))
        strides.append(dims[-1][1] if dims else 0)
    return view._replace(shape=(*shape, *view.shape[end:]), strides=(*strides, *view.strides[end:]))


def transposed(name: str, array: Array) -> Array:
    """As a matrix whose columns are all its leading dimensions."""
    if not array.shape or not (folded := fold(View(name, array.shape, array.strides, array.dtype), 0, 1)):
        raise ArgumentError(f"the strides of {name} do not let its leading dimensions merge; make it contiguous")
    return array._replace(shape=folded.shape[:0:-1], strides=folded.strides[:0:-1])


def majors(view: View, array: Array, letters: str) -> str:
    """Which of a matrix's two dimensions, named by `letters`, can count as contiguous: both, if one has size 1."""
    if view.empty:
        return letters[::-1]
    size = item_bytes(view.dtype)
    real = {i: view.strides[i] for i in range(3) if view.shape[i] > 1}
    contiguous = [i for i in (2, 1) if real.get(i, 1) == 1]
    aligned = [i for i in contiguous if all(stride * size % ALIGNMENT == 0 for j, stride in real.items() if j != i)]
    described = f"{view.source} has the shape {array.shape} and the strides {array.strides}"
    if any(extent > MAX_EXTENT for extent in view.shape) or not all(
        0 <= stride * size < MAX_STRIDE for stride in real.values()
    ):
        raise ArgumentError(f"{described}; extents go up to {MAX_EXTENT}, and strides from 0 to 2**40 bytes")
    if not contiguous:
        raise ArgumentError(f"{described}; one of its last two dimensions must have stride 1. Make it contiguous.")
    if not aligned:
        raise ArgumentError(
            f"{described}; all strides but the 1 must be multiples of {ALIGNMENT} bytes "
            f"({ALIGNMENT // size} elements). Copy it into a slice of a padded tensor."
        )
    if view.offset % ALIGNMENT:
        raise ArgumentError(
            f"{described}, so its up half does not start at a multiple of {ALIGNMENT} bytes. "
            "Pass the pair (w_gate, w_up), each aligned."
        )
    if excess := array.address % ALIGNMENT:
        raise ArgumentError(
            f"{view.source} is misaligned: it starts {excess} bytes past a multiple of {ALIGNMENT}. "
            f"Slice it at a multiple of {ALIGNMENT // size} elements, or clone it."
        )
    return "".join(letters[i - 1] for i in aligned)


def expect_distinct_elements(view: View) -> None:
    """For a result."""
    reach = 1
    for stride, extent in sorted(zip(view.strides, view.shape, strict=True), key=lambda it: it[0]):
        if extent > 1 and stride < reach and not view.empty:
            raise ArgumentError(f"{view.source} is written, but its strides {view.strides} overlap its elements")
        reach += stride * (extent - 1) if extent > 1 else 0
