"""Times thousands of calls with one launch of a CUDA graph.

The one-block kernel that stands before each call also writes down the GPU's clock. So every call gets a time of its
own, and no event disturbs it.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from cuda.bindings import driver as cuda
from cuda.bindings import nvrtc

from cubinery._device import driver

MOST_CALLS = 8192
#: It does what `bench` has torch do between calls.
_SOURCE = b"""
extern "C" __global__ void stamp(float* values, long long* time) {
    long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    if (threadIdx.x < 8) values[threadIdx.x] += 1;
    if (threadIdx.x == 32) *time = now;
}
"""


def _compile_stamp() -> bytes:
    _, program = nvrtc.nvrtcCreateProgram(_SOURCE, b"stamp.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, 1, [b"-arch=sm_90"])
    driver.check("nvrtcCompileProgram", status)
    cubin = b" " * nvrtc.nvrtcGetCUBINSize(program)[1]
    nvrtc.nvrtcGetCUBIN(program, cubin)
    return cubin


class Stopwatch:
    """Makes a stream of its own torch's current one. `turn` keeps other processes off the GPU."""

    def __init__(self, turn: AbstractContextManager) -> None:
        self._turn, self._stream = turn, torch.cuda.Stream()
        torch.cuda.set_stream(self._stream)
        self._values = torch.zeros(8, device="cuda")
        self._times = torch.zeros(MOST_CALLS + 1, dtype=torch.int64, device="cuda")
        self._function = driver.call("cuModuleGetFunction", driver.call("cuModuleLoadData", _compile_stamp()), b"stamp")

    def microseconds(self, calls: Sequence[Callable[[], Any]]) -> list[float]:
        assert len(calls) <= MOST_CALLS
        stream = self._stream.cuda_stream
        driver.call("cuStreamBeginCapture", stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            for number, call in enumerate(calls):
                self._stamp(number)
                call()
            self._stamp(len(calls))
        finally:
            graph = driver.call("cuStreamEndCapture", stream)
        executable = driver.call("cuGraphInstantiate", graph, 0)
        with self._turn:
            driver.call("cuGraphUpload", executable, stream)
            driver.call("cuGraphLaunch", executable, stream)
            times = self._times.cpu()
        driver.call("cuGraphExecDestroy", executable)
        driver.call("cuGraphDestroy", graph)
        return (times[: len(calls) + 1].diff() / 1e3).tolist()

    def _stamp(self, number: int) -> None:
        addresses = (self._values.data_ptr(), self._times.data_ptr() + 8 * number), (ctypes.c_void_p,) * 2
        driver.call("cuLaunchKernel", self._function, 1, 1, 1, 128, 1, 1, 0, self._stream.cuda_stream, addresses, 0)
