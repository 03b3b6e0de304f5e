"""The problems of each suite, as plain data."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from cubinery_aot.bench.models import FITTED, HELD_OUT, Model

#: (N, K) of Llama-3-8B's layers: QKV, attention output, gate and up, down.
LLAMA = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
EXPERTS = 128
EXPERT_LAYERS = ((1536, 2048), (2048, 768))
#: DeepSeek-V3's attention and shared expert; then Qwen3-32B's QKV and Qwen3-8B's down projection.
FP8_LAYERS = (
    *((2112, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048)),
    *((10240, 5120), (4096, 12288)),
)
#: The hidden size and an expert's width: DeepSeek-V3's, Qwen3-235B's and Qwen3-30B's.
_FP8_EXPERTS = {"DeepSeek-V3": (7168, 2048), "Qwen3-235B": (4096, 1536), "Qwen3-30B": (2048, 768)}
_OTHER_INT4_LAYERS = {"Llama-3-70B": (10240, 8192), "Qwen2.5-7B": (3584, 18944)}
MOST_TOKENS = 16384
#: The forward rows are also reported in bands of tokens, which end at these.
BANDS = (64, 300, 1200, MOST_TOKENS)
#: A larger call takes over 3 ms, and tells nothing that a smaller one does not.
_MOST_PRODUCTS = 1e12
#: The calls whose host time is taken with a number of tokens that they have never seen.
NEW_M = "new M, "
NEW_SIZES = (
    *("out=", "(1, m, k)", "(2, m, k)", "activation", "gated"),
    *("square sum", "block scales", "ragged", "weight gradient"),
)

_Item = TypeVar("_Item")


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
    #: The number of batches.
    l: int = 1
    #: The model that has this layer, and the band of its tokens.
    model: str = ""
    band: str = ""

    @property
    def name(self) -> str:
        size = f"{self.l}x" * (self.l > 1) + f"{self.m}x{self.n}x{self.k}"
        return " ".join(filter(None, (self.kind, self.form, size)))

    @property
    def products(self) -> int:
        return self.l * self.m * self.n * self.k


def of_models(part: str, count: int, *, held_out: bool, seed: int = 0) -> list[Problem]:
    """Seeded layers at log-uniform token counts. `part` is "forward", "gradients" or "batched".

    A layer that a fitted model shares with a held-out one counts as held out.
    """
    models: Sequence[Model] = HELD_OUT if held_out else FITTED
    barred = set() if held_out else {layer for model in HELD_OUT for layer in model.layers()}
    # Only `random` is promised to give the same numbers in every release of Python.
    draw = random.Random(f"{part} {held_out} {seed}").random

    def pick(items: Sequence[_Item]) -> _Item:
        return items[int(draw() * len(items))]

    problems: dict[str, Problem] = {}
    while len(problems) < count:
        model, tokens, share = pick(models), round(MOST_TOKENS ** draw()), draw()
        ways = pick(model.ways)
        dense = model.lora() if share < 0.08 else model.ends(ways) if share < 0.16 else model.blocks(ways)
        layers = model.batched(ways) if part == "batched" else dense
        if not layers or (layer := pick(layers)) in barred:
            continue
        n, k, l = layer
        forward, input_gradient, weight_gradient = (tokens, n, k, "kkn"), (tokens, k, n, "knn"), (n, k, tokens, "mnn")
        forms = {
            "forward": [forward],
            "gradients": [input_gradient, weight_gradient],
            "batched": [forward, forward, (tokens, n, k, "knn")],
        }
        band = _band(tokens) if part == "forward" else ""
        problem = Problem("gemm", *pick(forms[part]), part, races_quack=False, l=l, model=model.name, band=band)
        if problem.products <= _MOST_PRODUCTS and l * tokens <= 16 * MOST_TOKENS:
            problems.setdefault(problem.name, problem)
    return sorted(problems.values(), key=lambda it: (it.form, it.m, it.n, it.k))


def _band(tokens: int) -> str:
    first, last = next((low + 1, high) for low, high in zip((0, *BANDS), BANDS, strict=False) if tokens <= high)
    return f"{first} to {last} tokens"


def _model_suite(held_out: bool) -> list[Problem]:
    counts = {"forward": 200, "gradients": 70, "batched": 30}
    return [problem for part, count in counts.items() for problem in of_models(part, count, held_out=held_out)]


def _llama(*tokens: int) -> list[tuple[int, int, int]]:
    return [(m, n, k) for m in tokens for n, k in LLAMA]


def _model_like(count: int) -> list[tuple[int, int, int]]:
    """Layers of other models, whole or split over GPUs, at 1 to 8192 tokens."""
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


def _block_fp8() -> list[Problem]:
    """With groups, `l` counts the experts on one GPU and `m` is their mean number of rows."""

    def problem(kind: str, part: str, m: int, n: int, k: int, l: int = 1, model: str = "") -> Problem:
        return Problem(kind, m, n, k, part=part, races_quack=False, l=l, model=model)

    dense = [
        problem("block_fp8", "up to 128 tokens" if m <= 128 else "more tokens", m, n, k, model=model)
        for m in (1, 32, 128, 384, 1024, 4096)
        for model, (n, k) in zip(["DeepSeek-V3"] * 6 + ["Qwen3"] * 2, FP8_LAYERS, strict=True)
    ]
    grouped = [
        problem(f"fp8_{part}", part, m, n, k, l, model)
        for part, sizes in (("contiguous", ((4, 4096), (32, 256))), ("masked", ((16, 20), (8, 192))))
        for l, m in sizes
        for model, (hidden, inner) in list(_FP8_EXPERTS.items())[:2]
        for n, k in ((2 * inner, hidden), (hidden, inner))
    ]
    layers = [
        problem("fp8_experts", "expert layer", m, 3 * inner, hidden, l, model)
        for l, (model, (hidden, inner)) in zip((16, 32, 128), _FP8_EXPERTS.items(), strict=True)
        for m in (8, 128, 1024)
    ]
    passes = [
        problem("quantize_fp8", "quantize", m, 1, k, model="DeepSeek-V3") for m, k in ((16384, 7168), (65536, 2048))
    ]
    return [*dense, *grouped, *layers, *passes, problem("cold_start", "first results", 128, 1, 1)]


def _four_bit() -> list[Problem]:
    """Llama-3-8B's layers, Llama-3-70B's QKV and Qwen2.5-7B's down projection; and gpt-oss-20b's experts."""
    parts = {"1 to 16 tokens": (1, 16), "17 to 256 tokens": (32, 64, 128, 256), "2048 tokens and more": (2048, 4096)}
    dense = [
        Problem("int4", m, n, k, part=part, races_quack=False, model=model)
        for part, tokens in parts.items()
        for m in tokens
        for model, (n, k) in (*(("Llama-3-8B", it) for it in LLAMA), *_OTHER_INT4_LAYERS.items())
    ]
    experts = [
        Problem("mxfp4_experts", m, n, 2880, form, "experts", races_quack=False, l=32, model="gpt-oss-20b")
        for m in (1, 4, 16, 64, 256)
        for form, n in (("gated", 5760), ("down", 2880))
    ]
    return dense + experts


_LARGE = list(dict.fromkeys([*((size,) * 3 for size in (2048, 4096, 8192)), *_llama(4096), (8192, 10240, 8192)]))
_DECODE = _llama(1, 16, 64, 128)

SUITES: dict[str, list[Problem]] = {
    "models": _model_suite(held_out=True),
    "fitted": _model_suite(held_out=False),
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
    "block_fp8": _block_fp8(),
    "four_bit": _four_bit(),
    "amax": [
        Problem("amax", m, n, k, form, f"{form}, M = {m}")
        for form in ("mxfp8", "nvfp4")
        for m, n, k in _llama(16, 4096)
    ],
    "random": [Problem("gemm", *shape, "kkn", races_quack=False) for shape in _model_like(30)],
    "host": [
        Problem("host", 64, 64, 64, call, call)
        for call in ("out", "allocating", "bound", *(NEW_M + it for it in NEW_SIZES), "first result")
    ],
}
