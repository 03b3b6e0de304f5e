"""The arguments of a user's kernel: taken apart into arrays and numbers, and checked against a signature."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from cubinery._device.arrays import Array
from cubinery._device.views import View
from cubinery._launch.binding import Binding
from cubinery._launch.call import Call
from cubinery._spec.signature import Argument, Signature
from cubinery.errors import ArgumentError

#: What the runtime supplies itself.
_SUPPLIED = ("stream", "resident_clusters")
#: Types that torch has long had no name for travel as bytes.
_AS_BYTES = ("e2m1", "e8m0")


def members(value: Any) -> dict[str, Any] | None:
    """Of a tuple, a list, a mapping or a dataclass, by the names that follow the dot in a signature."""
    if isinstance(value, (tuple, list)):
        return dict(zip(getattr(value, "_fields", map(str, range(len(value)))), value, strict=True))
    if isinstance(value, Mapping):
        return dict(value)
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return None


class Parameters:
    """What callers can pass to any of a kernel's variants."""

    def __init__(self, kernel: str, signatures: Sequence[Signature]) -> None:
        self._kernel = kernel
        found = [it for signature in signatures for it in signature.arguments if it.kind not in _SUPPLIED]
        #: The members of each tuple in order, and under "" the parameters themselves.
        self._members: dict[str, dict[str, None]] = {"": {}}
        for argument in found:
            parts = argument.name.split(".")
            for depth, part in enumerate(parts):
                self._members.setdefault(".".join(parts[:depth]), {})[part] = None
        self.names = list(self._members[""])
        self.leaves = list(dict.fromkeys(it.name for it in found))
        self._places = {name: place for place, name in enumerate(self.leaves)}
        #: The values that some variant has compiled in.
        self.selecting = {it.name for it in found if it.kind == "constant" and it.value is not None}
        self.alignments = {it.name: it.align for it in sorted(found, key=lambda it: it.align)}
        self._is_flat = self.leaves == self.names and len(self._members) == 1

    def flatten(self, arguments: tuple, keywords: Mapping[str, Any]) -> tuple:
        """A value for each leaf, with `None` for what is left out."""
        missing = len(self.names) - len(arguments)
        if self._is_flat and not keywords and missing >= 0:
            return arguments + (None,) * missing
        if missing < 0:
            raise ArgumentError(
                f"{self._kernel} takes ({', '.join(self.names)}), but was given {len(arguments)} values"
            )
        given = dict(zip(self.names, arguments, strict=False))
        if twice := given.keys() & keywords.keys():
            raise ArgumentError(f"{self._kernel} was given {min(twice)} twice")
        values = [None] * len(self.leaves)
        for name, value in self._leaves("", {**given, **keywords}):
            values[self._places[name]] = value
        return tuple(values)

    def _leaves(self, owner: str, given: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        for member, value in given.items():
            name = f"{owner}.{member}" if owner else member
            if member not in self._members[owner]:
                raise ArgumentError(f"{self._kernel} has no argument {name}; it has {', '.join(self._members[owner])}")
            if value is None:
                continue
            if name in self._members and (inner := members(value)) is not None:
                # A plain tuple stands for a named one, whose class may need the DSL.
                if type(value) in (tuple, list) and len(value) <= len(self._members[name]):
                    inner = dict(zip(self._members[name], value, strict=False))
                yield from self._leaves(name, inner)
            elif name in self._places:
                yield name, value
            else:
                raise ArgumentError(f"{name} must be a tuple of {', '.join(self._members[name])}")


class Checked:
    """A call that fits a signature. Raises `ArgumentError` for one that does not."""

    def __init__(self, kernel: str, signature: Signature, call: Call, scalars: Mapping[str, Any]) -> None:
        """`scalars` has every number of the call, which may be a symbol."""
        self._kernel, self._call, self._scalars = kernel, call, scalars
        self._views: dict[str, View] = {}
        taken = {it.name: it for it in signature.arguments if it.kind not in _SUPPLIED}
        for name in (*call.arrays, *scalars):
            if name not in taken:
                raise ArgumentError(f"{name} is given, and {kernel} was built without it")
        for argument in taken.values():
            self._take(argument)
        defaults = {it.name: it.value for it in taken.values() if it.kind == "scalar"}
        self.binding = Binding(kernel, signature, self._views, {**defaults, **scalars})

    def _take(self, argument: Argument) -> None:
        name, arrays = argument.name, self._call.arrays
        is_given = name in arrays or name in self._scalars
        if argument.kind == "constant":
            if is_given and argument.value is None:
                raise ArgumentError(f"{name} is given, and {self._kernel} was built without it")
            if is_given and self._scalars.get(name) != argument.value:
                raise ArgumentError(f"{name} is not {argument.value}, which {self._kernel} was built for")
        elif not is_given:
            if argument.value is None:
                raise ArgumentError(f"{self._kernel} needs the argument {name}")
        elif name in arrays:
            if argument.kind == "scalar":
                raise ArgumentError(f"{name} is an array; {self._kernel} needs a number")
            self._views[name] = self._view(argument, arrays[name])
        elif argument.kind == "tensor":
            raise ArgumentError(f"{name} is a number; {self._kernel} needs an array")
        else:
            _check_number(argument, self._scalars[name])

    def _view(self, argument: Argument, array: Array) -> View:
        name, (shape, strides) = argument.name, array[:2]
        if array.dtype != argument.dtype and not (array.dtype == "uint8" and argument.dtype in _AS_BYTES):
            raise ArgumentError(f"{name} is {array.dtype}; {self._kernel} needs {argument.dtype}")
        if array.address % argument.align:
            raise ArgumentError(f"{name} is misaligned: its address must be a multiple of {argument.align}. Clone it.")
        if argument.kind == "tensor" and len(shape) != len(argument.shape):
            raise ArgumentError(f"{name} has the shape {shape}; {self._kernel} needs {len(argument.shape)} dimensions")
        if argument.kind == "tensor" and argument.dtype == "e2m1":
            # An array counts pairs, and the DSL counts values.
            packed = [stride == 1 for stride in argument.stride]
            shape = tuple(2 * extent if twice else extent for extent, twice in zip(shape, packed, strict=True))
            strides = tuple(stride if twice else 2 * stride for stride, twice in zip(strides, packed, strict=True))
        return View(name, shape, strides, array.dtype)


def _check_number(argument: Argument, value: Any) -> None:
    """For a scalar, or for a pointer that is given as an address."""
    dtype = "uint64" if argument.kind == "pointer" else str(argument.dtype)
    if dtype in ("fp32", "fp64"):
        return
    bits = 1 if dtype == "bool" else int(dtype.rpartition("t")[2])
    low = -(1 << bits - 1) if dtype.startswith("int") else 0
    multiple = argument.align if argument.kind == "pointer" else argument.divisibility
    if isinstance(value, float) or not low <= value < low + (1 << bits) or value % multiple:
        wanted = f" that is a multiple of {multiple}" if multiple > 1 else ""
        raise ArgumentError(f"{argument.name} is {value!r}; it must be of type {dtype}{wanted}")
