"""Everything about a kernel that is fixed at build time: warps, registers and the map of shared memory.

The kernel computes a tile of `rows` by `cols`, the M and N of its MMAs. Those are the problem's m and n, or with
`swap_ab` its n and m. An MMA always has 64 rows. A short tile loads and stores fewer, and for the rest the MMA reads
whatever follows them in the stage.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import gcd

from cubinery._spec.variant import BITS, FP8, VECTORS, Variant
from cubinery_aot.hopper.panels import Panels

SHARED_BYTES = 227 * 1024
MAX_STAGES = 16
GATHER_WARPS = 2
#: Registers that a consumer needs beside its accumulators, at least and to be at ease.
SPARE_REGISTERS, _AMPLE_REGISTERS = 32, 40
#: The barriers and the work queue.
CONTROL_BYTES = 640
#: FP8 MMAs lose low bits as they accumulate, so `exact` moves their sum to fp32 after this many products.
PROMOTION_DEPTH = 128
#: Each box costs TMA about as much as eight lines outside the matrix do.
EDGE_LINES = 32
#: So many lines outside the matrix cost less than the small boxes that would leave them out.
TOLERATED_LINES = 16


@dataclass(frozen=True)
class Operand:
    """A or B, as one stage holds it."""

    #: The tensors that fill the tile, side by side: two for the gate and up halves of a weight.
    names: tuple[str, ...]
    dtype: str
    extent: int
    k_major: bool
    panels: Panels
    #: How many blocks of the cluster load a slice each and multicast it.
    sharers: int

    @property
    def box_lines(self) -> int:
        return self.panels.outer // self.sharers // (len(self.names) if self.k_major else 1)

    @property
    def edge_lines(self) -> int:
        """Of the smaller boxes in which a slice on the matrix's edge is loaded; 0 if it has none."""
        return EDGE_LINES if self.k_major and self.box_lines > EDGE_LINES + TOLERATED_LINES else 0

    @property
    def skips_lines(self) -> bool:
        """Whether a tile that is contiguous in k can leave out some of its lines."""
        return bool(self.edge_lines) or self.sharers > 1


@dataclass(frozen=True)
class Piece:
    """The 64 rows of C or of a result that one warpgroup handles in one step of the epilogue."""

    name: str
    dtype: str
    cols: int
    cols_contiguous: bool
    #: How many of the 64 are the tile's.
    rows: int

    @property
    def box_lines(self) -> int:
        return self.rows if self.cols_contiguous else self.cols

    @property
    def registers(self) -> int:
        """For a thread's share, with values narrower than fp32 in pairs."""
        return self.cols // (2 if self.dtype == "fp32" else 4)

    @property
    def panels(self) -> Panels:
        inner, outer = (self.cols, 64) if self.cols_contiguous else (64, self.cols)
        return Panels(inner, outer, BITS[self.dtype])


def footprint(pieces: list[Piece]) -> int:
    return sum(piece.panels.footprint for piece in pieces)


def piece_offset(pieces: list[Piece], piece: Piece) -> int:
    return footprint(pieces[: pieces.index(piece)])


class Geometry:
    def __init__(self, variant: Variant) -> None:
        assert variant.tile and variant.cluster
        self.variant = v = variant
        self.swap = bool(v.swap_ab)
        order = -1 if self.swap else 1
        self.rows, self.cols = variant.tile[:2][::order]
        self.depth = variant.tile[2]
        self.cluster_rows, self.cluster_cols = variant.cluster[::order]
        #: A cluster is `splits` groups, each for a part of k, of `sharing` blocks that multicast to each other.
        self.sharing, self.splits = self.cluster_rows * self.cluster_cols, v.split_k or 1
        self.cluster_size = self.sharing * self.splits

        #: Warpgroups that share a tile. With pingpong there are two teams of one, which take turns.
        self.team_size = 1 if v.pingpong or self.rows <= 64 else 3 if self.rows == 192 else 2
        self.teams = 2 if v.pingpong else 1
        self.consumers = self.teams * self.team_size
        self.threads = 128 * (self.consumers + 1)
        #: MMA blocks of 64 rows for each warpgroup.
        self.blocks = max(1, self.rows // 64 // self.team_size)
        #: A concatenated gate puts the gate's columns in the left half of the tile and the up's in the right.
        self.parts = 2 if v.gate_layout == "concat" else 1
        self.part_cols = self.cols // self.parts

        self.promotes = v.dtype in FP8 and v.op != "gemm_amax" and v.accumulate == "exact"
        #: Block-scaled B is widened to bf16 in registers. Other block-scaled operands get a launch of their own.
        self.widens = v.op == "gemm_amax" and self.swap
        self.row_operand, self.col_operand = self._operands()[::order]
        self.scales = self._scales()
        self.col_offset = self.row_operand.panels.footprint
        self.scales_offset = self.col_offset + self.col_operand.panels.footprint
        self.stage_bytes = self.scales_offset + (self.scales.footprint if self.scales else 0)

        self.vectors = [name for name in VECTORS if name in v.epilogue]
        self.vector_bytes = 4 * sum(map(self.vector_length, self.vectors))
        #: One warpgroup's accumulators, as another block receives them.
        self.share_bytes = self.blocks * 64 * self.cols * 4
        self._divide_shared_memory()

    def _operands(self) -> tuple[Operand, Operand]:
        v = self.variant
        assert v.tile and v.cluster
        scaled = v.op == "gemm_amax"

        def operand(names: tuple[str, ...], dtype: str, extent: int, major: str, sharers: int) -> Operand:
            bits = BITS[dtype]
            panels = Panels(self.depth, extent, bits) if major == "k" else Panels(extent, self.depth, bits, len(names))
            return Operand(names, dtype, extent, major == "k", panels, sharers)

        b_dtype = "bf16" if scaled and not self.widens else v.b_dtype
        return (
            operand(("a",), "bf16" if scaled else v.dtype, v.tile[0], v.layout[0], 1 if v.gathers else v.cluster[1]),
            operand(self.part_names("b"), b_dtype, v.tile[1], v.layout[1], v.cluster[0]),
        )

    def _scales(self) -> Panels | None:
        """B's scales for one stage: 512 bytes, seen as four lines, for every four scale blocks."""
        vec_size = self.variant.sf_vec_size
        return Panels(32, self.depth // vec_size, 32) if self.widens and vec_size else None

    def part_names(self, name: str) -> tuple[str, ...]:
        return (name, f"{name}_up")[: self.parts]

    def along_cols(self, vector: str) -> bool:
        return vector.startswith("rowvec") != self.swap

    def vector_length(self, vector: str) -> int:
        return self.cols if self.along_cols(vector) else 64 * self.blocks

    def _pieces(self, cols: int) -> tuple[list[Piece], list[Piece]]:
        """What an epilogue step of `cols` columns reads, and what it writes."""
        v, rows = self.variant, min(self.rows, 64)

        def pieces(term: str) -> list[Piece]:
            dtype, major = getattr(v, f"{term}_dtype"), getattr(v, f"{term}_major")
            names = self.part_names(term) if dtype else ()
            return [Piece(name, dtype, cols, (major == "n") != self.swap, rows) for name in names]

        out_cols = cols // 2 if v.gate_layout == "interleaved" else cols
        out = Piece("out", v.out_dtype, out_cols, (v.layout[2] == "n") != self.swap, rows)
        old = [replace(out, name="old_out")] if "add_to_output" in v.epilogue else []
        return pieces("c") + old, [*pieces("preact"), out]

    def _divide_shared_memory(self) -> None:
        """Stages come first. What they leave goes to wider epilogue steps, then to more staging buffers."""
        inbox_bytes = -(-self.team_size // self.splits) * (self.splits - 1) * self.share_bytes
        # The MMA of a short tile reads on from the last stage too.
        overrun = max(0, (64 - self.rows) * self.row_operand.panels.span - self.col_operand.panels.footprint)
        free = SHARED_BYTES - CONTROL_BYTES - self.consumers * self.vector_bytes - inbox_bytes - overrun
        narrowest = 32 if self.variant.gate_layout == "interleaved" or self.variant.out_dtype == "e2m1" else 16
        # A step's C and vectors need registers beside the accumulators.
        widest = 32 if self.variant.epilogue and self.blocks * self.cols > 320 else 64
        widths = [cols for cols in (64, 32, 16) if self.part_cols % cols == 0 and narrowest <= cols <= widest]
        widths = widths or [gcd(self.part_cols, 16)]

        def buffer_bytes(cols: int) -> int:
            return self.consumers * footprint(self._pieces(cols)[1])

        def steps_per_slot(cols: int) -> int:
            return self.stage_bytes // max(1, self.team_size * footprint(self._pieces(cols)[0]))

        widths = [cols for cols in widths if steps_per_slot(cols)] or widths[-1:]
        self.max_stages = min(MAX_STAGES, (free - 2 * buffer_bytes(widths[-1])) // self.stage_bytes)
        self.stages = self.variant.stages or self.max_stages
        free -= self.stages * self.stage_bytes

        self.step_cols = next((cols for cols in widths if 2 * buffer_bytes(cols) <= free), widths[-1])
        self.sources, self.results = self._pieces(self.step_cols)
        #: The (block, first column) of each step.
        self.steps = [(b, col) for b in range(self.blocks) for col in range(0, self.part_cols, self.step_cols)]
        self.steps_per_slot = steps_per_slot(self.step_cols)
        self.buffers = max(2, min(free // buffer_bytes(self.step_cols), len(self.steps)))

        self.inbox_offset = self.stages * self.stage_bytes + overrun
        self.staging_offset = self.inbox_offset + inbox_bytes
        self.vectors_offset = self.staging_offset + self.buffers * buffer_bytes(self.step_cols)
        self.control_offset = self.vectors_offset + self.consumers * self.vector_bytes
        self.shared_bytes = self.control_offset + CONTROL_BYTES

    @property
    def source_slots(self) -> int:
        """Slots of the ring that a tile's C and old output pass through."""
        return -(-len(self.steps) // self.steps_per_slot) if self.sources else 0

    @property
    def held_steps(self) -> int:
        """Steps whose results wait in registers for the next tile's main loop. Pingpong hides its stores anyway."""
        if self.team_size == 1 or self.splits > 1 or self.promotes or self.widens or self.variant.scheduler == "grid":
            return 0
        spare = self.consumer_registers - self.accumulator_registers - _AMPLE_REGISTERS - 4 * len(self.vectors)
        return max(0, min(len(self.steps) - 1, spare // sum(piece.registers for piece in self.results)))

    @property
    def producer_registers(self) -> int:
        """Ample where the accumulators allow; else what the loads can just do with."""
        if self.accumulator_registers <= (96 if self.consumers == 3 else 128):
            return 72 if self.variant.gathers or self.consumers == 3 else 56
        if self.variant.gathers:
            return 56
        return 24 if self.accumulator_registers > 200 else 32 if self.consumers == 3 else 40

    @property
    def consumer_registers(self) -> int:
        # A block starts with an equal share for every warpgroup, and can only pass those registers around.
        total = 512 // (self.consumers + 1) // 8 * 8 * (self.consumers + 1)
        return min(248, (total - self.producer_registers) // self.consumers // 8 * 8)

    @property
    def promotion_cols(self) -> int:
        """The width of the FP8 MMAs' own accumulator: half the tile where a whole one would not fit."""
        return self.cols if (self.blocks + 1) * self.cols // 2 <= 192 else self.cols // 2

    @property
    def accumulator_registers(self) -> int:
        return (self.blocks * self.cols + (self.promotion_cols if self.promotes else 0)) // 2
