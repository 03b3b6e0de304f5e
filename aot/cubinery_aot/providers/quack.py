"""The provider of quack's kernels, for Hopper and Blackwell."""

from __future__ import annotations

import os
from functools import partial

from cubinery._spec.variant import Variant
from cubinery_aot.interface.base import KernelSource
from cubinery_aot.upstream import packages, quack_tilings

resolve = quack_tilings.resolve
files = partial(packages.files, "quack")


def source(variant: Variant) -> KernelSource:
    # Without this, quack asks the GPU which kernels it may use.
    os.environ["QUACK_ARCH"] = variant.arch[3:-1]
    from cubinery_aot.upstream.quack_host import source

    return source(variant)
