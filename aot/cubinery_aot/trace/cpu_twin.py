"""A call on CPU tensors: checked and listed as any other, and then computed by torch, so that a script can branch."""

from __future__ import annotations

from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch

from cubinery import tracing
from cubinery._device.allocators import torch_dtype
from cubinery._device.views import View
from cubinery._gemm.problem import Problem
from cubinery._spec.block_scales import SCALE_BLOCK
from cubinery._spec.operations import INDEXED_ROWS, OPERATIONS, Operation
from cubinery._spec.variant import Variant
from cubinery._traced import operators
from cubinery.errors import ArgumentError, gradient_refusal
from cubinery.torch import PackedWeight
from cubinery_aot.epilogue.program import ROW, Program
from cubinery_aot.verify import functions, reference
from cubinery_aot.verify.block_scales import expanded
from cubinery_aot.verify.formats import decode, encode
from cubinery_aot.verify.functions import Bounded
from cubinery_aot.verify.small.quantize_fp8 import quantize


def call(operation: Operation, named: dict[str, Any]) -> Any:
    if not operation.function and operation is not OPERATIONS[operation.name]:
        raise ArgumentError(f"this signature of cubinery.compat cannot be traced. Call cubinery.{operation.name}.")
    for name, value in named.items():
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            raise ArgumentError(f"a is on cpu and {name} on {value.device}; use one device")
        if isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled():
            raise gradient_refusal(name)
    problem = operators.check(operation, named)
    tracing.record(problem)
    tensors = dict(named)
    for name, array in problem.allocations.items():
        tensors[name] = torch.empty_strided(array.shape, array.strides, dtype=torch_dtype(array.dtype))
    views = {}
    for name, (source, shape, strides, _, offset) in problem.views.items():
        start = tensors[source].storage_offset() + offset // tensors[source].element_size()
        views[name] = tensors[source].detach().as_strided(shape, strides, start)
    for name in filter(views.__contains__, ("b", "b_up") if named.get("packing") else ()):
        views[name] = _unpacked(tensors[problem.views[name].source], named["packing"], problem.views[name])
    with torch.autocast("cpu", enabled=False):
        _compute(problem, views)
    results = tuple(tensors[name] for name in operation.results)
    return results if len(results) > 1 else results[0]


def _compute(problem: Problem, views: dict[str, torch.Tensor]) -> None:
    variant, out = problem.requests[0], views["out"]
    a = _numbers(problem, views["a"], variant.dtype, views.get("sfa"))
    halves = [_numbers(problem, views[it], variant.b_dtype, views.get("sfb")) for it in ("b", "b_up") if it in views]
    if variant.b_scale:
        a, halves = _block_scaled(problem, views, a, halves)
    b = torch.cat(halves, 1) if len(halves) > 1 else halves[0]
    if "a_idx" in views:
        axis = 1 if variant.ragged_axis == "m" else 2
        a = a.index_select(axis, views["a_idx"].clamp(0, a.shape[axis] - 1))
    groups = [slice(*it) for it in pairwise(views["cu_seqlens"].clamp(min=0).tolist())] if "cu_seqlens" in views else []
    if variant.indexed:
        firsts = views["m_indices"][::INDEXED_ROWS].clamp(max=len(b) - 1).tolist()
        runs = [(i, slice(at * INDEXED_ROWS, (at + 1) * INDEXED_ROWS)) for at, i in enumerate(firsts) if i >= 0]
        pieces = [(slice(i, i + 1), rows, a[:, rows] @ b[i].T) for i, rows in runs]
    elif variant.ragged_axis == "m":
        pieces = [(slice(i, i + 1), rows, a[:, rows] @ b[i].T) for i, rows in enumerate(groups)]
    elif variant.ragged_axis == "k":
        pieces = (
            [(slice(None), slice(None), torch.cat([a[..., it] @ b[..., it].mT for it in groups]))] if groups else []
        )
    elif variant.masked:
        counts = enumerate(map(slice, views["masked_m"].clamp(min=0).tolist()))
        pieces = [(slice(i, i + 1), rows, a[i : i + 1, rows] @ b[i].T) for i, rows in counts]
    else:
        pieces = [(slice(None), slice(None), a @ b.mT)]

    scalars = {
        name: views[f"{name}_ptr"].item() if f"{name}_ptr" in views else it for name, it in problem.numbers.items()
    }
    indices = torch.arange(out.shape[0] * out.shape[1]).view(*out.shape[:2], 1)
    for batch, rows, acc in pieces:
        at = batch if variant.masked else slice(None), rows
        terms = {"add_to_output": out[at]} if variant.has("add_to_output") else {}
        inputs = {it.keyword: scalars[it.keyword] for it in variant.terms if it.scalar and it.of_function}
        term: Any
        for term in (it for it in variant.terms if it.role == "input" and it.name in views):
            view = views[term.name]
            view = view[batch, None] if term.axes == "n" else view[at][..., None] if term.axes == "m" else view[at]
            view = _interleaved(variant, view, term.columns) if "n" in term.axes else view
            (inputs if term.of_function else terms)[term.keyword] = view
        own = {name: it for name, it in scalars.items() if name not in inputs}
        data: Any = SimpleNamespace(terms=terms, scalars=own, inputs={**inputs, ROW: indices[at]})
        for name, values in _results(variant, data, _interleaved(variant, acc, 1)).items():
            term = next((it for it in variant.terms if it.array == name), None)
            if name == "out":
                values = _interleaved(variant, values, variant.operation.columns, back=True)
                if "out_scale" in views:
                    quantized, views["out_scale"][at] = quantize(values, SCALE_BLOCK)
                    values = quantized.float()
                out[at] = encode(values, variant.out_dtype).view(out.dtype)
            elif term and term.name in views and term.axes == "mn":
                values = _interleaved(variant, values, term.columns, back=True)
                views[term.name][at] = encode(values, variant.dtype_of(term.name))
            elif term and term.name in views and term.axes:
                views[term.name].view(out.shape[:2])[at] = functions.reduced(term.reduces, values, values)[0]
            elif term and term.name in views:
                views[term.name].fill_(values.abs().amax() if values.numel() else 0)


def _results(variant: Variant, data: Any, acc: torch.Tensor) -> dict[str, torch.Tensor]:
    """By keyword. Those that are reduced are not yet."""
    x, out = reference.epilogue(variant, data, acc)
    if variant.function:
        outputs = functions.run(Program.of(variant.function), Bounded(x), data.inputs)
        return {name: it.value for name, it in outputs.items()}
    if variant.has("saved_preact"):
        return reference.derivative(variant, data.inputs, x)
    found = {"preact": x, "sum_sq": x.square() if variant.has("sum_sq") else x, "amax": x}
    return {"out": out, **{str(it.array): found[it.name] for it in variant.terms if it.name in found}}


def _interleaved(variant: Variant, values: torch.Tensor, columns: float, back: bool = False) -> torch.Tensor:
    """The reference has each gate beside its up."""
    if variant.gate_layout != "concat" or columns != max(1, variant.operation.columns):
        return values
    half = values.shape[-1] // 2
    return values.unflatten(-1, (half, 2) if back else (2, half)).mT.flatten(-2)


def _unpacked(data: torch.Tensor, packing: str, codes: View) -> torch.Tensor:
    """The rows of a packed weight that this view of its codes covers."""
    (l, rows, row_bytes), dense = codes.shape, PackedWeight(data, packing).dequantize()
    first = codes.offset // max(row_bytes, 1)
    return dense.expand(l, *dense.shape[-2:])[:, first : first + rows]


def _block_scaled(
    problem: Problem, views: dict[str, torch.Tensor], a: torch.Tensor, halves: list[torch.Tensor]
) -> tuple:
    def scaled(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        return values * expanded(expanded(scales, values.shape[2]), values.shape[1], 1)

    if "b_up" in problem.arrays:
        return scaled(a, views["a_scale"]), [*map(scaled, halves, (views["b_scale"], views["b_up_scale"]))]
    return scaled(a, views["a_scale"]), [*scaled(torch.cat(halves, 1), views["b_scale"]).chunk(len(halves), 1)]


def _numbers(problem: Problem, values: torch.Tensor, dtype: str, scales: torch.Tensor | None) -> torch.Tensor:
    numbers, variant = decode(values, dtype), problem.requests[0]
    if scales is None:
        return numbers
    l, rows, k = numbers.shape
    plain = scales.view(l, *scales.shape[-5:]).transpose(2, 4).flatten(1, 3).flatten(2)
    factors = plain.view(torch_dtype(str(variant.sf_dtype))).float().repeat_interleave(variant.sf_vec_size, 2)
    return numbers * factors[:, :rows, :k]
