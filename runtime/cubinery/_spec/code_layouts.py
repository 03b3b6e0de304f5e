"""How checkpoints store a matrix's 4-bit codes. The packing kernel takes one of these numbers."""

#: `(n, k)`, a byte each.
BYTES = 0
#: `(n, k)`, two to a byte along k, the first in the low half.
ROWS = 1
#: `(k / 8, n)` words of eight along k.
GPTQ = 2
#: `(k, n / 8)` words of eight along n, the even rows first.
AWQ = 3
