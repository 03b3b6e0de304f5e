"""A traced function as a list of steps, and as the text that a variant keeps of it.

The text is steps joined by "; ". A step is a word and its operands, which are the numbers of earlier steps:
`input x; input bias; add 0 1; constant float 0.5; mul 2 3; output out 4`.
"""

from __future__ import annotations

from collections.abc import Mapping

from cubinery._spec.functions import Function, Slot
from cubinery_aot.epilogue import values
from cubinery_aot.epilogue.values import COLUMNS, PAIRS, UNIFORM, Value
from cubinery_aot.errors import BuildError

#: The inputs that no call passes. Their names cannot be a parameter's.
PRODUCT, ROW, COLUMN = "$x", "$row", "$column"


def leaf(slot: Slot) -> Value:
    width = UNIFORM if "n" not in slot.axes else PAIRS if slot.per_pair else COLUMNS
    return Value("input", (), "int" if slot.dtype == "int32" else "float", width, slot.name)


IMPLICIT = {
    PRODUCT: Slot(PRODUCT, "matrix", "fp32"),
    ROW: Slot(ROW, "colvec", "int32"),
    COLUMN: Slot(COLUMN, "rowvec", "int32"),
}


class Program:
    def __init__(self, outputs: Mapping[str, Value]) -> None:
        """Only what the outputs need is kept."""
        self.outputs = dict(outputs)
        #: Each comes after its operands.
        self.steps: list[Value] = []
        seen: set[int] = set()
        waiting = [(it, False) for it in reversed(self.outputs.values())]
        while waiting:
            value, ready = waiting.pop()
            if ready:
                self.steps.append(value)
            elif id(value) not in seen:
                seen.add(id(value))
                waiting += [(value, True), *((it, False) for it in reversed(value.operands))]

    def reads(self, name: str) -> bool:
        return any(step.op == "input" and step.name == name for step in self.steps)

    @property
    def text(self) -> str:
        """Equal steps are written once."""
        lines: dict[str, int] = {}
        numbers: dict[Value, int] = {}
        for step in self.steps:
            words = [step.op, step.kind * (step.op == "constant"), step.name, *(numbers[it] for it in step.operands)]
            numbers[step] = lines.setdefault(" ".join(str(it) for it in words if it != ""), len(lines))
        return "; ".join([*lines, *(f"output {name} {numbers[value]}" for name, value in self.outputs.items())])

    @classmethod
    def of(cls, function: Function) -> Program:
        slots = {**IMPLICIT, **{slot.name: slot for slot in function.inputs}}
        steps: list[Value] = []
        outputs = {}
        try:
            for op, *words in map(str.split, function.program.split("; ")):
                if op == "output":
                    outputs[words[0]] = steps[int(words[1])]
                elif op == "input":
                    steps.append(leaf(slots[words[0]]))
                elif op == "constant":
                    steps.append(Value(op, (), words[0], UNIFORM, words[1]))
                else:
                    steps.append(_replay(op, [steps[int(it)] for it in words]))
            return cls({slot.name: outputs[slot.name] for slot in function.outputs})
        except (LookupError, ValueError, TypeError) as error:
            raise BuildError(f"the program of {function.name} is damaged, or is of a newer cubinery: {error}") from None


def _replay(op: str, operands: list[Value]) -> Value:
    if op in ("to_int", "to_float"):
        return values.convert(operands[0], op.removeprefix("to_"))
    if op in ("even", "odd"):
        return values.pick(op, *operands)
    return values.join(*operands) if op == "join" else values.apply(op, *operands)
