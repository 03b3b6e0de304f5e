"""Runs artifacts on a GPU against a float64 reference. Only `command`, `record` and `pool` work without torch."""
