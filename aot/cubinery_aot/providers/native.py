"""The provider of our own Hopper kernels."""

from __future__ import annotations

from pathlib import Path

from cubinery._spec import variant as variant_module
from cubinery._spec.variant import Variant
from cubinery_aot import hopper
from cubinery_aot.hopper import tilings
from cubinery_aot.providers.base import KernelSource

resolve = tilings.resolve


def source(variant: Variant) -> KernelSource:
    from cubinery_aot.hopper.host import source

    return source(variant)


def files() -> list[Path]:
    # The choice of tiles is already in the variant, so editing it alone recompiles nothing.
    kernels = [path for path in Path(hopper.__file__).parent.glob("*.py") if path != Path(tilings.__file__)]
    return sorted([*kernels, Path(__file__).with_name("arguments.py"), Path(variant_module.__file__)])
