"""Whether a library has the kernels that a layer needs."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch

from cubinery import tracing
from cubinery._device import torch_private
from cubinery._device.arrays import dtype_name
from cubinery._gemm import selection
from cubinery._spec import architectures
from cubinery._spec.packing import PACKED
from cubinery._spec.variant import Variant
from cubinery._store import discovery
from cubinery._store.artifact import Index
from cubinery._user.small import RecordedSmallCall
from cubinery.config import Config
from cubinery.errors import ArtifactError
from cubinery.library import DEFAULT, Library, named
from cubinery.torch._gradients import Settings
from cubinery.torch._operands import HALVES
from cubinery.torch._weights import Form

#: The operands' type, and whether autograd must see the call.
Cases = tuple[tuple[torch.dtype, bool], ...]
EVERY_CASE: Cases = tuple(product(HALVES, (False, True)))
INFERENCE: Cases = EVERY_CASE[::2]
_has_kernel: WeakKeyDictionary[Library, dict[tuple, bool]] = WeakKeyDictionary()


class Kernels:
    """Those of one library. A layer says which it needs: it is run on meta tensors.

    While calls are only recorded, a library has every kernel.
    """

    def __init__(self, library: Library | None, how: Settings) -> None:
        self._library, self.how = library, how
        self._known: dict[tuple, Cases] = {}

    @cached_property
    def _indexes(self) -> list[Index]:
        if tracing.checked:
            return [tracing.checked]
        with suppress(ArtifactError):
            if self._library not in (None, DEFAULT) or "_opened" in vars(DEFAULT):
                return (self._library or DEFAULT).indexes
            # The default library looks once, at its first call, and the kernels may be installed by then.
            return [Index.read(Path(it)) for it in discovery.folders()]
        return []

    @cached_property
    def _candidates(self) -> list[selection.Candidate]:
        return selection.candidates_of(self._indexes)

    def cases(self, probe: Callable[..., torch.Tensor], *options: Hashable) -> Cases:
        """Those in which every call of `probe(empty, differentiates, how, *options)` is served, and of its backward.

        `empty` makes the probe's tensors from their shapes.
        """
        is_packed = any(isinstance(it, Form) and it.scales in PACKED for it in options)
        asked = INFERENCE if is_packed else EVERY_CASE
        if tracing.recordings:
            return asked
        if (key := (probe, *options)) not in self._known:
            self._known[key] = tuple(it for it in asked if self._candidates and self._serves(*it, probe, options))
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
        gemms = [it for it in calls if not isinstance(it, RecordedSmallCall)]
        # The other small kernels have torch to fall back on.
        quantizers = [it for it in calls if isinstance(it, RecordedSmallCall) and it.op == "quantize_fp8"]
        return all(self.has(it._problem.requests, it.config) for it in gemms) and all(
            any(not it.refusal(index, gpu) for index in self._indexes) for it in quantizers for gpu in self._gpus
        )

    def has(self, requests: tuple[Variant, ...], config: Config) -> bool:
        return bool(self._gpus) and all(selection.fitting(self._candidates, requests, config, it) for it in self._gpus)

    @cached_property
    def _gpus(self) -> set[tuple[int, int]]:
        """The GPU is not known yet, so it could be any that the library is for."""
        return {architectures.capability(it.variant.arch) for it in self._candidates}


@torch_private.constant_for_dynamo
def has_kernel(name: str, invariant: bool, dtype: torch.dtype, *keys: tuple[str, Any]) -> bool:
    """For a kernel that a layer can do without: whether the library of this name has the variant with these keys."""
    if tracing.recordings and tracing.checked is None:
        return True
    known = {} if tracing.checked else _has_kernel.setdefault(named(name), {})
    if (found := known.get(key := (invariant, dtype, keys))) is None:
        kernels, config = Kernels(named(name), Settings(name, invariant)), Config(split_k=1 if invariant else None)
        found = known[key] = kernels.has((Variant.create(dtype=dtype_name(dtype), **dict(keys)),), config)
    return found
