"""The parts of a launch plan."""

from typing import Any, NamedTuple

#: `("const", bits, value)`, `("input", bits, name)`, `("float_input", bits, name)`, or `(op, bits, *operands)`, where
#: each operand is the index of an earlier node.
Node = tuple[Any, ...]
INPUTS = ("input", "float_input")
#: `(offset, node)`: the node's value is stored at that byte offset, little-endian. Other bytes are zero.
Field = tuple[int, int]

#: The size of `CUlaunchAttributeValue`.
ATTRIBUTE_BYTES = 64
#: The driver's number for the attribute that holds a cluster's three extents.
CLUSTER_ATTRIBUTE = 4

#: What the caller is told for each kind of guard.
GUARDS = {
    "division": "the kernel's host function divides by zero, or overflows a division",
    "trap": "the kernel's host function rejects the call",
    "shared_memory": "a launch asks for less shared memory than its kernel uses, or for more than the GPU has",
    "loop": "a loop in the kernel's host function runs longer than a launch plan can follow",
}


def field_bytes(node: Node) -> int:
    return (node[1] + 7) // 8


class Step(NamedTuple):
    """One launch in a plan. `condition`, `grid`, `block` and `shared_bytes` are indices of nodes."""

    kernel: str
    condition: int
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    attributes: tuple[tuple[int, tuple[Field, ...]], ...]
    param_offsets: tuple[int, ...]
    param_sizes: tuple[int, ...]
    fields: tuple[Field, ...]

    @property
    def params_bytes(self) -> int:
        return self.param_offsets[-1] + self.param_sizes[-1] if self.param_sizes else 0

    @property
    def configuration(self) -> list[int]:
        """The nodes that decide everything but the parameters."""
        attributes = [node for _, fields in self.attributes for _, node in fields]
        return [self.condition, *self.grid, *self.block, self.shared_bytes, *attributes]


class LaunchShape(NamedTuple):
    """What is known of a launch before its arguments are. `None` stands for a value that depends on them."""

    kernel: str
    #: `(1, 1, 1)` for a launch without clusters.
    cluster: tuple[int, ...] | None
    block: tuple[int, ...] | None
    shared_bytes: int | None
