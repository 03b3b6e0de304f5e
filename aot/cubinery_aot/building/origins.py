"""Whose code is compiled into a kernel: that of the modules which run while it is traced.

What a kernel imports would say too much: quack imports torch, and torch a dozen packages more.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType

from cubinery._replay.sources import is_trusted
from cubinery._spec.user_variant import AnyVariant, UserVariant

#: The modules that call a kernel's code, and an epilogue function's.
_TRACERS = ("cutlass.", "cubinery_aot.epilogue.definition")
#: What the DSL calls for its own needs.
_HELPERS = ("packaging", "backports")


def is_ours(variant: AnyVariant) -> bool:
    """Whether cubinery has all of its source, but for an epilogue function's."""
    return bool(variant.small_kernel) if isinstance(variant, UserVariant) else variant.provider == "native"


def compiling(variant: AnyVariant) -> AbstractContextManager[set[str]]:
    """The modules in the kernel that the block compiles. Recording slows it, so it is the last resort."""
    if is_ours(variant):
        return nullcontext(set())
    # An upstream provider has the name of its module.
    return recorded() if isinstance(variant, UserVariant) else nullcontext({variant.provider})


@contextmanager
def recorded() -> Iterator[set[str]]:
    """The top-level modules that a tracer calls inside the block, other than the DSL, torch and their like."""
    found: set[str] = set()
    settled: set[str] = {""}

    def on_call(frame: FrameType, event: str, argument: object) -> None:
        module = frame.f_globals.get("__name__") or ""
        # A call within a module tells nothing new, and walking the stack for each would be slow.
        if module in settled or (frame.f_back and frame.f_back.f_globals is frame.f_globals):
            return
        if is_trusted(module) or module.partition(".")[0] in _HELPERS:
            settled.add(module)
        elif _is_traced(frame):
            settled.add(module)
            found.add(module.partition(".")[0])

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield found
    finally:
        sys.settrace(before)


def _is_traced(frame: FrameType | None) -> bool:
    """Being imported by traced code does not count."""
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        if (frame.f_globals.get("__name__") or "").startswith(_TRACERS):
            return True
        frame = frame.f_back
    return False
