"""Finds where the sides of each branch meet again."""

from __future__ import annotations

from collections.abc import Sequence

from cubinery_aot.compiler.mlir import Block

#: Stands for the function's successful return.
EXIT = -1


def repeats(blocks: Sequence[Block], block: int, successor: int, meeting_point: int) -> bool:
    """Whether going on to this successor can lead back to the block before its sides meet, as in a loop's test."""
    seen, waiting = {meeting_point}, [successor]
    while waiting:
        if (number := waiting.pop()) not in seen:
            seen.add(number)
            waiting += blocks[number].instructions[-1].successors
    return block in seen


def meeting_points(blocks: Sequence[Block]) -> list[int]:
    """Each block's immediate post-dominator, among the paths that succeed.

    Every launch is followed by a return of its error code. If those counted, the sides of a branch around a launch
    would meet only at the exit, and each would get its own copy of all later launches.
    """
    constants = {i.result for block in blocks for i in block.instructions if i.op == "mlir.constant"}
    ends = [block.instructions[-1] for block in blocks]
    returns = [number for number, end in enumerate(ends) if end.op == "return"]
    exits = [number for number in returns if constants.issuperset(ends[number].operands)] or returns

    # A block that is absent reaches no exit, as far as is known yet.
    after = {number: {number} for number in exits}
    changed = True
    while changed:
        changed = False
        for number in reversed(range(len(blocks))):
            if onward := [after[successor] for successor in ends[number].successors if successor in after]:
                found = {number} | set.intersection(*onward)
                changed |= found != after.get(number)
                after[number] = found
    return [
        max(after.get(number, set()) - {number}, key=lambda block: len(after[block]), default=EXIT)
        for number in range(len(blocks))
    ]
