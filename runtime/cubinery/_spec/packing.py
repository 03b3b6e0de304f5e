"""The private order of a packed 4-bit weight. Each matrix is one run of bytes:

    codes    `n` rows. Sixteen bytes hold 32 codes along k as four words, one for each thread of an MMA's quad. Nibble
             `i` of word `q` is code `8 * (i % 4) + 2 * q + i // 4`, so that one mask gives a register of the MMA
    factor   16 bytes, which start with the fp32 scale of the whole matrix
    scales   a panel for each 128 along k, or a single one if a group is all of k. A panel has a record for each 32
             rows: their scales, row by row, and then any zero points in the same order, two to a byte

So a tile can start at any row, and a stage's scales are one copy for each panel. Padding is zero.
"""

from typing import Any, NamedTuple

#: Raise it with any change to the order. A weight and a kernel each state theirs.
VERSION = 1
CHUNK_K, PANEL_K, RECORD_ROWS, FACTOR_BYTES = 32, 128, 32, 16


class PackedFormat(NamedTuple):
    scale_bytes: int
    #: The extents along k that can share a scale.
    groups: tuple[int, ...]
    zeros: bool = False
    factor: bool = False

    def record_bytes(self, group: int, zeros: bool) -> int:
        return RECORD_ROWS * (PANEL_K // group) * (2 * self.scale_bytes + zeros) // 2


#: By the `b_dtype` of a variant.
PACKED = {
    "int4": PackedFormat(2, (128, 64, 32), zeros=True),
    "mxfp4": PackedFormat(1, (32,)),
    "nvfp4": PackedFormat(1, (16,), factor=True),
}


class Packing(NamedTuple):
    """All that is needed to read a matrix's bytes. A call carries it as text, which torch's operators can take."""

    format: str
    n: int
    k: int
    #: 0 for all of k.
    group: int
    scale_dtype: str
    zeros: bool
    version: int = VERSION

    def __str__(self) -> str:
        zeros = "zeros" if self.zeros else "symmetric"
        return f"{self.version} {self.format} {self.n} {self.k} {self.group} {self.scale_dtype} {zeros}"

    @staticmethod
    def parse(text: str) -> "Packing":
        version, format, n, k, group, scale_dtype, zeros = text.split()
        return Packing(format, int(n), int(k), int(group), scale_dtype, zeros == "zeros", int(version))

    @property
    def row_bytes(self) -> int:
        return -(-self.k // CHUNK_K) * (CHUNK_K // 2)

    @property
    def panels(self) -> int:
        return max(1, -(-self.k // PANEL_K)) if self.group else 1

    @property
    def records(self) -> int:
        return max(1, -(-self.n // RECORD_ROWS))

    @property
    def record_bytes(self) -> int:
        return PACKED[self.format].record_bytes(self.group or PANEL_K, self.zeros)

    @property
    def panel_bytes(self) -> int:
        return self.records * self.record_bytes

    @property
    def scales_offset(self) -> int:
        """On a cache line, as the codes are."""
        return -(-(self.n * self.row_bytes + FACTOR_BYTES) // 128) * 128

    @property
    def nbytes(self) -> int:
        return -(-(self.scales_offset + self.panels * self.panel_bytes) // 128) * 128


class Packed:
    """What the calls know of `cubinery.torch.PackedWeight`."""

    def _as_arguments(self, arguments: tuple, keywords: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        raise NotImplementedError


def unpacked(arguments: tuple, keywords: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
    """If B is packed, the same call with its bytes and the keyword `packing`."""
    b = arguments[1] if len(arguments) > 1 else keywords.get("b")
    for weight in b if isinstance(b, (tuple, list)) else (b,):
        if isinstance(weight, Packed):
            return weight._as_arguments(arguments, keywords)
    return None
