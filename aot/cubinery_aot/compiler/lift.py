"""Runs the host function on symbols in place of numbers, and keeps what reaches its launches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from cubinery._plan.plan import Plan
from cubinery._plan.records import ATTRIBUTE_BYTES, GUARDS, Field, Step
from cubinery_aot.compiler.arguments import Input
from cubinery_aot.compiler.arithmetic import ARITHMETIC, DIVISIONS, division_faults
from cubinery_aot.compiler.elf import Kernel
from cubinery_aot.compiler.flow import EXIT, meeting_points, repeats
from cubinery_aot.compiler.graph import Graph
from cubinery_aot.compiler.halves import HALVES, narrow, widen
from cubinery_aot.compiler.mlir import Instruction, Module, UnliftableError, layout
from cubinery_aot.compiler.tensor_maps import TiledMap, encode
from cubinery_aot.compiler.values import (
    Address,
    Bytes,
    Global,
    Value,
    as_node,
    fields,
    from_bytes,
    merge,
    splice,
    to_bytes,
)
from cubinery_aot.errors import BuildError

#: A loop with a run-time bound is unrolled this often, which is enough for one over the bits of an integer.
_MAX_TURNS = 64
_MAX_INSTRUCTIONS = 200_000
#: In `getelementptr`, this stands for the next operand.
_DYNAMIC_INDEX = -(2**31)
#: `cudaLaunchConfig_t`: grid, block, dynamic shared memory, stream, attributes, and their number.
_CONFIG = layout("struct<(array<3 x i32>, array<3 x i32>, i64, ptr, ptr, i32)>")
_ATTRIBUTE_HEADER = 8


@dataclass
class _State:
    #: The node that is 1 when execution gets here.
    path: int
    #: The outcomes of the branches on the way.
    facts: dict[int, bool] = field(default_factory=dict)
    values: dict[str, Value] = field(default_factory=dict)
    memory: dict[int, Bytes] = field(default_factory=dict)


def lift(module: Module, inputs: Sequence[Input], stream: str, kernels: Mapping[str, Kernel]) -> Plan:
    lifter = _Lifter(module, stream, kernels)
    lifter.run(0, EXIT, lifter.enter(inputs))
    return lifter.plan()


class _Lifter:
    def __init__(self, module: Module, stream: str, kernels: Mapping[str, Kernel]) -> None:
        self.module, self.stream, self.kernels = module, stream, kernels
        self.graph = Graph()
        self.meeting_points = meeting_points(module.blocks)
        self.guards: dict[int, str] = {}
        self.steps: list[Step] = []
        self.turns: Counter[int] = Counter()
        self.executed = self.slots = 0
        #: What a launch must name as its stream. A host function that takes none uses the default one.
        self.stream_node = self.graph.const(64, 0)

    def enter(self, inputs: Sequence[Input]) -> _State:
        state = _State(self.graph.const(1, 1))
        arguments = [(name, layout(text)) for name, text in self.module.blocks[0].arguments]
        found = [(scalar.bits, scalar.is_float) for _, kind in arguments for _, scalar in kind.scalars()]
        described = [(item.bits, item.is_float) for item in inputs]
        if found != described:
            pairs = zip(inputs, described, found + [(0, False)] * len(described), strict=False)
            first = next((item.name for item, ours, theirs in pairs if ours != theirs), "a last one")
            raise UnliftableError(
                f"takes {len(found)} values where its signature describes {len(described)}, and they differ from "
                f"{first} on or before"
            )
        nodes = iter([self._input(item) for item in inputs])
        if any(item.name == self.stream for item in inputs):
            self.stream_node = self.graph.intern("input", 64, self.stream)
        for name, kind in arguments:
            data = to_bytes(None, kind.size)
            for offset, scalar in kind.scalars():
                data = splice(data, offset, to_bytes(next(nodes), scalar.size))
            state.values[name] = from_bytes(self.graph, data, kind)
        return state

    def _input(self, item: Input) -> int:
        if item.half:
            return narrow(self.graph, self.graph.intern("float_input", 32, item.name), item.half)
        return self.graph.intern("float_input" if item.is_float else "input", item.bits, item.name)

    def plan(self) -> Plan:
        if not self.steps:
            raise BuildError("the kernel's host function never launches a kernel")
        stored = (index for step in self.steps for _, index in step.fields)
        nodes, new = self.graph.prune([*self.guards, *stored, *(i for step in self.steps for i in step.configuration)])

        def renumber(old: Sequence[Field]) -> tuple[Field, ...]:
            return tuple((offset, new[index]) for offset, index in old)

        steps = tuple(
            step._replace(
                condition=new[step.condition],
                grid=tuple(new[index] for index in step.grid),
                block=tuple(new[index] for index in step.block),
                shared_bytes=new[step.shared_bytes],
                attributes=tuple((key, renumber(value)) for key, value in step.attributes),
                fields=renumber(step.fields),
            )
            for step in self.steps
        )
        guards = tuple((kind, new[index]) for index, kind in self.guards.items())
        return Plan(nodes=nodes, guards=guards, steps=steps, stream=self.stream)

    # Control flow

    def run(self, block: int, stop: int, state: _State) -> _State | None:
        """Execute from a block until `stop`. Gives nothing if execution ends on the way."""
        settled: Counter[int] = Counter()
        while block != stop:
            *body, end = self.module.blocks[block].instructions
            if end.op == "unreachable":
                # All that such a block does is to print a message and trap.
                self._guard("trap", self.graph.const(1, 1), state)
                return None
            self.executed += len(body) + 1
            if self.executed > _MAX_INSTRUCTIONS:
                raise UnliftableError(f"has loops that unroll to more than {_MAX_INSTRUCTIONS:,} instructions")
            for instruction in body:
                value = self._execute(instruction, state)
                if instruction.result:
                    state.values[instruction.result] = value
            if end.op == "br":
                block = self._jump(end, 0, state)
            elif end.op == "cond_br":
                asked = as_node(self.graph, state.values[end.operands[0]], 1)
                test = self._decide(asked, state)
                if (known := self.graph.value(test)) is not None:
                    # The branches on the way may keep a loop going for ever, as when its counter has wrapped.
                    if test != asked and self._repeats(block, end.successors[0 if known else 1]):
                        settled[block] += 1
                    else:
                        del settled[block]
                    if settled[block] > _MAX_TURNS:
                        self._guard("loop", self.graph.const(1, 1), state)
                        return None
                    block = self._jump(end, 0 if known else 1, state)
                elif merged := self._fork(block, end, test, state):
                    block, state = self.meeting_points[block], merged
                else:
                    return None
            else:
                self._finish(end, stop, state)
                return None
        return state

    def _repeats(self, block: int, successor: int) -> bool:
        return repeats(self.module.blocks, block, successor, self.meeting_points[block])

    def _finish(self, end: Instruction, stop: int, state: _State) -> None:
        if end.op != "return":
            raise UnliftableError(f"uses the operation {end.op}")
        succeeds = self.graph.const(1, 1)
        for name in end.operands:
            succeeds = self.graph.with_const("eq", as_node(self.graph, state.values[name], 32), 0)
        if stop != EXIT and self.graph.value(succeeds) != 0:
            raise UnliftableError("returns from inside a branch")
        self._guard("trap", self.graph.negate(succeeds), state)

    def _jump(self, end: Instruction, side: int, state: _State) -> int:
        target = end.successors[side]
        names = [name for name, _ in self.module.blocks[target].arguments]
        passed = end.operands[len(end.operands) - len(names) :] if side or end.op == "br" else end.operands[1:]
        state.values.update(zip(names, [state.values[name] for name in passed], strict=False))
        return target

    def _fork(self, block: int, end: Instruction, test: int, state: _State) -> _State | None:
        """Run both sides of a branch until they meet, and select between all that they leave behind."""
        if self.turns[block] > _MAX_TURNS:
            self._guard("loop", self.graph.const(1, 1), state)
            return None
        self.turns[block] += 1
        sides = []
        for side, condition in enumerate((test, self.graph.negate(test))):
            inner = self.graph.negated(condition)
            facts = {**state.facts, condition if inner is None else inner: inner is None}
            copy = _State(self.graph.apply("and", state.path, condition), facts, {**state.values}, {**state.memory})
            if result := self.run(self._jump(end, side, copy), self.meeting_points[block], copy):
                sides.append(result)
        self.turns[block] -= 1
        if not sides:
            return None
        # A side that ended has left a guard, so whatever follows may assume the other.
        yes, no = sides[0], sides[-1]
        for ours, theirs in ((yes.values, no.values), (yes.memory, no.memory)):
            self._merge(test, ours, theirs)
        return _State(state.path, state.facts, yes.values, yes.memory)

    def _merge(self, test: int, ours: dict, theirs: dict) -> None:
        for key, value in theirs.items():
            if ours.get(key) is not value:
                ours[key] = merge(self.graph, test, ours.get(key), value)

    def _decide(self, test: int, state: _State) -> int:
        """The condition, as a constant where the branches on the way settle it."""
        graph = self.graph
        if (inner := graph.negated(test)) is not None:
            return graph.negate(self._decide(inner, state))
        if test in state.facts:
            return graph.const(1, state.facts[test])
        # `low < x` is false after `x < high`, for `high <= low + 1`. This is what ends the loop of a fast division.
        if (compared := graph.operands(test, "ult")) and (low := graph.value(compared[0])) is not None:
            for fact, holds in state.facts.items():
                known = graph.operands(fact, "ult")
                high = graph.value(known[1]) if holds and known and known[0] == compared[1] else None
                if high is not None and high <= low + 1:
                    return graph.const(1, 0)
        return test

    def _guard(self, kind: str, fails: int, state: _State) -> None:
        reached = self.graph.apply("and", state.path, self._decide(fails, state))
        if self.graph.value(reached) == 1:
            raise BuildError(f"whatever its arguments are, {GUARDS[kind]}")
        if self.graph.value(reached) is None and fails not in self.guards:
            self.guards.setdefault(reached, kind)

    # Instructions

    def _execute(self, instruction: Instruction, state: _State) -> Value:
        graph, op, attributes = self.graph, instruction.op, instruction.attributes
        operands = [state.values[name] for name in instruction.operands]
        if op in ("ptrtoint", "inttoptr", "addrspacecast"):
            bits = layout(instruction.result_type).bits
            source = operands[0]
            return (
                source
                if bits == 64 and not isinstance(source, int)
                else graph.resize(as_node(graph, source, bits), bits)
            )
        if op in ARITHMETIC:
            types = {*instruction.operand_types, instruction.result_type}
            if (halves := types.intersection(HALVES)) and op != "bitcast":
                if types - halves != {"f32"}:
                    raise UnliftableError(f"computes with the type {min(halves)}, other than to or from Float32")
                return (widen if op == "fpext" else narrow)(graph, as_node(graph, operands[0], 32), min(halves))
            kinds = [layout(text) for text in instruction.operand_types]
            nodes = [as_node(graph, value, kind.bits) for value, kind in zip(operands, kinds, strict=True)]
            for fault in division_faults(graph, op, *nodes) if op in DIVISIONS else ():
                self._guard("division", fault, state)
            return ARITHMETIC[op](graph, instruction, nodes, layout(instruction.result_type).bits)
        if op in ("mlir.constant", "mlir.zero", "mlir.poison", "mlir.undef"):
            return self._constant(instruction)
        if op == "mlir.addressof":
            return Global(attributes["global_name"])
        if op == "select":
            test = self._decide(as_node(graph, operands[0], 1), state)
            known = graph.value(test)
            return merge(graph, test, *operands[1:]) if known is None else operands[1 if known else 2]
        if op in ("extractvalue", "insertvalue"):
            offset, kind = 0, layout(instruction.operand_types[0])
            data = to_bytes(operands[0], kind.size)
            for index in attributes["position"]:
                offset, kind = offset + kind.members[index][0], kind.members[index][1]
            if op == "extractvalue":
                return from_bytes(graph, data[offset:], kind)
            return splice(data, offset, to_bytes(operands[1], kind.size))
        if op == "alloca":
            size = self._number(operands[0], "allocates memory of a run-time size")
            self.slots += 1
            state.memory[self.slots] = to_bytes(None, size * layout(attributes["elem_type"]).size)
            return Address(self.slots, 0)
        if op == "getelementptr":
            return self._element(instruction, operands)
        if op == "load":
            if isinstance(operands[0], Global) and not operands[0].loaded:
                return Global(operands[0].symbol, loaded=True)
            kind = layout(instruction.result_type)
            return from_bytes(graph, self._read(operands[0], kind.size, state), kind)
        if op == "store":
            data = to_bytes(operands[0], layout(instruction.operand_types[0]).size)
            place = self._place(operands[1], len(data), state)
            state.memory[place.slot] = splice(state.memory[place.slot], place.offset, data)
            return None
        if op == "call":
            return self._call(attributes.get("callee"), operands, state)
        if op in ("intr.trap", "intr.assume"):
            self._guard("trap", graph.const(1, op == "intr.trap"), state)
            return None
        raise UnliftableError(f"uses the operation {op}")

    def _constant(self, instruction: Instruction) -> Value:
        kind = layout(instruction.result_type)
        if instruction.op in ("mlir.poison", "mlir.undef"):
            return None if kind.bits else to_bytes(None, kind.size)
        value = 0 if instruction.op == "mlir.zero" else instruction.attributes["value"]
        if not isinstance(value, int):
            raise UnliftableError(f"uses a constant of the type {instruction.result_type}")
        data = to_bytes(None, kind.size)
        for offset, scalar in kind.scalars():
            data = splice(data, offset, to_bytes(self.graph.const(scalar.bits, value), scalar.size))
        return from_bytes(self.graph, data, kind)

    def _number(self, value: Value, otherwise: str) -> int:
        number = self.graph.value(value) if isinstance(value, int) else None
        if number is None:
            raise UnliftableError(otherwise)
        return number

    def _element(self, instruction: Instruction, operands: Sequence[Value]) -> Value:
        graph, base, dynamic = self.graph, operands[0], iter(operands[1:])
        kind = layout(instruction.attributes["elem_type"])
        offset = graph.const(64, 0)
        for depth, index in enumerate(instruction.attributes["rawConstantIndices"]):
            node = as_node(graph, next(dynamic), 64) if index == _DYNAMIC_INDEX else graph.const(64, index)
            if depth and 0 <= index < len(kind.members):
                distance, kind = graph.const(64, kind.members[index][0]), kind.members[index][1]
            else:
                kind = kind.members[0][1] if depth else kind
                distance = graph.with_const("mul", graph.resize(node, 64, "sext"), kind.size)
            offset = graph.apply("add", offset, distance)
        if isinstance(base, Address):
            moved = base.offset + self._number(offset, "indexes host memory by a run-time value")
            return Address(base.slot, moved % 2**64)
        if isinstance(base, Global) and graph.value(offset) == 0:
            return base
        return graph.apply("add", as_node(graph, base, 64), offset)

    def _place(self, address: Value, size: int, state: _State) -> Address:
        if isinstance(address, int):
            raise UnliftableError("reads or writes a tensor's contents")
        if not isinstance(address, Address) or address.offset + size > len(state.memory[address.slot]):
            raise UnliftableError("uses host memory other than a fixed place on its stack")
        return address

    def _read(self, address: Value, size: int, state: _State) -> Bytes:
        place = self._place(address, size, state)
        return state.memory[place.slot][place.offset : place.offset + size]

    # Launches

    def _call(self, callee: str | None, operands: Sequence[Value], state: _State) -> Value:
        if callee == "_cudaLaunchKernelEx":
            self.steps.append(self._launch(operands[0], operands[1], operands[2], state))
        elif callee == "_cuTensorMapEncodeTiled":
            self._encode_tensor_map(operands, state)
        elif callee == "cuda_dialect_assert_success":
            succeeded = self.graph.with_const("eq", as_node(self.graph, operands[0], 32), 0)
            self._guard("trap", self.graph.negate(succeeded), state)
        elif callee == "printf" and self._is_shared_memory_error(operands[0]):
            # The DSL prints this and launches all the same, which cannot end well.
            self._guard("shared_memory", self.graph.const(1, 1), state)
        else:
            raise UnliftableError(f"calls {callee or 'a function pointer'}")
        return self.graph.const(32, 0)

    def _encode_tensor_map(self, operands: Sequence[Value], state: _State) -> None:
        graph, (result, dtype, rank, address, extents, strides, box, steps, *modes) = self.graph, operands
        fixed = [self._number(it, "chooses a tensor map's format at run time") for it in (dtype, rank, *modes)]

        def array(pointer: Value, kind: str, count: int = fixed[1]) -> list[int]:
            item = layout(kind)
            data = self._read(pointer, count * item.size, state) if count else ()
            values = (from_bytes(graph, data[i * item.size :], item) for i in range(count))
            return [graph.resize(as_node(graph, it, item.bits), 64) for it in values]

        lists = array(extents, "i64"), array(strides, "i64", fixed[1] - 1), array(box, "i32"), array(steps, "i32")
        words, refused = encode(graph, TiledMap(fixed[0], as_node(graph, address, 64), *lists, *fixed[2:]))
        self._guard("trap", refused, state)
        data = tuple(byte for word in words for byte in to_bytes(word, 8))
        place = self._place(result, len(data), state)
        state.memory[place.slot] = splice(state.memory[place.slot], place.offset, data)

    def _is_shared_memory_error(self, message: Value) -> bool:
        text = self.module.strings.get(message.symbol, b"") if isinstance(message, Global) else b""
        return text.lstrip().startswith(b"Error: ") and b"shared memory" in text

    def _launch(self, config: Value, handle: Value, params: Value, state: _State) -> Step:
        graph = self.graph
        data = self._read(config, _CONFIG.size, state)
        *sizes, stream, attributes, count = (from_bytes(graph, data[at:], kind) for at, kind in _CONFIG.scalars())
        if stream != self.stream_node:
            raise BuildError(f"every launch must use the kernel's stream argument: pass stream={self.stream}")
        symbol = handle.symbol if isinstance(handle, Global) and handle.loaded else ""
        name = max((name for name in self.kernels if symbol.endswith(f"_{name}")), key=len, default=None)
        if name is None:
            raise UnliftableError("launches a kernel that is not in its cubin")
        kernel = self.kernels[name]

        stride = _ATTRIBUTE_HEADER + ATTRIBUTE_BYTES
        total = stride * self._number(count, "chooses a launch's attributes at run time")
        table = self._read(attributes, total, state) if total else ()
        listed = []
        for at in range(0, total, stride):
            key = self._number(from_bytes(graph, table[at:], layout("i32")), "chooses an attribute at run time")
            listed.append((key, tuple(fields(graph, table[at + _ATTRIBUTE_HEADER : at + stride]))))

        stored: list[Field] = []
        pointers = state.memory[self._place(params, 0, state).slot] if isinstance(params, Address) else ()
        if len(pointers) != 8 * len(kernel.param_sizes):
            raise UnliftableError("passes another number of parameters than its cubin states")
        for number, (offset, size) in enumerate(zip(kernel.param_offsets, kernel.param_sizes, strict=True)):
            place = self._place(from_bytes(graph, pointers[8 * number :], layout("ptr")), 0, state)
            value = state.memory[place.slot][place.offset :]
            if len(value) != size:
                raise UnliftableError(f"passes {len(value)} bytes for a parameter of {size}")
            stored += [(offset + at, node) for at, node in fields(graph, value)]

        nodes = [as_node(graph, size, 32) for size in sizes]
        return Step(
            kernel=name,
            condition=state.path,
            grid=tuple(nodes[:3]),
            block=tuple(nodes[3:6]),
            shared_bytes=nodes[6],
            attributes=tuple(listed),
            param_offsets=kernel.param_offsets,
            param_sizes=kernel.param_sizes,
            fields=tuple(stored),
        )
