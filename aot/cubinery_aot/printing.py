"""How the commands print."""

from __future__ import annotations

import json
from collections.abc import Sequence

import click

from cubinery._spec.user_variant import AnyVariant

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def echo_json(data: object) -> None:
    click.echo(json.dumps(data, indent=2))


def echo_table(rows: Sequence[Sequence[object]], indent: str = "") -> None:
    """Columns that hold numbers are aligned to the right."""
    columns = list(zip(*rows, strict=True))
    aligns = [">" if any(isinstance(cell, int) for cell in column) else "<" for column in columns]
    widths = [max(len(str(cell)) for cell in column) for column in columns]
    for row in rows:
        cells = (f"{cell!s:{align}{width}}" for cell, align, width in zip(row, aligns, widths, strict=True))
        click.echo(indent + "  ".join(cells).rstrip())


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def as_entry(variant: AnyVariant) -> str:
    """The manifest entry that builds exactly this variant."""
    return "{" + ", ".join(f"{key}: {value}" for key, value in variant.entry().items()) + "}"
