"""Which GPUs can run a cubin."""

from __future__ import annotations


def capability(arch: str) -> tuple[int, int]:
    return divmod(int(arch[3:-1]), 10)


def runs_on(arch: str, gpu: tuple[int, int]) -> bool:
    """An `a` target runs on its own compute capability alone, and an `f` target on later ones of its major version."""
    major, minor = capability(arch)
    return gpu == (major, minor) or (arch.endswith("f") and gpu[0] == major and gpu[1] > minor)


def name(gpu: tuple[int, int]) -> str:
    return f"sm_{gpu[0]}{gpu[1]}"
