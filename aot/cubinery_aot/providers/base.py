"""What a provider offers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol



@dataclass(frozen=True)
class KernelSource:
    """A `@cute.jit` function, ready to compile."""

    function: Callable[..., None]
    #: Fake arguments by parameter name. `None` marks a parameter that this variant does not have.
    arguments: Mapping[str, Any]
    #: Fields of `cubinery.signature.Argument` that the compiler cannot know, by argument name.
    notes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    #: The parameters that a caller passes itself. Where one is or holds `None` or a constant, the signature says so.
    passed: Collection[str] = ()
    #: What a scalar is when a call leaves it out.
    defaults: Mapping[str, Any] = field(default_factory=dict)


class Provider(Protocol):
    """Its variants are `Variant`s, or for users' kernels `UserVariant`s."""

    def resolve(self, variant: Any) -> list[Any]:
        """Settle the `auto` keys of a variant that `cubinery.rules` accepts, or say why the hardware cannot run it."""

    def source(self, variant: Any) -> KernelSource:
        """The kernel of a resolved variant. Imports the DSL."""

    def files(self) -> list[Path]:
        """The source files that decide what `source` returns; the build cache is keyed on their contents."""
