"""The provider of our own Hopper kernels."""

from __future__ import annotations

from pathlib import Path

from cubinery._spec.variant import Variant
from cubinery_aot import hopper
from cubinery_aot.hopper import tilings
from cubinery_aot.interface.base import GEMM_FILES, KernelSource

resolve = tilings.resolve


def source(variant: Variant) -> KernelSource:
    from cubinery_aot.hopper.host import source

    return source(variant)


def files() -> list[Path]:
    # The choice of tiles is already in the variant, so editing it alone recompiles nothing.
    kernels = [path for path in Path(hopper.__file__).parent.glob("*.py") if path != Path(tilings.__file__)]
    return sorted([*kernels, *GEMM_FILES])
