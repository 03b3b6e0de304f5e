"""Derives a kernel's signature from the compiler's metadata, its fake arguments and the provider's notes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from cutlass import compiler

from cubinery.signature import Argument, Signature, Symbol
from cubinery_aot.errors import BuildError
from cubinery_aot.providers.base import KernelSource

#: Every other type is named as the DSL names it, in lower case.
_DTYPES = {
    "BFloat16": "bf16",
    "Float16": "fp16",
    "Float32": "fp32",
    "Float64": "fp64",
    "Float8E4M3FN": "e4m3",
    "Float8E5M2": "e5m2",
    "Float4E2M1FN": "e2m1",
    "Float8E8M0FNU": "e8m0",
    "Boolean": "bool",
}
_SCALARS = {"float32": "fp32", "float64": "fp64"}


class Input(NamedTuple):
    """One scalar that the host function receives."""

    name: str
    bits: int
    is_float: bool = False


def describe(metadata: Any, source: KernelSource) -> tuple[Signature, tuple[Input, ...]]:
    """The signature, and the scalars that it flattens to in the order of the native call."""
    names = [binding.name for binding in metadata.params]
    if names != list(source.arguments):
        raise BuildError(f"the kernel's parameters are {names}, but its fake arguments are {list(source.arguments)}")
    if not isinstance(metadata.ret, compiler.Unit):
        raise BuildError("the kernel's host function returns a value, which a launch plan cannot do")

    symbols = _Symbols(metadata.dim_symbol_table)
    arguments: list[Argument] = []
    inputs: list[Input] = []
    for parameter in metadata.params:
        for name, binding, fake in _leaves(parameter.name, parameter, source.arguments[parameter.name]):
            argument, scalars = _describe(name, binding, fake, symbols)
            arguments.append(replace(argument, **source.notes.get(name, {})))
            inputs += scalars
            if (argument.kind == "tensor") != (arguments[-1].kind == "tensor"):
                raise BuildError(f"{name} is a {argument.kind}, so its notes cannot make it a {arguments[-1].kind}")

    if unknown := source.notes.keys() - {*names, *(argument.name for argument in arguments)}:
        raise BuildError(f"there are notes for {sorted(unknown)}, but the kernel's parameters are {names}")
    if sum(argument.kind == "stream" for argument in arguments) != 1:
        raise BuildError("a kernel's host function must take exactly one stream, and launch on it")
    for argument in arguments:
        if missing := [symbol for symbol, _ in argument.factors if symbol not in symbols.by_name]:
            raise BuildError(f"the size of {argument.name} uses {missing}, but no tensor has such a symbol")
    return Signature(tuple(arguments), tuple(symbols.by_name.values())), tuple(inputs)


class _Symbols:
    """Symbols of one name are one symbol. One without a name is named after the place where it first stands."""

    def __init__(self, table: Any) -> None:
        self.table = table
        self.names: dict[int, str] = {}
        self.by_name: dict[str, Symbol] = {}

    def add(self, number: int, name: str) -> Symbol:
        entry = self.table[number]
        name = self.names.setdefault(number, name)
        known = self.by_name.get(name, Symbol(name=name, bits=entry.bits))
        if known.bits != entry.bits:
            raise BuildError(f"the symbol {name} has both {known.bits} and {entry.bits} bits. Rename one of them.")
        self.by_name[name] = replace(known, divisibility=math.lcm(known.divisibility, entry.divisibility or 1))
        return self.by_name[name]


def _leaves(name: str, binding: Any, fake: Any) -> Iterator[tuple[str, Any, Any]]:
    """The run-time arguments in a parameter. A tuple's members are named `NAME.FIELD`, or `NAME.INDEX`."""
    if isinstance(binding, compiler.Tuple) and isinstance(fake, tuple | list):
        fields = getattr(fake, "_fields", range(len(fake)))
        for field, member, value in zip(fields, binding.values, fake, strict=True):
            yield from _leaves(f"{name}.{field}", member, value)
    elif not isinstance(binding, compiler.Unit | compiler.Const):
        yield name, binding, fake


def _describe(name: str, binding: Any, fake: Any, symbols: _Symbols) -> tuple[Argument, list[Input]]:
    if isinstance(binding, compiler.Stream):
        return Argument(name=name, kind="stream"), [Input(name, 64)]
    if isinstance(binding, compiler.Pointer):
        pointer = Argument(name=name, kind="pointer", dtype=_dtype(fake.dtype), align=max(fake._assumed_align, 1))
        return pointer, [Input(name, 64)]
    if isinstance(binding, compiler.Var):
        dtype = str(binding.dtype)
        if dtype not in _SCALARS and not dtype.startswith(("int", "uint", "bool")):
            raise BuildError(f"the scalar {name} is a {dtype}. Pass an integer, a Float32 or a Float64.")
        scalar = Input(name, 1 if dtype == "bool" else binding.dtype.bits, dtype in _SCALARS)
        return Argument(name=name, kind="scalar", dtype=_SCALARS.get(dtype, dtype)), [scalar]
    if not isinstance(binding, compiler.Tensor):
        raise BuildError(f"the argument {name} is a {type(binding).__name__}, which a signature cannot describe")

    inputs = [Input(f"{name}.ptr", 64)]

    def dimensions(part: str, dims: Any) -> Iterator[int | str]:
        for axis, (dim, given) in enumerate(zip(dims, getattr(fake, part), strict=True)):
            if isinstance(dim.value, int):
                yield dim.value
            else:
                place = f"{name}.{part}.{axis}"
                symbol = symbols.add(dim.value.value, getattr(given, "symbol", None) or place)
                inputs.append(Input(place, symbol.bits))
                yield symbol.name

    shape, stride = tuple(dimensions("shape", binding.shape)), tuple(dimensions("stride", binding.strides))
    dtype, align = _dtype(fake.element_type), binding.data_alignment or 1
    return Argument(name=name, kind="tensor", dtype=dtype, shape=shape, stride=stride, align=align), inputs


def _dtype(numeric: type) -> str:
    return _DTYPES.get(numeric.__name__, numeric.__name__.lower())
