"""Our Hopper GEMM. `kernel` shows the whole; `geometry` and `tilings` need no DSL."""
