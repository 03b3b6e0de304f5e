"""The time to the first results of block-scaled FP8 on several layers, in a process in which torch has its context.

Run as a module, it takes "cubinery" and the artifact folders, or "DeepGEMM", and prints the seconds.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib.util import find_spec

from cubinery_aot.bench.suites import FP8_LAYERS

_TOKENS = 128


def seconds(folders: Sequence[str]) -> dict[str, float]:
    """Ours first. DeepGEMM, where it is installed, starts with an empty cache."""
    found = {}
    for name in ("cubinery", *["DeepGEMM"] * bool(find_spec("deep_gemm"))):
        with tempfile.TemporaryDirectory() as cache:
            environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "DG_JIT_CACHE_DIR": cache}
            command = [sys.executable, "-m", __name__, name, *folders]
            done = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=environment, check=True)
        found[name] = float(done.stdout.split()[-1])
    return found


def _first_results(name: str, *folders: str) -> float:
    import torch

    def operand(rows: int, k: int, scale_rows: int) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.ones(rows, k, device="cuda").to(torch.float8_e4m3fn), torch.ones(
            scale_rows, k // 128, device="cuda"
        )

    calls = []
    for n, k in FP8_LAYERS:
        (a, a_scale), out = operand(_TOKENS, k, _TOKENS), torch.empty(_TOKENS, n, dtype=torch.bfloat16, device="cuda")
        calls.append(((a, a_scale.T.contiguous().T), operand(n, k, -(-n // 128)), out))
    torch.cuda.synchronize()
    began = time.perf_counter()
    if name == "DeepGEMM":
        import deep_gemm

        for call in calls:
            deep_gemm.fp8_gemm_nt(*call, compiled_dims="nk")
    else:
        import cubinery

        library = cubinery.load(*folders)
        for (a, a_scale), (b, b_scale), out in calls:
            library.gemm(a, b, a_scale=a_scale, b_scale=b_scale, out=out)
    torch.cuda.synchronize()
    taken = time.perf_counter() - began
    assert all(bool((out == k).all()) for (*_, out), (_, k) in zip(calls, FP8_LAYERS, strict=True))
    return taken


if __name__ == "__main__":
    print(_first_results(*sys.argv[1:]))
