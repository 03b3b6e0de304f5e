"""Copies the lowered host function into plain records. The only module that uses the DSL's private IR bindings."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from cutlass._mlir import ir

from cubinery_aot.errors import BuildError


class UnliftableError(BuildError):
    def __init__(self, what: str) -> None:
        super().__init__(f"the kernel's host function {what}, which a launch plan cannot express")


@dataclass(frozen=True)
class Type:
    """An LLVM type, laid out as on a 64-bit host."""

    size: int
    align: int
    #: 0 for a struct, an array or a vector.
    bits: int = 0
    is_float: bool = False
    #: The offset and type of each member.
    members: tuple[tuple[int, Type], ...] = ()

    def scalars(self, start: int = 0) -> Iterator[tuple[int, Type]]:
        if self.bits:
            yield start, self
        for offset, member in self.members:
            yield from member.scalars(start + offset)


@dataclass(frozen=True)
class Instruction:
    #: Without the `llvm.` in front.
    op: str
    result: str | None
    operands: tuple[str, ...]
    #: As text, because a type that has no layout matters only if the instruction is reached.
    result_type: str
    operand_types: tuple[str, ...]
    attributes: dict[str, Any]
    successors: tuple[int, ...]


@dataclass(frozen=True)
class Block:
    #: Each argument's name and type.
    arguments: tuple[tuple[str, str], ...]
    instructions: tuple[Instruction, ...]


@dataclass(frozen=True)
class Module:
    #: Of the host function, the entry first.
    blocks: list[Block] = field(default_factory=list)
    #: The global byte strings, by symbol.
    strings: dict[str, bytes] = field(default_factory=dict)


def read_module(bitcode: bytes, function: str) -> Module:
    module = Module()
    with ir.Context(), ir.Location.unknown():
        parsed = ir.Module.parse(bitcode)
        for view in parsed.body.operations:
            op = view.operation
            attributes = _attributes(op)
            if op.name == "llvm.mlir.global" and isinstance(attributes.get("value"), bytes):
                module.strings[attributes["sym_name"].decode()] = attributes["value"]
            elif op.name == "llvm.func" and attributes["sym_name"].decode() == function:
                module.blocks.extend(_blocks(op))
    return module


def module_text(bitcode: bytes) -> str:
    with ir.Context():
        return str(ir.Module.parse(bitcode))


def _blocks(function: Any) -> Iterator[Block]:
    # The DSL overloads `==` on values, so they are known by their printed names.
    names = ir.AsmState(function)
    numbers = {block: number for number, block in enumerate(function.regions[0].blocks)}

    def instruction(op: Any) -> Instruction:
        results, operands = list(op.results), list(op.operands)
        return Instruction(
            op=op.name.removeprefix("llvm."),
            result=results[0].get_name(names) if results else None,
            operands=tuple(value.get_name(names) for value in operands),
            result_type=str(results[0].type) if results else "",
            operand_types=tuple(str(value.type) for value in operands),
            attributes=_attributes(op),
            successors=tuple(numbers[block] for block in op.successors),
        )

    for block in numbers:
        arguments = tuple((value.get_name(names), str(value.type)) for value in block.arguments)
        yield Block(arguments, tuple(instruction(view.operation) for view in block.operations))


def _attributes(op: Any) -> dict[str, Any]:
    named = (op.attributes[index] for index in range(len(op.attributes)))
    return {item.name: _plain(item.attr) for item in named}


def _plain(attribute: Any) -> Any:
    """An attribute as a Python value, or `None` for one that we never read.

    A float of 16 to 64 bits gives its bits, and a vector that repeats one integer gives that integer.
    """
    if isinstance(attribute, ir.StringAttr):
        return attribute.value_bytes
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr):
        return int(attribute.value)
    if isinstance(attribute, ir.FloatAttr):
        code, dropped = {"f16": ("<e", 0), "bf16": ("<f", 16), "f32": ("<f", 0), "f64": ("<d", 0)}.get(
            str(attribute.type), (None, 0)
        )
        return code and int.from_bytes(struct.pack(code, attribute.value), "little") >> dropped
    if isinstance(attribute, ir.DenseIntElementsAttr) and attribute.is_splat:
        return _plain(attribute.get_splat_value())
    if isinstance(attribute, ir.DenseI32ArrayAttr | ir.DenseI64ArrayAttr):
        return tuple(attribute)
    if isinstance(attribute, ir.FlatSymbolRefAttr):
        return attribute.value
    return str(attribute.value) if isinstance(attribute, ir.TypeAttr) else None


@cache
def layout(text: str) -> Type:
    text = text.strip().removeprefix("!llvm.")
    if re.fullmatch(r"ptr(<\d+>)?", text):
        return Type(8, 8, 64)
    if match := re.fullmatch(r"(i|f|bf)(1|8|16|32|64)", text):
        size = (int(match[2]) + 7) // 8
        return Type(size, size, int(match[2]), match[1] != "i")
    if match := re.fullmatch(r"array<(\d+) x (.*)>", text):
        count, item = int(match[1]), layout(match[2])
        return Type(count * item.size, item.align, members=tuple((i * item.size, item) for i in range(count)))
    if match := re.fullmatch(r"vector<(1|2|4|8|16)x([if](?:8|16|32|64))>", text):
        array = layout(f"array<{match[1]} x {match[2]}>")
        return replace(array, align=array.size)
    if match := re.fullmatch(r'struct<(?:"[^"]*", )?(packed )?\((.*)\)>', text):
        members, size, align = [], 0, 1
        for member in map(layout, _split(match[2])):
            step = 1 if match[1] else member.align
            size += -size % step
            members.append((size, member))
            size, align = size + member.size, max(align, step)
        return Type(size + -size % align, align, members=tuple(members))
    raise UnliftableError(f"uses the type {text}")


def _split(text: str) -> Iterator[str]:
    """The items of a list, which may hold lists of their own."""
    depth = start = 0
    for index, character in enumerate(text):
        depth += (character == "<") - (character == ">")
        if character == "," and depth == 0:
            yield text[start:index]
            start = index + 1
    if text:
        yield text[start:]
