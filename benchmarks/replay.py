"""`python benchmarks/replay.py MODE OP [ARTIFACTS]`: the time to quack's first result, forward and backward, as JSON.

MODE is `replay`, or `jit`. quack keeps what it compiles in `QUACK_CACHE_DIR`, so a second `jit` run finds it there.
The clock starts after quack is imported and torch's own version of the operation has run.
"""

from __future__ import annotations

import hashlib
import json
import sys
import time
from pathlib import Path

import torch

_CALLS = 200


def main(mode: str, op: str, folder: str = "artifacts") -> None:
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples/quack"))
    from quack_workload import FUNCTIONS, forward_and_backward, inputs

    torch.manual_seed(0)
    (ours, theirs), tensors = FUNCTIONS[op], inputs(torch.device("cuda"), op, 256)
    forward_and_backward(theirs, tensors)
    torch.cuda.synchronize()

    began = time.perf_counter()
    if mode == "replay":
        import cubinery

        cubinery.load(folder).replay()
    results = forward_and_backward(ours, tensors)
    torch.cuda.synchronize()
    first, began = time.perf_counter() - began, time.perf_counter()
    for _ in range(_CALLS):
        ours(*tensors)
    later = (time.perf_counter() - began) / _CALLS
    bits = hashlib.sha256(b"".join(it.detach().float().cpu().numpy().tobytes() for it in results)).hexdigest()[:16]
    print(json.dumps({"mode": mode, "op": op, "first_s": first, "forward_call_us": later * 1e6, "results": bits}))


if __name__ == "__main__":
    main(*sys.argv[1:])
