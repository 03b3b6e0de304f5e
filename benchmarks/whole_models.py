"""Whole models, converted against stock, on a GPU: `python benchmarks/whole_models.py [MODEL ...]`.

Each has random weights and a few layers at their real widths. Its vocabulary is cut by the same factor as its depth, so
that the head keeps its share of the work. A stock model with experts runs each of its implementations, and the fastest
counts. A second converted model keeps its own RMSNorms, which shows the gain of the GEMMs alone. The contenders share
their weights, and take turns.
"""

from __future__ import annotations

import argparse
import copy
import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from cubinery.torch import convert, coverage

DEVICE = "cuda"
#: Tokens in the cache of each sequence that is decoded.
CONTEXT = 1024
#: For each contender: its time in all, and the least of one turn.
SECONDS, TURN_SECONDS = 0.4, 0.01
#: Of a result's norm. It leaves room for FP8 and catches a wrong model; the tests judge the accuracy.
TOLERANCE = 0.2
OURS = ("cubinery", "GEMMs alone")
Step = Callable[[], Tensor]


def prefill(batch: int, tokens: int, model: Any) -> Step:
    ids = _ids(model, batch, tokens)
    return torch.no_grad()(lambda: model(ids, use_cache=False, logits_to_keep=1).logits)


def training(batch: int, tokens: int, model: Any) -> Step:
    """Forward and backward, without an optimiser, whose time no GEMM changes."""
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": _random(batch, 3, 224, 224), "labels": torch.arange(batch, device=DEVICE)}
    else:
        inputs = dict.fromkeys(("input_ids", "labels"), _ids(model, batch, tokens)) | {"use_cache": False}
    parameters = list(model.parameters())

    def step() -> Tensor:
        return torch.autograd.grad(model(**inputs).loss, parameters)[0]

    return step


class FixedCache:
    """As transformers' `StaticCache` when it is full, but every step writes the last place again."""

    def __init__(self, config: Any, batch: int) -> None:
        shape = (batch, config.num_key_value_heads, CONTEXT, config.head_dim)
        self.layers = [[_random(*shape) for _ in "kv"] for _ in range(config.num_hidden_layers)]

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> list[Tensor]:
        for held, new in zip(self.layers[layer], (keys, values), strict=True):
            held[:, :, -1:] = new
        return self.layers[layer]


def decode(batch: int, run: Callable[[Step], Step], model: Any) -> Step:
    ids, cache = _ids(model, batch, 1), FixedCache(model.config, batch)
    positions = torch.full_like(ids, CONTEXT - 1)
    mask = torch.ones(batch, 1, 1, CONTEXT, dtype=torch.bool, device=DEVICE)
    options = {"position_ids": positions, "attention_mask": mask, "past_key_values": cache, "use_cache": False}
    return torch.no_grad()(run(lambda: model(ids, **options).logits))


def in_a_graph(step: Step) -> Step:
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        step()
        with torch.cuda.graph(graph):
            result = step()

    def replay(_inputs: Step = step) -> Tensor:
        graph.replay()
        return result

    return replay


def compiled(step: Step) -> Step:
    return torch.compile(step, fullgraph=True)


def stack(run: Callable[[Step], Step], model: Any) -> Step:
    x = _random(16, model[0].in_features)
    return torch.no_grad()(run(lambda: model(x)))


def _ids(model: Any, *shape: int) -> Tensor:
    return torch.randint(model.config.vocab_size, shape, device=DEVICE)


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def decoder(name: str, layers: int, of: int, vocabulary: int, hidden: int, heads: tuple, **keys: Any) -> nn.Module:
    cls = getattr(transformers, f"{name}ForCausalLM")
    keys |= {"num_attention_heads": heads[0], "num_key_value_heads": heads[1], "head_dim": 128, "hidden_size": hidden}
    config = cls.config_class(num_hidden_layers=layers, vocab_size=vocabulary * layers // of // 128 * 128, **keys)
    return cls._from_config(config, dtype=torch.bfloat16)


def vit() -> nn.Module:
    config = transformers.ViTConfig(num_hidden_layers=4, num_labels=1000)
    return transformers.ViTForImageClassification._from_config(config, dtype=torch.bfloat16)


def linears() -> nn.Module:
    return nn.Sequential(*(nn.Linear(256, 256, bias=False, dtype=torch.bfloat16) for _ in range(32)))


def in_block_fp8(model: Any) -> nn.Module:
    """As transformers loads such a checkpoint: the head stays in bf16. The stock model gets the rounded weights."""
    from transformers.integrations.finegrained_fp8 import FP8Linear

    for path, linear in list(model.model.named_modules()):
        if type(linear) is nn.Linear:
            with torch.device("meta"):
                made = FP8Linear(linear.in_features, linear.out_features, (128, 128))
            blocks = linear.weight.detach().float().unflatten(0, (-1, 128)).unflatten(2, (-1, 128))
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            made.weight = nn.Parameter((blocks / scales).view_as(linear.weight).to(torch.float8_e4m3fn))
            made.weight_scale_inv = nn.Parameter(scales[:, 0, :, 0])
            linear.weight.data.copy_((made.weight.detach().float().view_as(blocks) * scales).view_as(linear.weight))
            model.model.set_submodule(path, made)
    return model


class Work(NamedTuple):
    step: Callable[[Any], Step]
    #: `batched_mm` copies a weight for each token, and `eager` reads the routing on the host.
    experts: tuple[str, ...] = ("grouped_mm", "eager")


WORK = {
    "prefill 2x2048": Work(partial(prefill, 2, 2048)),
    "training 2x2048": Work(partial(training, 2, 2048)),
    "training 6x2048": Work(partial(training, 6, 2048)),
    "training 4x256": Work(partial(training, 4, 256)),
    "training 16 images": Work(partial(training, 16, 0)),
    "graph decode 1": Work(partial(decode, 1, in_a_graph), ("grouped_mm", "batched_mm")),
    "graph decode 16": Work(partial(decode, 16, in_a_graph), ("grouped_mm", "batched_mm")),
    "compiled decode 1": Work(partial(decode, 1, compiled)),
    "compiled": Work(partial(stack, compiled)),
}
SERVING = ("prefill 2x2048", "graph decode 1", "graph decode 16")


class Model(NamedTuple):
    make: Callable[[], nn.Module]
    work: tuple[str, ...] = (*SERVING, "training 2x2048")
    #: What the converted model gets in place of the stock one's weights.
    quantize: Callable[[Any], nn.Module] = lambda model: model


_QWEN_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
MODELS = {
    "qwen3-30b-a3b": Model(
        partial(decoder, "Qwen3Moe", 3, 48, 151936, 2048, (32, 4), **_QWEN_EXPERTS),
        (*SERVING, "training 2x2048", "training 6x2048"),
    ),
    "mixtral-8x7b": Model(partial(decoder, "Mixtral", 2, 32, 32000, 4096, (32, 8), intermediate_size=14336)),
    "llama-3-8b": Model(partial(decoder, "Llama", 4, 32, 128256, 4096, (32, 8), intermediate_size=14336)),
    "qwen3-0.6b": Model(
        partial(decoder, "Qwen3", 4, 28, 151936, 1024, (16, 8), intermediate_size=3072),
        ("training 4x256", "compiled decode 1"),
    ),
    "vit-base": Model(vit, ("training 16 images",)),
    "32-linears": Model(linears, ("compiled",)),
    "qwen3-8b-fp8": Model(
        partial(decoder, "Qwen3", 4, 36, 151936, 4096, (32, 8), intermediate_size=12288), SERVING, in_block_fp8
    ),
}


def twin(model: Any, experts: str | None = None) -> Any:
    """A copy that shares the weights."""
    made = copy.deepcopy(model, {id(it): it for it in model.parameters()})
    if experts:
        made.set_experts_implementation(experts)
    return made


@torch.no_grad()
def expect_alike(stock: Any, ours: Any) -> None:
    """A choice between two close experts would differ with the last bits, so ours is given the stock model's."""
    choices: list[tuple] = []
    hooks = [
        it.register_forward_pre_hook(hook)
        for model, hook in (
            (stock, lambda module, given: choices.append(given[1:])),
            (ours, lambda module, given: (given[0], *choices.pop(0))),
        )
        for name, it in model.named_modules()
        if name.endswith(".experts")
    ]
    for size in (1, 16, 1024):
        if isinstance(stock, nn.Sequential):
            expected, found = map(partial(nn.Module.__call__, input=_random(size, 256)), (stock, ours))
        else:
            x = _ids(stock, 1, size) if stock.main_input_name == "input_ids" else _random(min(size, 16), 3, 224, 224)
            expected, found = (it(x).logits for it in (stock, ours))
        if not (error := float((found.float() - expected).norm() / expected.float().norm())) < TOLERANCE:
            raise SystemExit(f"the converted model's result is off by {error:.3f} of its norm")
    for hook in hooks:
        hook.remove()


def contenders(stock: Any, ours: dict[str, nn.Module], work: Work) -> dict[str, Step]:
    has_experts = hasattr(getattr(stock, "config", None), "num_experts_per_tok")
    models, steps = {it: twin(stock, it) for it in work.experts} if has_experts else {"torch": stock}, {}
    for name, model in {**models, **ours}.items():
        torch.manual_seed(1)
        with suppress(*[torch.OutOfMemoryError] * (name == "batched_mm")):
            (step := work.step(model))()
            steps[name] = step
    return steps


def race(steps: dict[str, Step]) -> dict[str, float]:
    """Milliseconds of wall time for a step: the median over the turns."""

    def timed(step: Step, repeats: int) -> float:
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(repeats):
            step()
        torch.cuda.synchronize()
        return (time.perf_counter() - began) / repeats

    estimates = {name: min(timed(step, 1) for _ in range(2)) for name, step in steps.items()}
    # One that takes twice as long as another stock implementation is not the best.
    best = min(it for name, it in estimates.items() if name not in OURS)
    samples: dict[str, list[float]] = {name: [] for name, it in estimates.items() if it < 2 * best or name in OURS}
    for turn in range(max(6, round(SECONDS / max(best, TURN_SECONDS)))):
        for name in list(samples)[:: -1 if turn % 2 else 1]:
            samples[name].append(1e3 * timed(steps[name], math.ceil(TURN_SECONDS / best)))
    return {name: statistics.median(it) for name, it in samples.items()}


def converted(name: str) -> tuple[nn.Module, dict[str, nn.Module]]:
    """The stock model, and ours."""
    torch.manual_seed(0)
    with torch.device(DEVICE):
        stock = MODELS[name].make().eval()
    given = MODELS[name].quantize(twin(stock))
    norms = [path for path, it in given.named_modules() if "RMSNorm" in type(it).__name__]
    ours = {OURS[1]: convert(twin(given), skip=norms)} if norms else {}
    ours[OURS[0]] = convert(given)
    for model in ours.values():
        if (covered := coverage(model)).fraction < 0.99:
            raise SystemExit(str(covered))
        expect_alike(stock, model)
    return stock, ours


def row(name: str, work: str, times: dict[str, float]) -> str:
    peer = min(times.keys() - OURS, key=times.__getitem__)
    ratios = "".join(f"{times[peer] / times[it]:13.3f}" for it in OURS if it in times)
    return f"{name:15}{work:20}{peer:12}{times[peer]:9.3f}{ratios}"


def measure(name: str, only: str) -> Iterator[str]:
    stock, ours = converted(name)
    for work in (it for it in MODELS[name].work if only in it):
        yield row(name, work, race(contenders(stock, ours, WORK[work])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}; by default all")
    parser.add_argument("-k", default="", metavar="TEXT", help="only the work whose name holds this")
    options = parser.parse_args()
    if unknown := [it for it in options.models if it not in MODELS]:
        parser.error(f"{unknown[0]} is not one of {', '.join(MODELS)}")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{'model':15}{'work':20}{'stock':12}{'ms':>9}{OURS[0]:>13}{OURS[1]:>13}")
    for name in options.models or MODELS:
        for line in measure(name, options.k):
            print(line, flush=True)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
