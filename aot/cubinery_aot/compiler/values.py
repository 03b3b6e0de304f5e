"""What the lifter knows of a value or of memory.

A struct, an array and a stack slot are all tuples of bytes, each of which says which byte of which scalar it holds.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from cubinery._plan.records import field_bytes
from cubinery_aot.compiler.graph import Graph
from cubinery_aot.compiler.mlir import Type, UnliftableError


@dataclass(frozen=True)
class Address:
    """A place on the host's stack."""

    slot: int
    offset: int


@dataclass(frozen=True)
class Global:
    """The address of a symbol or, once loaded, what it holds."""

    symbol: str
    loaded: bool = False


@dataclass(frozen=True)
class Conflict:
    """A host address that differs between the sides of a branch. It is an error only when it is used."""


#: An `int` is a node; device addresses are nodes too. `None` is undefined.
Scalar = int | Address | Global | Conflict | None
Bytes = tuple[tuple[Scalar, int] | None, ...]
Value = Scalar | Bytes


def as_node(graph: Graph, value: Value, bits: int) -> int:
    if value is None:
        return graph.const(bits, 0)
    if not isinstance(value, int):
        raise UnliftableError("computes with a host address, or passes one to a kernel")
    return value


def to_bytes(value: Value, size: int) -> Bytes:
    if isinstance(value, tuple):
        return value
    return tuple(None if value is None else (value, index) for index in range(size))


def from_bytes(graph: Graph, data: Bytes, kind: Type) -> Value:
    return _scalar(graph, data[: kind.size], kind.bits) if kind.bits else data[: kind.size]


def splice(data: Bytes, offset: int, part: Bytes) -> Bytes:
    return data[:offset] + part + data[offset + len(part) :]


def fields(graph: Graph, data: Bytes) -> Iterator[tuple[int, int]]:
    """The defined bytes, as nodes with their offsets."""
    for start, end in _pieces(data):
        if data[start] is not None:
            value = _scalar(graph, data[start:end], None)
            yield start, as_node(graph, value, 8 * (end - start))


def merge(graph: Graph, test: int, yes: Value, no: Value) -> Value:
    """`yes if test else no`. What one side leaves undefined may be anything, so it is the other side's."""
    if yes is None or no is None or yes == no:
        return no if yes is None else yes
    if isinstance(yes, int) and isinstance(no, int):
        bits = max(graph.bits(yes), graph.bits(no))
        return graph.apply("select", test, graph.resize(yes, bits), graph.resize(no, bits))
    if not (isinstance(yes, tuple) and isinstance(no, tuple)):
        return Conflict()
    merged: Bytes = ()
    for start, end in _pieces(yes, no):
        left, right = (_scalar(graph, side[start:end], None) for side in (yes, no))
        merged += to_bytes(merge(graph, test, left, right), end - start)
    return merged


def _pieces(*sides: Bytes) -> Iterator[tuple[int, int]]:
    """Ranges of 1, 2, 4 or 8 bytes, within which each side has consecutive bytes of one scalar, or is undefined."""

    def unbroken(data: Bytes) -> bool:
        first = data[0]
        return all(byte == (first and (first[0], first[1] + index)) for index, byte in enumerate(data))

    start, total = 0, len(sides[0])
    while start < total:
        ends = (start + size for size in (8, 4, 2, 1) if start + size <= total)
        end = next(end for end in ends if all(unbroken(side[start:end]) for side in sides))
        yield start, end
        start = end


def _scalar(graph: Graph, data: Bytes, bits: int | None) -> Scalar:
    """The scalar in these bytes. With no `bits`, it has whatever width fills them."""
    if not any(data):
        return None
    first = data[0] and data[0][0]
    if not isinstance(first, tuple) and data == to_bytes(first, len(data)):
        if not isinstance(first, int):
            return first if len(data) == 8 else Conflict()
        if field_bytes(graph.nodes[first]) == len(data):
            return graph.resize(first, bits or graph.bits(first))
    width = 8 * len(data)
    whole = graph.const(width, 0)
    for start, end in _pieces(data):
        if (byte := data[start]) is not None:
            if not isinstance(byte[0], int):
                return Conflict()
            part = graph.resize(graph.with_const("lshr", byte[0], 8 * byte[1]), 8 * (end - start))
            whole = graph.apply("or", whole, graph.with_const("shl", graph.resize(part, width), 8 * start))
    return graph.resize(whole, bits or width)
