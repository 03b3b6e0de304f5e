"""A user's epilogue function as its variants record it, and the operation that it makes of `gemm`."""

import re
from functools import cache
from typing import Any, NamedTuple

from cubinery._spec.formats import WIDE
from cubinery._spec.operations import GATE_LAYOUT, OPERATIONS, TERMS, Operation, Rule, Scalar, Term

_VECTOR, _MATRIX = (*WIDE, "int32"), (*WIDE, "out")
#: The types of each kind of slot. "out" is the type of the call's `out`.
INPUT_DTYPES = {"scalar": ("fp32", "int32"), "rowvec": _VECTOR, "colvec": _VECTOR, "matrix": _MATRIX}
OUTPUT_DTYPES = {"matrix": _MATRIX, **dict.fromkeys(("sum", "max", "logsumexp"), ("fp32",))}
_GEMM = OPERATIONS["gemm"]
#: What a call, a kernel or the runtime has under these names cannot give way, as a term can.
_TAKEN = {
    *(Operation("gemm", "gate", "out_scale", ragged="mk").keywords - {"activation"}),
    *("self", "function", "b_up", "b_up_scale", "cu_seqlens", "old_out", "max_swizzle_size", "resident_clusters"),
}


class Slot(NamedTuple):
    """An input or an output, under the call's keyword for it."""

    name: str
    #: A key of `INPUT_DTYPES` or of `OUTPUT_DTYPES`.
    kind: str
    dtype: str
    #: It has one column for each pair of the product's.
    per_pair: bool = False

    @property
    def axes(self) -> str:
        return {"scalar": "", "rowvec": "n", "matrix": "mn"}.get(self.kind, "m")


class Function(NamedTuple):
    #: `module:function`.
    name: str
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    #: Whether it works on pairs of columns.
    pairs: bool
    #: Its steps, from which it is compiled and verified. The runtime only compares them.
    program: str

    @property
    def steps(self) -> int:
        """About how many instructions an element takes."""
        return self.program.count(";") // (1 + self.pairs)

    def operation(self) -> Operation:
        return _operation(self)

    def __str__(self) -> str:
        return self.name


def name_fault(name: Any) -> str | None:
    """Why an input or a further output cannot have this name."""
    if not (isinstance(name, str) and re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name)):
        return "is not a letter followed by letters, digits and _"
    if name in _TAKEN or name.endswith(("_", "_ptr", "_partials")):
        return "is a name that the call or the kernel already uses"
    return None


def read(stored: Any) -> Function | None:
    """From the lists that JSON makes of one, or `None` if they are not well formed."""
    try:
        name, inputs, outputs, pairs, program = stored
        inputs, outputs = (tuple(Slot(*it) for it in slots) for slots in (inputs, outputs))
    except (TypeError, ValueError):
        return None
    slots = [*((it, INPUT_DTYPES) for it in inputs), *((it, OUTPUT_DTYPES) for it in outputs)]
    is_valid = (
        [*map(type, (name, pairs, program))] == [str, bool, str]
        and re.fullmatch(r"[\w.]+:\w+", name, re.ASCII)
        and program.isprintable()
        and all([*map(type, it)] == [str, str, str, bool] and it.dtype in kinds.get(it.kind, ()) for it, kinds in slots)
        and len({it.name for it, _ in slots}) == len(slots) > len(inputs)
        and not any(name_fault(it.name) for it, _ in slots if it in inputs or it[:3] != ("out", "matrix", "out"))
        and (pairs or not any(it.per_pair for it, _ in slots))
    )
    return Function(name, inputs, outputs, pairs, program) if is_valid else None


def _term(slot: Slot, role: str) -> Term:
    # `Variant.has` must not take it for the built-in term.
    term = Term(slot.name + "_" * (slot.name in TERMS), implied=True, of_function=True, role=role)
    if slot.kind == "scalar":
        return term._replace(scalar=Scalar(slot.name, slot.dtype, None))
    term = term._replace(array=slot.name, axes=slot.axes, dtype=slot.dtype)
    if slot.kind in INPUT_DTYPES:
        return term._replace(columns=0.5 if slot.per_pair else 1)
    return term._replace(partials=f"{slot.name}_partials", reduces=slot.kind)


@cache
def _operation(function: Function) -> Operation:
    """A built-in term whose keyword the function uses for its own is left out."""
    out = next((it for it in function.outputs if it.name == "out"), None)
    own = [_term(it, "input") for it in function.inputs]
    own += [_term(it, "result") for it in function.outputs if it is not out]
    names = {it.name for it in (*function.inputs, *function.outputs)}
    terms = [
        it
        for it in _GEMM.terms
        if names.isdisjoint((it.name, it.array, it.scalar and it.scalar.name, it.switch and it.switch.name))
        # These read or round an `out` that is as wide as the product.
        and ((out and not out.per_pair) or not it.switch)
    ]
    reads_like_out = any(it.dtype == "out" for it in function.inputs)
    rules = (
        Rule(lambda v: not function.pairs or v.layout[2] == "n", "a function of pairs needs out contiguous in n"),
        Rule(lambda v: not reads_like_out or v.out_dtype in WIDE, "a Matrix cannot have the type {v.out_dtype} of out"),
    )
    computing = Term("function", implied=True, columns=1 if out else 0, rules=rules)
    if out and out.per_pair:
        computing = computing._replace(merges=2, keys=(GATE_LAYOUT,))
    last = [it for it in terms if it.name == "stochastic"]
    ragged = "m" if any(it.partials for it in own) else "mk"
    first = [it for it in terms if it not in last]
    last += [TERMS["out_scale"]] * bool(out)
    return Operation("gemm", *first, *own, computing, *last, ragged=ragged, function=function)
