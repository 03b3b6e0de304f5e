"""Adapters that put quack's and cuDNN's kernels behind the arguments of our operations."""
