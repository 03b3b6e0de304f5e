"""Runs artifacts on a GPU against a float64 reference. Only the workers import torch, through `session`."""
