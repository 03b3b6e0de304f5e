"""Inputs for `cubinery.torch.moe`, and its formula in float64."""

import math

import torch
import torch.nn.functional as F

from cubinery.torch import moe

FUNCTIONS = {"swiglu": F.silu, "geglu": lambda x: F.gelu(x, approximate="tanh"), "reglu": F.relu, "glu": torch.sigmoid}
FUNCTIONS["swiglu_oai"] = lambda x: x * torch.sigmoid(1.702 * x)


def inputs(lead=(37,), experts=5, choices=3, hidden=24, inner=16, biased=False, transposed=False, device="cpu"):
    """Some ids lie outside the range, on either side, and those have NaN weights. Expert 1 gets no token."""

    def normal(*shape, scale=1.0):
        return (torch.randn(shape) * scale).bfloat16().to(device)

    def weight(n, k):
        return normal(experts, k, n, scale=k**-0.5).mT if transposed else normal(experts, n, k, scale=k**-0.5)

    ids = torch.randint(-1, experts + 1, (*lead, choices)).to(device)
    ids[ids == 1] = 0
    given = {"x": normal(*lead, hidden), "w_gate_up": weight(2 * inner, hidden), "w_down": weight(hidden, inner)}
    given["expert_weights"] = torch.rand(ids.shape).to(device).masked_fill((ids < 0) | (ids >= experts), torch.nan)
    given |= {"gate_up_bias": normal(experts, 2 * inner), "down_bias": normal(experts, hidden)} if biased else {}
    return {**{name: it.requires_grad_() for name, it in given.items()}, "expert_ids": ids}


def formula(
    x,
    w_gate_up,
    w_down,
    expert_ids,
    expert_weights,
    activation="swiglu",
    gate_layout="concat",
    limit=math.inf,
    **biases,
):
    total = torch.zeros_like(x)
    for expert in range(len(w_down)):
        up_bias, down_bias = (it[expert] for it in biases.values()) if biases else (0, 0)
        both = x @ w_gate_up[expert].T + up_bias
        gate, up = both.chunk(2, -1) if gate_layout == "concat" else (both[..., ::2], both[..., 1::2])
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + (activation == "swiglu_oai")
        share = torch.where(expert_ids == expert, expert_weights, 0).sum(-1, keepdim=True)
        total = total + share * ((FUNCTIONS[activation](gate) * up) @ w_down[expert].T + down_bias)
    return total


def outcome(function, given, **options):
    floats = {name: it for name, it in given.items() if it.is_floating_point()}
    out = function(**given, **options)
    gradients = torch.autograd.grad(out, list(floats.values()), incoming(out))
    return {"out": out, **dict(zip(floats, gradients, strict=True))}


def incoming(out):
    return torch.linspace(-1, 2, out.numel(), device=out.device).view(out.shape).bfloat16().to(out.dtype)


def _routing_terms(exact, **options):
    """A routing weight's gradient is one dot product, which may cancel. Its error goes with the size of its terms."""
    slots = torch.eye(exact["expert_ids"].shape[-1], device=exact["x"].device)
    outputs = [formula(**{**exact, "expert_weights": slot}, **options) for slot in slots]
    return torch.stack([it * incoming(it) for it in outputs])


def expect_right(given, function=moe, **options):
    """Within a few roundings to bf16, each of 2**-9."""
    exact = {name: it.detach().double().requires_grad_() if it.requires_grad else it for name, it in given.items()}
    found, expected = outcome(function, given, **options), outcome(formula, exact, **options)
    with torch.no_grad():
        found["inference"], expected["inference"] = function(**given, **options), expected["out"]
    sizes = {
        name: want.norm() for name, want in {**expected, "expert_weights": _routing_terms(exact, **options)}.items()
    }
    for name, want in expected.items():
        assert found[name].shape == want.shape and (found[name] - want).norm() <= 0.01 * sizes[name], name
