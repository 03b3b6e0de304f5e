"""Our kernels that are no GEMMs as one `torch.library` operator, `cubinery::small_kernel`."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch

from cubinery import tracing
from cubinery._device import torch_private
from cubinery._gemm.api import Operations
from cubinery._traced import operators
from cubinery._user import small
from cubinery.errors import ArgumentError, gradient_refusal

#: `call` is JSON: the library, the kernel, its params, and which of the arrays that it can read are given.
_SCHEMA = "small_kernel(str call, Tensor[] read, Tensor(a!)[] written, SymInt[] integers) -> ()"
_parse = lru_cache(maxsize=1024)(json.loads)


def call(
    library: str, name: str, params: Mapping[str, Any], read: tuple, written: tuple, integers: tuple, stream: Any
) -> None:
    """Dynamo traces this."""
    if stream is not None and (torch.compiler.is_compiling() or not tracing.recordings):
        raise ArgumentError("a traced call runs on torch's current stream, so it takes no stream=")
    given = [it for it in read if it is not None]
    if torch.is_grad_enabled() and any(it.requires_grad for it in (*given, *written)):
        raise gradient_refusal(f"an argument of {name}")
    described = _describe(library, name, tuple(params.items()), tuple([it is not None for it in read]))
    torch.ops.cubinery.small_kernel(described, given, list(written), list(integers))


@torch_private.constant_for_dynamo
def _describe(library: str, name: str, params: tuple, given: tuple) -> str:
    return json.dumps([library, name, dict(params), given])


@torch_private.constant_for_dynamo
def has(library: str, name: str, params: tuple) -> bool:
    return bool(tracing.recordings) or small.find(Operations.named(library), name, dict(params)) is not None


def _run(call: str, read: list, written: list, integers: Sequence[int]) -> None:
    (library, name, params, given), tensors = _parse(call), iter(read)
    arguments = (*(next(tensors) if it else None for it in given), *written, *integers)
    if tracing.small_twin and tracing.runs_on_cpu(written[0]):
        small.record(name, params)
        tracing.small_twin(name, params, arguments)
    else:
        small.kernel(Operations.named(library), name, params)(*arguments)


def _fake(call: str, *_: list) -> None:
    small.record(*_parse(call)[1:3])


operators.define(_SCHEMA, _run, _fake)
