"""A kernel package's name, version and licence. What passes here is safe in file names, metadata and source."""

from __future__ import annotations

import re
from importlib import metadata

from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from cubinery._store.artifact import ENTRY_POINT_GROUP

# Installing a wheel of one of these names would replace something that the kernels need.
_TAKEN = ("cubinery", "click", "cuda-bindings", "cuda-pathfinder")
_LONGEST = 100
NAME = r"[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?"


def parse_name(text: str) -> str:
    """The name as pip normalises it. Raises `ValueError`."""
    if not re.fullmatch(NAME, text) or len(text) > _LONGEST:
        raise ValueError(
            f"{text!r} is not a package name. Use up to {_LONGEST} letters, digits and hyphens, as in acme-kernels."
        )
    name = canonicalize_name(text)
    if name in _TAKEN:
        raise ValueError(f"the name {name} belongs to the runtime or to a package that it needs. Try {name}-kernels.")
    return name


def clash(name: str) -> str | None:
    """A warning, if a wheel of this name would replace an installed distribution that holds no kernels."""
    for installed in metadata.distributions(name=name):
        if not installed.entry_points.select(group=ENTRY_POINT_GROUP):
            return (
                f"{name} {installed.version} is installed here and is not a kernel package, so a wheel of that name "
                f"would replace it. Try {name}-kernels."
            )
    return None


def parse_version(text: str) -> str:
    """The version as pip normalises it. Raises `ValueError`."""
    try:
        return str(Version(text))
    except InvalidVersion:
        raise ValueError(f"{text!r} is not a version that pip accepts. Write one such as 1.2.0 or 1.2.0rc1.") from None


def parse_license(text: str) -> str:
    """The SPDX expression as a wheel's metadata must spell it. Raises `ValueError`."""
    try:
        return canonicalize_license_expression(text)
    except InvalidLicenseExpression:
        raise ValueError(
            f"{text!r:.80} is not an SPDX licence expression. Write one such as Apache-2.0, MIT AND BSD-3-Clause or "
            "LicenseRef-Proprietary. A file with a licence's text goes under license_files."
        ) from None
