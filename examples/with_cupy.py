"""CuPy arrays on CuPy's current stream, with the default kernels and without torch."""

from __future__ import annotations

import sys

import cupy

import cubinery


def main() -> None:
    random = cupy.random.default_rng(0)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        # Small integers, so that the product has one right value.
        x, w, bias = (random.integers(-2, 3, shape).astype(cupy.float16) for shape in ((3000, 256), (1001, 256), 1001))
        y = cubinery.gemm(x, w, rowvec_bias=bias)
        out = cupy.empty((3000, 1000), cupy.float16)
        cubinery.gemm(x, w[:1000], out=out, alpha=0.5)
        product = x.astype(cupy.float64) @ w.T.astype(cupy.float64)
        wrong = int((y != product + bias).sum() + (out != product[:, :1000] / 2).sum())
        stream.synchronize()
    print(
        f"{type(y).__module__} result of shape {y.shape}: {wrong} wrong values; torch loaded: {'torch' in sys.modules}"
    )
    if wrong:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
