"""Whether an artifact's signature, its plan and the runtime's calls agree with each other."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from cubinery._plan.plan import Plan
from cubinery._plan.records import INPUTS
from cubinery._spec.formats import SCALE_LAYOUTS
from cubinery._spec.operations import Term
from cubinery._spec.signature import Argument, Signature

#: A plan's way to read an input: the operation and the width.
_Reading = tuple[str, int]
_ADDRESS = ("input", 64)
_MAX_THREADS = 1024


def _gemm_arguments(terms: Iterable[Term]) -> dict[str, tuple[str, int | str | None]]:
    """What the GEMM calls pass under each name: the kind, and a tensor's rank or a scalar's type."""
    scales = (name for layout in SCALE_LAYOUTS.values() for name in layout.arguments)
    matrices = ("a", "b", "b_up", "out", "a_scale", "b_scale", "b_up_scale")
    found: dict[str, tuple[str, int | str | None]] = dict.fromkeys(matrices, ("tensor", 3))
    found.update(
        dict.fromkeys((*scales, "cu_seqlens", "masked_m", "m_indices", "a_idx", "batch_idx_permute"), ("pointer", None))
    )
    for term in terms:
        if term.array:
            found[term.name] = ("pointer", None) if term.reduced else ("tensor", 1 + len(term.axes))
        if term.scalar:
            found.update(
                {term.scalar.name: ("scalar", term.scalar.dtype), f"{term.scalar.name}_ptr": ("pointer", None)}
            )
        if term.partials:
            found[term.partials] = "scratch", None
    return found


def fault(signature: Signature, plan: Plan, terms: Iterable[Term] | None) -> str | None:
    """The first disagreement, or `None`. `terms` are those of a GEMM. Each check may rely on those before it."""
    # A plan with no launch is refused when it is loaded on a device.
    launching = (() if terms is None else _passed(signature, terms), _launching(signature, plan)) if plan.steps else ()
    checks = (_inputs(signature, plan), *launching)
    return signature_fault(signature) or next((found for check in checks for found in check), None)


def signature_fault(signature: Signature) -> str | None:
    return next((found for check in (_names, _arguments) for found in check(signature)), None)


def _names(signature: Signature) -> Iterator[str]:
    for items in (signature.arguments, signature.symbols):
        for name, count in Counter(item.name for item in items).items():
            if count > 1:
                yield f"the signature has {name} twice"


def _arguments(signature: Signature) -> Iterator[str]:
    symbols = {symbol.name for symbol in signature.symbols}
    always_known = {extent for it in signature.arguments if not it.nullable for extent in it.shape}
    for it in signature.arguments:
        applies = {
            "shape": it.kind == "tensor",
            "nullable": it.kind in ("tensor", "pointer"),
            "zeroed": it.kind in ("pointer", "scratch"),
            "unit": it.kind == "scratch",
            "factors": it.kind == "scratch",
            "value": it.kind in ("scalar", "constant"),
        }
        for key in applies:
            if getattr(it, key) and not applies[key]:
                yield f"{it.name} is a {it.kind}, to which {key} does not apply"
        if len(it.shape) != len(it.stride):
            yield f"{it.name} has {len(it.shape)} extents and {len(it.stride)} strides"
        for extent in (*it.shape, *it.stride):
            if isinstance(extent, str) and extent not in symbols:
                yield f"{it.name} uses the symbol {extent}, which the signature lacks"
        for symbol, _ in it.factors:
            if symbol not in always_known:
                yield f"the size of {it.name} uses {symbol}, which is no extent of a tensor that every call has"
        if it.kind in ("scalar", "resident_clusters") and _number(it.dtype) is None:
            yield f"{it.name} cannot be a number of type {it.dtype}"


def _number(dtype: str | None) -> _Reading | None:
    if integer := re.fullmatch("u?int(8|16|32|64)", dtype or ""):
        return "input", int(integer[1])
    return {"fp32": ("float_input", 32), "fp64": ("float_input", 64), "bool": ("input", 1)}.get(dtype or "")


def _offers(argument: Argument, bits: Mapping[str, int]) -> Iterator[tuple[str, _Reading | None]]:
    if argument.kind == "tensor":
        yield f"{argument.name}.ptr", _ADDRESS
        for part in ("shape", "stride"):
            for axis, extent in enumerate(getattr(argument, part)):
                yield f"{argument.name}.{part}.{axis}", ("input", bits[extent]) if extent in bits else None
    elif argument.kind not in ("stream", "constant"):
        yield argument.name, _ADDRESS if argument.kind in ("pointer", "scratch") else _number(argument.dtype)


def _inputs(signature: Signature, plan: Plan) -> Iterator[str]:
    bits = {symbol.name: symbol.bits for symbol in signature.symbols}
    offered: dict[str, _Reading | None] = {}
    for argument in signature.arguments:
        for name, reading in _offers(argument, bits):
            if name in offered:
                yield f"two arguments give the input {name}"
            offered[name] = reading
    for node in plan.nodes:
        if node[0] in INPUTS and offered.get(node[2]) != node[:2]:
            yield f"the plan has a {node[1]}-bit {node[0]} {node[2]!r:.80}, which the signature does not give"
    if [it.name for it in signature.arguments if it.kind == "stream"] != [plan.stream]:
        yield f"the plan launches on {plan.stream!r:.80}, which is not the signature's one stream"


def _passed(signature: Signature, terms: Iterable[Term]) -> Iterator[str]:
    passed = _gemm_arguments(terms)
    for it in signature.arguments:
        found = (it.kind, {"tensor": len(it.shape), "scalar": it.dtype}.get(it.kind))
        if passed.get(it.name, found) != found:
            yield f"{it.name} is not the {passed[it.name][0]} that a call passes under that name"


def _launching(signature: Signature, plan: Plan) -> Iterator[str]:
    counts = any(it.kind == "resident_clusters" for it in signature.arguments)
    for launch in plan.launches:
        kernel, cluster, block, shared_bytes = launch
        # The runtime asks the driver how many clusters fit before it has any arguments.
        if counts and None in launch:
            yield f"resident clusters are counted, but the cluster, block or shared memory of {kernel} varies"
        if not (0 < math.prod(block or ()) <= _MAX_THREADS and all(cluster or ()) and (shared_bytes or 0) < 2**31):
            yield f"no GPU can launch {launch}"
