"""The templates of the commands that write text: wheels, C and the report."""

from __future__ import annotations

import jinja2


def templates_in(folder: str, *, autoescape: bool = False) -> jinja2.Environment:
    """A value that a template names and does not get is an error."""
    return jinja2.Environment(
        loader=jinja2.PackageLoader("cubinery_aot", f"templates/{folder}"),
        undefined=jinja2.StrictUndefined,
        autoescape=autoescape,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
