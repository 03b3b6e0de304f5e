"""The LLVM instructions that only compute, in terms of a plan's operations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from cubinery._plan.ops import HELPERS
from cubinery_aot.compiler.graph import Graph
from cubinery_aot.compiler.mlir import Instruction
from cubinery_aot.compiler.roots import square_root

DIVISIONS = ("udiv", "sdiv", "urem", "srem")

_UNCHANGED = (*DIVISIONS, "add", "sub", "mul", "and", "or", "xor", "shl", "lshr", "ashr", "zext", "sext", "trunc")
_RENAMED = {
    **{op: op for op in (*_UNCHANGED, "fadd", "fsub", "fmul", "fdiv", "sitofp", "uitofp")},
    **{f"intr.{op}": op for op in ("umin", "umax", "smin", "smax", "ctlz")},
    **{"fpext": "fcast", "fptrunc": "fcast", "fptosi": "fptoi", "fptoui": "fptoi"},
}
#: The operation, whether its operands swap, and whether it is negated: eq ne slt sle sgt sge ult ule ugt uge.
_INTEGER_PREDICATES = [
    ("eq", False, False),
    ("eq", False, True),
    *((op, *how) for op in ("slt", "ult") for how in ((False, False), (True, True), (True, False), (False, True))),
]
#: The outcomes that make each predicate true, with ? for unordered:
#: false oeq ogt oge olt ole one ord ueq ugt uge ult ule une uno true.
_FLOAT_PREDICATES = ["", "=", ">", ">=", "<", "<=", "<>", "<=>", "?=", "?>", "?>=", "?<", "?<=", "?<>", "?", "?<=>"]


def _compare_integers(graph: Graph, instruction: Instruction, operands: Sequence[int], bits: int) -> int:
    op, swapped, negated = _INTEGER_PREDICATES[instruction.attributes["predicate"]]
    result = graph.apply(op, *(reversed(operands) if swapped else operands), bits=1)
    return graph.negate(result) if negated else result


def _compare_floats(graph: Graph, instruction: Instruction, operands: Sequence[int], bits: int) -> int:
    wanted = _FLOAT_PREDICATES[instruction.attributes["predicate"]]
    left, right = operands
    outcomes = {"=": ("feq", left, right), "<": ("flt", left, right), ">": ("flt", right, left)}
    # A predicate that holds for NaN is the negation of the ordered outcomes that it lacks.
    unordered = "?" in wanted
    tests = [graph.apply(*test, bits=1) for sign, test in outcomes.items() if (sign in wanted) != unordered]
    result = reduce(lambda x, y: graph.apply("or", x, y), tests, graph.const(1, 0))
    return graph.negate(result) if unordered else result


def _round(graph: Graph, instruction: Instruction, operands: Sequence[int], bits: int) -> int:
    """`floor` and `ceil`: truncate, then step by one where that went the wrong way."""
    (x,), up = operands, instruction.op == "intr.ceil"
    sign = graph.with_const("and", x, 1 << bits - 1)
    # From here on a float has no fraction, and soon fits no integer.
    large = graph.const(bits, HELPERS[f"bits{bits}"](2.0 ** (23 if bits == 32 else 52)))
    small = graph.apply("flt", graph.apply("xor", x, sign), large, bits=1)
    whole = graph.apply("sitofp", graph.apply("fptoi", x, bits=64), bits=bits)
    wrong = graph.apply("flt", *((whole, x) if up else (x, whole)), bits=1)
    stepped = graph.with_const("fadd", whole, HELPERS[f"bits{bits}"](1.0 if up else -1.0))
    return graph.apply("select", small, graph.apply("or", graph.apply("select", wrong, stepped, whole), sign), x)


def _rename(graph: Graph, instruction: Instruction, operands: Sequence[int], bits: int) -> int:
    return graph.apply(_RENAMED[instruction.op], *operands, bits=bits)


#: The allow-list. Each takes the graph, the instruction, its operands' nodes and the result's width.
ARITHMETIC: dict[str, Callable[[Graph, Instruction, Sequence[int], int], int]] = {
    **dict.fromkeys(_RENAMED, _rename),
    **dict.fromkeys(("bitcast", "freeze"), lambda graph, _, x, bits: x[0]),
    "icmp": _compare_integers,
    "fcmp": _compare_floats,
    **dict.fromkeys(("intr.floor", "intr.ceil"), _round),
    "intr.sqrt": lambda graph, _, x, bits: square_root(graph, x[0]),
    "fneg": lambda graph, _, x, bits: graph.with_const("xor", x[0], 1 << bits - 1),
    "intr.fabs": lambda graph, _, x, bits: graph.with_const("and", x[0], (1 << bits - 1) - 1),
    "intr.abs": lambda graph, _, x, bits: graph.apply("smax", x[0], graph.apply("sub", graph.const(bits, 0), x[0])),
}


def division_faults(graph: Graph, op: str, left: int, right: int) -> list[int]:
    """The conditions under which the processor would refuse this division."""
    faults = [graph.with_const("eq", right, 0)]
    if op.startswith("s"):
        lowest = graph.with_const("eq", left, 1 << graph.bits(left) - 1)
        faults.append(graph.apply("and", lowest, graph.with_const("eq", right, -1)))
    return faults
