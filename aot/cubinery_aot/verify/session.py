"""What a worker of `verify` does with each artifact."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import cubinery
from cubinery._spec import architectures
from cubinery._spec.user_variant import AnyVariant, CapturedVariant, UserVariant
from cubinery._spec.variant import Variant
from cubinery_aot.pool import Step, cuda_device, describe
from cubinery_aot.verify import small, user_checks
from cubinery_aot.verify.cases import cases
from cubinery_aot.verify.check import check


@dataclass
class Session:
    library: Any
    device: torch.device
    gpu: str
    capability: tuple[int, int]
    multiprocessors: int
    quick: bool = False
    checks: Path | None = None

    def run(self, task: tuple[str, AnyVariant]) -> Iterator[Any]:
        """Yield each case's name and problems; nothing, if the artifact is for another architecture."""
        name, variant = task
        if not architectures.runs_on(variant.arch, self.capability):
            return
        library = self.library.only(name)
        if isinstance(variant, Variant):
            for case in cases(variant, self.multiprocessors, quick=self.quick):
                yield Step(f"case {case.name!r} ({case.sizes(variant)})")
                yield f"{case.name} ({case.sizes(variant)})", self._guarded(check, library, variant, case, self.device)
        elif found := self._check_of(variant, library.indexes[0].kernels[0].entries):
            entry, function = found
            yield Step(function.__name__)
            if isinstance(variant, CapturedVariant):
                yield function.__name__, self._guarded(self._run_captured_check, function, library, variant.params)
            else:
                yield function.__name__, self._guarded(self._run_user_check, function, library[entry], variant.params)
        else:
            yield user_checks.UNCHECKED

    def _check_of(self, variant: UserVariant, entries: tuple[str, ...]) -> tuple[str, Callable[..., None]] | None:
        if variant.small_kernel:
            return entries[0], small.module(variant.small_kernel).check
        return user_checks.find(self.checks, entries)

    def _run_user_check(self, function: Callable[..., None], kernel: Any, params: dict[str, Any]) -> list[str]:
        function(kernel, **params)
        self._finish()
        return []

    def _run_captured_check(self, function: Callable[..., None], only: Any, params: dict[str, Any]) -> list[str]:
        """The check needs the workload's other kernels too, and counts only for those that it launches."""
        with self.library.replay():
            from cubinery._replay.launch import launched

            launched.clear()
            self._run_user_check(function, self.device, params)
        return [] if only.indexes[0].kernels[0].name in launched else [f"{function.__name__} never launched it"]

    def _guarded(self, function: Callable[..., list[str]], *arguments: Any) -> list[str]:
        try:
            return function(*arguments)
        except Exception as error:
            self._finish()  # After a fault this raises too, which ends the worker.
            return [describe(error)]

    def _finish(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()


def start(folder: Path | None, quick: bool, checks: Path | None) -> Session:
    device = cuda_device()
    properties = torch.cuda.get_device_properties(device)
    # Starting cuBLAS takes seconds, which must not count against the first case.
    square = torch.ones(64, 64, device=device, dtype=torch.bfloat16)
    float((square @ square).sum() + (square.double() @ square.double()).sum())
    capability = (properties.major, properties.minor)
    count = properties.multi_processor_count
    return Session(cubinery.load(folder), device, properties.name, capability, count, quick, checks)
