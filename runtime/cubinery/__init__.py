"""GEMM kernels that were compiled ahead of time, launched with no compiler."""

from cubinery.config import Config
from cubinery.errors import ArgumentError, ArtifactError, DriverError, Error, NoKernelError
from cubinery.library import DEFAULT as _DEFAULT
from cubinery.library import Library, load
from cubinery.tracing import compile_only

gemm = _DEFAULT.gemm
gemm_act = _DEFAULT.gemm_act
gemm_gated = _DEFAULT.gemm_gated
gemm_dact = _DEFAULT.gemm_dact
gemm_dgated = _DEFAULT.gemm_dgated
gemm_sq_reduce = _DEFAULT.gemm_sq_reduce
gemm_amax = _DEFAULT.gemm_amax
quantize_fp8 = _DEFAULT.quantize_fp8
bind = _DEFAULT.bind
explain = _DEFAULT.explain
preload = _DEFAULT.preload
replay = _DEFAULT.replay

__all__ = [
    "ArgumentError",
    "ArtifactError",
    "Config",
    "DriverError",
    "Error",
    "Library",
    "NoKernelError",
    "bind",
    "compile_only",
    "explain",
    "gemm",
    "gemm_act",
    "gemm_amax",
    "gemm_dact",
    "gemm_dgated",
    "gemm_gated",
    "gemm_sq_reduce",
    "load",
    "preload",
    "quantize_fp8",
    "replay",
]
