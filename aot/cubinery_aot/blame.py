"""An exception from a user's code, as a message that says where it happened."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from pathlib import Path

_MOST_FRAMES = 4
#: Their frames say how the user's code was called, and not what it did.
_PLUMBING = ("cubinery", "cubinery_aot", "cutlass", "cuda", "importlib", "contextlib", "torch")
_ASKS_THE_GPU = (
    "It asks the GPU a question, such as its number of SMs, and a build has no GPU. Pass the answer as an Int32 "
    "argument, or as a param. An argument named max_active_clusters is supplied at run time."
)
_USES_THE_GPU = (
    "It needs a real GPU, and a capture has none. Make tensors on the device that the function is given, and turn the "
    "library's tuning off."
)


def explained(error: BaseException, *, in_capture: bool = False) -> str:
    """The type and message, the fix if one is known, and the innermost lines that are the user's."""
    causes = list(_chain(error))
    lines = [f"{type(error).__name__}: {error}".rstrip()]
    if any(map(_needs_a_gpu, causes)):
        lines = [type(error).__name__ + ". " + (_USES_THE_GPU if in_capture else _ASKS_THE_GPU)]
    frames = next(filter(None, map(_own_frames, reversed(causes))), [])
    return "\n".join([*lines, "".join(traceback.format_list(frames[-_MOST_FRAMES:])).rstrip()]).rstrip()


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _own_frames(error: BaseException) -> list[traceback.FrameSummary]:
    frames = zip(traceback.walk_tb(error.__traceback__), traceback.extract_tb(error.__traceback__), strict=True)
    return [
        summary
        for (frame, _), summary in frames
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _PLUMBING and Path(summary.filename).is_file()
    ]


def _needs_a_gpu(error: BaseException) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return type(error).__name__ == "DynamicLibNotFoundError" or any(
        name in ("torch.cuda", "cutlass.utils.hardware_info") for name in modules
    )
