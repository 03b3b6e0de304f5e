"""A launch plan's meaning, node by node. The runtime's generated code and the exported C are tested against it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from cubinery._plan.ops import HELPERS, OPS
from cubinery._plan.plan import Plan
from cubinery._plan.records import ATTRIBUTE_BYTES, GUARDS, Field, field_bytes
from cubinery.errors import ArgumentError


class Launch(NamedTuple):
    """All that `cuLaunchKernelEx` needs."""

    kernel: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    #: 0 if the inputs hold no stream.
    stream: int
    #: Each is a `CUlaunchAttributeID` and the bytes of a whole `CUlaunchAttributeValue`.
    attributes: tuple[tuple[int, bytes], ...]
    #: Every parameter, at the offset that the cubin states.
    params: bytes
    param_offsets: tuple[int, ...]
    param_sizes: tuple[int, ...]


@cache
def function(name: str, bits: int, widths: tuple[int, ...]) -> Callable[..., int]:
    """An operation as a function from unsigned operands of these widths to an unsigned result."""
    op = OPS[name]
    names = [f"x{i}" for i in range(len(widths))]
    operands = [f"signed({x}, {w})" if read == "s" else x for x, w, read in zip(names, widths, op.reads, strict=True)]
    return eval(f"lambda {', '.join(names)}: ({op.render(bits, widths[0], operands)}) & {(1 << bits) - 1}", HELPERS)


def node_values(plan: Plan, inputs: Mapping[str, Any]) -> list[int]:
    """The bits of every node."""
    values: list[int] = []
    for op, bits, *operands in plan.nodes:
        if op == "const":
            values.append(operands[0])
        elif op == "input":
            values.append(inputs[operands[0]] & (1 << bits) - 1)
        elif op == "float_input":
            values.append(HELPERS[f"bits{bits}"](inputs[operands[0]]))
        else:
            widths = tuple(plan.nodes[index][1] for index in operands)
            values.append(function(op, bits, widths)(*(values[index] for index in operands)))
    return values


def evaluate(plan: Plan, inputs: Mapping[str, Any]) -> list[Launch]:
    """The launches that happen for these inputs. Raises `ArgumentError` where the host function would fail."""
    values = node_values(plan, inputs)
    for kind, index in plan.guards:
        if values[index]:
            raise ArgumentError(GUARDS[kind])

    def pack(fields: Sequence[Field], total: int) -> bytes:
        block = bytearray(total)
        for offset, index in fields:
            size = field_bytes(plan.nodes[index])
            block[offset : offset + size] = values[index].to_bytes(size, "little")
        return bytes(block)

    return [
        Launch(
            kernel=step.kernel,
            grid=tuple(values[index] for index in step.grid),
            block=tuple(values[index] for index in step.block),
            shared_bytes=values[step.shared_bytes],
            stream=inputs.get(plan.stream, 0),
            attributes=tuple((key, pack(fields, ATTRIBUTE_BYTES)) for key, fields in step.attributes),
            params=pack(step.fields, step.params_bytes),
            param_offsets=step.param_offsets,
            param_sizes=step.param_sizes,
        )
        for step in plan.steps
        if values[step.condition]
    ]
