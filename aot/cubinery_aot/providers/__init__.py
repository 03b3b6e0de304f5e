"""Providers turn variants into DSL functions. `hopper` and `upstream` build on `base` and `arguments`."""
