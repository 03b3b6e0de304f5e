"""Option values that are more than a number."""

from __future__ import annotations

import re
from fractions import Fraction

import click

_BYTES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def size(ctx: click.Context, option: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{1,18})?) *([kmg]i?|)b?", text.strip().lower())
    if not match:
        raise click.BadParameter(f"{text!r} is not a size. Write one such as 100MB, 1.5GiB, or a number of bytes.")
    return int(Fraction(match[1]) * _BYTES[match[2]])


def shard(ctx: click.Context, option: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,9}) */ *([0-9]{1,9})", text.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter(f"{text!r} is not a shard. Write I/N with I from 1 to N, such as 1/4.")
    return int(match[1]), int(match[2])
