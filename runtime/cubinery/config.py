"""A caller's say in which kernel runs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cubinery._spec.variant import CHOICES, TILING
from cubinery.errors import ArgumentError


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 < value < 2**31


@dataclass(frozen=True, kw_only=True)
class Config:
    """A call's `config=`. It narrows the choice to kernels with these values, and a field left as `None` is free.

    What `tile: auto` builds may change between releases, so list a tile in the manifest if you pin it here.

    Attributes:
        tile: The rows and columns of the output that a CTA computes, as `(128, 256)`, and optionally the depth in k.
        cluster: CTAs along the rows and along the columns, as `(2, 1)`.
        pingpong: Whether the warpgroups take turns, on a tile each.
        scheduler: "static", "dynamic", "grid" or "stream_k".
        swap_ab: Whether the weight is the MMA's A operand, which suits few tokens.
        split_k: How many CTAs share a tile's k.
        stages: The depth of the pipeline.
        max_swizzle_size: The most clusters across the bands in which tiles are visited, by default 8. It selects
            nothing. Where k is at most 128, tiles follow the result's lines instead.
        max_sms: A persistent kernel takes at most so many multiprocessors, or one cluster, and leaves the others free,
            as for communication. It selects nothing either.
    """

    tile: tuple[int, ...] | None = None
    cluster: tuple[int, int] | None = None
    pingpong: bool | None = None
    scheduler: str | None = None
    swap_ab: bool | None = None
    split_k: int | None = None
    stages: int | None = None
    max_swizzle_size: int = 8
    max_sms: int | None = None

    def __post_init__(self) -> None:
        for name in ("tile", "cluster"):
            if isinstance(getattr(self, name), list):
                object.__setattr__(self, name, tuple(getattr(self, name)))
        limit = {} if self.max_sms is None else {"max_sms": self.max_sms}
        for name, value in {**self.tiling(), "max_swizzle_size": self.max_swizzle_size, **limit}.items():
            if name in ("tile", "cluster"):
                lengths, wanted = ((2, 3), "such as (128, 256)") if name == "tile" else ((2,), "such as (2, 1)")
                valid = isinstance(value, tuple) and len(value) in lengths and all(map(_is_count, value))
                wanted = f"a tuple {wanted}"
            elif name in ("pingpong", "swap_ab"):
                valid, wanted = isinstance(value, bool), "True or False"
            elif name == "scheduler":
                valid, wanted = value in CHOICES[name], " or ".join(CHOICES[name])
            else:
                valid, wanted = _is_count(value), "a positive integer"
            if not valid:
                raise ArgumentError(f"Config's {name} is {value!r}; it must be {wanted}")

    def tiling(self) -> dict[str, Any]:
        """The variant keys that it pins."""
        return {key: value for key in TILING if (value := getattr(self, key)) is not None}
