"""An expert layer's sort and weighted sum: by our kernels where the library has them, and else by torch's."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from cubinery import _small
from cubinery._device.arrays import dtype_name
from cubinery.torch._gradients import library_of

#: The sort's kernel takes no more.
MOST_EXPERTS = 1023


class Routing(NamedTuple):
    """A *slot* is one of a token's choices. Sorted by expert, each is a row; those with no expert come last."""

    offsets: Tensor
    #: Each row's token.
    tokens: Tensor
    #: `(tokens, choices)`: each slot's row, or one past the last if it has no expert.
    rows: Tensor

    def by_row(self, values: Tensor) -> Tensor:
        """In fp32, from a value for each slot."""
        made = values.new_zeros(len(self.tokens) + 1, dtype=torch.float32)
        return made.scatter_(0, self.rows.flatten().long(), values.flatten().float())[:-1]


def route(name: str, expert_ids: Tensor, experts: int) -> Routing:
    ids, (_, choices), library = expert_ids.flatten().long(), expert_ids.shape, library_of(name)
    count = ids.shape[0]
    if count and experts <= MOST_EXPERTS and _small.has(library, "route", {}):
        offsets, tokens, rows = [ids.new_empty(it, dtype=torch.int32) for it in (experts + 1, count, count)]
        _small.launch(library, "route", {}, (ids.contiguous(),), (offsets, tokens, rows), (choices,))
    else:
        absent = (ids < 0) | (ids >= experts)
        by_expert, slots = ids.masked_fill(absent, experts).int().sort(stable=True)
        bounds, places = (torch.arange(it, dtype=torch.int32, device=ids.device) for it in (experts + 1, count))
        offsets, tokens = torch.searchsorted(by_expert, bounds, out_int32=True), (slots // choices).int()
        rows = torch.empty_like(places).scatter_(0, slots, places).masked_fill_(absent, count)
    return Routing(offsets, tokens, rows.view(expert_ids.shape))


def combine(name: str, outputs: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """For each token, the weighted sum of its rows of `outputs`. Those of no expert may hold anything."""
    (count, width), library = outputs.shape, library_of(name)
    weights = weights if weights.dtype == outputs.dtype else weights.float()
    params = {"dtype": dtype_name(outputs.dtype), "weights_dtype": dtype_name(weights.dtype)}
    if count and width and width % 8 == 0 and _small.has(library, "combine", params):
        out = outputs.new_empty(rows.shape[0], width)
        _small.launch(library, "combine", params, (outputs, rows, weights.detach().contiguous()), (out,))
        return out
    terms = outputs[rows.clamp(max=count - 1)] * weights[..., None]
    return terms.masked_fill_((rows == count)[..., None], 0).sum(1).to(outputs.dtype)
