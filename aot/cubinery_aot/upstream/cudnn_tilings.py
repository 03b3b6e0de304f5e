"""Which variants cuDNN's block-scaled kernel can serve, and the tilings that `auto` stands for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from cubinery._spec.formats import WIDE
from cubinery._spec.variant import Variant, spell
from cubinery_aot.interface.base import Tiling, settle_auto


def resolve(variant: Variant) -> list[Variant | str]:
    if variant.dtype != variant.b_dtype:
        return [f"cuDNN's kernel does not mix {variant.dtype} with {variant.b_dtype}"]
    if variant.pingpong or variant.swap_ab or variant.stages or (variant.split_k or 1) > 1:
        return ["cuDNN's kernel has no pingpong, swap_ab or split_k, and chooses its own number of stages"]
    if variant.scheduler not in (None, "static"):
        return ["cuDNN's kernel has only the static scheduler"]
    return settle_auto(variant, [Tiling((128, 256), (2, 1)), Tiling((128, 128))], _settle)


def _settle(v: Variant) -> Variant | str:
    assert v.tile
    depth = 256 if v.dtype == "e2m1" else 128
    tile, cluster = (*v.tile, depth)[:3], v.cluster or (1, 1)
    v = replace(v, tile=tile, cluster=cluster, pingpong=False, swap_ab=False, split_k=1, scheduler="static")
    reason = next(_faults(v, depth), None)
    return f"tile {spell('tile', tile[:2])}: {reason}" if reason else v


def _faults(v: Variant, depth: int) -> Iterator[str]:
    """What cuDNN's own interface refuses."""
    assert v.tile and v.cluster
    if v.tile not in ((128, 128, depth), (128, 256, depth)):
        yield f"cuDNN's kernel has the tiles 128x128 and 128x256, {depth} deep"
    if v.tile[1] == 256 and v.sf_vec_size == 16 and v.out_dtype in WIDE:
        yield "with sf_vec_size 16, cuDNN's kernel launches that tile only for outputs of 8 bits or fewer"
    if not set(v.cluster) <= {1, 2, 4}:
        yield "the sides of cuDNN's clusters are 1, 2 or 4"
