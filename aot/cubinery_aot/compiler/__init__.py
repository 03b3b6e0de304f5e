"""Compiles a kernel into a cubin, a signature and a launch plan. Importing this imports the DSL."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from cutlass import cute
from cutlass.compiler import ArtifactType
from cutlass.cutlass_dsl import CuTeDSL

from cubinery.artifact import Artifact, Resources, sha256
from cubinery.plan import Plan
from cubinery.signature import Signature
from cubinery.user_variant import AnyVariant
from cubinery_aot.compiler.arguments import Input, describe
from cubinery_aot.compiler.elf import Cubin, read_fatbin
from cubinery_aot.compiler.lift import lift
from cubinery_aot.compiler.mlir import read_module
from cubinery_aot.errors import BuildError
from cubinery_aot.providers.base import KernelSource
from cubinery_aot.providers.registry import PROVIDERS
from cubinery_aot.toolchain import toolchain
from cubinery_aot.upstream import packages

_ARCH_SWITCH = "CUTE_DSL_ARCH"


@dataclass(frozen=True)
class Compiled:
    signature: Signature
    plan: Plan
    cubin: Cubin
    #: The host function's scalars, in the order of its native call.
    inputs: tuple[Input, ...]
    #: The DSL's lowered module, from which the oracle makes native host code.
    lowered: Any

    @property
    def resources(self) -> Resources:
        used = [(self.cubin.kernels[launch.kernel], launch.shared_bytes or 0) for launch in self.plan.launches]
        return Resources(
            registers=max(kernel.registers for kernel, _ in used),
            spill_bytes=max(kernel.stack_bytes for kernel, _ in used),
            shared_bytes=max(kernel.shared_bytes + dynamic for kernel, dynamic in used),
        )


def compile_kernel(variant: AnyVariant, trials: int = 0) -> tuple[Artifact, bytes]:
    """Compile a resolved variant. Symbol names depend on what the process compiled before, so use a fresh one.

    With `trials`, the plan must also agree with the compiler's own host code on that many argument sets.
    """
    with _targeting(variant.arch):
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


def compile_source(source: KernelSource, arch: str) -> Compiled:
    """Raises `BuildError` for a kernel that compiles but cannot be launched from a plan."""
    options = f"--gpu-arch {arch} --divmod-semantics=legacy"
    bound = inspect.signature(source.function).bind_partial()
    if unknown := source.arguments.keys() - bound.signature.parameters.keys():
        raise BuildError(f"there are fake arguments {sorted(unknown)}, but the host function takes {bound.signature}")
    bound.arguments.update(source.arguments)
    lowered = cute.compile_to(ArtifactType.CompiledMlir, source.function, *bound.args, **bound.kwargs, options=options)
    metadata = lowered.metadata[0]
    signature, inputs = describe(metadata, source)
    module = read_module(lowered.get_bitcode(), metadata.symbol_name)
    cubin = read_fatbin(module.strings.values())
    # The ELF file of a family target, such as sm_100f, states only the number.
    if cubin.arch != arch.removesuffix("f"):
        raise BuildError(
            f"asked for {arch}, CUDA {cubin.cuda} made a cubin for {cubin.arch}. "
            "Build this architecture with the DSL's CUDA 13 flavour: pip install 'nvidia-cutlass-dsl[cu13]'"
        )
    stream = next(argument.name for argument in signature.arguments if argument.kind == "stream")
    return Compiled(signature, lift(module, inputs, stream, cubin.kernels), cubin, inputs, lowered)
