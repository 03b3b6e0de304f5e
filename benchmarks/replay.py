"""`python benchmarks/replay.py MODE OP [ARTIFACTS]`: the time to quack's first result, forward and backward, as JSON.

MODE is `replay` or `jit`, on a GPU; or `compile`, which needs none, and runs all of `jit` but the loads and launches.
The clock starts after quack is imported and torch's own version of the operation has run. quack's disk cache is off.
"""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

_CALLS = 200


def compile_without_a_gpu(stack: ExitStack) -> None:
    os.environ["CUTE_DSL_ARCH"] = "sm_90a"
    from cubinery._replay.request import intercepted
    from cubinery_aot.capture import machine

    def answer(read: Any, compile_it: Callable[[], Any]) -> Callable[..., None]:
        compile_it()
        return lambda *arguments: None

    stack.enter_context(machine.pretend("sm_90a", 132))
    stack.enter_context(intercepted(answer))


def main(stack: ExitStack, mode: str, op: str, folder: str = "artifacts") -> None:
    os.environ["QUACK_CACHE_ENABLED"] = "0"
    if mode == "compile":
        compile_without_a_gpu(stack)
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples/quack"))
    from quack_workload import FUNCTIONS, forward_and_backward, inputs

    (ours, theirs), tensors = FUNCTIONS[op], inputs(torch.device("meta" if mode == "compile" else "cuda"), op, 256)
    forward_and_backward(theirs, tensors)
    torch.cuda.synchronize()

    began = time.perf_counter()
    if mode == "replay":
        import cubinery

        cubinery.load(folder).replay()
    forward_and_backward(ours, tensors)
    torch.cuda.synchronize()
    first, began = time.perf_counter() - began, time.perf_counter()
    for _ in range(_CALLS):
        ours(*tensors)
    later = (time.perf_counter() - began) / _CALLS
    print(json.dumps({"mode": mode, "op": op, "first_s": first, "forward_call_us": later * 1e6}))


if __name__ == "__main__":
    with ExitStack() as patches:
        main(patches, *sys.argv[1:])
