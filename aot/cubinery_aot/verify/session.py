"""What a worker of `verify` does with each artifact."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import cubinery
from cubinery.errors import DriverError
from cubinery.variant import Variant
from cubinery_aot.verify.cases import cases
from cubinery_aot.verify.check import check
from cubinery_aot.verify.pool import Step, describe


@dataclass
class Session:
    library: Any
    device: torch.device
    gpu: str
    capability: tuple[int, int]
    multiprocessors: int
    quick: bool = False

    def run(self, task: tuple[str, Variant]) -> Iterator[Step | tuple[str, list[str]]]:
        """Yield each case's name and problems; nothing, if the artifact is for another architecture."""
        name, variant = task
        if not _runs_on(variant.arch, self.capability):
            return
        library = self.library.only(name)
        for case in cases(variant, self.multiprocessors, quick=self.quick):
            yield Step(f"case {case.name!r} ({case.sizes(variant)})")
            try:
                problems = check(library, variant, case, self.device)
            except Exception as error:
                if self.device.type == "cuda":
                    torch.cuda.synchronize()  # After a fault this raises too, which ends the worker.
                problems = [describe(error)]
            yield f"{case.name} ({case.sizes(variant)})", problems


def start(folder: Path | None, quick: bool) -> Session:
    device = cuda_device()
    properties = torch.cuda.get_device_properties(device)
    # Starting cuBLAS takes seconds, which must not count against the first case.
    square = torch.ones(64, 64, device=device, dtype=torch.bfloat16)
    float((square @ square).sum() + (square.double() @ square.double()).sum())
    capability = (properties.major, properties.minor)
    return Session(cubinery.load(folder), device, properties.name, capability, properties.multi_processor_count, quick)


def cuda_device() -> torch.device:
    if not torch.cuda.is_available():
        raise DriverError(f"torch {torch.__version__} finds no GPU. Run this on a GPU, with a CUDA build of torch.")
    return torch.device("cuda", torch.cuda.current_device())


def _runs_on(arch: str, capability: tuple[int, int]) -> bool:
    major, minor = divmod(int(arch[3:-1]), 10)
    return capability == (major, minor) or (arch.endswith("f") and major == capability[0] and minor < capability[1])
