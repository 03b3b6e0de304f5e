"""The operations as `torch.library` operators, which calls become when torch traces them.

Each has two: `gemm` makes its results, and `gemm_out` writes into those that it is given.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import fields
from functools import partial
from operator import itemgetter
from typing import Any

import torch

from cubinery import library, tracing
from cubinery._device import arrays, views
from cubinery._gemm import api as operations
from cubinery._gemm import calls
from cubinery._gemm.api import Form
from cubinery._spec.variant import default_out_dtype
from cubinery.config import Config
from cubinery.errors import ArgumentError, gradient_refusal
from cubinery.torch._alignment import realigning

_FORMS = (operations.GEMM, operations.ACT, operations.GATED, operations.SQ_REDUCE, operations.AMAX)
#: Each is passed as a tensor and as a number, of which the tensor wins.
_NUMBERS = {"alpha": "float", "beta": "float", "sr_seed": "SymInt"}
_CONFIG = tuple(field.name for field in fields(Config))
_OPTION_TYPES = {
    **dict.fromkeys(("tile", "cluster"), "int[]?"),
    **dict.fromkeys(("pingpong", "swap_ab", "add_to_output"), "bool?"),
    **dict.fromkeys(("split_k", "stages", "max_swizzle_size", "sf_vec_size"), "int?"),
    **dict.fromkeys(("scheduler", "out_dtype", "accumulate", "rounding", "activation", "gate_layout"), "str?"),
}
_DTYPE_NAMES = {getattr(torch, theirs): ours for theirs, ours in arrays.TORCH_DTYPES.items()} | {torch.uint8: "uint8"}
_DTYPES = {ours: theirs for theirs, ours in _DTYPE_NAMES.items()}

_operators = torch.library.Library("cubinery", "DEF")


def call(name: str, form: Form, values: tuple, options: tuple, stream: Any, realign: bool) -> Any:
    """Dynamo traces this. `name` is the library's; with `realign`, a misaligned operand is copied."""
    if stream is not None and (torch.compiler.is_compiling() or not tracing.diverts(values[0])):
        raise ArgumentError("a traced call runs on torch's current stream, so it takes no stream=")
    given, chosen = dict(zip(form.values, values, strict=True)), dict(zip(form.options, options, strict=True))
    if "partials" in given or "keeps_amax" in chosen:
        raise ArgumentError(f"this signature of cubinery.compat cannot be traced. Call cubinery.{form.op}.")
    for key, value in given.items():
        if isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled():
            raise gradient_refusal(key)
    config = chosen.pop("config")
    if config is not None and not isinstance(config, Config):
        raise ArgumentError(f"config is {config!r}; it must be a cubinery.Config")
    chosen["out_dtype"] = _DTYPE_NAMES.get(chosen["out_dtype"], chosen["out_dtype"])
    writes = any(given.get(key) is not None for key in arrays.WRITTEN)
    if writes:
        for key, shape, dtype in _results(form, given, chosen):
            if given[key] is None:
                given[key] = _new(given["a"], key, shape, dtype)
    tensors, numbers = [], []
    for key, value in given.items():
        if key in _NUMBERS:
            is_tensor = isinstance(value, torch.Tensor)
            tensors.append(value if is_tensor else None)
            numbers.append(0 if is_tensor else value)
        elif writes or key not in arrays.WRITTEN:
            tensors.append(value)
    tiling = [None if config is None else getattr(config, key) for key in _CONFIG]
    operator = getattr(torch.ops.cubinery, form.op + "_out" * writes)
    made = operator(*tensors, *numbers, *tiling, *chosen.values(), realign, name)
    if not writes:
        return made
    results = tuple(given[key] for key in form.results)
    return results[0] if len(results) == 1 else results


def _results(form: Form, given: dict[str, Any], chosen: dict[str, Any]) -> list[tuple[str, tuple, torch.dtype]]:
    """As `Problem` finds them, but from sizes that may be symbols, and so with no checks."""
    a, b, offsets = given["a"], given["b"], given.get("cu_seqlens_k")
    lead: tuple
    if offsets is not None:
        lead = (offsets.shape[0] - 1, a.shape[0])
    elif given.get("cu_seqlens_m") is not None:
        lead = (a.shape[0] if given["a_idx"] is None else given["a_idx"].shape[0],)
    else:
        lead = (b.shape[0], a.shape[0]) if a.dim() == 2 and b.dim() == 3 else tuple(a.shape[:-1])
    name = arrays.TORCH_DTYPES.get(chosen["out_dtype"], chosen["out_dtype"])
    default = _DTYPES[default_out_dtype(form.op, _DTYPE_NAMES.get(a.dtype, ""))]
    dtype = _DTYPES.get("e2m1" if name == "uint8" else name, default)
    halved = (form.op == "gemm_gated" and given["b_up"] is None) or name in ("e2m1", "uint8")
    shapes = {"out": (*lead, b.shape[-2] // 2 if halved else b.shape[-2]), "sum_sq_out": lead, "amax_out": (1,)}
    return [(key, shapes[key], dtype if key == "out" else torch.float32) for key in form.results]


def _new(like: torch.Tensor, key: str, shape: tuple, dtype: torch.dtype) -> torch.Tensor:
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step)
        step *= views.padded(extent, dtype.itemsize) if key == "out" and len(strides) == 1 else extent
    return like.new_empty_strided(shape, strides[::-1], dtype=dtype)


def _parameters(form: Form, writes: bool) -> Iterator[tuple[str, str]]:
    """Each name and type, in the order in which `call` passes them."""
    for key in form.values:
        if key not in arrays.WRITTEN:
            yield f"{key}_tensor" if key in _NUMBERS else key, "Tensor" if key in ("a", "b") else "Tensor?"
        elif writes:
            yield key, f"Tensor({chr(ord('a') + arrays.WRITTEN.index(key))}!){'?' * (key not in form.results)}"
    yield from ((key, _NUMBERS[key]) for key in form.values if key in _NUMBERS)
    yield from ((key, _OPTION_TYPES[key]) for key in (*_CONFIG, *form.options[1:]))
    yield from (("realign", "bool"), ("library", "str"))


def _unpacker(form: Form, names: list[str]) -> Callable[[tuple], tuple[tuple, tuple]]:
    """From an operator's arguments, which have these names, to the values and the options of the public call."""
    pick = itemgetter(*(names.index(key) if key in names else -1 for key in form.values))
    as_tensors = [(form.values.index(key), names.index(f"{key}_tensor")) for key in _NUMBERS if key in names]
    start, end, free = names.index(_CONFIG[0]), names.index(_CONFIG[-1]) + 1, (None,) * len(_CONFIG)

    def unpack(arguments: tuple) -> tuple[tuple, tuple]:
        values, config = pick((*arguments, None)), None
        for place, source in as_tensors:
            if arguments[source] is not None:
                values = (*values[:place], arguments[source], *values[place + 1 :])
        if (tiling := arguments[start:end]) != free:
            config = Config(**{key: value for key, value in zip(_CONFIG, tiling, strict=True) if value is not None})
        return values, (config, *arguments[end:-2])

    return unpack


def _describe(name: str, value: Any) -> arrays.Array:
    if not isinstance(value, torch.Tensor):
        raise ArgumentError(f"{name} is of type {type(value).__name__}; a traced call takes torch tensors")
    address = value.storage_offset() * value.element_size()
    return arrays.Array(tuple(value.shape), value.stride(), arrays.dtype_name(value.dtype), 0, address)


def _is_concrete(value: Any) -> bool:
    sizes = (*value.shape, *value.stride(), value.storage_offset()) if isinstance(value, torch.Tensor) else (value,)
    return not any(isinstance(size, (torch.SymInt, torch.SymFloat)) for size in sizes)


def _pretend(form: Form, values: tuple, options: tuple, realign: bool) -> None:
    """Symbolic sizes are checked when the call runs."""
    if all(map(_is_concrete, values)):
        check = partial(calls.check_with, _describe)
        tracing.record(realigning(check, form, values, options) if realign else check(form, values, options))


def _define(form: Form, writes: bool) -> None:
    name, parameters = form.op + "_out" * writes, dict(_parameters(form, writes))
    returns = "()" if writes else f"({', '.join('Tensor' for _ in form.results)})"
    schema = f"{name}({', '.join(f'{kind} {key}' for key, kind in parameters.items())}) -> {returns}"
    unpack = _unpacker(form, list(parameters))
    written = [place for place, key in enumerate(parameters) if key in arrays.WRITTEN]

    def run(*arguments: Any) -> Any:
        (values, options), dispatch = unpack(arguments), library.named(arguments[-1])._dispatch
        if arguments[-2]:
            results = realigning(dispatch, form, values, options, None)
        else:
            results = dispatch(form, values, options, None)
        if not writes:
            return results
        # The schema alone does not tell autograd that a tensor which it saved has changed.
        torch.autograd.graph.increment_version([arguments[at] for at in written if arguments[at] is not None])
        return None

    def fake(*arguments: Any) -> Any:
        named = dict(zip(parameters, arguments, strict=True))
        _pretend(form, *unpack(arguments), named["realign"])
        if writes:
            return None
        results = tuple(_new(named["a"], *result) for result in _results(form, named, named))
        return results[0] if len(results) == 1 else results

    _operators.define(schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    _operators.impl(name, run, "CompositeExplicitAutograd")
    # So a tensor that requires a gradient reaches the call, which refuses it.
    _operators.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"cubinery::{name}", fake, lib=_operators)


for _form in _FORMS:
    _define(_form, writes=False)
    _define(_form, writes=True)
