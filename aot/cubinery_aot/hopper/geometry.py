"""Everything about a kernel that is fixed at build time: tile, warps, registers and the use of shared memory.

`tile_m`, `tile_n`, `operand_a` and `operand_b` are in the MMA's frame: with `swap_ab`, its A is the problem's B and its
m the problem's n. An MMA always has 64 rows. A tile of fewer loads and stores only its own, and the MMA computes the
other rows, which are discarded, from whatever follows in the stage.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import gcd

from cubinery._spec.formats import BITS, FP8
from cubinery._spec.variant import VECTORS, Variant
from cubinery_aot.hopper.smem import SmemAllocator, SmemLayout

MAX_STAGES = 16
GATHER_WARPS = 2
#: Registers that a consumer needs beside its accumulators: the minimum, and enough never to spill.
SPARE_REGISTERS, _AMPLE_REGISTERS = 32, 40
QUEUE_DEPTH, QUEUE_ITEM_BYTES = 4, 32
#: Offsets in the control block. A stage has three barriers; a slot of the queue, and a warpgroup's split K, have two.
_control = SmemAllocator()
PIPELINE_OFFSET = _control.allocate(MAX_STAGES * 3 * 8)
QUEUE_OFFSET = _control.allocate(QUEUE_DEPTH * (2 * 8 + QUEUE_ITEM_BYTES))
REDUCTION_OFFSET = _control.allocate(4 * 2 * 8)
CONTROL_BYTES = _control.used
#: FP8 MMAs lose low bits as they accumulate, so `exact` moves their sum to fp32 after this many products.
PROMOTION_K = 128
#: The height of the small TMA boxes that load a tile on the matrix's edge. A box costs as much as 8 lines outside it.
EDGE_LINES = 32
#: With up to this many lines outside the matrix, one whole box is cheaper than several small ones.
TOLERATED_LINES = 16


@dataclass(frozen=True)
class Operand:
    """A or B, as one stage holds it."""

    #: The tensors that fill the tile, side by side: two for the gate and up halves of a weight.
    names: tuple[str, ...]
    dtype: str
    extent: int
    k_major: bool
    layout: SmemLayout
    #: How many CTAs of the cluster load a slice each and multicast it.
    multicast: int

    @property
    def box_lines(self) -> int:
        return self.layout.outer // self.multicast // (len(self.names) if self.k_major else 1)

    @property
    def edge_lines(self) -> int:
        """Of the smaller boxes in which a slice on the matrix's edge is loaded; 0 if it has none."""
        return EDGE_LINES if self.k_major and self.box_lines > EDGE_LINES + TOLERATED_LINES else 0

    @property
    def skips_lines(self) -> bool:
        """Whether a tile that is contiguous in k can leave out some of its lines."""
        return bool(self.edge_lines) or self.multicast > 1


@dataclass(frozen=True)
class Subtile:
    """An epilogue subtile: the 64 rows by `width` of C or of a result that a warpgroup handles in one step."""

    name: str
    dtype: str
    width: int
    cols_contiguous: bool
    #: How many of the 64 are the tile's.
    height: int

    @property
    def box_lines(self) -> int:
        return self.height if self.cols_contiguous else self.width

    @property
    def registers(self) -> int:
        """For a thread's share, with values narrower than fp32 in pairs."""
        return self.width // (2 if self.dtype == "fp32" else 4)

    @property
    def layout(self) -> SmemLayout:
        inner, outer = (self.width, 64) if self.cols_contiguous else (64, self.width)
        return SmemLayout(inner, outer, BITS[self.dtype])


def footprint(subtiles: list[Subtile]) -> int:
    return sum(subtile.layout.footprint for subtile in subtiles)


def subtile_offset(subtiles: list[Subtile], subtile: Subtile) -> int:
    return footprint(subtiles[: subtiles.index(subtile)])


class Geometry:
    def __init__(self, variant: Variant) -> None:
        assert variant.tile and variant.cluster
        self.variant = v = variant
        self.swap = bool(v.swap_ab)
        order = -1 if self.swap else 1
        self.tile_m, self.tile_n = variant.tile[:2][::order]
        self.tile_k = variant.tile[2]
        self.cluster_m, self.cluster_n = variant.cluster[::order]
        #: A cluster is `splits` groups, each for a part of k, of `multicast_size` CTAs that multicast to each other.
        self.multicast_size, self.splits = self.cluster_m * self.cluster_n, v.split_k or 1
        self.cluster_size = self.multicast_size * self.splits

        #: Warpgroups that share a tile. With pingpong two warpgroups take turns, each with a tile of its own.
        self.tile_warpgroups = 1 if v.pingpong or self.tile_m <= 64 else 3 if self.tile_m == 192 else 2
        self.turns = 2 if v.pingpong else 1
        self.consumers = self.turns * self.tile_warpgroups
        self.threads = 128 * (self.consumers + 1)
        #: MMA blocks of 64 rows for each warpgroup.
        self.m_blocks = max(1, self.tile_m // 64 // self.tile_warpgroups)
        #: A concatenated gate puts the gate's columns in the left half of the tile and the up's in the right.
        self.parts = 2 if v.gate_layout == "concat" else 1
        self.part_n = self.tile_n // self.parts

        self.promotes = v.dtype in FP8 and not v.block_scaled and v.accumulate == "exact"
        #: Block-scaled B is widened to bf16 in registers. Other CTA-scaled operands get a launch of their own.
        self.widens = v.block_scaled and self.swap
        self.operand_a, self.operand_b = self._operands()[::order]
        self.scales = self._scales()
        stage = SmemAllocator()
        stage.allocate(self.operand_a.layout.footprint)
        self.b_offset = stage.allocate(self.operand_b.layout.footprint)
        self.scales_offset = stage.allocate(self.scales.footprint if self.scales else 0)
        self.stage_bytes = stage.used

        self.vectors = [name for name in VECTORS if name in v.epilogue]
        self.vector_bytes = 4 * sum(map(self.vector_length, self.vectors))
        #: One warpgroup's accumulators, as another CTA receives them.
        self.partial_bytes = self.m_blocks * 64 * self.tile_n * 4
        self._divide_shared_memory()

    def _operands(self) -> tuple[Operand, Operand]:
        v = self.variant
        assert v.tile and v.cluster
        scaled = v.block_scaled

        def operand(names: tuple[str, ...], dtype: str, extent: int, major: str, multicast: int) -> Operand:
            bits = BITS[dtype]
            layout = (
                SmemLayout(self.tile_k, extent, bits)
                if major == "k"
                else SmemLayout(extent, self.tile_k, bits, len(names))
            )
            return Operand(names, dtype, extent, major == "k", layout, multicast)

        b_dtype = "bf16" if scaled and not self.widens else v.b_dtype
        return (
            operand(("a",), "bf16" if scaled else v.dtype, v.tile[0], v.layout[0], 1 if v.gathers else v.cluster[1]),
            operand(self.part_names("b"), b_dtype, v.tile[1], v.layout[1], v.cluster[0]),
        )

    def _scales(self) -> SmemLayout | None:
        """B's scales for one stage: 512 bytes, seen as four lines, for every four scale blocks."""
        vec_size = self.variant.sf_vec_size
        return SmemLayout(32, self.tile_k // vec_size, 32) if self.widens and vec_size else None

    def part_names(self, name: str) -> tuple[str, ...]:
        return (name, f"{name}_up")[: self.parts]

    def along_cols(self, vector: str) -> bool:
        return vector.startswith("rowvec") != self.swap

    def vector_length(self, vector: str) -> int:
        return self.tile_n if self.along_cols(vector) else 64 * self.m_blocks

    def _subtiles(self, cols: int) -> tuple[list[Subtile], list[Subtile]]:
        """What an epilogue step of `cols` columns reads, and what it writes."""
        v, rows = self.variant, min(self.tile_m, 64)

        def subtiles(term: str) -> list[Subtile]:
            dtype, major = getattr(v, f"{term}_dtype"), getattr(v, f"{term}_major")
            names = self.part_names(term) if dtype else ()
            return [Subtile(name, dtype, cols, (major == "n") != self.swap, rows) for name in names]

        out_cols = cols // 2 if v.gate_layout == "interleaved" else cols
        out = Subtile("out", v.out_dtype, out_cols, (v.layout[2] == "n") != self.swap, rows)
        old = [replace(out, name="old_out")] if "add_to_output" in v.epilogue else []
        return subtiles("c") + old, [*subtiles("preact"), out]

    def _divide_shared_memory(self) -> None:
        """Stages come first. What they leave goes to wider epilogue steps, then to more staging buffers."""
        inbox_bytes = -(-self.tile_warpgroups // self.splits) * (self.splits - 1) * self.partial_bytes
        # The MMA of a tile below 64 rows can read past the end of the last stage.
        overrun = max(0, (64 - self.tile_m) * self.operand_a.layout.swizzle_bytes - self.operand_b.layout.footprint)
        free = (
            self.variant.architecture.shared_bytes
            - CONTROL_BYTES
            - self.consumers * self.vector_bytes
            - inbox_bytes
            - overrun
        )
        narrowest = 32 if self.variant.gate_layout == "interleaved" or self.variant.out_dtype == "e2m1" else 16
        # A step's C and vectors need registers beside the accumulators.
        widest = 32 if self.variant.epilogue and self.m_blocks * self.tile_n > 320 else 64
        widths = [cols for cols in (64, 32, 16) if self.part_n % cols == 0 and narrowest <= cols <= widest]
        widths = widths or [gcd(self.part_n, 16)]

        def buffer_bytes(cols: int) -> int:
            return self.consumers * footprint(self._subtiles(cols)[1])

        def steps_per_stage(cols: int) -> int:
            return self.stage_bytes // max(1, self.tile_warpgroups * footprint(self._subtiles(cols)[0]))

        widths = [cols for cols in widths if steps_per_stage(cols)] or widths[-1:]
        self.max_stages = min(MAX_STAGES, (free - 2 * buffer_bytes(widths[-1])) // self.stage_bytes)
        self.stages = self.variant.stages or self.max_stages
        free -= self.stages * self.stage_bytes

        self.subtile_n = next((cols for cols in widths if 2 * buffer_bytes(cols) <= free), widths[-1])
        self.sources, self.results = self._subtiles(self.subtile_n)
        #: The (block, first column) of each step.
        self.steps = [(b, col) for b in range(self.m_blocks) for col in range(0, self.part_n, self.subtile_n)]
        self.steps_per_stage = steps_per_stage(self.subtile_n)
        self.buffers = max(2, min(free // buffer_bytes(self.subtile_n), len(self.steps)))

        smem = SmemAllocator()
        smem.allocate(self.stages * self.stage_bytes + overrun)
        self.inbox_offset = smem.allocate(inbox_bytes)
        self.staging_offset = smem.allocate(self.buffers * buffer_bytes(self.subtile_n), align=1024)
        self.vectors_offset = smem.allocate(self.consumers * self.vector_bytes)
        self.control_offset = smem.allocate(CONTROL_BYTES)
        self.smem_bytes = smem.used

    @property
    def source_stages(self) -> int:
        """Stages of the pipeline that a tile's C and old output pass through."""
        return -(-len(self.steps) // self.steps_per_stage) if self.sources else 0

    @property
    def deferred_steps(self) -> int:
        """Steps whose results wait in registers for the next tile's main loop. Pingpong hides its stores anyway."""
        if (
            self.tile_warpgroups == 1
            or self.splits > 1
            or self.promotes
            or self.widens
            or self.variant.scheduler == "grid"
        ):
            return 0
        spare = self.consumer_registers - self.accumulator_registers - _AMPLE_REGISTERS - 4 * len(self.vectors)
        return max(0, min(len(self.steps) - 1, spare // sum(subtile.registers for subtile in self.results)))

    @property
    def producer_registers(self) -> int:
        """Generous where the accumulators leave room, else the fewest with which the producers do not spill."""
        if self.accumulator_registers <= (96 if self.consumers == 3 else 128):
            return 72 if self.variant.gathers or self.consumers == 3 else 56
        if self.variant.gathers:
            return 56
        return 24 if self.accumulator_registers > 200 else 32 if self.consumers == 3 else 40

    @property
    def consumer_registers(self) -> int:
        # A CTA starts with an equal share for every warpgroup, and `setmaxnreg` only redistributes them.
        total = 512 // (self.consumers + 1) // 8 * 8 * (self.consumers + 1)
        return min(248, (total - self.producer_registers) // self.consumers // 8 * 8)

    @property
    def promotion_n(self) -> int:
        """The width of the FP8 MMAs' own accumulator: half the tile where a whole one would not fit."""
        return self.tile_n if (self.m_blocks + 1) * self.tile_n // 2 <= 192 else self.tile_n // 2

    @property
    def accumulator_registers(self) -> int:
        return (self.m_blocks * self.tile_n + (self.promotion_n if self.promotes else 0)) // 2
