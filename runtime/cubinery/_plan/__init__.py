"""Launch plans: a kernel's host function, as data."""
