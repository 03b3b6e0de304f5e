"""Everything about a kernel that is fixed at build time: tile, warps, registers and the use of shared memory.

`tile_m`, `tile_n`, `operand_a` and `operand_b` are in the MMA's frame: with `swap_ab`, its A is the problem's B and its
m the problem's n. An MMA always has 64 rows. A tile of fewer loads and stores only its own, and the MMA computes the
other rows, which are discarded, from whatever follows in the stage.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import gcd

from cubinery._spec.block_scales import SCALE_BLOCK
from cubinery._spec.formats import BITS, FP8
from cubinery._spec.packing import PACKED, PANEL_K, RECORD_ROWS
from cubinery._spec.variant import VECTORS, Variant
from cubinery_aot.hopper.smem import SmemAllocator, SmemLayout

MAX_STAGES, _AMPLE_STAGES, _AMPLE_BYTES = 16, 5, 144 * 1024
GATHER_WARPS = 2
#: Registers that a consumer needs beside its accumulators: the minimum, and enough never to spill.
SPARE_REGISTERS, _AMPLE_REGISTERS = 32, 40
#: And for stochastic rounding.
_HASH_REGISTERS = 16
QUEUE_DEPTH, QUEUE_ITEM_BYTES = 4, 32
#: Offsets in the control block. A stage has three barriers; a slot of the queue two, and split K five.
_control = SmemAllocator()
PIPELINE_OFFSET = _control.allocate(MAX_STAGES * 3 * 8)
QUEUE_OFFSET = _control.allocate(QUEUE_DEPTH * (2 * 8 + QUEUE_ITEM_BYTES))
REDUCTION_OFFSET = _control.allocate(5 * 8)
CONTROL_BYTES = _control.used
#: After a warpgroup's vectors, for a reduction with `swap_ab`: each warp's totals of a step's columns.
COLUMN_TOTALS_BYTES = 4 * 64 * 4
#: A larger split-K inbox overlays the stages, rather than taking their room.
_MAX_OWN_INBOX_BYTES = 32 * 1024
#: The assembler fits one MMA's accumulators into the 128 registers with which each of 512 threads starts.
_MAX_MMA_N_OF_THREE = 192
#: FP8 MMAs lose low bits as they accumulate, so `exact` moves their sum to fp32 after this many products.
PROMOTION_K = 128
#: A TMA box costs as much as this many lines outside the matrix, so up to so many are not worth smaller boxes.
TOLERATED_LINES = 8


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
        return 0 if not self.k_major or self.box_lines <= 24 else 16 if self.box_lines <= 48 else 32

    @property
    def skips_lines(self) -> bool:
        """Whether a tile that is contiguous in k can leave out some of its lines."""
        return bool(self.edge_lines) or self.multicast > 1


@dataclass(frozen=True)
class Subtile:
    """An epilogue subtile: the 64 rows by `width` of C or of a result that a warpgroup handles in one step."""

    tensor: str
    dtype: str
    width: int
    cols_contiguous: bool
    #: Of one TMA box. A tile that ends inside its last subtile stores only the boxes before its end.
    box_lines: int
    #: Of a matrix with the gate's columns and then the up's: 0 or 1.
    half: int | None = None
    #: The type of which each of its fp32 words holds a pair.
    packs: str | None = None

    @property
    def name(self) -> str:
        return self.tensor + ".up" * bool(self.half)

    @property
    def registers(self) -> int:
        """For a thread's share, with values narrower than fp32 in pairs."""
        return self.width // (2 if self.dtype == "fp32" else 4)

    @property
    def layout(self) -> SmemLayout:
        inner, outer = (self.width, 64) if self.cols_contiguous else (64, self.width)
        return SmemLayout(inner, outer, BITS[self.dtype])


@dataclass(frozen=True)
class ScaleSlot:
    """The fp32 scales of one stage: for each block of k, those of the tokens and then those of the weight."""

    blocks: int
    tokens: int
    weights: int
    #: So many rows of the weight's tile always share a scale.
    weight_granule: int

    @property
    def block_bytes(self) -> int:
        return 4 * (self.tokens + -(-self.weights // 4) * 4)

    @property
    def bytes(self) -> int:
        return self.blocks * self.block_bytes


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

        merges = v.operation.merges == 2
        #: An interleaved gate merges neighbouring columns or, with `swap_ab`, deals the weight's rows out to two parts.
        self.merges_cols, self.deals_rows = (
            v.gate_layout == "interleaved" and merges and self.swap == it for it in (False, True)
        )
        #: A concatenated gate halves the tile across the weight: one part is the gate's, and the other the up's.
        self.parts = 2 if v.halves_b or self.deals_rows else 1
        self.part_m = self.tile_m // (self.parts if self.swap else 1)
        self.part_n = self.tile_n // (1 if self.swap else self.parts)

        #: Warpgroups that share a tile. With pingpong two warpgroups take turns, each with a tile of its own.
        self.tile_warpgroups = 1 if v.pingpong or self.part_m <= 64 else 3 if self.part_m == 192 else 2
        self.turns = 2 if v.pingpong else 1
        self.consumers = self.turns * self.tile_warpgroups
        self.threads = 128 * (self.consumers + 1)
        #: A warpgroup's blocks of 64 rows, in each part.
        self.m_blocks = max(1, self.part_m // 64 // self.tile_warpgroups)
        #: The rows at which its MMAs start, counted from its first, in the order of its accumulators.
        self.mma_rows = [64 * it + part for it in range(self.m_blocks) for part in range(0, self.tile_m, self.part_m)]

        self.promotes = v.dtype in FP8 and not v.block_scaled and v.accumulate == "exact"
        #: Block-scaled B is widened to bf16 in registers. Other block-scaled operands get a launch of their own.
        self.widens = v.block_scaled and self.swap
        #: A packed weight is dequantised in registers.
        self.packed = PACKED.get(v.b_dtype)
        #: Which main loop.
        self.multiplies = "packed" if self.packed else "scaled" if v.b_scale else "plain"
        self.reduces_rows = any(term.reduced for term in v.terms)
        #: The problem's A and B.
        self.tokens, self.weight = self._operands()
        self.operand_a, self.operand_b = (self.tokens, self.weight)[::order]
        self.scales = self._scales()
        self.scale_slot = self._scale_slot()
        self.scale_warps = int(bool(self.scale_slot) and not v.gathers)
        stage = SmemAllocator()
        stage.allocate(self.operand_a.layout.footprint)
        self.b_offset = stage.allocate(self.operand_b.layout.footprint)
        self.scales_offset = stage.allocate(self.scales.footprint if self.scales else self._packed_scale_bytes())
        self.stage_bytes = stage.used

        vectors = {term.name: term.axes for term in v.terms if term.role == "input" and len(term.axes) == 1}
        #: Each one's axis.
        self.vectors = {name: vectors[name] for name in (*VECTORS, *vectors) if name in vectors}
        self.vector_bytes = 4 * sum(map(self.vector_length, self.vectors))
        self.vector_bytes += COLUMN_TOTALS_BYTES * (self.swap and any(term.partials for term in v.terms))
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

    def _packed_scale_bytes(self) -> int:
        """A slot for each panel and copy. The up half can start inside a record, and then touches one more."""
        if not self.packed:
            return 0
        self.scale_copies = ("b",) if self.deals_rows else self.part_names("b")
        self.scale_panels, copies = max(1, self.tile_k // PANEL_K), len(self.scale_copies)
        records = self.tile_m // copies // RECORD_ROWS + copies - 1
        self.scale_slot_bytes = records * self.packed.record_bytes(min(self.packed.groups), self.packed.zeros)
        return -(-self.scale_panels * copies * self.scale_slot_bytes // 1024) * 1024

    def _scale_slot(self) -> ScaleSlot | None:
        if not self.variant.b_scale:
            return None
        granule = 1 if self.variant.b_scale == "1x128" else gcd(self.weight.extent // self.parts, SCALE_BLOCK)
        tokens = self.tile_n if self.swap else max(self.tile_m, 64)
        return ScaleSlot(self.tile_k // SCALE_BLOCK, tokens, self.weight.extent // granule, granule)

    def part_names(self, name: str) -> tuple[str, ...]:
        return (name, f"{name}_up")[: self.parts]

    def along_cols(self, vector: str) -> bool:
        return (self.vectors[vector] == "n") != self.swap

    def vector_length(self, vector: str) -> int:
        return self.tile_n if self.along_cols(vector) else 64 * len(self.mma_rows)

    def _subtiles(self, cols: int) -> tuple[list[Subtile], list[Subtile]]:
        """What an epilogue step of `cols` columns reads, and what it writes."""
        v, stored = self.variant, gcd(cols, self.part_n)

        def subtiles(name: str, dtype: str, major: str, columns: float, box_cols: int) -> list[Subtile]:
            cols_contiguous = (major == "n") != self.swap
            whole = Subtile(name, dtype, cols, cols_contiguous, min(self.tile_m, 64) if cols_contiguous else box_cols)
            if columns < 1:
                return [replace(whole, width=cols // (3 - self.parts))] if columns else []
            if columns * self.parts == 2 and v.gate_layout == "interleaved":
                return [replace(whole, dtype="fp32", packs=dtype)]
            return [replace(whole, half=half) for half in (0, 1)] if columns * self.parts == 2 else [whole]

        sources, results = list[Subtile](), list[Subtile]()
        for term in v.terms:
            if term.reads_out:
                sources += subtiles("old_out", v.out_dtype, v.layout[2], 1, cols)
            elif term.axes == "mn" and term.strided:
                described, reads = (term.name, v.dtype_of(term.name), v.major_of(term.name)), term.role == "input"
                (sources if reads else results).extend(subtiles(*described, term.columns, cols if reads else stored))
        return sources, results + subtiles("out", v.out_dtype, v.layout[2], v.operation.columns, stored)

    def stored(self, tensor: str) -> list[Subtile]:
        return [subtile for subtile in self.results if subtile.tensor == tensor]

    @property
    def stores_columns(self) -> bool:
        """Whether each column of every result is a line of its own, so that a store can end at any of them."""
        return not any(subtile.cols_contiguous for subtile in self._subtiles(64)[1])

    def _steps(self, width: int) -> list[tuple[int, int]]:
        return [(block, col) for block in range(self.m_blocks) for col in range(0, self.part_n, width)]

    def _run_steps(self, width: int) -> int:
        """Steps that a warpgroup runs in one CTA. Split K deals them out, unless a row is reduced across them."""
        return -(-len(self._steps(width)) // (1 if self.reduces_rows else self.splits))

    def _subtile_widths(self) -> list[int]:
        """Those that the epilogue can use, the best first."""
        v = self.variant
        if v.has("out_scale"):
            return [SCALE_BLOCK * (1 + self.merges_cols)]
        halved = any(subtile.width < 64 for subtiles in self._subtiles(64) for subtile in subtiles)
        narrowest = 32 if halved or (v.out_dtype == "e2m1" and not self.swap) else 16
        # A step's C and vectors need registers beside the accumulators.
        widest = 32 if (v.epilogue or self.function_registers) and len(self.mma_rows) * self.tile_n > 320 else 64
        widths = [it for it in (64, 48, 32, 16) if narrowest <= it <= widest]
        if not self.stores_columns:
            widths = [it for it in widths if it != 48 and self.part_n % it == 0] or [16]

        def cost(width: int) -> tuple[int, int]:
            steps = self._run_steps(width)
            return (steps * width, steps) if self.splits > 1 else (steps, width)

        return sorted(widths, key=cost)

    def _divide_shared_memory(self) -> None:
        """Stages come first. What they leave goes to wider epilogue subtiles, then to more staging buffers."""
        # The MMA of a tile below 64 rows can read past the end of the last stage.
        overrun = max(0, (64 - self.tile_m) * self.operand_a.layout.swizzle_bytes - self.operand_b.layout.footprint)
        room = self.shared_bytes - CONTROL_BYTES - self.consumers * self.vector_bytes - overrun

        slot = self.scale_slot.bytes if self.scale_slot else 0

        def buffer_bytes(width: int) -> int:
            return self.consumers * footprint(self._subtiles(width)[1])

        def steps_per_stage(width: int) -> int:
            return self.stage_bytes // max(1, self.tile_warpgroups * footprint(self._subtiles(width)[0]))

        def run_bytes(width: int) -> int:
            return self._run_steps(width) * 64 * self.parts * width * 4

        def runs(width: int) -> int:
            return -(-len(self._steps(width)) // self._run_steps(width))

        def inbox_bytes(width: int) -> int:
            return -(-self.tile_warpgroups * runs(width) // self.splits) * (self.splits - 1) * run_bytes(width)

        def stages_beside(width: int, overlay: bool, buffers: int = 2) -> int:
            free, inbox = room - buffers * buffer_bytes(width), inbox_bytes(width)
            count = min(MAX_STAGES, (free - inbox * (not overlay)) // (self.stage_bytes + slot))
            return count if inbox + count * slot <= free else 0

        widths = self._subtile_widths()
        widths = [width for width in widths if steps_per_stage(width)] or [min(widths)]
        self.max_stages = max(stages_beside(width, True) for width in widths)
        # Each choice is a width and a count of buffers. A deep pipeline gives up its last stages for a better one.
        choices = [(width, 2) for width in widths]
        if not self._defers and not self.variant.pingpong:
            choices.insert(0, (widths[0], max(2, self._run_steps(widths[0]))))
        ample = min(self.max_stages, _AMPLE_STAGES - (self.tile_k * self.operand_b.layout.bits > 1024))
        if self.scale_slot and self.tile_warpgroups > 1:
            # These store nothing during the main loop, and gain more from buffers for the whole tile.
            ample = min(ample, -(-_AMPLE_BYTES // self.stage_bytes))
        depths = (stages_beside(width, inbox_bytes(width) > _MAX_OWN_INBOX_BYTES, count) for width, count in choices)
        self.stages = self.variant.stages or next((it for it in depths if it >= ample), self.max_stages)
        fitting = (width for width, count in choices if stages_beside(width, True, count) >= self.stages)
        self.subtile_n = width = next(fitting, min(widths))
        self.sources, self.results = self._subtiles(width)
        #: The (block, first column) of each step.
        self.steps = self._steps(width)
        self.steps_per_stage = steps_per_stage(width)
        self.runs, self.run_steps, self.run_bytes = runs(width), self._run_steps(width), run_bytes(width)
        inbox = inbox_bytes(width)
        self.inbox_overlays = inbox > _MAX_OWN_INBOX_BYTES or (inbox > 0 and stages_beside(width, False) < self.stages)

        smem = SmemAllocator()
        smem.allocate(max(self.stages * self.stage_bytes, inbox * self.inbox_overlays) + overrun)
        self.inbox_offset = 0 if self.inbox_overlays else smem.allocate(inbox)
        room -= self.stages * slot
        self.buffers = max(2, min((room + overrun - smem.used) // max(1, buffer_bytes(width)), self.run_steps))
        self.staging_offset = smem.allocate(self.buffers * buffer_bytes(width), align=1024)
        self.vectors_offset = smem.allocate(self.consumers * self.vector_bytes)
        self.scale_slots_offset = smem.allocate(self.stages * slot)
        self.control_offset = smem.allocate(CONTROL_BYTES)
        self.smem_bytes = smem.used

    @property
    def resident_ctas(self) -> int:
        """One warpgroup dequantises more slowly than memory delivers, so a small tile leaves room for another CTA."""
        if not self.packed or self.consumers > 1 or self.stage_bytes > 24 * 1024:
            return 1
        # A thread then has 128 registers. The limits were found by building.
        return 2 if self.accumulator_registers + self.operand_registers <= (72 if self.packed.zeros else 96) else 1

    @property
    def shared_bytes(self) -> int:
        """The driver keeps 1 KB for each CTA."""
        return (self.variant.architecture.shared_bytes + 1024) // self.resident_ctas - 1024

    @property
    def mma_widths(self) -> list[int]:
        """The N of the MMAs that make up a 64-row block. Each starts at a swizzle atom of B."""
        if self.consumers < 3 or self.tile_n <= _MAX_MMA_N_OF_THREE:
            return [self.tile_n]
        return [128, self.tile_n - 128]

    @property
    def source_stages(self) -> int:
        """Stages of the pipeline that a tile's C and old output pass through."""
        return -(-self.run_steps // self.steps_per_stage) if self.sources else 0

    @property
    def _defers(self) -> bool:
        """Whether results can wait in registers for the next tile's main loop. Pingpong hides its stores anyway."""
        busy = self.splits > 1 or self.promotes or self.widens or not self.variant.operation.columns
        # Two blocks of a packed weight leave no registers over.
        busy = busy or (self.packed is not None and len(self.mma_rows) > 1)
        return self.tile_warpgroups > 1 and not busy and self.variant.scheduler in ("static", "dynamic")

    @property
    def deferred_steps(self) -> int:
        if not self._defers:
            return 0
        spare = self.consumer_registers - self.accumulator_registers - _AMPLE_REGISTERS - 4 * len(self.vectors)
        spare -= _HASH_REGISTERS * self.variant.has("stochastic") + self.operand_registers + self.function_registers
        fitting = spare // sum(subtile.registers for subtile in self.results)
        # The last tile's leave through the stages.
        room = self.stages * self.stage_bytes // (self.consumers * footprint(self.results))
        return max(0, min(len(self.steps) - 1, fitting, room))

    @property
    def stores_at_once(self) -> bool:
        """Whether every step has a staging buffer, so that one barrier serves the stores of them all."""
        return 1 < self.run_steps <= self.buffers and not self.deferred_steps

    @property
    def producer_registers(self) -> int:
        """Generous where the accumulators leave room, else the fewest with which the producers do not spill."""
        if self.accumulator_registers <= (96 if self.consumers == 3 else 128):
            return 72 if self.variant.gathers or self.consumers == 3 else 56
        if self.variant.gathers or (self.consumers == 3 and self.accumulator_registers <= 112):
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
        if self.variant.b_scale == "1x128" and self.tile_n == 256:
            return 64  # The columns' scales need the rest.
        return self.tile_n if (len(self.mma_rows) + 1) * self.tile_n // 2 <= 192 else self.tile_n // 2

    @property
    def function_registers(self) -> int:
        """For the arrays that a function reads and writes beside `out`."""
        return 4 * sum(term.of_function for term in self.variant.terms if term.array)

    @property
    def operand_registers(self) -> int:
        """For two batches of a packed weight's values, and the codes and scales from which the next is made."""
        return len(self.mma_rows) * (24 + self.tile_k // 16) if self.packed else 0

    def _accumulator_registers(self, short_sums: int) -> int:
        """A scale for each column takes registers too."""
        by_col = self.scale_slot is not None and (self.swap or self.scale_slot.weight_granule == 1)
        return (len(self.mma_rows) * self.tile_n + short_sums * self.promotion_n) // 2 + by_col * self.promotion_n // 4

    @property
    def sums_in_flight(self) -> int:
        """How many FP8 MMAs' own accumulators a warpgroup has."""
        several = len(self.mma_rows) * self.tile_n * self.tile_k > self.promotion_n * PROMOTION_K
        fits = self._accumulator_registers(2) <= (112 if self.consumers == 3 else 192)
        return 2 if self.scale_slot and several and fits else int(self.promotes)

    @property
    def accumulator_registers(self) -> int:
        return self._accumulator_registers(self.sums_in_flight)
