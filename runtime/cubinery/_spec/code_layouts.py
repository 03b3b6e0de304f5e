"""How checkpoints store a matrix's 4-bit codes and zero points. The packing kernel takes these numbers."""

#: `(n, k)`, a byte each.
BYTES = 0
#: `(n, k)`, two to a byte along k, the first in the low half.
ROWS = 1
#: `(k / 8, n)` words of eight along k.
GPTQ = 2
#: `(k, n / 8)` words of eight along n, the even rows first.
AWQ = 3

#: Zero points are `(n, groups)`, a byte each. Or they are `(n / 8, groups)` words of eight along n: in order; in order,
#: with `GPTQ_OFFSET` taken off the word, so that a 0 borrows from the next one; or the even rows first.
ZERO_BYTES, ZERO_WORDS, GPTQ_ZERO_WORDS, AWQ_ZERO_WORDS = range(4)
GPTQ_OFFSET = 0x11111111
