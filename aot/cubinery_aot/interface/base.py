"""What a provider offers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from cubinery._spec import architectures, block_scales, formats, functions, limits, operations, packing, variant
from cubinery._spec.variant import Variant

#: The sources on which every GEMM provider's kernels depend.
GEMM_FILES = (
    Path(__file__).with_name("arguments.py"),
    *(
        Path(str(module.__file__))
        for module in (architectures, block_scales, formats, functions, limits, operations, packing, variant)
    ),
    *(Path(__file__).parents[1] / f"epilogue/{name}.py" for name in ("builtin", "math", "program", "values")),
)


@dataclass(frozen=True)
class KernelSource:
    """A `@cute.jit` function, ready to compile."""

    function: Callable[..., None]
    #: Fake arguments by parameter name. `None` marks a parameter that this variant does not have.
    arguments: Mapping[str, Any]
    #: Fields of `cubinery._spec.signature.Argument` that the compiler cannot know, by argument name.
    notes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    #: The parameters that a caller passes itself. Where one is or holds `None` or a constant, the signature says so.
    passed: Collection[str] = ()
    #: What a scalar is when a call leaves it out.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    #: As `cute.compile` takes them.
    options: str = ""


class Tiling(NamedTuple):
    """One of the tilings that `tile: auto` stands for."""

    tile: tuple[int, ...]
    cluster: tuple[int, int] = (1, 1)
    pingpong: bool = False
    swap_ab: bool = False
    split_k: int = 1
    scheduler: str = "static"


def settle_auto(
    variant: Variant, auto: Sequence[Tiling], settle: Callable[[Variant], Variant | str]
) -> list[Variant | str]:
    """`settle` gives the keys beside a tile their values, or the reason why it cannot. Keys that are listed stay."""
    if variant.tile:
        return [settle(variant)]
    listed = variant.keys()
    results = [settle(Variant(**{**tiling._asdict(), **listed})) for tiling in auto]
    # The user did not ask for any one of these, so it is news only if none can run.
    return list(dict.fromkeys(result for result in results if isinstance(result, Variant))) or results[:1]


class Provider(Protocol):
    """Its variants are `Variant`s, or for users' kernels `UserVariant`s."""

    def resolve(self, variant: Any) -> list[Any]:
        """Settle the `auto` keys of a variant that the rules accept, or say why the hardware cannot run it."""

    def source(self, variant: Any) -> KernelSource:
        """The kernel of a resolved variant. Imports the DSL."""

    def files(self) -> list[Path]:
        """The source files that decide what `source` returns; the build cache is keyed on their contents."""
