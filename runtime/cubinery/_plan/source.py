"""Turns a checked plan into Python source, for the host's fast path.

Only the plan's integers and names made here reach the source; its strings are passed in as objects.

Wrapping an integer to its width costs as much as the arithmetic itself. So a variable may hold any integer with the
right low bits, and is wrapped only where an operation reads it as signed or unsigned and its bounds do not prove that
it already is.
"""

from __future__ import annotations

import itertools
import operator
import struct
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from cubinery._plan.ops import HELPERS, OPS, signed
from cubinery._plan.records import ATTRIBUTE_BYTES, GUARDS, INPUTS, Field, Launch, Node, Prepared, Step, field_bytes
from cubinery.errors import ArgumentError, ArtifactError

_CODES = {1: "B", 2: "H", 4: "I", 8: "Q"}
#: Bounds this wide stand for "unknown". Such a value is wrapped before it can grow further.
_HUGE = 1 << 200
#: Python's fastest integers lie below this.
_ONE_DIGIT = 1 << 30
#: The bits that a GPU's address can have set, if it is a multiple of 16.
_ALIGNED_ADDRESS = (1 << 57) - 16


class _Unlaunchable(ArtifactError, ValueError):
    """The plan is sound in itself, but cannot be patched as a call needs."""


class _Value(NamedTuple):
    text: str
    low: int
    high: int


def compile_plan(
    nodes: Sequence[Node],
    guards: Sequence[tuple[str, int]],
    steps: Sequence[Step],
    stream: str,
    varying: Sequence[str],
    nonnull: Collection[str],
    aligned: Collection[str],
) -> Callable[[Mapping[str, Any]], Prepared]:
    writer = _Writer(nodes, varying, nonnull, aligned)
    for index in itertools.chain((index for _, index in guards), *(step.configuration for step in steps)):
        if (name := writer.cause[index]) is not None:
            raise _Unlaunchable(
                f"a launch plan's input {name!r} cannot vary from call to call, because a launch's configuration "
                "or a guard depends on it. Rebuild or reinstall the kernels."
            )
    for kind, index in guards:
        writer.prepare.append(f"if {writer.read(index, 'u').text}: raise ArgumentError({writer.share(GUARDS[kind])})")
    writer.prepare += ["launches = []", f"stream = inputs.get({writer.share(stream)}, 0)"]
    for number, step in enumerate(steps):
        writer.launch(number, step, always=all(writer.read(s.condition, "u").low for s in steps[: number + 1]))
    lines = [
        *writer.prepare,
        "def patch(buffers, varying):",
        f"    [{', '.join(f'x{i}' for i in range(len(varying)))}] = varying",
        *(f"    {line}" for line in writer.patch),
        "return new(Prepared, (launches, patch))",
    ]
    exec(compile("\n    ".join(["def prepare(inputs):", *lines]), "<launch plan>", "exec"), writer.names)
    return writer.names["prepare"]


class _Writer:
    """Collects the statements of `prepare`, and of the function `patch` inside it."""

    def __init__(
        self, nodes: Sequence[Node], varying: Sequence[str], nonnull: Collection[str], aligned: Collection[str]
    ) -> None:
        self.nodes = nodes
        self.prepare: list[str] = []
        self.patch: list[str] = []
        self.names: dict[str, Any] = {**HELPERS, "ArgumentError": ArgumentError, "new": tuple.__new__}
        self.names.update(Launch=Launch, Prepared=Prepared)
        self.arguments = {name: f"x{i}" for i, name in enumerate(varying)}
        self.nonnull, self.aligned = nonnull, aligned
        #: For each node, a varying input on which it depends.
        self.cause: list[str | None] = []
        #: For each node, the variables that hold it: as computed, then as wrapped.
        self.forms: list[list[_Value]] = []
        for index, node in enumerate(nodes):
            self._define(index, node)

    def share(self, value: object) -> str:
        name = f"g{len(self.names)}"
        self.names[name] = value
        return name

    def read(self, index: int, how: str) -> _Value:
        op, bits, first, *_ = self.nodes[index]
        if op == "const":
            value = signed(first, bits) if how == "s" else first
            return _Value(f"({value})", value, value)
        half = 1 << bits - 1
        low, high = {"u": (0, 2 * half - 1), "s": (-half, half - 1), "w": (1 - _HUGE, _HUGE - 1)}[how]
        forms = self.forms[index]
        for form in reversed(forms):
            if low <= form.low and form.high <= high:
                return form
        raw = forms[0].text
        if op == "float_input":
            raw = f"bits{bits}({raw})"
        if how == "u" or op == "float_input":
            forms.append(self._assign(index, f"u{index}", f"{raw} & {2 * half - 1}", 0, 2 * half - 1))
            if how == "s":
                forms.append(self._assign(index, f"s{index}", f"signed(u{index}, {bits})", -half, half - 1))
        else:
            text = f"{raw} if 0 <= {raw} < {min(half, _ONE_DIGIT - 1)} else ({raw} + {half} & {2 * half - 1}) - {half}"
            forms.append(self._assign(index, f"s{index}", text, -half, half - 1))
        return forms[-1]

    def launch(self, number: int, step: Step, always: bool) -> None:
        """`always`: this launch and all before it are unconditional, so its place in the list is known."""
        attributes = "".join(f"({key}, {self._pack(fields, ATTRIBUTE_BYTES)}), " for key, fields in step.attributes)
        record = [
            self.share(step.kernel),
            *(f"({', '.join(self.read(i, 'u').text for i in extents)})" for extents in (step.grid, step.block)),
            self.read(step.shared_bytes, "u").text,
            "stream",
            f"({attributes})",
            self._pack([field for field in step.fields if self.cause[field[1]] is None], step.params_bytes),
            self.share(step.param_offsets),
            self.share(step.param_sizes),
        ]
        place, only_if = str(number), ""
        if not always:
            place, only_if = f"place{number}", f"if {self.read(step.condition, 'u').text}: "
            self.prepare.append(f"{place} = len(launches)")
        self.prepare.append(f"{only_if}launches.append(new(Launch, ({', '.join(record)})))")

        runs: list[list[Field]] = []
        end = None
        for offset, index in step.fields:
            if self.cause[index] is not None:
                if offset != end:
                    runs.append([])
                runs[-1].append((offset, index))
                end = offset + field_bytes(self.nodes[index])
        self.patch += [f"{only_if}words = buffers[{place}]"] * bool(runs)
        for run in runs:
            codes, values = zip(*(self._stored(index) for _, index in run), strict=True)
            if codes == ("Q",) and run[0][0] % 8 == 0:
                self.patch.append(f"{only_if}words[{run[0][0] // 8}] = {values[0]}")
                continue
            pack_into = self.share(struct.Struct("<" + "".join(codes)).pack_into)
            self.patch.append(f"{only_if}{pack_into}(words, {run[0][0]}, {', '.join(values)})")

    def _pack(self, fields: Sequence[Field], total: int) -> str:
        """An expression for a block of bytes. Constant fields are packed here, once, into the gaps between the rest."""
        constant = bytearray(total)
        layout, values, end = "<", [], 0
        for offset, index in fields:
            node = self.nodes[index]
            size = field_bytes(node)
            if node[0] == "const":
                constant[offset : offset + size] = node[2].to_bytes(size, "little")
                continue
            gap_code, gap = self._gap(constant[end:offset])
            code, value = self._stored(index)
            layout += gap_code + code
            values += [*gap, value]
            end = offset + size
        if not values:
            return self.share(bytes(constant))
        gap_code, gap = self._gap(constant[end:])
        return f"{self.share(struct.Struct(layout + gap_code).pack)}({', '.join(values + gap)})"

    def _gap(self, data: bytearray) -> tuple[str, list[str]]:
        return (f"{len(data)}s", [self.share(bytes(data))]) if any(data) else (f"{len(data)}x", [])

    def _stored(self, index: int) -> tuple[str, str]:
        """The `struct` code and the expression with which to store a node."""
        node = self.nodes[index]
        if node[:2] == ("float_input", 32):
            # `struct` raises for a finite value that overflows.
            raw = self.forms[index][0].text
            return "f", f"{raw} if -3e38 < {raw} < 3e38 else float32(bits32({raw}))"
        code, half = _CODES[field_bytes(node)], 1 << node[1] - 1
        for form in self.forms[index]:
            if node[1] > 1 and -half <= form.low and form.high < half:
                return code if form.low >= 0 else code.lower(), form.text
        return code, self.read(index, "u").text

    def _assign(self, index: int, name: str, text: str, low: int, high: int) -> _Value:
        (self.prepare if self.cause[index] is None else self.patch).append(f"{name} = {text}")
        return _Value(name, low, high)

    def _define(self, index: int, node: Node) -> None:
        op, bits, *operands = node
        if op == "const" or (op == "eq" and self._is_null_test(*operands)):
            constant = operands[0] if op == "const" else 0
            self.cause.append(None)
            value = _Value(f"({constant})", constant, constant)
        elif op in INPUTS and operands[0] in self.arguments:
            self.cause.append(operands[0])
            bounds = (1, (1 << bits) - 1) if op == "input" and operands[0] in self.nonnull else (-_HUGE, _HUGE)
            value = _Value(self.arguments[operands[0]], *bounds)
        elif op in INPUTS:
            self.cause.append(None)
            value = self._assign(index, f"v{index}", f"inputs[{self.share(operands[0])}]", -_HUGE, _HUGE)
        elif op == "and" and self._keeps_address(*operands):
            self.cause.append(self.cause[operands[0]])
            value = self.read(operands[0], "w")
        elif op == "select" and (test := self.read(operands[0], "u")).low == test.high:
            side = operands[1 if test.low else 2]
            self.cause.append(self.cause[side])
            value = self.read(side, "w")
        else:
            self.cause.append(next((self.cause[i] for i in operands if self.cause[i] is not None), None))
            values = [self.read(i, how) for i, how in zip(operands, OPS[op].reads, strict=True)]
            text = OPS[op].render(bits, self.nodes[operands[0]][1], [value.text for value in values])
            # A change of width only renames.
            renames = text == values[0].text
            value = values[0] if renames else self._assign(index, f"v{index}", text, *_bounds(op, bits, values))
        self.forms.append([value])

    def _keeps_address(self, left: int, right: int) -> bool:
        """Every TMA descriptor masks its address."""
        address, mask = self.nodes[left], self.nodes[right]
        is_aligned = address[:2] == ("input", 64) and address[2] in self.aligned
        return is_aligned and mask[0] == "const" and mask[2] & _ALIGNED_ADDRESS == _ALIGNED_ADDRESS

    def _is_null_test(self, left: int, right: int) -> bool:
        zero, address = sorted((self.nodes[left], self.nodes[right]), key=lambda node: node[0] != "const")
        return zero[::2] == ("const", 0) and address[:2] == ("input", 64) and address[2] in self.nonnull


_CORNERS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "umin": min,
    "smin": min,
    "umax": max,
    "smax": max,
}


def _bounds(op: str, bits: int, operands: Sequence[_Value]) -> tuple[int, int]:
    """The least and the most that an operation's expression can give, before it is wrapped."""
    left, right = operands[0], operands[-1]
    if op in _CORNERS:
        corners = [_CORNERS[op](x, y) for x in left[1:] for y in right[1:]]
    elif op in ("shl", "lshr", "ashr"):
        shift = operator.lshift if op == "shl" else operator.rshift
        amounts = right[1:] if right.high < bits else (0, bits - 1)
        corners = [shift(x, amount) for x in left[1:] for amount in amounts]
    elif op in ("udiv", "urem", "sdiv", "srem"):
        most = max(-left.low, left.high) // (right.low if op.endswith("div") and right.low > 0 else 1)
        corners = [0 if min(left.low, right.low) >= 0 else -most, most]
    elif op == "select":
        corners = [*operands[1][1:], *right[1:]]
    elif op == "and" and max(left.low, right.low) >= 0:
        corners = [0, min(value.high for value in operands if value.low >= 0)]
    elif op in ("and", "or", "xor"):
        limit = 1 << max(bound.bit_length() for bound in (*left[1:], *right[1:]))
        corners = [0 if min(left.low, right.low) >= 0 else -limit, limit - 1]
    elif op in ("ctlz", "ceil_log2"):
        corners = [0, bits]
    else:
        corners = [-_HUGE, _HUGE] if op == "fptoi" else [0, (1 << bits) - 1]
    return min(corners), max(corners)
