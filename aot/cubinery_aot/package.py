"""The name and version of a kernel package. What passes here is safe in file names, metadata and Python source."""

from __future__ import annotations

import re

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

# Installing a wheel of one of these names would replace something that the kernels need.
_TAKEN = ("cubinery", "click", "cuda-bindings", "cuda-pathfinder")
_LONGEST = 100


def parse_name(text: str) -> str:
    """The name as pip normalises it. Raises `ValueError`."""
    if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?", text) or len(text) > _LONGEST:
        raise ValueError(
            f"{text!r} is not a package name. Use up to {_LONGEST} letters, digits and hyphens, as in acme-kernels."
        )
    name = canonicalize_name(text)
    if name in _TAKEN:
        raise ValueError(f"the name {name} belongs to the runtime or to a package that it needs. Try {name}-kernels.")
    return name


def parse_version(text: str) -> str:
    """The version as pip normalises it. Raises `ValueError`."""
    try:
        return str(Version(text))
    except InvalidVersion:
        raise ValueError(f"{text!r} is not a version that pip accepts. Write one such as 1.2.0 or 1.2.0rc1.") from None
