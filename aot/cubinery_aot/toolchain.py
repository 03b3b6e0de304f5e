"""Which compiler is installed. A build with nothing to do asks too, so this avoids importing it."""

from __future__ import annotations

from functools import cache
from importlib import metadata

from cubinery_aot.errors import BuildError

#: The CUDA version inside the CUDA 12 flavour of each DSL release.
_CUDA_12 = {"4.9.0": "12.9"}


def toolchain() -> dict[str, str]:
    """The versions of the DSL and of the CUDA compiler inside it, such as `{"dsl": "4.9.0", "cuda": "12.9"}`."""
    dsl = _version("nvidia-cutlass-dsl")
    if dsl is None:
        raise BuildError("the CuTe DSL is not installed. Install it with: pip install 'cubinery[build]'")
    if dsl in _CUDA_12 and _version("nvidia-cutlass-dsl-libs-cu13") is None:
        return {"dsl": dsl, "cuda": _CUDA_12[dsl]}
    # With both flavours installed, the DSL's choice depends on the driver, so only it can tell.
    from cutlass import CUDA_VERSION

    return {"dsl": dsl, "cuda": f"{CUDA_VERSION.major}.{CUDA_VERSION.minor}"}


@cache
def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
