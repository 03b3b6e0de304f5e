"""Derives a kernel's signature from the compiler's metadata, its fake arguments and the provider's notes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import fields, is_dataclass, replace
from typing import Any, NamedTuple

from cutlass import compiler

from cubinery._spec.signature import Argument, Signature, Symbol, dsl_dtype_name
from cubinery_aot.errors import BuildError
from cubinery_aot.interface.base import KernelSource

_SCALARS = {"float32": "fp32", "float64": "fp64"}
_HALVES = {"float16": "f16", "bfloat16": "bf16"}
#: The stream's name in the signature of a host function that takes none.
STREAM = "stream"


class Input(NamedTuple):
    """One scalar that the host function receives."""

    name: str
    bits: int
    is_float: bool = False
    #: `f16` or `bf16`. A plan takes such a scalar as a 32-bit float, and rounds it.
    half: str | None = None


def describe(metadata: Any, source: KernelSource) -> tuple[Signature, tuple[Input, ...]]:
    """The signature, and the scalars that it flattens to in the order of the native call."""
    if not isinstance(metadata.ret, compiler.Unit):
        raise BuildError("the kernel's host function returns a value, which a launch plan cannot do")

    symbols = _Symbols(metadata.dim_symbol_table)
    arguments: list[Argument] = []
    inputs: list[Input] = []
    for parameter in metadata.params:
        for name, binding, fake in _leaves(parameter.name, parameter, source.arguments.get(parameter.name)):
            argument, scalars = _describe(name, binding, fake, symbols)
            if argument.kind == "constant" and parameter.name not in source.passed:
                continue
            if argument.kind == "scalar" and name in source.defaults:
                argument = replace(argument, value=plain_number(source.defaults[name]))
            arguments.append(replace(argument, **source.notes.get(name, {})))
            inputs += scalars
            if (argument.kind == "tensor") != (arguments[-1].kind == "tensor"):
                raise BuildError(f"{name} is a {argument.kind}, so its notes cannot make it a {arguments[-1].kind}")

    if unknown := source.notes.keys() - {*source.arguments, *(argument.name for argument in arguments)}:
        raise BuildError(f"there are notes for {sorted(unknown)}, but the parameters are {list(source.arguments)}")
    streams = [argument.name for argument in arguments if argument.kind == "stream"]
    if len(streams) > 1:
        raise BuildError(f"the kernel's host function takes the streams {' and '.join(streams)}. A call has only one.")
    if streams != [STREAM] and any(argument.name == STREAM for argument in arguments):
        raise BuildError(f"the parameter {STREAM} is not a stream. Give it cute.runtime.make_fake_stream().")
    if not streams:
        arguments.append(Argument(name=STREAM, kind="stream"))
    for argument in arguments:
        if missing := [symbol for symbol, _ in argument.factors if symbol not in symbols.by_name]:
            raise BuildError(f"the size of {argument.name} uses {missing}, but no tensor has such a symbol")
    return Signature(arguments=tuple(arguments), symbols=tuple(symbols.by_name.values())), tuple(inputs)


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


def _leaves(name: str, binding: Any, fake: Any, literal: bool = False) -> Iterator[tuple[str, Any, Any]]:
    """The arguments in a parameter. The members of a tuple or a dataclass are named `NAME.FIELD`, or `NAME.INDEX`."""
    members: tuple[Any, ...]
    if isinstance(binding, compiler.Tuple):
        members = binding.values
    elif isinstance(binding, compiler.Shape):
        members = binding.dims
    elif isinstance(binding, tuple):
        members = binding
    else:
        # The DSL compiles in a Python number or an IntEnum in a NamedTuple, though its metadata lists it as a scalar.
        yield name, compiler.Unit() if literal and isinstance(fake, int | float) else binding, fake
        return
    if is_dataclass(fake):
        values = {field.name: getattr(fake, field.name) for field in fields(fake)}
    else:
        values = dict(zip(getattr(fake, "_fields", map(str, range(len(fake)))), fake, strict=True))
    for (key, value), member in zip(values.items(), members, strict=True):
        yield from _leaves(f"{name}.{key}", member, value, literal or hasattr(fake, "_fields"))


def _scalar(name: str, dtype: str, bits: int, divisibility: int | None) -> tuple[Argument, list[Input]]:
    if dtype in _HALVES:
        return Argument(name=name, kind="scalar", dtype="fp32"), [Input(name, 16, True, _HALVES[dtype])]
    if dtype not in _SCALARS and not dtype.startswith(("int", "uint", "bool")):
        raise BuildError(f"the argument {name} is a {dtype}. Pass a tensor, a pointer, a number or a tuple of them.")
    scalar = Argument(name=name, kind="scalar", dtype=_SCALARS.get(dtype, dtype), divisibility=divisibility or 1)
    return scalar, [Input(name, 1 if dtype == "bool" else bits, dtype in _SCALARS)]


def _describe(name: str, binding: Any, fake: Any, symbols: _Symbols) -> tuple[Argument, list[Input]]:
    is_extent = isinstance(binding, compiler.Dim)
    if isinstance(binding, compiler.Unit | compiler.Const) or (is_extent and isinstance(binding.value, int)):
        return Argument(name=name, kind="constant", value=plain_number(fake)), []
    if is_extent:
        entry = symbols.table[binding.value.value]
        return _scalar(name, f"int{entry.bits}", entry.bits, entry.divisibility)
    if isinstance(binding, compiler.Stream | compiler.EnvStream):
        return Argument(name=name, kind="stream"), [Input(name, 64)]
    if isinstance(binding, compiler.Pointer):
        pointer = Argument(
            name=name, kind="pointer", dtype=dsl_dtype_name(fake.dtype), align=max(fake._assumed_align, 1)
        )
        return pointer, [Input(name, 64)]
    if isinstance(binding, compiler.Var):
        return _scalar(name, str(binding.dtype), binding.dtype.bits, binding.divisibility)
    if not isinstance(binding, compiler.Tensor):
        raise BuildError(
            f"the argument {name} is a {type(fake).__name__}, which a signature cannot describe. "
            "Pass its tensors and numbers, and make it inside the host function."
        )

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
    dtype, align = dsl_dtype_name(fake.element_type), binding.data_alignment or 1
    return Argument(name=name, kind="tensor", dtype=dtype, shape=shape, stride=stride, align=align), inputs


def plain_number(value: Any) -> int | float | None:
    """The value, if it is a number that JSON can hold."""
    if isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value)
    return float(value) if isinstance(value, float) and math.isfinite(value) else None
