"""The provider of cuDNN's block-scaled kernel, for Blackwell."""

from __future__ import annotations

from functools import partial

from cubinery._spec.variant import Variant
from cubinery_aot.interface.base import KernelSource
from cubinery_aot.upstream import cudnn_tilings, packages

resolve = cudnn_tilings.resolve
files = partial(packages.files, "cudnn")


def source(variant: Variant) -> KernelSource:
    from cubinery_aot.upstream.cudnn_host import source

    return source(variant)
