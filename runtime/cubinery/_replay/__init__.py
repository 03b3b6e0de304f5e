"""`cute.compile` as a look-up among captured kernels. These modules import the DSL, and never run its compiler."""
