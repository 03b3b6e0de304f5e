"""Whether a library has the kernels that a layer needs. The layer says which: it is run on meta tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import torch

from cubinery import tracing
from cubinery._gemm import selection
from cubinery._spec import architectures
from cubinery._store import discovery
from cubinery._store.artifact import Index
from cubinery.errors import ArtifactError
from cubinery.library import DEFAULT, Library
from cubinery.torch._gradients import Settings

#: The operands' type, and whether autograd must see the call.
Cases = tuple[tuple[torch.dtype, bool], ...]
EVERY_CASE: Cases = tuple(product((torch.bfloat16, torch.float16), (False, True)))


class Kernels:
    """Those of one library. While calls are only recorded, it has every kernel."""

    def __init__(self, library: Library | None, how: Settings) -> None:
        self._library, self.how = library, how
        self._known: dict[tuple, Cases] = {}

    @cached_property
    def _candidates(self) -> list[selection.Candidate]:
        with suppress(ArtifactError):
            if self._library not in (None, DEFAULT) or "_opened" in vars(DEFAULT):
                return selection.candidates_of((self._library or DEFAULT).indexes)
            # The default library looks once, at its first call, and the kernels may be installed by then.
            return selection.candidates_of([Index.read(Path(it)) for it in discovery.folders()])
        return []

    def cases(self, probe: Callable[..., torch.Tensor], *options: Hashable) -> Cases:
        """Those in which every call of `probe(empty, differentiates, how, *options)` is served, and of its backward.

        `empty` makes the probe's tensors from their shapes.
        """
        if tracing.recordings:
            return EVERY_CASE
        if (key := (probe, *options)) not in self._known:
            self._known[key] = tuple(it for it in EVERY_CASE if self._candidates and self._serves(*it, probe, options))
        return self._known[key]

    def _serves(self, dtype: torch.dtype, differentiates: bool, probe: Callable[..., Any], options: tuple) -> bool:
        def empty(*shape: int) -> torch.Tensor:
            return torch.empty(shape, dtype=dtype, device="meta", requires_grad=differentiates)

        with (
            tracing.compile_only() as calls,
            torch.inference_mode(False),
            torch.set_grad_enabled(differentiates),
            torch.autograd.set_detect_anomaly(False),
        ):
            out = probe(empty, differentiates, self.how, *options)
            if differentiates:
                out.backward(torch.empty_like(out))
        # The GPU is not known yet, so it could be any that the library is for.
        gpus = {architectures.capability(it.variant.arch) for it in self._candidates}
        return all(
            selection.fitting(self._candidates, it._problem.requests, it.config, gpu) for it in calls for gpu in gpus
        )
