"""The cross entropy of `x @ weight.T` and its gradients, a chunk of tokens at a time, in three GEMMs.

The first writes `exp(logit - shift)`, which is the softmax but for a factor in each row. The other two take that as it
is: the factor goes into one's epilogue and the other's `x`. So no pass over the logits is made beside the GEMMs.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cubinery import _small, tracing
from cubinery._device.arrays import dtype_name
from cubinery._traced.alignment import realigning
from cubinery.library import Library
from cubinery.torch._gradients import library_of
from cubinery.torch._moe.routing import combine

_MODULE = "cubinery_aot.epilogue.loss"
#: Of a chunk's exponentials. Its tokens are a multiple of a number that fills whole waves, where that many fit.
_CHUNK_BYTES, _CHUNK_TOKENS = 800e6, (1024, 128, 1)
#: bf16 has fp32's range. The first shift lies this far above the label's logit, and serves if the largest logit is
#: within reach of it: that is, for a token's loss of up to 100. Dynamo would make a symbol of a float.
_HEADROOM, _REACH = 40, 60
#: Where the sum is known, the exponentials add up to e¹⁰, and 2⁻¹⁴ leaves with alpha. So they and `x` fit fp16.
_KNOWN_SUM, _UNIT = 10.0, 2.0**-14


class Head(NamedTuple):
    """`x` is a matrix, and the labels are int32."""

    x: Tensor
    weight: Tensor
    labels: Tensor
    softcap: float | None
    library_name: str

    @property
    def library(self) -> Library:
        return library_of(self.library_name)

    @property
    def needs_lse(self) -> bool:
        """Whether a shift that keeps the exponentials in range cannot be guessed. A small cap does it by itself."""
        return self.x.dtype != torch.bfloat16 or (self.softcap or 0) > _REACH

    def chunks(self, bytes_per_logit: float) -> list[slice]:
        # A chunk also has a few copies of its rows of `x`, which count where the vocabulary is small.
        most = max(1, int(_CHUNK_BYTES / (bytes_per_logit * max(len(self.weight), 8 * self.x.shape[1]))))
        size = next(most // unit * unit for unit in _CHUNK_TOKENS if most >= unit)
        return [slice(first, first + size) for first in range(0, len(self.x), size)]

    def logits(self, function: str, rows: slice, weight: Tensor, **more: Any) -> tuple[Tensor, ...]:
        if self.softcap is not None:
            function, more["cap"] = f"capped_{function}", self.softcap
        call = self.library[f"{_MODULE}:{function}"]
        return realigning(call, self.x[rows], weight, label=self.labels[rows], **more)


def statistics(head: Head) -> tuple[Tensor, Tensor]:
    """Each token's loss and log-sum-exp. No logit is stored, only two numbers for each tile of a row."""
    # The kernel would find no column for a label that is out of range, and torch's look-up refuses one.
    head.weight[:, 0].index_select(0, head.labels)
    parts = [head.logits("statistics", rows, head.weight) for rows in head.chunks(1 / 8)]
    picked, others = map(torch.cat, zip(*parts, strict=True))
    return F.softplus(others - picked), torch.logaddexp(others, picked)


class Gradients:
    """Those of the sum of the tokens' losses times `weights`. `finish` gives them, times a factor that comes late."""

    def __init__(self, head: Head, weights: Tensor, wants_x: bool, wants_weight: bool, lse: Tensor | None) -> None:
        """`lse` is the log-sum-exp of each token. It may be `None` unless the head `needs_lse`."""
        head = head._replace(x=head.x.clone()) if head.x.storage_offset() % 8 else head
        self.head, (x, weight, labels, *_) = head, head
        self._weights, self._unit = weights, weights.abs().amax().clamp(min=1e-30) * _UNIT
        self._of_x = x.new_empty(x.shape) if wants_x else None
        # A trace lists the call that adds to the gradient, which more tokens would need, also if it sees one chunk.
        self._adds = bool(tracing.recordings)
        self._of_weight = (x.new_zeros if self._adds else x.new_empty)(weight.shape) if wants_weight else None
        self.losses, self.lse, self._label_scales = (torch.empty_like(weights) for _ in range(3))
        self._own_rows = torch.arange(len(x), dtype=torch.int32, device=x.device)[:, None]
        counted = (weights != 0).float()
        counts = counted.new_zeros(len(weight)).index_add_(0, labels, counted)
        self._rarity = counted.sum() / counts.index_select(0, labels).clamp(min=1)

        chunks = head.chunks(x.element_size())
        # Rows that start on a cache line are the fastest to load.
        buffer = x.new_empty(len(x[chunks[0]]), -(-len(weight) // 64) * 64)[:, : len(weight)]
        self._pending: tuple[Tensor, Tensor] | None = None
        for rows in chunks:
            self._add_pending(None)
            self._take(rows, buffer[: len(x[rows])], None if lse is None else lse[rows])

    def _exponentials(self, rows: slice, out: Tensor, label_weight: Tensor, lse: Tensor | None) -> tuple[Tensor, ...]:
        """The shift, the label's logit, and the sum of the others' exponentials."""
        head = self.head
        if lse is not None or head.softcap is not None:
            shift = torch.zeros_like(self.lse[rows]) if lse is None else lse - _KNOWN_SUM
            return shift, *head.logits("exponentials", rows, head.weight, out=out, shift=shift)[1:3]
        shift = (head.x[rows] * label_weight).sum(-1, dtype=torch.float32) + _HEADROOM
        _, picked, others, largest = head.logits("exponentials", rows, head.weight, out=out, shift=shift)
        # The host cannot know whether a row was out of reach. So it always repeats the call, as a group that is
        # empty unless one was.
        repeats = ((largest - shift).abs() > _REACH).any()
        shift = torch.where(repeats, largest, shift)
        group = F.pad(repeats[None].int() * len(out), (1, 0))
        results = {"out": out, "picked": picked, "others": others, "largest": largest}
        head.logits("exponentials", rows, head.weight[None], shift=shift, cu_seqlens_m=group, **results)
        return shift, picked, others

    def _take(self, rows: slice, powers: Tensor, lse: Tensor | None) -> None:
        head, labels = self.head, self.head.labels[rows]
        label_weight = head.weight.index_select(0, labels)
        shift, picked, others = self._exponentials(rows, powers, label_weight, lse)
        own = torch.exp(picked - shift)
        total = own + others
        self.losses[rows], self.lse[rows] = F.softplus(others.log() + (shift - picked)), total.log() + shift
        scale = self._weights[rows] / self._unit / total

        # The label's term is added apart, in fp32. But once a model predicts a word as often as it occurs, that term
        # cancels the others', and must meet them before their sum is rounded. So that share of it joins the GEMMs.
        term = -others if head.softcap is None else others * ((picked / head.softcap) ** 2 - 1)
        share = (term * (own / total * self._rarity[rows]).clamp(max=1)).to(powers.dtype)
        powers.scatter_(1, labels[:, None].long(), share[:, None])
        self._label_scales[rows] = label_scale = (term - share) * scale * self._unit

        if self._of_x is not None:
            operands = {"scale": scale, "label_scale": label_scale, "label_weight": label_weight}
            call = head.library[f"{_MODULE}:input_gradient"]
            realigning(call, powers, head.weight.mT, out=self._of_x[rows], alpha=self._unit, **operands)
        if self._of_weight is not None:
            self._pending = powers, self._scaled(head.x[rows], scale)

    def _add_pending(self, factor: Tensor | None) -> None:
        """The last chunk's GEMM waits for the factor, and so applies it to the whole gradient at no cost."""
        if self._pending is not None:
            (powers, scaled), adds, self._pending, self._adds = self._pending, self._adds, None, True
            earlier: Any = {"c": self._of_weight, "beta": 1.0 if factor is None else factor} if adds else {}
            alpha = self._unit if factor is None else self._unit * factor
            self.head.library.gemm(powers.mT, scaled.mT, out=self._of_weight, alpha=alpha, **earlier)

    def finish(self, factor: Tensor | None = None) -> tuple[Tensor | None, Tensor | None]:
        """Once only."""
        self._add_pending(factor)
        if self._of_x is not None and factor is not None:
            self._of_x = self._scaled(self._of_x, factor.expand(len(self._of_x)))
        if self._of_weight is not None:
            keys, tokens = self.head.labels.sort(stable=True)
            runs = torch.stack((keys, tokens.int(), torch.searchsorted(keys, keys, right=True, out_int32=True)))
            read = self.head.x, self._label_scales if factor is None else self._label_scales * factor, runs
            _small.launch(self.head.library, "add_rows", {"dtype": dtype_name(read[0].dtype)}, read, (self._of_weight,))
        return self._of_x, self._of_weight

    def _scaled(self, matrix: Tensor, scales: Tensor) -> Tensor:
        """With one rounding. Torch's own product of two types takes several times as long."""
        return combine(self.head.library_name, matrix, self._own_rows[: len(matrix)], scales[:, None])
