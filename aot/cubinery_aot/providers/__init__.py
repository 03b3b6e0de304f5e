"""Providers turn variants into DSL functions."""
