"""Compiles a kernel into a cubin, a signature and a launch plan. Importing this imports the DSL."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from cutlass.cutlass_dsl import CuTeDSL

from cubinery._spec.user_variant import AnyVariant, CapturedVariant
from cubinery._store.artifact import Artifact, sha256
from cubinery_aot.compiler.lowering import compile_source
from cubinery_aot.providers.registry import PROVIDERS
from cubinery_aot.toolchain import toolchain
from cubinery_aot.upstream import packages

_ARCH_SWITCH = "CUTE_DSL_ARCH"


def compile_kernel(variant: AnyVariant, trials: int = 0) -> tuple[Artifact, bytes]:
    """Compile a resolved variant. Symbol names depend on what the process compiled before, so use a fresh one.

    With `trials`, the plan must also agree with the compiler's own host code on that many argument sets.
    """
    with _targeting(variant.arch):
        if isinstance(variant, CapturedVariant):
            from cubinery_aot.capture import workload

            compiled = workload.compiled(variant, partial(compile_source, arch=variant.arch))
        else:
            compiled = compile_source(PROVIDERS[variant.provider].source(variant), variant.arch)
    if trials:
        from cubinery_aot.compiler.oracle import require_agreement

        require_agreement(compiled, trials)
    artifact = Artifact(
        variant=variant,
        signature=compiled.signature,
        plan=compiled.plan,
        resources=compiled.resources,
        cubin_sha256=sha256(compiled.cubin.data),
        toolchain={**toolchain(), "cuda": compiled.cubin.cuda, **packages.require(variant.provider)},
    )
    return artifact, compiled.cubin.data


def captured_kernels(variant: CapturedVariant) -> list[CapturedVariant]:
    """Those that a workload compiles. This too needs a fresh process."""
    from cubinery_aot.capture import workload

    with _targeting(variant.arch):
        return workload.kernels(variant)


@contextmanager
def _targeting(arch: str) -> Iterator[None]:
    """Kernels ask for the architecture while they are set up, and the DSL would answer with this machine's GPU."""
    settings = CuTeDSL._get_dsl().envar
    before = os.environ.get(_ARCH_SWITCH)
    os.environ[_ARCH_SWITCH] = settings.arch = arch
    try:
        yield
    finally:
        del os.environ[_ARCH_SWITCH]
        if before is not None:
            os.environ[_ARCH_SWITCH] = before
        # Deleting it has the DSL read the switch again.
        del settings.arch
