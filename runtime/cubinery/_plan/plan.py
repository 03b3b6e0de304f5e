"""A launch plan: the arithmetic from a kernel's arguments to its launches, as data."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

from cubinery._plan.ops import FLOAT_BITS, HELPERS, OPS, function
from cubinery._plan.records import (
    ATTRIBUTE_BYTES,
    CLUSTER_ATTRIBUTE,
    GUARDS,
    INPUTS,
    Field,
    Launch,
    LaunchShape,
    Node,
    Prepared,
    Step,
    field_bytes,
)
from cubinery._plan.source import compile_plan
from cubinery.errors import ArgumentError, ArtifactError
from cubinery.records import Record

__all__ = ["Launch", "LaunchShape", "Plan", "Prepared"]

#: The driver's limit on a kernel's parameters.
_MAX_PARAMS_BYTES = 32764

Prepare = Callable[[Mapping[str, Any]], Prepared]


class Plan(Record):
    """A plan is checked when it is made, so nothing that evaluates one needs to distrust it."""

    nodes: tuple[Node, ...]
    #: `(kind, node)`: where the node is 1, the arguments are refused and nothing is launched.
    guards: tuple[tuple[str, int], ...]
    steps: tuple[Step, ...]
    #: The name of the input that is every launch's stream.
    stream: str

    def __post_init__(self) -> None:
        _require_lists(self.nodes, self.guards, self.steps)
        widths: list[int] = []
        for node in self.nodes:
            _check_node(node, widths)
            widths.append(node[1])
        for kind, index in self.guards:
            _require(kind in GUARDS, "unknown guard", kind)
            _require(_width(index, widths) == 1, "a guard is not one bit wide", index)
        for step in self.steps:
            _check_step(step, widths)
        _require(type(self.stream) is str, "the stream's name is not text", self.stream)

    def to_json(self) -> dict[str, Any]:
        steps = [{key: _lists(value) for key, value in step._asdict().items()} for step in self.steps]
        return {"nodes": _lists(self.nodes), "guards": _lists(self.guards), "steps": steps, "stream": self.stream}

    @classmethod
    def from_json(cls, record: Any) -> Plan:
        """Raises `ValueError` for anything but a valid plan."""
        try:
            _require(type(record["steps"]) is list, "not a list", record["steps"])
            steps = tuple(Step(**{key: _tuples(value) for key, value in step.items()}) for step in record["steps"])
            return cls(**{**{key: _tuples(value) for key, value in record.items()}, "steps": steps})
        except (TypeError, LookupError, AttributeError, RecursionError) as error:
            raise ValueError(f"invalid launch plan: {error!r}") from error

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        """The names of the inputs that the plan reads. Any others are ignored."""
        return tuple(dict.fromkeys([*(node[2] for node in self.nodes if node[0] in INPUTS), self.stream]))

    @cached_property
    def launches(self) -> tuple[LaunchShape, ...]:
        """Every launch that can happen."""
        if not self.steps:
            raise ArtifactError("a launch plan launches nothing. Rebuild or reinstall the kernels.")
        return tuple(map(self._shape, self.steps))

    @property
    def persistent_launch(self) -> LaunchShape:
        """The launch whose resident clusters are counted: the one that takes the most shared memory."""
        return max(self.launches, key=lambda launch: launch.shared_bytes or 0)

    @cached_property
    def deciding_inputs(self) -> frozenset[str]:
        """The inputs on which a guard, or anything of a launch but its parameters, depends."""
        reached = {
            *(index for _, index in self.guards),
            *(index for step in self.steps for index in step.configuration),
        }
        for index in reversed(range(len(self.nodes))):
            if index in reached and self.nodes[index][0] in OPS:
                reached.update(self.nodes[index][2:])
        return frozenset(self.nodes[index][2] for index in reached if self.nodes[index][0] in INPUTS)

    def values(self, inputs: Mapping[str, Any]) -> list[int]:
        """The bits of every node."""
        values: list[int] = []
        for op, bits, *operands in self.nodes:
            if op == "const":
                values.append(operands[0])
            elif op == "input":
                values.append(inputs[operands[0]] & (1 << bits) - 1)
            elif op == "float_input":
                values.append(HELPERS[f"bits{bits}"](inputs[operands[0]]))
            else:
                widths = tuple(self.nodes[index][1] for index in operands)
                values.append(function(op, bits, widths)(*(values[index] for index in operands)))
        return values

    def evaluate(self, inputs: Mapping[str, Any]) -> list[Launch]:
        """The launches that happen for these inputs. Raises `ArgumentError` where the host function would fail."""
        values = self.values(inputs)
        for kind, index in self.guards:
            if values[index]:
                raise ArgumentError(GUARDS[kind])

        def pack(fields: Sequence[Field], total: int) -> bytes:
            block = bytearray(total)
            for offset, index in fields:
                size = field_bytes(self.nodes[index])
                block[offset : offset + size] = values[index].to_bytes(size, "little")
            return bytes(block)

        return [
            Launch(
                kernel=step.kernel,
                grid=tuple(values[index] for index in step.grid),
                block=tuple(values[index] for index in step.block),
                shared_bytes=values[step.shared_bytes],
                stream=inputs.get(self.stream, 0),
                attributes=tuple((key, pack(fields, ATTRIBUTE_BYTES)) for key, fields in step.attributes),
                params=pack(step.fields, step.params_bytes),
                param_offsets=step.param_offsets,
                param_sizes=step.param_sizes,
            )
            for step in self.steps
            if values[step.condition]
        ]

    def specialise(
        self, varying: Sequence[str], nonnull: Collection[str] = (), aligned: Collection[str] = ()
    ) -> Prepare:
        """A fast function from the inputs that are not `varying` to launches that can be patched with the rest.

        `nonnull` names the varying inputs that are addresses and never null, and `aligned` those that are also
        multiples of 16. Raises `ValueError` if a guard, or anything of a launch but its parameters, depends on a
        varying input other than through such a null test.
        """
        key = (tuple(varying), frozenset(nonnull).intersection(varying), frozenset(aligned))
        if key not in self._specialised:
            self._specialised[key] = compile_plan(self.nodes, self.guards, self.steps, self.stream, *key)
        return self._specialised[key]

    @cached_property
    def _specialised(self) -> dict[object, Prepare]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        # Generated functions cannot be pickled.
        return {key: value for key, value in vars(self).items() if key != "_specialised"}

    def _shape(self, step: Step) -> LaunchShape:
        def constants(indices: Sequence[int]) -> tuple[int, ...] | None:
            nodes = [self.nodes[index] for index in indices]
            return tuple(node[2] for node in nodes) if all(node[0] == "const" for node in nodes) else None

        fields = dict(step.attributes).get(CLUSTER_ATTRIBUTE)
        cluster = (1, 1, 1) if fields is None else constants([index for _, index in fields])
        shared = constants([step.shared_bytes])
        return LaunchShape(step.kernel, cluster, constants(step.block), shared[0] if shared else None)


def _lists(value: Any) -> Any:
    return list(map(_lists, value)) if isinstance(value, tuple) else value


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _require(holds: bool, fault: str, value: Any) -> None:
    if not holds:
        raise ValueError(f"invalid launch plan: {fault}: {value!r:.80}")


def _require_lists(*values: Any) -> None:
    for value in values:
        _require(type(value) is tuple, "not a list", value)


def _within(value: Any, low: int, high: int) -> bool:
    return type(value) is int and low <= value <= high


def _width(index: Any, widths: Sequence[int]) -> int:
    _require(_within(index, 0, len(widths) - 1), "not the index of an earlier node", index)
    return widths[index]


def _check_node(node: Node, widths: Sequence[int]) -> None:
    op, bits, *operands = node
    _require(_within(bits, 1, 64), "a width is not an integer from 1 to 64", node)
    if op == "const":
        _require(len(operands) == 1 and _within(operands[0], 0, (1 << bits) - 1), "not a constant of its width", node)
    elif op in INPUTS:
        _require(len(operands) == 1 and type(operands[0]) is str, "an input has no name", node)
        _require(op == "input" or bits in FLOAT_BITS, "no float has this width", node)
    else:
        _require(op in OPS, "unknown operation", op)
        _require(len(operands) == len(OPS[op].reads), "wrong number of operands", node)
        _require(OPS[op].accepts(bits, *(_width(index, widths) for index in operands)), "wrong widths", node)


def _check_step(step: Step, widths: Sequence[int]) -> None:
    _require(type(step.kernel) is str and step.kernel.isprintable(), "not a kernel's name", step.kernel)
    _require_lists(step.attributes, step.param_offsets, step.param_sizes)
    _require(_width(step.condition, widths) == 1, "a condition is not one bit wide", step.condition)
    for extents in (step.grid, step.block):
        _require([_width(index, widths) for index in extents] == [32] * 3, "not three 32-bit extents", extents)
    _width(step.shared_bytes, widths)
    for key, fields in step.attributes:
        _require(_within(key, 0, 2**31 - 1), "not an attribute's number", key)
        _check_fields(fields, [(0, ATTRIBUTE_BYTES)], widths)
        layout = [(offset, widths[index]) for offset, index in fields]
        is_cluster = layout == [(0, 32), (4, 32), (8, 32)]
        _require(key != CLUSTER_ATTRIBUTE or is_cluster, "a cluster lacks three extents", fields)
    spans: list[tuple[int, int]] = []
    for offset, size in zip(step.param_offsets, step.param_sizes, strict=True):
        placed = _within(offset, spans[-1][1] if spans else 0, _MAX_PARAMS_BYTES)
        _require(placed and _within(size, 0, _MAX_PARAMS_BYTES - offset), "a misplaced parameter", (offset, size))
        spans.append((offset, offset + size))
    _check_fields(step.fields, spans, widths)


def _check_fields(fields: Sequence[Field], spans: Sequence[tuple[int, int]], widths: Sequence[int]) -> None:
    """Fields ascend without overlap, and each lies inside one of the ascending spans."""
    _require_lists(fields)
    remaining = iter(spans)
    start = end = free = 0
    for offset, index in fields:
        width = _width(index, widths)
        _require(width in (1, 8, 16, 32, 64), "a field has no storable width", (offset, index))
        _require(_within(offset, free, _MAX_PARAMS_BYTES), "a field overlaps another or is misplaced", (offset, index))
        free = offset + (width + 7) // 8
        while offset >= end:
            start, end = next(remaining, (free, free))
        _require(start <= offset and free <= end, "a field lies outside the parameters", (offset, index))
