"""The architectures that kernels are built for."""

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
    "sm_80": Architecture("Ampere", (8, 0), True, 163 * 1024, ()),
    "sm_86": Architecture("Ampere", (8, 6), True, 99 * 1024, ()),
    "sm_89": Architecture("Ada", (8, 9), True, 99 * 1024, ()),
    "sm_90a": Architecture("Hopper", (9, 0), False, 227 * 1024, ("native", "quack")),
    "sm_100a": Architecture("Blackwell", (10, 0), False, 227 * 1024, ("quack", "cudnn")),
    "sm_100f": Architecture("Blackwell", (10, 0), True, 227 * 1024, ("quack", "cudnn")),
    "sm_103a": Architecture("Blackwell", (10, 3), False, 227 * 1024, ("quack", "cudnn")),
    "sm_110a": Architecture("Blackwell", (11, 0), False, 227 * 1024, ("quack", "cudnn")),
    "sm_120": Architecture("Blackwell", (12, 0), True, 99 * 1024, ()),
    "sm_120a": Architecture("Blackwell", (12, 0), False, 99 * 1024, ()),
    "sm_121a": Architecture("Blackwell", (12, 1), False, 99 * 1024, ()),
}
#: The others are only for users' kernels.
WITH_GEMMS = tuple(arch for arch, it in ARCHITECTURES.items() if it.providers)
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
