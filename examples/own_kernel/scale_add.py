"""A persistent kernel for `out = scale · x + y`, in which `y` is optional and the result may be clamped at 0."""

from __future__ import annotations

from typing import Any

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor

THREADS = 256


class ScaleAdd:
    def __init__(self, clamps: bool) -> None:
        self.clamps = clamps

    @cute.jit
    def __call__(
        self,
        x: cute.Tensor,
        out: cute.Tensor,
        y: cute.Tensor | None,
        scale: Float32,
        resident_clusters: Int32,
        stream: Any,
    ) -> None:
        blocks = cutlass.min(x.shape[0], resident_clusters)
        self.kernel(x, out, y, scale).launch(grid=[blocks, 1, 1], block=[THREADS, 1, 1], stream=stream)

    @cute.kernel
    def kernel(self, x: cute.Tensor, out: cute.Tensor, y: cute.Tensor | None, scale: Float32) -> None:
        for row in range(cute.arch.block_idx()[0], x.shape[0], cute.arch.grid_dim()[0]):
            for col in range(cute.arch.thread_idx()[0], x.shape[1], THREADS):
                value = x[row, col].to(Float32) * scale
                if cutlass.const_expr(y is not None):
                    value += y[row, col].to(Float32)  # type: ignore[index]
                if cutlass.const_expr(self.clamps):
                    value = cute.arch.fmax(value, 0.0)
                out[row, col] = value.to(out.element_type)


def build(dtype: str, adds: bool, clamps: bool) -> tuple[ScaleAdd, tuple]:
    """The manifest's entry. It takes one combination of params, and returns the kernel with its fake arguments."""
    element = {"bf16": cutlass.BFloat16, "fp32": Float32}[dtype]
    # Tensors that share a symbol must agree on that extent.
    shape = (cute.sym_int(symbol="rows"), cute.sym_int(symbol="cols"))

    def matrix() -> cute.Tensor:
        return make_fake_tensor(element, shape, (cute.sym_int64(), 1), assumed_align=element.width // 8)

    return ScaleAdd(clamps), (matrix(), matrix(), matrix() if adds else None, Float32(1), Int32(1), make_fake_stream())
