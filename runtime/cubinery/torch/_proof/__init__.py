"""What a module computes, found by following its `forward`."""
