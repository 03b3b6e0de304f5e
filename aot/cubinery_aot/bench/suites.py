"""The problems of each suite, as plain data."""

from __future__ import annotations

import random
from dataclasses import dataclass

#: (N, K) of Llama-3-8B's layers: QKV, attention output, gate and up, down.
LLAMA = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
EXPERTS = 128
EXPERT_LAYERS = ((1536, 2048), (2048, 768))


@dataclass(frozen=True)
class Problem:
    #: The method of `Contests` that sets the race up.
    kind: str
    m: int
    n: int
    k: int
    #: What that method varies: a layout, a format, a spread of tokens.
    form: str = ""
    #: A part of the suite that has a mean of its own.
    part: str = ""
    races_quack: bool = True

    @property
    def name(self) -> str:
        return " ".join(filter(None, (self.kind, self.form, f"{self.m}x{self.n}x{self.k}")))


def _llama(*tokens: int) -> list[tuple[int, int, int]]:
    return [(m, n, k) for m in tokens for n, k in LLAMA]


def _model_like(count: int) -> list[tuple[int, int, int]]:
    """Layers of other models, whole or split over GPUs, at 1 to 8192 tokens. No table is tuned on them."""
    widths = ((2048, 5632), (3072, 8192), (3584, 18944), (5120, 13824), (7168, 18432), (8192, 28672))
    draw, shapes = random.Random(0).random, []
    for _ in range(count):
        (hidden, inner), ways = widths[int(draw() * len(widths))], 2 ** int(draw() * 4)
        layers = (
            (hidden * 3 // 2 // ways, hidden),
            (hidden, hidden // ways),
            (2 * inner // ways, hidden),
            (hidden, inner // ways),
        )
        shapes.append((round(8192 ** draw()), *layers[int(draw() * len(layers))]))
    return sorted(shapes)


_LARGE = list(dict.fromkeys([*((size,) * 3 for size in (2048, 4096, 8192)), *_llama(4096), (8192, 10240, 8192)]))
_DECODE = _llama(1, 16, 64, 128)

SUITES: dict[str, list[Problem]] = {
    "large": [Problem("gemm", *shape, "kkn") for shape in _LARGE],
    "backward": [
        *(Problem("gemm", 4096, k, n, "knn") for n, k in LLAMA),
        *(Problem("gemm", n, k, 4096, "mnn") for n, k in LLAMA),
    ],
    "medium": [Problem("gemm", *shape, "kkn") for shape in _llama(256, 512, 1024)],
    "decode": [Problem("gemm", *shape, "kkn") for shape in _DECODE],
    "fused": [
        *(Problem("swiglu", m, 28672, 4096) for m in (16, 512, 4096)),
        Problem("bias_gelu", 4096, 14336, 4096),
        Problem("sq_reduce", 4096, 4096, 4096),
    ],
    "moe": [
        *(
            Problem("moe", rows, n, k, spread)
            for n, k in EXPERT_LAYERS
            for rows in (256, 65536)
            for spread in ("even", "skewed")
        ),
        *(Problem("moe_gather", rows, *EXPERT_LAYERS[0], "skewed") for rows in (256, 65536)),
        *(Problem("moe_wgrad", n, k, 65536, "skewed") for n, k in EXPERT_LAYERS),
    ],
    "fp8": [
        *(Problem("fp8", *shape, "exact", "large") for shape in _LARGE),
        *(Problem("fp8", *shape, "fast", "large, fast") for shape in _LARGE),
        *(Problem("fp8", *shape, "exact", "decode") for shape in _DECODE),
    ],
    "amax": [
        Problem("amax", m, n, k, form, f"{form}, M = {m}")
        for form in ("mxfp8", "nvfp4")
        for m, n, k in _llama(16, 4096)
    ],
    "random": [Problem("gemm", *shape, "kkn", races_quack=False) for shape in _model_like(30)],
    "host": [
        Problem("host", 64, 64, 64, call, call) for call in ("out", "allocating", "bound", "new M", "first result")
    ],
}
