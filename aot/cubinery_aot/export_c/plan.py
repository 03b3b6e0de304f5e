"""A launch plan's nodes as C, from the table of operations that the runtime uses."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from cubinery._plan.ops import OPS
from cubinery._plan.plan import Plan


def statements(plan: Plan, inputs: Mapping[str, str]) -> Iterator[str]:
    """They fill `uint64_t v[]` with the bits of every node. `inputs` has the expression of each input."""
    for index, (op, bits, *operands) in enumerate(plan.nodes):
        if op == "const":
            yield f"v[{index}] = UINT64_C({operands[0]});"
            continue
        if op == "input":
            value = inputs[operands[0]]
        elif op == "float_input":
            value = f"bits{bits}({inputs[operands[0]]})"
        else:
            widths = [plan.nodes[operand][1] for operand in operands]
            reads = zip(operands, widths, OPS[op].reads, strict=True)
            texts = [f"as_signed(v[{at}], {width})" if how == "s" else f"v[{at}]" for at, width, how in reads]
            value = (OPS[op].c or OPS[op].python).format(*texts, bits=bits, source=widths[0])
        yield f"v[{index}] = (uint64_t)({value}){'' if bits == 64 else f' & UINT64_C({(1 << bits) - 1:#x})'};"
