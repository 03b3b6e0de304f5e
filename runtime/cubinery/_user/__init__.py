"""Calls of users' own kernels."""
