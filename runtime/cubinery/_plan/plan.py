"""A launch plan: the arithmetic from a kernel's arguments to its launches, as data."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from cubinery._plan.ops import FLOAT_BITS, OPS
from cubinery._plan.records import ATTRIBUTE_BYTES, CLUSTER_ATTRIBUTE, GUARDS, INPUTS, Field, LaunchShape, Node, Step
from cubinery._spec.record import Record
from cubinery.errors import ArtifactError

#: The driver's limit on a kernel's parameters.
_MAX_PARAMS_BYTES = 32764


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
        """With tuples for lists."""
        return {**{key: getattr(self, key) for key in self._defaults}, "steps": [step._asdict() for step in self.steps]}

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
    def launches(self) -> tuple[LaunchShape, ...]:
        """Every launch that can happen."""
        if not self.steps:
            raise ArtifactError("a launch plan launches nothing. Rebuild or reinstall the kernels.")
        return tuple(map(self._shape, self.steps))

    @property
    def persistent_launch(self) -> LaunchShape:
        """The launch whose resident clusters are counted: the one that takes the most shared memory."""
        return max(self.launches, key=lambda launch: launch.shared_bytes or 0)

    @property
    def deciding_nodes(self) -> set[int]:
        """The guards, and everything of a launch but its parameters."""
        return {*(index for _, index in self.guards), *(index for step in self.steps for index in step.configuration)}

    @cached_property
    def deciding_inputs(self) -> frozenset[str]:
        """Those on which a deciding node depends."""
        reached = self.deciding_nodes
        for index in reversed(range(len(self.nodes))):
            if index in reached and self.nodes[index][0] in OPS:
                reached.update(self.nodes[index][2:])
        return frozenset(self.nodes[index][2] for index in reached if self.nodes[index][0] in INPUTS)

    def _shape(self, step: Step) -> LaunchShape:
        def constants(indices: Sequence[int]) -> tuple[int, ...] | None:
            nodes = [self.nodes[index] for index in indices]
            return tuple(node[2] for node in nodes) if all(node[0] == "const" for node in nodes) else None

        fields = dict(step.attributes).get(CLUSTER_ATTRIBUTE)
        cluster = (1, 1, 1) if fields is None else constants([index for _, index in fields])
        shared = constants([step.shared_bytes])
        return LaunchShape(step.kernel, cluster, constants(step.block), shared[0] if shared else None)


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
