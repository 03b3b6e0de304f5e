"""Runs the DSL on a host function, and reads the cubin, signature and plan from what it gives."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, replace
from typing import Any

from cutlass import cute
from cutlass.compiler import ArtifactType

from cubinery._plan.plan import Plan
from cubinery._spec.signature import Signature
from cubinery._store.artifact import Resources
from cubinery_aot.compiler.arguments import Input, describe
from cubinery_aot.compiler.elf import Cubin, read_fatbin
from cubinery_aot.compiler.fakes import faked
from cubinery_aot.compiler.lift import lift
from cubinery_aot.compiler.mlir import read_module
from cubinery_aot.errors import BuildError
from cubinery_aot.interface.base import KernelSource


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


def compile_source(source: KernelSource, arch: str) -> Compiled:
    """Raises `BuildError` for a kernel that compiles but cannot be launched from a plan."""
    # Of two flags with one name, the later counts.
    options = f"--gpu-arch {arch} --divmod-semantics=legacy {source.options}".rstrip()
    source = replace(source, arguments={name: faked(value) for name, value in source.arguments.items()})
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
