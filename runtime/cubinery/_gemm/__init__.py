"""The GEMM calls: their signatures, their checks and the choice of a kernel."""
