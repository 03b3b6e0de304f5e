"""Runs a workload with no GPU, to find the `cute.compile` calls that it makes. Use it in a fork: it patches torch."""
