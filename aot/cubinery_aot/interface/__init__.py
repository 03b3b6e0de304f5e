"""What a kernel is written against. `hopper` and `upstream` build on this, and `providers` on those."""
