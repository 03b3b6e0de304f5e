"""The providers by name. Importing them does not import the DSL; only `source` does."""

from __future__ import annotations

from cubinery._spec.variant import Variant
from cubinery_aot.providers import cudnn, native, quack, user
from cubinery_aot.providers.base import Provider

PROVIDERS: dict[str, Provider] = {"native": native, "quack": quack, "cudnn": cudnn, "user": user}


def resolve(variant: Variant) -> list[Variant | str]:
    """Settle a variant's `auto` keys: each result is a variant to build, or the reason why one is dropped."""
    return PROVIDERS[variant.provider].resolve(variant)
