"""The term that runs an epilogue function, ours or a user's, on each element or pair of a step.

Whatever has a value for each column is held as *sides*: a list for the pairs' even columns and one for their odd, or
a single list if the function has no pairs. The two columns of a pair are neighbours in a thread, or the same place in
two parts, or with `swap_ab` four lanes apart; those of an interleaved gate's gradient are the halves of a word.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from cutlass import Float32, Int32

from cubinery._spec import operations
from cubinery._spec.variant import Variant
from cubinery_aot.epilogue.builtin import program_of
from cubinery_aot.epilogue.program import COLUMN, PRODUCT, ROW
from cubinery_aot.hopper import arithmetic, formats, fragments, ptx
from cubinery_aot.hopper.column_partials import partials_term
from cubinery_aot.hopper.context import Context
from cubinery_aot.hopper.control import select
from cubinery_aot.hopper.epilogue_io import Sources, Staging, Write
from cubinery_aot.hopper.reducers import REDUCERS
from cubinery_aot.hopper.terms import Step, Term, VectorTerm, own_origin, scalar_bits
from cubinery_aot.hopper.work_tile import WorkTile

Sides = list[list[Any]]


def _coarse_outputs(v: Variant) -> list[str]:
    """The matrices that are rounded to nearest, and to no more bits than bf16 has."""
    dtypes = {it.keyword: v.dtype_of(it.name) for it in v.terms if it.role == "result" and it.strided}
    dtypes.update({} if v.has("stochastic") or v.has("out_scale") else {"out": v.out_dtype})
    return [name for name, dtype in dtypes.items() if dtype not in ("fp32", "fp16")]


class Function(Term):
    """Leaves `out` in the step, for the terms that follow, and stores the other outputs itself."""

    def __init__(self, ctx: Context, sources: Sources, staging: Staging) -> None:
        super().__init__(ctx)
        g = ctx.g
        self.program, self.sources, self.staging = program_of(g.variant), sources, staging
        own = [term for term in g.variant.terms if term.of_function]
        self.inputs = [term for term in own if term.role == "input"]
        self.outputs = [term for term in own if term.role != "input"]
        self.scalars = {it.keyword: scalar_bits(ctx, it.keyword) for it in self.inputs if it.scalar}
        self.vectors = {it.keyword: VectorTerm(ctx, it) for it in self.inputs if len(it.axes) == 1}
        self.reductions = {it.keyword: partials_term(ctx, it, REDUCERS[it.reduces]) for it in own if it.partials}
        self.coarse = arithmetic.coarse_steps(self.program, _coarse_outputs(g.variant) if g.variant.function else ())
        within_a_part = g.variant.operation.paired and g.parts == 1
        self.neighbours, self.across_lanes = within_a_part and not g.swap, within_a_part and g.swap

    def before_mainloop(self, work: WorkTile) -> None:
        for vector in self.vectors.values():
            vector.before_mainloop(work)

    def after_mainloop(self) -> None:
        for vector in self.vectors.values():
            vector.after_mainloop()

    def apply(self, step: Step) -> None:
        given = {PRODUCT: self._sides(step.parts), **{it.keyword: self._read(it, step) for it in self.inputs}}
        if self.program.reads(ROW) or self.program.reads(COLUMN):
            given.update(self._indices(step))
        found = self._evaluate(given)
        for term in self.outputs:
            if term.partials:
                self.reductions[term.keyword].take(step, found[term.keyword], 1 + self.neighbours)
            else:
                parts = self._parts(found[term.keyword])
                Write(self.ctx, self.staging, term.name).apply(replace(step, parts=parts))
        step.parts = self._parts(found["out"]) if "out" in found else []

    def _evaluate(self, given: dict[str, Sides]) -> dict[str, Sides]:
        """One element or pair after the other, so that few temporaries are alive at once."""
        results = []
        for at in range(len(given[PRODUCT][0])):
            inputs = {name: [side[at] for side in sides] for name, sides in given.items()}
            results.append(arithmetic.evaluate(self.program, inputs, self.coarse))
        return {name: list(map(list, zip(*(it[name] for it in results), strict=True))) for name in results[0]}

    def _sides(self, parts: Sides) -> Sides:
        """Of the values that a thread has for each column."""
        if self.neighbours:
            return [parts[0][0::2], parts[0][1::2]]
        if not self.across_lanes:
            return parts
        pairs = [(value, ptx.shuffle(value, 4, "bfly")) for value in parts[0]]
        return [[select(self._is_odd(), *pair[::order]) for pair in pairs] for order in (-1, 1)]

    def _is_odd(self) -> Any:
        return self.ctx.lane & 4 != 0

    def _parts(self, sides: Sides) -> Sides:
        """A result's values, as `Write` takes them."""
        if self.across_lanes:
            return [list(map(partial(select, self._is_odd()), *sides[::-1]))]
        if not self.neighbours:
            return sides
        if len(sides) == 1:
            return [fragments.compact_columns(self.ctx, sides[0])]
        return [[value for pair in zip(*sides, strict=True) for value in pair]]

    def _read(self, term: operations.Term, step: Step) -> Sides:
        ctx, g, count = self.ctx, self.ctx.g, len(step.parts[0]) // (1 + self.neighbours)
        if term.scalar:
            bits = self.scalars[term.keyword]
            return [[ptx.as_float(bits) if term.scalar.dtype == "fp32" else bits] * count]
        if term.axes != "mn":
            vector, kind = self.vectors[term.keyword], ptx.as_bits if term.dtype == "int32" else Float32
            parts = [list(map(kind, vector.operands(step, part))) for part in range(g.parts)]
            return self._sides(parts) if term.axes == "n" and term.columns == 1 else [parts[0][:: 1 + self.neighbours]]
        subtiles = [it for it in g.sources if it.tensor == term.name]
        if self.neighbours and term.columns < 1:
            return [fragments.read_for_pairs(ctx, subtiles[0], self.sources.tile(step, subtiles[0]))]
        parts = [fragments.read(ctx, it, self.sources.tile(step, it), True) for it in subtiles]
        if packs := subtiles[0].packs:
            return [list(it) for it in zip(*(formats.unpack(packs, ptx.as_bits(it)) for it in parts[0]), strict=True)]
        return self._sides(parts)

    def _indices(self, step: Step) -> dict[str, Sides]:
        g = self.ctx.g
        row, column = own_origin(self.ctx, step)
        places = [
            fragments.position(i)[:: -1 if g.swap else 1] for i in range(0, len(step.parts[0]), 1 + self.neighbours)
        ]
        columns: list[Int32] = [column + across for _, across in places]
        evens = [it * 2 if g.parts == 2 else it & -2 if self.across_lanes else it for it in columns]
        sides = [evens, [it + 1 for it in evens]] if g.variant.operation.paired else [evens]
        return {ROW: [[row + down for down, _ in places]], COLUMN: sides}
