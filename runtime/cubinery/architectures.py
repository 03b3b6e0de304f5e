"""Which GPUs can run a cubin."""

from __future__ import annotations


def runs_on(arch: str, capability: tuple[int, int]) -> bool:
    """An `a` target runs on its own compute capability alone, and an `f` target on later ones of its major version."""
    major, minor = divmod(int(arch[3:-1]), 10)
    return capability == (major, minor) or (arch.endswith("f") and capability[0] == major and capability[1] > minor)


def name(capability: tuple[int, int]) -> str:
    return f"sm_{capability[0]}{capability[1]}"
