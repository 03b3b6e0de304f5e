"""The architectures that kernels are built for."""

from __future__ import annotations

from typing import NamedTuple


class Architecture(NamedTuple):
    #: Its name in NVIDIA's documents.
    generation: str
    capability: tuple[int, int]
    #: Whether its cubins also run on later minor versions of that compute capability.
    runs_on_later: bool
    #: The most that one CTA can have.
    shared_bytes: int
    #: Those that build GEMMs for it. A variant's default is the first that takes its formats.
    providers: tuple[str, ...]


ARCHITECTURES = {
    "sm_90a": Architecture("Hopper", (9, 0), False, 227 * 1024, ("native", "quack")),
    "sm_100a": Architecture("Blackwell", (10, 0), False, 227 * 1024, ("quack", "cudnn")),
    "sm_100f": Architecture("Blackwell", (10, 0), True, 227 * 1024, ("quack", "cudnn")),
    "sm_103a": Architecture("Blackwell", (10, 3), False, 227 * 1024, ("quack", "cudnn")),
    "sm_110a": Architecture("Blackwell", (11, 0), False, 227 * 1024, ("quack", "cudnn")),
}
DEFAULT = "sm_90a"


def capability(arch: str) -> tuple[int, int]:
    return ARCHITECTURES[arch].capability


def runs_on(arch: str, gpu: tuple[int, int]) -> bool:
    own = capability(arch)
    return gpu == own or (ARCHITECTURES[arch].runs_on_later and gpu[0] == own[0] and gpu[1] > own[1])


def precedence(arch: str) -> tuple[bool, int]:
    """Of those that run on a GPU, the one that is made for it alone sorts first, and then the newest."""
    return ARCHITECTURES[arch].runs_on_later, -capability(arch)[1]


def name(gpu: tuple[int, int]) -> str:
    return f"sm_{gpu[0]}{gpu[1]}"
