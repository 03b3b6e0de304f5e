"""The decorator, the kinds of input, and the trace that turns a function into the record that a variant keeps."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import partial, update_wrapper
from typing import Any

from cubinery._device.frameworks import is_torch
from cubinery._spec import functions
from cubinery._spec.functions import Function, Slot
from cubinery_aot.epilogue.program import COLUMN, IMPLICIT, PRODUCT, ROW, Program, leaf
from cubinery_aot.epilogue.values import PAIRS, UNIFORM, EpilogueError, Output, Value, convert


class Input:
    """What a parameter of an epilogue stands for."""

    def __init__(self, kind: str, dtype: str, per_pair: bool = False, name: str = "") -> None:
        if dtype not in functions.INPUT_DTYPES[kind]:
            allowed = ", ".join(functions.INPUT_DTYPES[kind])
            raise EpilogueError(f"a {type(self).__name__} cannot be {dtype!r}; it takes {allowed}.")
        self._slot = Slot(name, kind, dtype, bool(per_pair))


class Scalar(Input):
    """An input for which the call passes a number, or a one-element array that is read on the device.

    Args:
        dtype: "fp32", or "int32", of which the low 32 bits count.
    """

    def __init__(self, dtype: str = "fp32") -> None:
        super().__init__("scalar", dtype)


class RowVector(Input):
    """An input with a value for each column, as a bias has. The call passes `(n,)` or `(l, n)`, with any strides.

    Args:
        dtype: "bf16", "fp16", "fp32" or "int32".
        per_pair: It is n / 2 long, and goes with the halves that `math.split_pairs` gives.
    """

    def __init__(self, dtype: str, *, per_pair: bool = False) -> None:
        super().__init__("rowvec", dtype, per_pair)


class ColVector(Input):
    """An input with a value for each row, such as a position. The call passes `(m,)`, or `out`'s shape without n.

    Args:
        dtype: "bf16", "fp16", "fp32" or "int32".
    """

    def __init__(self, dtype: str) -> None:
        super().__init__("colvec", dtype)


class Matrix(Input):
    """An input of the product's shape, which the call passes contiguous in n.

    Args:
        dtype: "bf16", "fp16" or "fp32". By default that of `out`.
        per_pair: It is n / 2 wide, and goes with the halves that `math.split_pairs` gives.
    """

    def __init__(self, dtype: str = "out", *, per_pair: bool = False) -> None:
        super().__init__("matrix", dtype, per_pair)


class Row(Input):
    """The element's row, an int32 that counts through all leading dimensions and groups. A call does not pass it."""

    def __init__(self) -> None:
        super().__init__("colvec", "int32", name=ROW)


class Column(Input):
    """The element's column, an int32. A call does not pass it."""

    def __init__(self) -> None:
        super().__init__("rowvec", "int32", name=COLUMN)


class Epilogue:
    """What `epilogue` makes of a function.

    It can be called from another epilogue, and with no GPU on torch tensors, as a reference:
    `soft_cap(x.float() @ w.float().T, bias, 30.0)`. There `Row` and `Column` may be left out.
    """

    def __init__(self, function: Callable[..., Any], inputs: Mapping[str, Input]) -> None:
        self._function, self._signature = function, inspect.signature(function)
        update_wrapper(self, function)  # type: ignore[arg-type]
        self._product, *names = list(self._signature.parameters) or [""]
        for name, declared in inputs.items():
            if not isinstance(declared, Input):
                raise self._error(f"declares {name} as {declared!r}; it must be an input, such as RowVector('bf16')")
            if name not in names:
                raise self._error(f"declares {name}, which is not a parameter after the first")
            if not declared._slot.name and (fault := functions.name_fault(name)):
                raise self._error(f"has the input {name}, which {fault}")
        if not self._product:
            raise self._error("has no parameter for the GEMM's result")
        for name in names:
            if name not in inputs and self._signature.parameters[name].default is inspect.Parameter.empty:
                raise self._error(f"has the parameter {name}, which is not declared. Add it, as in {name}=Scalar()")
        self._slots = {name: it._slot._replace(name=it._slot.name or name) for name, it in inputs.items()}

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """With a tensor `x`, the inputs have a dense call's shapes, and `Row` and `Column` may be left out."""
        bound = self._signature.bind_partial(*arguments, **keywords)
        if is_torch(x := bound.arguments.get(self._product)):
            for name, slot in self._slots.items():
                if name in bound.arguments or slot.name in IMPLICIT:
                    bound.arguments[name] = _broadcasting(x, slot, bound.arguments.get(name))
        return self._function(*bound.args, **bound.kwargs)

    def _error(self, what: str) -> EpilogueError:
        code = getattr(inspect.unwrap(self._function), "__code__", None)
        place = f"{code.co_filename}, line {code.co_firstlineno}: " if code else ""
        return EpilogueError(f"{place}{getattr(self._function, '__name__', 'the function')} {what}.")

    def _traced(self, name: str) -> Function:
        leaves = {parameter: leaf(slot) for parameter, slot in self._slots.items()}
        outputs = self._outputs(self(leaf(IMPLICIT[PRODUCT]), **leaves))
        program = Program({key: convert(it.value, "float") for key, it in outputs.items()})
        if not program.reads(PRODUCT):
            raise self._error(f"returns nothing that depends on {self._product}")
        inputs = tuple(slot for slot in self._slots.values() if slot.name not in IMPLICIT)
        return Function(
            name=name,
            inputs=inputs,
            outputs=tuple(Slot(key, it.kind, it.dtype, it.value.width == PAIRS) for key, it in outputs.items()),
            pairs=any(it.width == PAIRS for it in program.steps) or any(it.per_pair for it in inputs),
            program=program.text,
        )

    def _outputs(self, returned: Any) -> dict[str, Output]:
        """By the keywords that take their arrays. In a tuple the first matrix is `out`, and the others are numbered."""
        items = list(returned.values()) if isinstance(returned, dict) else returned
        items = [
            Output(it) if isinstance(it, Value) else it
            for it in (items if isinstance(items, (tuple, list)) else [items])
        ]
        if not items or not all(isinstance(it, Output) and it.value.width != UNIFORM for it in items):
            raise self._error(
                f"returns {returned!r:.80}. It must return a value for each column or pair, a row_sum, row_max or "
                "row_logsumexp of one, or a tuple or dict of those"
            )
        first = next((at for at, it in enumerate(items) if it.kind == "matrix"), None)
        names = list(returned) if isinstance(returned, dict) else [f"out{at}" for at in range(len(items))]
        if first is not None and isinstance(returned, dict) and names[first] != "out":
            raise self._error(f"calls its first matrix {names[first]!r}; it must be 'out'")
        if first is not None and items[first].dtype != "out":
            raise self._error("gives its first matrix a type. That is the entry's out_dtype")
        for at, name in enumerate(names):
            if at != first and (fault := "names an input" if name in self._slots else functions.name_fault(name)):
                raise self._error(f"has the output {name!r}, which {fault}")
        return {"out" if at == first else name: it for at, (name, it) in enumerate(zip(names, items, strict=True))}


def _broadcasting(x: Any, slot: Slot, given: Any) -> Any:
    """An input as the function gets it: with `x`'s dimensions, and in its precision."""
    import torch

    if given is None and slot.name == COLUMN:
        return torch.arange(x.shape[-1], device=x.device, dtype=torch.int32)
    if given is None and slot.name == ROW:
        return torch.arange(x.shape[:-1].numel(), device=x.device, dtype=torch.int32).view(*x.shape[:-1], 1)
    if not is_torch(given):
        return given
    if slot.kind == "colvec" and given.dim() < x.dim():
        given = given[..., None]
    elif slot.kind == "rowvec" and given.dim() == 2 and x.dim() == 3:
        given = given[:, None]
    return given.to(torch.promote_types(x.dtype, given.dtype)) if given.is_floating_point() else given


def epilogue(function: Callable[..., Any] | None = None, /, **inputs: Input) -> Any:
    """Declares a function as a GEMM's epilogue. A manifest entry names it as `function: "module:name"`.

    Write it as for whole tensors, with operators and `math`. Its first parameter is the fp32 result of `gemm` with the
    entry's terms, against which each input broadcasts. It returns a value, or a tuple or dict of values and reductions.

    Args:
        function: What a bare `@epilogue` passes.
        inputs: For each other parameter that has no default, what it stands for. `Scalar`, `RowVector`, `ColVector` and
            `Matrix` become keywords of the call, and `Row` and `Column` are indices. An input may take a term's name,
            such as `alpha` or `c`, and the call then lacks that term. The call's other keywords are refused as names.

    Example:
        @epilogue(bias=RowVector("bf16"), cap=Scalar("fp32"))
        def soft_cap(x, bias, cap):
            return cap * math.tanh((x + bias) / cap)
    """
    if function is not None and not callable(function):
        raise EpilogueError("inputs are declared by name, as in @epilogue(bias=RowVector('bf16')).")
    return partial(Epilogue, inputs=inputs) if function is None else Epilogue(function, inputs)
