"""Turns a checked plan into Python source, which writes its values into the memory that the driver reads.

Each input belongs to one of three stages: it is fixed, it is a size, or it varies with every call, as an address does.
A node is computed in the latest stage of its inputs:

    resize = prepare(words, fixed)
    patch, launched = resize(sizes)
    patch(varying)

Only the plan's integers and names made here reach the source; its strings are passed in as objects.

Wrapping an integer to its width costs as much as the arithmetic itself. So a variable may hold any integer with the
right low bits, and is wrapped only where an operation reads it as signed or unsigned and its bounds do not prove that
it already is.
"""

import operator
import struct
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from cubinery._plan.ops import HELPERS, OPS, signed
from cubinery._plan.plan import Plan
from cubinery._plan.records import GUARDS, INPUTS, Node, field_bytes
from cubinery.errors import ArgumentError, ArtifactError

_CODES = {1: "B", 2: "H", 4: "I", 8: "Q"}
#: Bounds this wide stand for "unknown". Such a value is wrapped before it can grow further.
_HUGE = 1 << 200
#: Python's fastest integers lie below this.
SMALL = 1 << 30
#: The bits that a GPU's address can have set, if it is a multiple of 16.
_ALIGNED_ADDRESS = (1 << 57) - 16
_FIXED, _SIZE, _VARYING = range(3)


class Inputs(NamedTuple):
    """How a plan's inputs arrive, and what is known of them. Those that are not named here are fixed."""

    #: For each size, the inputs that take it.
    sizes: tuple[tuple[str, ...], ...] = ()
    varying: tuple[str, ...] = ()
    #: Sizes from 0 to below `SMALL`, addresses that are never null, and those that are also multiples of 16.
    small: frozenset[str] = frozenset()
    nonnull: frozenset[str] = frozenset()
    aligned: frozenset[str] = frozenset()


class _Value(NamedTuple):
    text: str
    low: int
    high: int


_compile = lru_cache(maxsize=1024)(compile)


class Scope(dict[str, Any]):
    """The constants of a generated function. They stay out of its source, so that many functions share their code."""

    def name(self, value: Any) -> str:
        self[name := f"c{len(self)}"] = value
        return name

    def define(self, lines: Iterable[str]) -> Any:
        """The first line has the parameters."""
        # A plain dict, since the interpreter reads the globals of any other class slowly.
        names = dict(self)
        exec(_compile("def function" + "\n    ".join(lines), "<cubinery>", "exec"), names)
        return names.pop("function")


def compile_plan(plan: Plan, fields: Sequence[tuple[int, int, int]], inputs: Inputs) -> Callable[..., Any]:
    """Gives `prepare`. Each field is a byte offset in `words`, a size and a node, in ascending order."""
    writer = _Writer(plan.nodes, inputs)
    if any(writer.stage[index] == _VARYING for index in plan.deciding_nodes):
        name = min(plan.deciding_inputs.intersection(inputs.varying))
        raise ArtifactError(
            f"a launch plan's input {name!r} cannot vary from call to call, because a launch's configuration "
            "or a guard depends on it. Rebuild or reinstall the kernels."
        )
    for kind, index in plan.guards:
        refusal = f"if {writer.read(index, 'u').text}: raise ArgumentError({writer.scope.name(GUARDS[kind])})"
        writer.lines[writer.stage[index]].append(refusal)
    writer.store(fields)
    # The driver refuses an empty grid.
    launched = [" and ".join(writer.read(i, "u").text for i in (step.condition, *step.grid)) for step in plan.steps]
    fixed, sized, varying = writer.lines
    lines = [
        "(words, inputs):",
        *fixed,
        "def resize(sizes):",
        f"    [{', '.join(f's{i}' for i in range(len(inputs.sizes)))}] = sizes",
        *(f"    {line}" for line in sized),
        "    def patch(varying):",
        f"        [{', '.join(f'x{i}' for i in range(len(inputs.varying)))}] = varying",
        *(f"        {line}" for line in varying),
        f"    return patch, ({''.join(f'{it}, ' for it in launched)})",
        "return resize",
    ]
    return writer.scope.define(lines)


class _Writer:
    """Collects the statements of each stage."""

    def __init__(self, nodes: Sequence[Node], inputs: Inputs) -> None:
        self.nodes, self.inputs = nodes, inputs
        self.lines: tuple[list[str], ...] = ([], [], [])
        self.scope = Scope(HELPERS, ArgumentError=ArgumentError)
        self.arguments = {name: (_SIZE, f"s{i}") for i, names in enumerate(inputs.sizes) for name in names}
        self.arguments.update({name: (_VARYING, f"x{i}") for i, name in enumerate(inputs.varying)})
        self.stage: list[int] = []
        #: For each node, the variables that hold it: as computed, then as wrapped.
        self.forms: list[list[_Value]] = []
        self._variables: dict[str, str] = {}
        for index, node in enumerate(nodes):
            self._define(index, node)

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
            forms.append(self._assign(index, f"{raw} & {2 * half - 1}", 0, 2 * half - 1))
            if how == "s":
                forms.append(self._assign(index, f"signed({forms[-1].text}, {bits})", -half, half - 1))
        else:
            text = f"{raw} if 0 <= {raw} < {min(half, SMALL - 1)} else ({raw} + {half} & {2 * half - 1}) - {half}"
            forms.append(self._assign(index, text, -half, half - 1))
        return forms[-1]

    def store(self, fields: Sequence[tuple[int, int, int]]) -> None:
        """Adjacent fields of one stage are packed together."""
        runs: list[tuple[int, int, list[tuple[str, str]]]] = []
        end = None
        for offset, size, index in fields:
            if (offset, self.stage[index]) != end:
                runs.append((offset, self.stage[index], []))
            runs[-1][2].append(self._stored(index, size))
            end = offset + size, self.stage[index]
        for offset, stage, run in runs:
            codes, values = zip(*run, strict=True)
            if set(codes) == {"Q"} and offset % 8 == 0:
                self.lines[stage].extend(f"words[{at}] = {value}" for at, value in enumerate(values, offset // 8))
            else:
                pack_into = self.scope.name(struct.Struct("<" + "".join(codes)).pack_into)
                self.lines[stage].append(f"{pack_into}(words, {offset}, {', '.join(values)})")

    def _stored(self, index: int, size: int) -> tuple[str, str]:
        """The `struct` code and the expression with which to store a node."""
        node = self.nodes[index]
        if size != field_bytes(node):
            return _CODES[size], f"min({self.read(index, 'u').text}, {(1 << 8 * size) - 1})"
        if node[:2] == ("float_input", 32):
            # `struct` raises for a finite value that overflows.
            raw = self.forms[index][0].text
            return "f", f"{raw} if -3e38 < {raw} < 3e38 else float32(bits32({raw}))"
        code, half = _CODES[field_bytes(node)], 1 << node[1] - 1
        for form in self.forms[index]:
            if node[1] > 1 and -half <= form.low and form.high < half:
                return code if form.low >= 0 else code.lower(), form.text
        return code, self.read(index, "u").text

    def _assign(self, index: int, text: str, low: int, high: int) -> _Value:
        if text not in self._variables:
            self._variables[text] = f"v{len(self._variables)}"
            self.lines[self.stage[index]].append(f"{self._variables[text]} = {text}")
        return _Value(self._variables[text], low, high)

    def _define(self, index: int, node: Node) -> None:
        op, bits, *operands = node
        self.stage.append(_FIXED)
        if op == "const" or (op == "eq" and self._is_null_test(*operands)):
            constant = operands[0] if op == "const" else 0
            value = _Value(f"({constant})", constant, constant)
        elif op in INPUTS and operands[0] in self.arguments:
            self.stage[index], variable = self.arguments[operands[0]]
            bounds = (-_HUGE, _HUGE)
            if op == "input" and operands[0] in self.inputs.nonnull | self.inputs.small:
                bounds = (0, SMALL - 1) if operands[0] in self.inputs.small else (1, (1 << bits) - 1)
            value = _Value(variable, *bounds)
        elif op in INPUTS:
            value = self._assign(index, f"inputs[{self.scope.name(operands[0])}]", -_HUGE, _HUGE)
        elif op == "and" and self._keeps_address(*operands):
            self.stage[index], value = self.stage[operands[0]], self.read(operands[0], "w")
        elif op == "select" and (test := self.read(operands[0], "u")).low == test.high:
            side = operands[1 if test.low else 2]
            self.stage[index], value = self.stage[side], self.read(side, "w")
        else:
            self.stage[index] = max(self.stage[i] for i in operands)
            values = [self.read(i, how) for i, how in zip(operands, OPS[op].reads, strict=True)]
            text = OPS[op].render(bits, self.nodes[operands[0]][1], [value.text for value in values])
            # A change of width only renames.
            value = values[0] if text == values[0].text else self._assign(index, text, *_bounds(op, bits, values))
        self.forms.append([value])

    def _keeps_address(self, left: int, right: int) -> bool:
        """Every TMA descriptor masks its address."""
        address, mask = self.nodes[left], self.nodes[right]
        is_aligned = address[:2] == ("input", 64) and address[2] in self.inputs.aligned
        return is_aligned and mask[0] == "const" and mask[2] & _ALIGNED_ADDRESS == _ALIGNED_ADDRESS

    def _is_null_test(self, left: int, right: int) -> bool:
        zero, address = sorted((self.nodes[left], self.nodes[right]), key=lambda node: node[0] != "const")
        return zero[::2] == ("const", 0) and address[:2] == ("input", 64) and address[2] in self.inputs.nonnull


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
