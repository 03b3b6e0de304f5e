"""The names under which kernels appear in a profile."""

from __future__ import annotations

from typing import Any

from cubinery._spec.variant import Variant


def named(kernel: Any, variant: Variant, helper: str = "") -> Any:
    """Names a `@cute.kernel` after its variant, or as that variant's `helper` launch. The DSL appends an ordinal."""
    assert variant.tile
    parts = ["cubinery", helper, variant.name.replace("-", "_"), f"k{variant.tile[2]}"]
    kernel.set_name_prefix("_".join(filter(None, parts)), remove_cutlass_symbol=True, keep_mangled_name=False)
    return kernel
