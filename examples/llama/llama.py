"""A Hugging Face Llama on cubinery's kernels, checked and timed beside plain PyTorch.

With no GPU:

    cubinery trace llama.py -o kernels.yaml --package example-llama -- --meta
    cubinery build && cubinery wheel

On the GPU:

    pip install dist/*.whl && python llama.py
"""

from __future__ import annotations

import argparse
import copy
import inspect
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP

import cubinery.torch

PROMPT = 1024
#: Its name depends on the release of transformers.
CACHE = "cache" if "cache" in inspect.signature(LlamaForCausalLM.forward).parameters else "past_key_values"


def build(layers: int, device: str) -> LlamaForCausalLM:
    """Llama-3-8B's layers, with random weights."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = LlamaConfig(**sizes, num_hidden_layers=layers, vocab_size=32000, attn_implementation="sdpa")
    torch.manual_seed(0)
    with torch.device(device):
        return LlamaForCausalLM(config).to(torch.bfloat16)


class Context:
    """A cache of keys and values that has a fixed size, as a CUDA graph needs. A step writes its last places."""

    def __init__(self, model: LlamaForCausalLM) -> None:
        config = model.config
        shape = (1, config.num_key_value_heads, PROMPT, config.head_dim)
        self.layers = [[model.lm_head.weight.new_zeros(shape) for _ in "kv"] for _ in range(config.num_hidden_layers)]

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer: int, *_: Any, **__: Any) -> list[torch.Tensor]:
        for held, new in zip(self.layers[layer], (keys, values), strict=True):
            held[:, :, PROMPT - new.shape[2] :] = new
        return self.layers[layer]


def stepper(model: LlamaForCausalLM, context: Context | None, tokens: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """From the last `tokens` of a prompt to their logits."""
    positions = torch.arange(PROMPT - tokens, PROMPT, device=model.device)[None]
    mask = (torch.arange(PROMPT, device=model.device) <= positions.T)[None, None]
    options = {"position_ids": positions, "attention_mask": mask, CACHE: context, "use_cache": False}
    return lambda ids: model(ids, **options).logits


def gradients(model: LlamaForCausalLM, prompt: torch.Tensor) -> dict[str, torch.Tensor]:
    logits = stepper(model, None, PROMPT)(prompt)
    loss = torch.nn.functional.cross_entropy(logits[0, :-1].float(), prompt[0, 1:])
    names, parameters = zip(*model.named_parameters(), strict=True)
    return {"logits": logits.detach(), **dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))}


def expect_close(what: str, ours: torch.Tensor, plain: torch.Tensor, exact: torch.Tensor) -> float:
    """Within bf16's error: no more than twice as far from the fp32 model as the plain bf16 model is."""
    ratio = float((ours.float() - exact).norm() / (plain.float() - exact).norm())
    if not ratio <= 2:
        raise SystemExit(f"{what}: the error is {ratio:.2f} times plain PyTorch's")
    return ratio


def milliseconds(step: Callable[[], object], repeats: int) -> float:
    samples = []
    for _ in range(repeats):
        torch.cuda.synchronize()
        began = time.perf_counter()
        step()
        torch.cuda.synchronize()
        samples.append(1e3 * (time.perf_counter() - began))
    return statistics.median(samples)


def graphed(step: Callable[[torch.Tensor], torch.Tensor], token: torch.Tensor) -> Callable[[Any], torch.Tensor]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = step(token)

    def replay(_: Any) -> torch.Tensor:
        graph.replay()
        return logits

    return replay


def measure(model: LlamaForCausalLM, prompt: torch.Tensor) -> tuple[dict[str, float], dict[str, torch.Tensor]]:
    """Times, and the last token's logits from each way to decode it."""
    context, token = Context(model), prompt[:, -1:].clone()
    prefill, decode = stepper(model, context, PROMPT), stepper(model, context, 1)
    times = {"first token": milliseconds(lambda: prefill(prompt), 1)}
    times["prefill"] = milliseconds(lambda: prefill(prompt), 20)
    decode(token)
    ways = {"eager": decode, "in a graph": graphed(decode, token), "compiled": torch.compile(decode, fullgraph=True)}
    logits = {name: way(token)[0, -1].clone() for name, way in ways.items()}
    for name, way in ways.items():
        times[f"decode, {name}"] = milliseconds(lambda way=way: way(token), 200)  # type: ignore[misc]
    return times, logits


def warm_up(model: LlamaForCausalLM, prompt: torch.Tensor) -> None:
    """Loads every kernel but the GEMMs, which a first token should have to pay for in both models alike."""

    class NoGemm(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
            if function is torch.nn.functional.linear:
                return args[0].new_zeros(*args[0].shape[:-1], len(args[1]))
            return function(*args, **(kwargs or {}))

    with NoGemm():
        stepper(model, Context(model), PROMPT)(prompt)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--meta", action="store_true", help="only make the calls, for `cubinery trace`")
    parser.add_argument("--layers", type=int, default=4)
    options = parser.parse_args()
    plain = build(options.layers, "meta" if options.meta else "cuda")
    ours = cubinery.torch.convert(copy.deepcopy(plain), gated=[LlamaMLP])
    prompt = torch.randint(32000, (1, PROMPT), device=plain.device)
    if options.meta:
        gradients(ours, prompt)
        with torch.no_grad():
            stepper(ours, Context(ours), 1)(prompt[:, -1:])
        return

    with torch.no_grad():
        warm_up(plain, prompt)
        (plain_times, plain_logits), (our_times, our_logits) = measure(plain, prompt), measure(ours, prompt)
    print(f"{options.layers} layers, {PROMPT} tokens, {torch.cuda.get_device_name()}")
    print(f"{'milliseconds':<20}{'PyTorch':>10}{'cubinery':>10}")
    for name in plain_times:
        print(f"{name:<20}{plain_times[name]:>10.3f}{our_times[name]:>10.3f}")

    found, baseline, exact = (gradients(model, prompt) for model in (ours, plain, copy.deepcopy(plain).float()))
    ratios = [expect_close(name, found[name], baseline[name], exact[name]) for name in exact]
    ratios += [expect_close(it, our_logits[it], plain_logits[it], exact["logits"][0, -1]) for it in our_logits]
    print(f"Logits and gradients match: at most {max(ratios):.2f} times as far from fp32 as PyTorch's are.")


if __name__ == "__main__":
    main()
