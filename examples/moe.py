"""A mixture-of-experts layer in two launches, with the default kernels. Nothing is read back by the host."""

from __future__ import annotations

import torch
import torch.nn.functional as F

import cubinery

TOKENS, WIDTH, INNER, EXPERTS, CHOSEN = 2000, 2048, 768, 32, 4


def layer(x: torch.Tensor, scores: torch.Tensor, w_gate_up: torch.Tensor, w_down: torch.Tensor) -> torch.Tensor:
    weights, experts = scores.softmax(-1).topk(CHOSEN)
    # Each expert's rows become one group. The first GEMM gathers them from x itself.
    by_expert, order = experts.flatten().sort()
    offsets = torch.searchsorted(by_expert, torch.arange(EXPERTS + 1, device=x.device)).int()
    tokens = (order // CHOSEN).int()
    hidden = cubinery.gemm_gated(x, w_gate_up, gate_layout="concat", cu_seqlens_m=offsets, a_idx=tokens)
    rows = cubinery.gemm(hidden, w_down, cu_seqlens_m=offsets)
    return (rows[order.argsort()].view(len(x), CHOSEN, -1) * weights[..., None]).sum(1)


def reference(x: torch.Tensor, scores: torch.Tensor, w_gate_up: torch.Tensor, w_down: torch.Tensor) -> torch.Tensor:
    weights, experts = scores.softmax(-1).topk(CHOSEN)
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in range(EXPERTS):
        gate, up = (x @ w_gate_up[expert].T).chunk(2, -1)
        total += (weights * (experts == expert)).sum(1, keepdim=True) * ((F.silu(gate) * up) @ w_down[expert].T)
    return total


def main() -> None:
    torch.manual_seed(0)
    x, scores = torch.randn(TOKENS, WIDTH, device="cuda").bfloat16(), torch.randn(TOKENS, EXPERTS, device="cuda")
    scores[:, 5] = -torch.inf  # This expert gets no token.
    w_gate_up = (torch.randn(EXPERTS, 2 * INNER, WIDTH, device="cuda") / WIDTH**0.5).bfloat16()
    w_down = (torch.randn(EXPERTS, WIDTH, INNER, device="cuda") / INNER**0.5).bfloat16()
    inputs = (x, scores, w_gate_up, w_down)
    exact = reference(*(tensor.float() for tensor in inputs))
    ours, plain = (float((function(*inputs) - exact).abs().max()) for function in (layer, reference))
    print(f"largest error against fp32: cubinery {ours:.2e}, PyTorch in bf16 {plain:.2e}")
    if not ours <= 2 * plain:
        raise SystemExit("the layer is wrong")


if __name__ == "__main__":
    main()
