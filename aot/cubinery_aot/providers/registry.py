"""The providers by name. Importing them does not import the DSL; only `source` does."""

from __future__ import annotations

from cubinery._spec.architectures import ARCHITECTURES, WITH_GEMMS
from cubinery._spec.variant import TAKES, Variant
from cubinery_aot.interface.base import Provider
from cubinery_aot.providers import cudnn, native, quack, user

PROVIDERS: dict[str, Provider] = {"native": native, "quack": quack, "cudnn": cudnn, "user": user}


def resolve(variant: Variant) -> list[Variant | str]:
    """Settle a variant's `auto` keys: each result is a variant to build, or the reason why one is dropped."""
    name, others = variant.provider, variant.architecture.providers
    if not others:
        return [f"{variant.arch} is only for your own kernels; GEMMs are built for {', '.join(WITH_GEMMS)}"]
    able = " or ".join(it for it in others if TAKES[it][variant.block_scaled])
    instead = f"; on {variant.arch}, use {able}" * bool(able)
    if not TAKES[name][variant.block_scaled]:
        return [f"the {name} provider has no {variant.op}{instead}"]
    if name not in others:
        archs = ", ".join(arch for arch, it in ARCHITECTURES.items() if name in it.providers)
        return [f"the {name} provider's kernels are for {archs}, not {variant.arch}{instead}"]
    return PROVIDERS[variant.provider].resolve(variant)
