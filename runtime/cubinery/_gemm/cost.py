"""Estimated run times, for ranking the variants that can serve a call.

Tiles run in waves. A rough model, which only counts waves and steps, shortlists the tilings. A fine one ranks the
shortlist: a wave is bound by a CTA's tensor cores, by its loads, or by what all CTAs share, which is L2 and memory.
`rates` has each tiling's numbers for both.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from cubinery._device.driver import Device
from cubinery._gemm import rates
from cubinery._spec import limits
from cubinery._spec.formats import BITS
from cubinery._spec.variant import Variant

#: The shortlist holds at most so many tilings, which the rough model expects within this factor of the best.
SHORTLIST, MARGIN = 12, 1.5
#: So many tilings suit every shape. Variants with spare epilogue terms then only add a risk: no sweep races them
#: against those, so the one that seems best is often the one whose estimate is most wrong.
_AMPLE_TILINGS = 32
#: About how many values of the product stay in L2.
_L2_VALUES = 1.5e7
#: With a shorter k, adding up the parts of stream-K costs more than it saves.
_LONG_K = 2048
#: Long calls run at the power limit, which a sweep's short bursts do not reach. So among tilings that nearly tie, the
#: one that draws less wins: so many bytes from L2 count as a microsecond, or as half of one in a call of so many
#: microseconds. Races of long calls refute a higher charge.
_POWER_L2_BYTES, _LONG_CALL = 8e7, 1000


class Work(NamedTuple):
    """A call as the model sees it. The groups of a ragged one are `l` batches of their mean size."""

    l: float
    m: float
    n: int
    k: int
    #: The share of the operands whose rows do not start on a cache line, and of the product that L2 does not hold.
    misaligned: float
    spilled: float
    #: Whether the batches differ in m.
    uneven: bool
    #: With stream-K, each part is a batch, and a tile has so many beside its first.
    extra_parts: int = 0


def work(request: Variant, l: int, m: int, n: int, k: int) -> Work:
    """With a ragged request, `l` is the number of groups and `m` or `k` is their total."""
    axis, layout, line = request.ragged_axis, request.layout, 1024 // BITS[request.dtype]
    misaligned = ((k if layout[0] == "k" else m) % line != 0) + ((k if layout[1] == "k" else n) % line != 0)
    l, m, n = max(l, 1), max(m, 1), max(n, 1)
    if axis == "k":
        k = -(-k // l)
    # The sizes of the groups are on the device. When rows are few, some groups get none.
    if axis == "m":
        batches = max(1, l * -math.expm1(-m / l))
        return Work(batches, m / batches, n, k, misaligned / 2, m * n / (m * n + _L2_VALUES), True)
    return Work(l, m, n, k, misaligned / 2, l * m * n / (l * m * n + _L2_VALUES), request.masked)


def regime(m: float, n: int, k: int) -> str:
    """The rough model has rates for each, since it knows nothing of memory or of the epilogue. The fine one has
    corrections."""
    return "shallow" if k <= 256 else "few rows" if m <= 64 else "few columns" if n <= 128 else "deep"


def counts(grid: tuple[int, ...], work: tuple) -> tuple[float, int, int, float]:
    """A batch's rows and columns of tiles, the steps along k, and the waves before the last."""
    (span_m, span_n, span_k, resident), (l, m, n, k, _, _, uneven, _) = grid, work
    rows, cols = math.hypot(0.9, m / span_m + 0.4) if uneven else -(-m // span_m), -(-n // span_n)
    return rows, cols, -(-k // span_k), (l * rows * cols - 0.5) // resident


def stream_k_parts(grid: tuple[int, ...], work: tuple) -> int:
    """How many parts the tiles of the last wave are cut into. The model takes every wave to be cut like that one."""
    rows, cols, steps, _ = counts(grid, work)
    rest = int(work[0] * rows * cols) % grid[3]
    return max(1, min(grid[3] // rest, steps // limits.STREAM_K_STEPS, limits.STREAM_K_PARTS)) if rest else 1


def cut(work: tuple, parts: int) -> Work:
    l, m, n, k, misaligned, spilled, uneven, _ = work
    return Work(l * parts, m, n, -(-k // parts), misaligned, spilled, uneven, parts - 1)


def rough(rates: Any, grid: Any, work: Any, counts: Any) -> Any:
    """Microseconds. Like `fine`, it is plain arithmetic, so that the fit can pass tensors for the numbers."""
    (launch, step, gap, traffic), (rows, cols, steps, waves) = rates, counts
    return launch + (waves + 1) * (steps * step + gap) + work[0] * rows * cols * steps * traffic


def fine(rates: Any, grid: Any, work: Any, counts: Any) -> Any:
    # fmt: off
    (launch, ramp, prepare, multiply, issue, edge_m, edge_n, edge_k, feed_a, feed_b, l2_a, l2_b, memory_a, memory_b,
     memory_out, cold, misaligned, droop, gap, drain, shared_drain, order, join, join_part, straggle) = rates
    # fmt: on
    span_m, span_n, span_k, resident = grid
    l, m, n, k, is_misaligned, spilled, _, extra_parts = work
    rows, cols, steps, waves = counts
    last = (l * rows * cols - 0.5) % resident + 0.5
    fixed = launch + ramp * steps / (steps + 2) + edge_k * (steps - k / span_k) + prepare * l * n * k
    fixed = fixed + join * (extra_parts > 0) + join_part * extra_parts
    outside_m, outside_n = rows * span_m - m, cols * span_n - n
    issue = issue + edge_m * outside_m / (outside_m + 16) + edge_n * outside_n / (outside_n + 16)

    # From here on, of one cluster's tile.
    m, n, loaded = m / rows, n / cols, k + k * misaligned * is_misaligned
    area, fetch = m * n, (m * memory_a / cols + n * memory_b / rows) * k
    loads = (steps * issue + (m * feed_a + n * feed_b) * loaded + fetch * cold) ** order
    shared = ((m * l2_a + n * l2_b) * loaded) ** order + (fetch + area * memory_out * spilled) ** order
    multiply = multiply * steps
    droop, root = droop * multiply * area / (span_m * span_n), 1 / order
    sharers = last + straggle * (waves > 0) * (resident - last)
    last_wave = ((multiply + droop * last) ** order + loads + shared * sharers**order) ** root
    full_wave = ((multiply + droop * resident + gap) ** order + loads + shared * resident**order) ** root
    return fixed + waves * full_wave + last_wave + area * (drain + last * shared_drain)


class Model:
    """The estimates for some variants that all serve one request. A variant is known by its place in the list."""

    def __init__(self, variants: Sequence[Variant], request: Variant, device: Device) -> None:
        self._variants, self._request, self._device = variants, request, device
        # A variant with spare epilogue terms is never faster than its simpler twin.
        tilings = [(v.tile, v.cluster, v.pingpong, v.swap_ab, v.split_k, v.scheduler, v.provider) for v in variants]
        fewest: dict[tuple, float] = {}
        for tiling, variant in zip(tilings, variants, strict=True):
            fewest[tiling] = min(len(variant.epilogue), fewest.get(tiling, math.inf))
        self._places = [at for at, it in enumerate(variants) if len(it.epilogue) == fewest[tilings[at]]]
        least = min(fewest.values(), default=0)
        if len(simplest := [at for at in self._places if len(variants[at].epilogue) == least]) >= _AMPLE_TILINGS:
            self._places = simplest
        #: The rough model knows nothing of these.
        self._stream_k = {at: rates.grid(variants[at], device) for at in self._places if tilings[at][5] == "stream_k"}
        self._places = [at for at in self._places if at not in self._stream_k] or self._places
        self._rough: dict[str, list[tuple]] = {}
        self._fine: dict[str, list[tuple | None]] = defaultdict(lambda: [None] * len(variants))

    def best(self, l: int, m: int, n: int, k: int) -> int:
        it: tuple = tuple(work(self._request, l, m, n, k))
        places = self._shortlist(it, name := regime(*it[1:4])) + self.cutting(it)
        return places[0] if len(places) == 1 else min([(self._microseconds(at, it, name), at) for at in places])[1]

    def microseconds(self, l: int, m: int, n: int, k: int) -> list[float]:
        """Of every variant, shortlisted or not."""
        it = work(self._request, l, m, n, k)
        return [self._microseconds(at, it, regime(*it[1:4])) for at in range(len(self._variants))]

    def cutting(self, work: tuple) -> list[int]:
        """The stream-K variants that are worth their scratch memory: those that would cut tiles."""
        if work[3] < _LONG_K:
            return []
        return [at for at, grid in self._stream_k.items() if stream_k_parts(grid, work) > 1]

    def _shortlist(self, work: tuple, name: str) -> list[int]:
        l, m, n, k, _, _, uneven, _ = work
        if (known := self._rough.get(name)) is None:
            variants, device = (self._variants[at] for at in self._places), self._device
            known = [(*rates.grid(it, device), *rates.rough(it, self._request, device, name)) for it in variants]
            self._rough[name] = known
        if uneven:
            times = [rough(it[4:], it[:4], work, counts(it[:4], work)) for it in known]
        else:
            # `counts` and `rough` again, without the calls, which would triple the time. Both counts are negated.
            m, n, k = -m, -n, -k
            times = [
                launch
                + (tiles := m // span_m * (n // span_n) * -l) // resident * ((steps := k // span_k) * step - gap)
                + tiles * steps * traffic
                for span_m, span_n, span_k, resident, launch, step, gap, traffic in known
            ]
        limit = MARGIN * min(times)
        near = sorted([(time, at) for time, at in zip(times, self._places, strict=True) if time <= limit])
        return [at for _, at in near[:SHORTLIST]]

    def _microseconds(self, place: int, work: tuple, name: str) -> float:
        if not (known := self._fine[name][place]):
            variant = self._variants[place]
            grid = rates.grid(variant, self._device)
            energy = (grid.m + grid.n) * grid.k * BITS[variant.dtype] / 8 / _POWER_L2_BYTES
            known = rates.fine(variant, self._request, self._device, name), tuple(grid), energy
            self._fine[name][place] = known
        fine_rates, sides, energy = known
        if place in self._stream_k:
            work = cut(work, stream_k_parts(sides, work))
        rows, cols, steps, _ = counted = counts(sides, work)
        time = fine(fine_rates, sides, work, counted)
        return time + work[0] * rows * cols * steps * energy * time / (time + _LONG_CALL)
