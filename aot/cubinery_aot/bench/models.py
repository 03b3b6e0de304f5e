"""The linear layers of public models, from their configs.

Selection and the automatic tilings are fitted on `FITTED`. Nothing is ever fitted on a layer of `HELD_OUT`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

LORA_RANKS = (8, 16, 32, 64, 128)


class Layer(NamedTuple):
    """A weight of N × K, or a batch of them."""

    n: int
    k: int
    batches: int = 1


@dataclass(frozen=True)
class Model:
    name: str
    hidden: int
    #: The width of the MLP, or of one expert.
    inner: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int = 0
    gated: bool = True
    experts: int = 0
    #: With latent attention, the ranks of the queries (0 if they are not compressed) and of the keys and values.
    latent: tuple[int, int] | None = None
    #: The degrees of tensor parallelism at which it is served.
    ways: tuple[int, ...] = (1,)

    def blocks(self, ways: int) -> list[Layer]:
        """Attention and the MLP on one GPU, with QKV and the gate both fused and apart."""
        heads, inner = self.heads // ways, self.inner if self.experts else self.inner // ways
        width, up = heads * self.head_dim, Layer(inner, self.hidden)
        mlp = [Layer(2 * inner, self.hidden) if self.gated else up, up, *[Layer(self.hidden, inner)] * 2]
        if self.latent:
            (q_rank, kv_rank), rotary = self.latent, self.head_dim // 2
            inputs = [
                Layer(q_rank + kv_rank + rotary, self.hidden),
                Layer(heads * (self.head_dim + rotary), q_rank or self.hidden),
                Layer(2 * width, kv_rank),
            ]
        else:
            kv = max(1, self.kv_heads // ways) * self.head_dim
            inputs = [*[Layer(width + 2 * kv, self.hidden)] * 2, Layer(kv, self.hidden)]
        return [*inputs, *[Layer(self.hidden, width)] * 2, *mlp]

    def ends(self, ways: int) -> list[Layer]:
        """The vocabulary head, padded to 64 as serving engines do, and the router."""
        widths = (-(-self.vocabulary // (64 * ways)) * 64, self.experts)
        return [Layer(n, self.hidden) for n in widths if n]

    def lora(self) -> list[Layer]:
        return [layer for rank in LORA_RANKS for layer in (Layer(rank, self.hidden), Layer(self.hidden, rank))]

    def batched(self, ways: int) -> list[Layer]:
        """Latent attention's absorbed projections, and one GPU's experts when all get the same number of tokens."""
        layers = []
        if self.latent:
            heads, rank = self.heads // ways, self.latent[1]
            layers += [Layer(rank, self.head_dim, heads), Layer(self.head_dim, rank, heads)]
        if self.experts:
            local = max(2, self.experts // 8)
            layers += [Layer(2 * self.inner, self.hidden, local), Layer(self.hidden, self.inner, local)]
        return layers

    def layers(self) -> set[Layer]:
        return {it for ways in self.ways for it in (*self.blocks(ways), *self.ends(ways), *self.batched(ways))} | {
            *self.lora()
        }


_TO_2, _TO_4, _TO_8 = (1, 2), (1, 2, 4), (1, 2, 4, 8)

FITTED = (
    Model("MiniLM-L6", 384, 1536, 12, 12, 32, gated=False),
    Model("GPT-2", 768, 3072, 12, 12, 64, 50257, gated=False),
    Model("BERT-large", 1024, 4096, 16, 16, 64, 30522, gated=False),
    Model("Whisper-large", 1280, 5120, 20, 20, 64, 51866, gated=False),
    Model("SD3-medium", 1536, 6144, 24, 24, 64, gated=False),
    Model("Qwen2.5-0.5B", 896, 4864, 14, 2, 64, 151936),
    Model("Qwen3-0.6B", 1024, 3072, 16, 8, 128, 151936),
    Model("Gemma-3-1B", 1152, 6912, 4, 1, 256, 262144),
    Model("Llama-3.2-1B", 2048, 8192, 32, 8, 64, 128256, ways=_TO_2),
    Model("Phi-3-mini", 3072, 8192, 32, 32, 96, 32064, ways=_TO_2),
    Model("Qwen3-4B", 2560, 9728, 32, 8, 128, 151936, ways=_TO_2),
    Model("Llama-2-7B", 4096, 11008, 32, 32, 128, 32000, ways=_TO_4),
    Model("Qwen2.5-7B", 3584, 18944, 28, 4, 128, 152064, ways=_TO_4),
    Model("Llama-3-8B", 4096, 14336, 32, 8, 128, 128256, ways=_TO_8),
    Model("Gemma-2-9B", 3584, 14336, 16, 8, 256, 256000, ways=_TO_2),
    Model("Llama-2-13B", 5120, 13824, 40, 40, 128, 32000, ways=_TO_4),
    Model("Mistral-Small-24B", 5120, 32768, 32, 8, 128, 131072, ways=_TO_4),
    Model("Llama-3-70B", 8192, 28672, 64, 8, 128, 128256, ways=_TO_8),
    Model("Llama-3.1-405B", 16384, 53248, 128, 8, 128, 128256, ways=(8,)),
    Model("gpt-oss-20b", 2880, 2880, 64, 8, 64, 201088, experts=32, ways=_TO_2),
    Model("Qwen3-30B-A3B", 2048, 768, 32, 4, 128, 151936, experts=128, ways=_TO_4),
    Model("Mixtral-8x7B", 4096, 14336, 32, 8, 128, 32000, experts=8, ways=_TO_4),
    Model("DeepSeek-V3", 7168, 2048, 128, 128, 128, 129280, experts=256, latent=(1536, 512), ways=_TO_8),
    Model("Kimi-K2", 7168, 2048, 64, 64, 128, 163840, experts=384, latent=(1536, 512), ways=_TO_8),
)

HELD_OUT = (
    Model("SigLIP-so400m", 1152, 4304, 16, 16, 72, gated=False),
    Model("GPT-2-XL", 1600, 6400, 25, 25, 64, 50257, gated=False),
    Model("Flux.1", 3072, 12288, 24, 24, 128, gated=False),
    Model("Qwen2.5-1.5B", 1536, 8960, 12, 2, 128, 151936),
    Model("Gemma-2-2B", 2304, 9216, 8, 4, 256, 256000),
    Model("Llama-3.2-3B", 3072, 8192, 24, 8, 128, 128256, ways=_TO_2),
    Model("Qwen3-14B", 5120, 17408, 40, 8, 128, 151936, ways=_TO_4),
    Model("Gemma-3-27B", 5376, 21504, 32, 16, 128, 262208, ways=_TO_4),
    Model("Yi-34B", 7168, 20480, 56, 8, 128, 64000, ways=_TO_8),
    Model("Qwen2.5-72B", 8192, 29568, 64, 8, 128, 152064, ways=(2, 4, 8)),
    Model("OLMoE-1B-7B", 2048, 1024, 16, 16, 128, 50304, experts=64),
    Model("Qwen3-235B-A22B", 4096, 1536, 64, 4, 128, 151936, experts=128, ways=(4, 8)),
    Model("DeepSeek-V2-Lite", 2048, 1408, 16, 16, 128, 102400, experts=64, latent=(0, 512)),
    Model("DeepSeek-V2", 5120, 1536, 128, 128, 128, 102400, experts=160, latent=(1536, 512), ways=(1, 8)),
)
