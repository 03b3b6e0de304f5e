"""A run of `bench` as one SVG picture: a dot for each row, and a bar for each geometric mean."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from html import escape
from typing import Any

_WIDTH, _LEFT, _RIGHT, _TOP, _LINE = 760, 280, 60, 64, 22
#: The axis is logarithmic. A ratio beyond it is drawn at its end.
_TICKS = (0.7, 0.85, 1, 1.25, 1.5, 2, 3, 5)
_COLOURS = {"ratio": "#1f6feb", "quack_ratio": "#bf6a02"}

Row = dict[str, Any]


def draw(gpu: str, rows: Sequence[Row]) -> str:
    lines: dict[tuple[str, str], list[float]] = {}
    for row in rows:
        for key in _COLOURS:
            if key in row:
                name = f"{row['suite']}, {row['part']}" if row["part"] else row["suite"]
                lines.setdefault((f"{name} ÷ {row['peer'] if key == 'ratio' else 'quack'}", key), []).append(row[key])
    bottom = _TOP + _LINE * len(lines)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{bottom + 30}" font-family="sans-serif" '
        'font-size="12" fill="#24292f">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="12" y="22" font-size="14" font-weight="bold">Speed over the peer\'s, on an {escape(gpu)}</text>',
        '<text x="12" y="40">Right of 1 is faster. A dot is a shape, and a bar the geometric mean.</text>',
    ]
    for tick in _TICKS:
        colour = "#57606a" if tick == 1 else "#e1e4e8"
        parts.append(f'<path d="M{_x(tick)} {_TOP - 10}V{bottom}" stroke="{colour}"/>')
        parts.append(f'<text x="{_x(tick)}" y="{bottom + 16}" text-anchor="middle">{tick:g}×</text>')
    for number, ((name, key), ratios) in enumerate(lines.items()):
        y, mean = _TOP + _LINE * number + 6, statistics.geometric_mean(ratios)
        parts.append(f'<text x="{_LEFT - 14}" y="{y + 4}" text-anchor="end">{escape(name)}</text>')
        parts += [f'<circle cx="{_x(it)}" cy="{y}" r="3.5" fill="{_COLOURS[key]}" opacity=".5"/>' for it in ratios]
        parts.append(f'<path d="M{_x(mean)} {y - 8}v16" stroke="#24292f" stroke-width="2"/>')
        parts.append(f'<text x="{_WIDTH - 12}" y="{y + 4}" text-anchor="end">{mean:.2f}</text>')
    return "\n".join([*parts, "</svg>\n"])


def _x(ratio: float) -> str:
    share = math.log(ratio / _TICKS[0]) / math.log(_TICKS[-1] / _TICKS[0])
    return f"{_LEFT + min(max(share, 0), 1) * (_WIDTH - _LEFT - _RIGHT):.1f}"
