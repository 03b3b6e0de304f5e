"""Builds a plan's nodes, simplifying as it goes. Every rewrite holds for all inputs."""

from __future__ import annotations

from collections.abc import Iterable

from cubinery._plan.ops import OPS
from cubinery._plan.records import Node
from cubinery_aot.evaluation import function

_COMMUTATIVE = ("add", "mul", "and", "or", "xor", "eq", "umin", "umax", "smin", "smax")
_CHOICES = ("select", "umin", "umax", "smin", "smax")


class Graph:
    """Nodes are known by their index, and equal nodes are one."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._indices: dict[Node, int] = {}
        #: For each node, the bits that can be 1.
        self._maybe: list[int] = []

    def bits(self, index: int) -> int:
        return self.nodes[index][1]

    def value(self, index: int) -> int | None:
        return self.nodes[index][2] if self.nodes[index][0] == "const" else None

    def operands(self, index: int, op: str) -> tuple[int, ...]:
        """The node's operands if it is this operation, else nothing."""
        return self.nodes[index][2:] if self.nodes[index][0] == op else ()

    def const(self, bits: int, value: int) -> int:
        return self.intern("const", bits, value % (1 << bits))

    def intern(self, *node: object) -> int:
        if node not in self._indices:
            self._maybe.append(self._possible_bits(node))
            self._indices[node] = len(self.nodes)
            self.nodes.append(node)
        return self._indices[node]

    def apply(self, op: str, *operands: int, bits: int | None = None) -> int:
        """`bits` is the result's width, which is the last operand's unless given."""
        bits = bits or self.bits(operands[-1])
        values = [self.value(index) for index in operands]
        if None not in values:
            return self.const(bits, function(op, bits, tuple(map(self.bits, operands)))(*values))
        if op in _COMMUTATIVE:
            operands = tuple(sorted(operands, key=lambda index: (self.value(index) is not None, index)))
        if op == "select":
            simpler = self._select(*operands)
        elif len(operands) == 1:
            simpler = self._unary(op, bits, *operands)
        else:
            simpler = self._binary(op, *operands)
        return self.intern(op, bits, *operands) if simpler is None else simpler

    def with_const(self, op: str, left: int, right: int) -> int:
        return self.apply(op, left, self.const(self.bits(left), right), bits=1 if op == "eq" else None)

    def negate(self, condition: int) -> int:
        return self.with_const("xor", condition, 1)

    def negated(self, condition: int) -> int | None:
        """The condition of which this one is the negation, if it is one."""
        inner = self.operands(condition, "xor")
        return inner[0] if inner and self.value(inner[1]) == 1 else None

    def resize(self, index: int, bits: int, extend: str = "zext") -> int:
        if bits == self.bits(index):
            return index
        return self.apply(extend if bits > self.bits(index) else "trunc", index, bits=bits)

    def prune(self, roots: Iterable[int]) -> tuple[tuple[Node, ...], dict[int, int]]:
        """The nodes that the roots need, and the new index of each."""
        live = set(roots)
        for index in reversed(range(len(self.nodes))):
            if index in live and self.nodes[index][0] in OPS:
                live.update(self.nodes[index][2:])
        numbers = {old: new for new, old in enumerate(sorted(live))}
        kept = (self.nodes[old] for old in numbers)
        return tuple((*n[:2], *(numbers[i] for i in n[2:])) if n[0] in OPS else n for n in kept), numbers

    def _nonnegative(self, index: int) -> bool:
        return not self._maybe[index] >> self.bits(index) - 1

    def _nonzero(self, index: int) -> bool:
        op, _, *operands = self.nodes[index]
        if op == "const":
            return bool(operands[0])
        if op in ("zext", "sext"):
            return self._nonzero(operands[0])
        return op in ("smax", "umax") and bool(self.value(operands[1])) and self._nonnegative(operands[1])

    def _possible_bits(self, node: Node) -> int:
        op, bits, *operands = node
        full = (1 << bits) - 1
        if op not in OPS:
            return operands[0] if op == "const" else full
        left, right = self._maybe[operands[0]], self._maybe[operands[-1]]
        amount = self.value(operands[-1])
        if op == "and":
            return left & right
        if op in ("or", "xor", "zext", "trunc"):
            return (left | right) & full
        if op in _CHOICES:
            either = self._maybe[operands[-2]] | right
            return either & full >> 1 if op == "smax" and any(map(self._nonnegative, operands)) else either
        if op in ("shl", "lshr") and amount is not None:
            return (left << amount % bits if op == "shl" else left >> amount % bits) & full
        most = {"add": left + right, "mul": left * right, "udiv": left, "lshr": left, "ctlz": bits, "ceil_log2": bits}
        return (1 << most.get(op, full).bit_length()) - 1 & full

    def _unary(self, op: str, bits: int, source: int) -> int | None:
        inner, _, first, *_ = self.nodes[source]
        if op == "sext" and self._nonnegative(source):
            return self.resize(source, bits)
        if (op == "trunc" and inner in ("zext", "sext", "trunc")) or (op == inner and op in ("zext", "sext")):
            return self.resize(first, bits, inner)
        return None

    def _binary(self, op: str, left: int, right: int) -> int | None:
        bits, constant = self.bits(left), self.value(right)
        if op in ("sdiv", "srem", "slt", "smin", "smax") and self._nonnegative(left) and self._nonnegative(right):
            return self.apply("u" + op[1:], left, right, bits=1 if op == "slt" else bits)
        if left == right and op in ("and", "or", *_CHOICES):
            return left
        if left == right and op in ("sub", "xor", "eq", "ult", "slt"):
            return self.const(bits if op in ("sub", "xor") else 1, op == "eq")
        if op == "and" and bits == 1 and (simpler := self._implied(left, right)) is not None:
            return simpler
        if op == "ult" and (least := self.value(left)) is not None:
            if least == 0:
                return self.negate(self.with_const("eq", right, 0))
            return self.const(1, 0) if self._maybe[right] <= least else None
        if constant is None:
            return None
        if op == "ult" and (constant == 0 or self._maybe[left] < constant):
            return self.const(1, constant != 0)
        if op == "eq":
            return self._equals(left, constant)
        if op in ("and", "shl", "lshr"):
            return self._move_bits(op, left, constant)
        if constant == 0 and op in ("add", "sub", "or", "xor", "ashr", "mul"):
            return right if op == "mul" else left
        if constant == (1 << bits) - 1 and op == "or":
            return right
        if constant == 1 and op == "sdiv" and bits > 1:
            return left
        if constant.bit_count() == 1 and op in ("mul", "udiv", "urem"):
            shift = constant.bit_length() - 1
            cheaper, operand = {"mul": ("shl", shift), "udiv": ("lshr", shift), "urem": ("and", constant - 1)}[op]
            return self.with_const(cheaper, left, operand)
        if op in ("add", "xor") and (inner := self.operands(left, op)) and self.value(inner[1]) is not None:
            return self.apply(op, inner[0], self.apply(op, inner[1], right))
        return None

    def _implied(self, earlier: int, test: int) -> int | None:
        """`high < x` implies `low < x`. So the way into an unrolled loop's last turn is one comparison."""
        compared = self.operands(test, "ult")
        if not compared or (high := self.value(compared[0])) is None:
            return None
        parts = self.operands(earlier, "and") or (self.const(1, 1), earlier)
        for rest, weaker in (parts, parts[::-1]):
            other = self.operands(weaker, "ult")
            if other and other[1] == compared[1] and (low := self.value(other[0])) is not None and low <= high:
                return self.apply("and", rest, test)
        return None

    def _equals(self, left: int, constant: int) -> int | None:
        if constant & ~self._maybe[left] or (constant == 0 and self._nonzero(left)):
            return self.const(1, 0)
        if self.bits(left) == 1:
            return left if constant else self.negate(left)
        if inner := self.operands(left, "zext"):
            return self.with_const("eq", inner[0], constant)
        return None

    def _move_bits(self, op: str, source: int, constant: int) -> int:
        """A chain of constant shifts and masks is one shift and one mask. TMA descriptors have many."""
        bits = self.bits(source)
        chain = [(op, constant)]
        while self.nodes[source][0] in ("and", "shl", "lshr"):
            inner, _, operand, amount = self.nodes[source]
            if (value := self.value(amount)) is None:
                break
            chain.append((inner, value))
            source = operand
        shift, mask = 0, (1 << bits) - 1
        for step, value in reversed(chain):
            if step == "and":
                mask &= value
            elif step == "shl":
                shift, mask = shift + value % bits, (mask << value % bits) % (1 << bits)
            else:
                shift, mask = shift - value % bits, mask >> value % bits
        if mask and shift:
            source = self.intern("shl" if shift > 0 else "lshr", bits, source, self.const(bits, abs(shift)))
        if not self._maybe[source] & mask:
            return self.const(bits, 0)
        return self.intern("and", bits, source, self.const(bits, mask)) if self._maybe[source] & ~mask else source

    def _select(self, test: int, yes: int, no: int) -> int | None:
        if self.value(test) is not None or yes == no:
            return yes if self.value(test) else no
        if (inner := self.negated(test)) is not None:
            return self.apply("select", inner, no, yes)
        if self.bits(yes) == 1 and self.value(no) == 0:
            return self.apply("and", test, yes)
        if self.bits(yes) == 1 and self.value(yes) == 1:
            return self.apply("or", test, no)
        op, _, *compared = self.nodes[test]
        if op in ("ult", "slt") and compared in ([yes, no], [no, yes]):
            return self.apply(op[0] + ("min" if compared[0] == yes else "max"), yes, no)
        return self._log2_step(compared[0], compared[1], yes, no) if op == "ult" else None

    def _log2_step(self, limit: int, number: int, yes: int, no: int) -> int | None:
        """Roll the unrolled loop of the DSL's fast division back up, from its last turn to its first.

        With `clamp(k, top)` for `ceil_log2(number)` held between `k` and `top`, one turn is
        `clamp(k + 1, top) if 2**k < number else k`, and that equals `clamp(k, top)`.
        """
        k, bits = self.value(no), self.bits(no)
        if k is None or k >= 64 or bits < 8 or self.value(limit) != 1 << k:
            return None
        log = self.resize(self.apply("ceil_log2", number), bits)

        def clamp(low: int, top: int) -> int:
            return self.apply("umin", self.with_const("umax", log, low), top)

        if self.value(yes) == k + 1:
            return clamp(k, yes)
        inner = self.operands(yes, "umin")
        if inner and (self.value(inner[1]) or 0) > k and yes == clamp(k + 1, inner[1]):
            return clamp(k, inner[1])
        return None
