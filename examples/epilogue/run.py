"""A soft cap and a QKV projection with the rotary embedding, each in one kernel.

Build kernels.yaml beside this file, and put its folder and the default kernels on CUBINERY_PATH.
"""

import torch

import cubinery

TOKENS, HIDDEN, HEAD_DIM, HEADS, KV_HEADS = 300, 1024, 128, 8, 2
library = cubinery.load()
x = torch.randn(TOKENS, HIDDEN, device="cuda").bfloat16()
w = (torch.randn((HEADS + 2 * KV_HEADS) * HEAD_DIM, HIDDEN, device="cuda") / HIDDEN**0.5).bfloat16()
plain = x.float() @ w.float().T

bias = torch.randn_like(w[:, 0])
capped = library["soft_cap"](x, w, bias=bias, cap=2.0)
torch.testing.assert_close(capped, (2 * torch.tanh((plain + bias) / 2)).bfloat16())

# The function turns neighbouring columns, and transformers' models a head's two halves. So the rows of Q's and K's
# heads are interleaved once, when the weights are loaded. That leaves every product of a query and a key as it was.
rotated = (HEADS + KV_HEADS) * HEAD_DIM
order = torch.arange(len(w), device="cuda")
order[:rotated] = order[:rotated].view(-1, 2, HEAD_DIM // 2).mT.flatten()
per_head = 500_000 ** -(torch.arange(0, HEAD_DIM, 2, device="cuda") / HEAD_DIM)
frequency = torch.cat((per_head.repeat(HEADS + KV_HEADS), per_head.new_zeros(KV_HEADS * HEAD_DIM // 2)))
position = torch.arange(100_000, 100_000 + TOKENS, device="cuda", dtype=torch.int32)
qkv = library["rotary"](x, w[order], position=position, frequency=frequency)

angle = position[:, None, None] * per_head
first, second = plain[:, :rotated].view(TOKENS, -1, HEAD_DIM).chunk(2, -1)
turned = torch.cat((first * angle.cos() - second * angle.sin(), first * angle.sin() + second * angle.cos()), -1)
want = torch.cat((turned.flatten(1), plain[:, rotated:]), 1)[:, order]
torch.testing.assert_close(qkv, want.bfloat16())
print("both agree with torch")
