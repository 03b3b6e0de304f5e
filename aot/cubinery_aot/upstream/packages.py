"""The upstream packages. The adapters extend their kernel classes, so they hold for these releases only."""

from __future__ import annotations

from importlib import metadata
from pathlib import Path

from cubinery_aot import hopper
from cubinery_aot.errors import BuildError
from cubinery_aot.interface.base import GEMM_FILES

#: Each provider's distribution and release, as the `upstream` extra pins them.
PINS = {"quack": ("quack-kernels", "0.6.5"), "cudnn": ("nvidia-cudnn-frontend", "1.35.1")}
#: The parts of our own kernels that the adapters use.
_BORROWED = ("arithmetic", "control", "formats", "partials", "ptx", "reducers", "symbols")


def require(provider: str) -> dict[str, str]:
    """The provider's distribution and its release, for an artifact's record; nothing, if it has none."""
    if provider not in PINS:
        return {}
    name, pinned = PINS[provider]
    try:
        installed = metadata.version(name)
    except metadata.PackageNotFoundError:
        installed = None
    if installed != pinned:
        raise BuildError(
            f"the {provider} provider needs {name} {pinned}, and {installed or 'none'} is installed. "
            "Install it, in an environment of its own, with: pip install 'cubinery[upstream]'"
        )
    return {name: pinned}


def files(provider: str) -> list[Path]:
    """What decides the provider's kernels. This file stands for the upstream release."""
    require(provider)
    here = Path(__file__)
    adapter = [path for path in here.parent.glob(f"{provider}_*.py") if not path.stem.endswith("tilings")]
    borrowed = [Path(hopper.__file__).with_name(f"{name}.py") for name in _BORROWED]
    return sorted([here, *adapter, *borrowed, *GEMM_FILES])
