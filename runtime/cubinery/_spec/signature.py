"""A kernel's named arguments: the contract between a provider, a launch plan and the runtime."""

from __future__ import annotations

from typing import Literal

from cubinery._spec.record import Record

Kind = Literal["tensor", "pointer", "scalar", "scratch", "stream", "resident_clusters", "constant"]
#: Our names for the DSL's types. Any other has the DSL's name, in lower case.
_DSL_DTYPES = {
    "BFloat16": "bf16",
    "Float16": "fp16",
    "Float32": "fp32",
    "Float64": "fp64",
    "Float8E4M3FN": "e4m3",
    "Float8E5M2": "e5m2",
    "Float4E2M1FN": "e2m1",
    "Float8E8M0FNU": "e8m0",
    "Boolean": "bool",
}


def dsl_dtype_name(numeric: type) -> str:
    return _DSL_DTYPES.get(numeric.__name__, numeric.__name__.lower())


class Argument(Record):
    """One argument of a kernel's host function.

    A tensor gives the plan the inputs `NAME.ptr`, `NAME.shape.I` and `NAME.stride.I` (in elements), the last two only
    where they are symbols. A `constant` gives none, and every other kind gives one, `NAME`. The runtime itself supplies
    the kinds `scratch`, `stream` and `resident_clusters`.
    """

    name: str
    kind: Kind
    dtype: str | None = None
    #: A number is fixed. A symbol is free, but equal wherever it stands in the signature.
    shape: tuple[int | str, ...] = ()
    stride: tuple[int | str, ...] = ()
    #: Of the address, in bytes.
    align: int = 1
    #: An absent tensor is passed as a null address with strides of 0. Its extents follow the other arguments'.
    nullable: bool = False
    #: Scratch, or the one element behind a pointer, must be zero when the first launch starts.
    zeroed: bool = False
    #: Scratch holds `unit` bytes times the product of `ceil(symbol / divisor)` over `factors`.
    unit: int = 0
    factors: tuple[tuple[str, int], ...] = ()
    #: A scalar's default, if it has one. For a constant, what was compiled in; `None` marks an absent argument.
    value: int | float | None = None
    #: Of an integer scalar.
    divisibility: int = 1


class Symbol(Record):
    """A run-time extent or stride: a signed integer of `bits` bits that is a multiple of `divisibility`."""

    name: str
    bits: int
    divisibility: int = 1


class Signature(Record):
    arguments: tuple[Argument, ...]
    symbols: tuple[Symbol, ...]
