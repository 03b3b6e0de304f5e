"""The operations as `torch.library` operators, which calls become when torch traces them.

Each has two: `gemm` makes its results, and `gemm_out` writes into those that it is given.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any

import torch

from cubinery import tracing
from cubinery._device import arrays, torch_private
from cubinery._gemm import problem, shapes
from cubinery._gemm.api import Operations
from cubinery._gemm.dispatcher import warn
from cubinery._spec.formats import BITS
from cubinery._spec.operations import OPERATIONS, Operation
from cubinery._spec.packing import Packing
from cubinery._traced.alignment import realigning
from cubinery.config import Config
from cubinery.errors import ArgumentError, gradient_refusal

_CONFIG = tuple(field.name for field in fields(Config))
#: Exported programs hold the schemas, so these parameters keep their order. Newer ones follow, and have defaults.
_RELEASED = (
    *("a", "b", "out", "workspace", "alpha_tensor", "beta_tensor", "c", "cu_seqlens_m", "a_idx", "batch_idx_permute"),
    *("rowvec_bias", "colvec_bias", "rowvec_scale", "colvec_scale", "cu_seqlens_k", "sr_seed_tensor", "preact_out"),
    *("b_up", "sum_sq_out", "sfa", "sfb", "amax_out", "alpha", "beta", "sr_seed"),
    *("tile", "cluster", "pingpong", "scheduler", "swap_ab", "split_k", "stages", "max_swizzle_size", "out_dtype"),
    *("accumulate", "add_to_output", "rounding", "activation", "gate_layout", "sf_vec_size", "realign", "library"),
)
#: An option that is not here is of its default's type, or else text.
_TYPES = {
    **dict.fromkeys(("tile", "cluster"), "int[]"),
    **dict.fromkeys(("pingpong", "swap_ab"), "bool"),
    **dict.fromkeys(("split_k", "stages", "max_swizzle_size", "max_sms", "sf_vec_size"), "int"),
}
_DTYPE_NAMES = {getattr(torch, theirs): ours for theirs, ours in arrays.TORCH_DTYPES.items()} | {torch.uint8: "uint8"}
_DTYPES = {ours: theirs for theirs, ours in _DTYPE_NAMES.items()}

_operators = torch.library.Library("cubinery", "DEF")
_PARAMETERS: dict[str, list[str]] = {}
#: As text, since dynamo would make a symbol of a float that it finds here.
_SCALAR_DEFAULTS = {it.name: repr(it.default) for operation in OPERATIONS.values() for it in operation.scalars}


def call(library: str, operation: Operation, arguments: tuple, keywords: dict[str, Any], realign: bool) -> Any:
    """Dynamo traces this. `library` is the library's name; with `realign`, a misaligned operand is copied."""
    given = operation.name_arguments(arguments, keywords)
    if given.pop("stream", None) is not None and (torch.compiler.is_compiling() or not tracing.diverts(given["a"])):
        raise ArgumentError("a traced call runs on torch's current stream, so it takes no stream=")
    if operation is not OPERATIONS[operation.name]:
        raise ArgumentError(f"this signature of cubinery.compat cannot be traced. Call cubinery.{operation.name}.")
    for key, value in given.items():
        # In this order: dynamo makes a guard of a `weight.mT.requires_grad`, and then fails if guards are filtered.
        if torch.is_grad_enabled() and isinstance(value, torch.Tensor) and value.requires_grad:
            raise gradient_refusal(key)
    if (config := given.pop("config", None)) is not None:
        if not isinstance(config, Config):
            raise ArgumentError(f"config is {config!r}; it must be a cubinery.Config")
        given.update({key: getattr(config, key) for key in _CONFIG})
    given["out_dtype"] = dtype_word(given.get("out_dtype"))
    writes = any(given.get(key) is not None for key in operation.written)
    if writes:
        given.update(_allocate(operation, given))
    for scalar in operation.scalars:
        if isinstance(given.get(scalar.name), torch.Tensor):
            given[f"{scalar.name}_tensor"] = given.pop(scalar.name)
        if scalar.name not in given and _SCALAR_DEFAULTS[scalar.name] != "None":
            given[scalar.name] = (float if scalar.dtype == "fp32" else int)(_SCALAR_DEFAULTS[scalar.name])
    given = {**operation.options, **given, "realign": realign, "library": library}
    name = operation.name + "_out" * writes
    made = getattr(torch.ops.cubinery, name)(*[given.get(key) for key in _PARAMETERS[name]])
    return _results(operation, given) if writes else made


def _results(operation: Operation, named: dict[str, Any]) -> Any:
    return named["out"] if len(operation.results) == 1 else tuple(named[key] for key in operation.results)


def dtype_word(dtype: Any) -> Any:
    """Ours, for one of torch's types."""
    return _DTYPE_NAMES.get(dtype, dtype)


def _allocate(operation: Operation, named: dict[str, Any]) -> dict[str, torch.Tensor]:
    return allocate(operation.forms, named, operation)


def allocate(forms: tuple, named: dict[str, Any], operation: Operation = OPERATIONS["gemm"]) -> dict[str, torch.Tensor]:
    """The results that are not given."""
    found = {key: tuple(value.shape) for key, value in named.items() if isinstance(value, torch.Tensor)}
    if named.get("packing"):
        found["b"] = (*found["b"][:-1], *Packing.parse(named["packing"])[1:3])
    dtype = dtype_word(named["out"].dtype if "out" in found else named.get("out_dtype"))
    dtype = arrays.TORCH_DTYPES.get(dtype, dtype)
    dtype = "e2m1" if dtype == "uint8" else dtype
    dtype = dtype if dtype in BITS else operation.out_dtype(_DTYPE_NAMES.get(named["a"].dtype, ""), found)
    return {
        key: named["a"].new_empty_strided(shape, strides, dtype=_DTYPES[name])
        for key, (shape, strides, name) in shapes.results(forms, found, dtype).items()
        if key not in found
    }


def _parameters(operation: Operation, writes: bool) -> dict[str, tuple[str, Any]]:
    """Each one's type and default."""
    found: dict[str, tuple[str, Any]] = {"realign": ("bool", False), "library": ("str", "")}
    for key in operation.arrays:
        if key not in operation.written:
            found[key] = "Tensor" if key in ("a", "b") else "Tensor?", None
        elif writes:
            found[key] = (
                f"Tensor({chr(ord('a') + operation.written.index(key))}!){'?' * (key not in operation.results)}",
                None,
            )
    for name, dtype, default in operation.scalars:
        # The tensor wins over the number.
        kind = ("float" if dtype == "fp32" else "SymInt") + "?" * (default is None)
        found.update({f"{name}_tensor": ("Tensor?", None), name: (kind, default)})
    for key, default in {**dict.fromkeys(_CONFIG), **operation.options}.items():
        found[key] = f"{_TYPES.get(key, 'str' if default is None else type(default).__name__)}?", default
    found.update(dict.fromkeys(operation.hints, ("SymInt?", None)))
    del found["config"]
    return {key: found[key] for key in sorted(found, key=[*_RELEASED, *found].index)}


def describe(name: str, value: Any, stream: int, written: bool) -> arrays.Array:
    if not isinstance(value, torch.Tensor):
        raise ArgumentError(f"{name} is of type {type(value).__name__}; a traced call takes torch tensors")
    address = value.storage_offset() * value.element_size()
    return arrays.Array(tuple(value.shape), value.stride(), arrays.dtype_name(value.dtype), 0, address)


def is_concrete(value: Any) -> bool:
    sizes = (*value.shape, *value.stride(), value.storage_offset()) if isinstance(value, torch.Tensor) else (value,)
    return not any(isinstance(size, (torch.SymInt, torch.SymFloat)) for size in sizes)


def check(operation: Operation, named: dict[str, Any]) -> problem.Problem:
    """Of torch tensors on any device."""
    checked = problem.Problem(operation, problem.describe(operation, {**named, "stream": 0}, describe=describe))
    for message in checked.warnings:
        warn(message)
    return checked


def record(operation: Operation, /, *arguments: Any, **keywords: Any) -> None:
    tracing.record(check(operation, operation.name_arguments(arguments, keywords)))


def _define(operation: Operation, writes: bool) -> None:
    name, parameters = operation.name + "_out" * writes, _parameters(operation, writes)
    defaults, _PARAMETERS[name] = {key: default for key, (_, default) in parameters.items()}, list(parameters)
    listed = (f"{kind} {key}{f'={default!r}' * (key not in _RELEASED)}" for key, (kind, default) in parameters.items())
    returns = "()" if writes else f"({', '.join('Tensor' for _ in operation.results)})"

    def forward(method: Any, arguments: tuple) -> Any:
        """To the public call, with only what differs from the defaults."""
        given = {
            key: value
            for (key, default), value in zip(defaults.items(), arguments, strict=False)
            if value is not default and (default is None or type(value) is not type(default) or value != default)
        }
        given.pop("library", None)
        for scalar in operation.scalars:
            if f"{scalar.name}_tensor" in given:
                given[scalar.name] = given.pop(f"{scalar.name}_tensor")
        if not given.keys().isdisjoint(_CONFIG):
            given["config"] = Config(**{key: given.pop(key) for key in _CONFIG if key in given})
        for key, up in operation.pairs.items():
            if up in given:
                given[key] = given[key], given.pop(up)
        a, b = given.pop("a"), given.pop("b")
        return realigning(method, a, b, **given) if given.pop("realign", False) else method(a, b, **given)

    library = list(parameters).index("library")

    def run(*arguments: Any) -> Any:
        results = forward(getattr(Operations.named(arguments[library]), operation.name), arguments)
        return None if writes else results

    def fake(*arguments: Any) -> Any:
        tensors = {key: it for key, it in zip(parameters, arguments, strict=False) if torch.is_tensor(it)}
        real = [key for key in ("a", *operation.written) if key in tensors and not tensors[key].is_meta]
        for key, tensor in tensors.items():
            if tensor.is_meta and real and not tracing.recordings:
                # Torch sends such a call here, where nothing would write its results.
                raise ArgumentError(f"{key} is on the meta device and {real[0]} is not; use one device")
            if tensor.requires_grad and torch.is_grad_enabled():
                # A compiler that traces an exported program would run the real call with gradients off.
                raise gradient_refusal(key)
        # Symbolic sizes are checked when the call runs.
        if all(map(is_concrete, arguments)):
            forward(partial(record, operation), arguments)
        return (
            None
            if writes
            else _results(operation, _allocate(operation, dict(zip(parameters, arguments, strict=False))))
        )

    define(f"{name}({', '.join(listed)}) -> {returns}", run, fake)


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any], shortcut: Any = None) -> None:
    """From torch's way to `run`, `shortcut` makes the function that Python's calls of the operator take."""
    name = _operators.define(schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    if shortcut:
        torch_private.wrap_dispatch(getattr(torch.ops.cubinery, name).default, shortcut)
    _operators.impl(name, run, "CompositeExplicitAutograd")
    # So a tensor that requires a gradient reaches the call, which refuses it.
    _operators.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"cubinery::{name}", fake, lib=_operators)


for _operation in OPERATIONS.values():
    _define(_operation, writes=False)
    _define(_operation, writes=True)
