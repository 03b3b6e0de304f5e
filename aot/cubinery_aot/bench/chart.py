"""A run of `bench` as one SVG picture: for each kind of work, a dot for each shape and a bar at the geometric mean."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from html import escape
from typing import Any

_WIDTH, _LEFT, _RIGHT, _TOP, _LINE = 760, 270, 70, 64, 40
_MOST_LINES = 8
_TICKS = (0.25, 0.33, 0.5, 0.67, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 2, 3, 4, 6, 8)
#: Labels of the axis keep this many pixels apart.
_TICK_ROOM = 34
#: What each suite's work is to a user. When more was measured than the chart has lines for, the first are drawn.
_WORK = {
    "models": "Linear layers",
    "moe": "Mixture of experts",
    "fused": "Fused activation or norm",
    "fp8": "FP8",
    "block_fp8": "Block-scaled FP8",
    "four_bit": "4-bit weights",
    "large": "Large products",
    "medium": "Llama-3-8B, short prompts",
    "decode": "Llama-3-8B, decode",
    "backward": "Llama-3-8B, gradients",
    "amax": "MXFP8 and NVFP4",
    "fitted": "Layers that selection was fitted on",
    "random": "Assorted layers",
    "host": "Host time of a call",
}
_PARTS = {"gradients": "Gradients of linear layers", "batched": "Batched products"}
_PEERS = {"compile": "torch.compile", "_grouped_mm": "torch._grouped_mm", "_scaled_mm": "torch._scaled_mm"}

Row = dict[str, Any]


def draw(gpu: str, rows: Sequence[Row]) -> str:
    lines = _lines(rows)
    # The axis is logarithmic, so that a gain and the loss that undoes it are equally long. It holds every dot.
    ratios = [0.9, 1.1, *(row["ratio"] for members in lines.values() for row in members)]
    low, high = min(ratios) / 1.02, max(ratios) * 1.02

    def x(ratio: float) -> float:
        return round(_LEFT + math.log(ratio / low) / math.log(high / low) * (_WIDTH - _LEFT - _RIGHT), 1)

    bottom = _TOP + _LINE * len(lines)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{bottom + 30}" font-family="sans-serif" '
        'font-size="12" fill="#24292f">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="12" y="22" font-size="14" font-weight="bold">Speed against PyTorch, on an {escape(gpu)}</text>',
        '<text x="12" y="40">Right of 1× is faster. A dot is a shape, and the bar is the geometric mean.</text>',
    ]
    ticks: list[float] = []
    for tick in sorted(_TICKS, key=lambda it: abs(math.log(it))):
        if low <= tick <= high and all(abs(x(tick) - x(other)) >= _TICK_ROOM for other in ticks):
            ticks.append(tick)
            parts.append(f'<path d="M{x(tick)} {_TOP - 6}V{bottom}" stroke="{"#57606a" if tick == 1 else "#e1e4e8"}"/>')
            parts.append(f'<text x="{x(tick)}" y="{bottom + 16}" text-anchor="middle">{tick:g}×</text>')
    for number, (work, members) in enumerate(lines.items()):
        y, mean = _TOP + _LINE * number + 16, statistics.geometric_mean(row["ratio"] for row in members)
        peers = ", ".join(dict.fromkeys(_PEERS.get(row["peer"]) or row["peer"] for row in members))
        parts.append(f'<text x="12" y="{y - 2}" font-size="13">{escape(work)}</text>')
        parts.append(f'<text x="12" y="{y + 12}" font-size="11" fill="#57606a">against {escape(peers)}</text>')
        for at, row in enumerate(members):
            # Spread in height, so that dots with the same ratio can be told apart.
            parts.append(f'<circle cx="{x(row["ratio"])}" cy="{y + (at * 7 + 8) % 17 - 8}" r="2.5" fill="#1f6feb80"/>')
        parts.append(f'<path d="M{x(mean)} {y - 14}v28" stroke="#24292f" stroke-width="2"/>')
        parts.append(f'<text x="{_WIDTH - 12}" y="{y + 4}" font-weight="bold" text-anchor="end">{mean:.2f}×</text>')
    return "\n".join([*parts, "</svg>\n"])


def _lines(rows: Sequence[Row]) -> dict[str, list[Row]]:
    lines: dict[str, list[Row]] = {}
    for row in sorted((row for row in rows if "ratio" in row), key=lambda row: list(_WORK).index(row["suite"])):
        work = _WORK[row["suite"]]
        if row["suite"] == "models":
            first = int(row["band"].partition(" ")[0] or 0)
            tokens = "up to 64" if first <= 64 else "65 to 1,200" if first <= 1200 else "over 1,200"
            work = _PARTS.get(row["part"], f"{work}, {tokens} tokens")
        lines.setdefault(work, []).append(row)
    return dict(list(lines.items())[:_MOST_LINES])
