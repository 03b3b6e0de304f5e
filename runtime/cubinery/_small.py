"""Launching one of our kernels that is no GEMM: at once, or as a torch operator while torch traces."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from cubinery import tracing
from cubinery._device.frameworks import is_dynamo_tracing
from cubinery._gemm.dispatcher import Dispatcher
from cubinery._user import small
from cubinery._user.kernels import has_no_memory


def has(library: Dispatcher, name: str, params: Mapping[str, Any]) -> bool:
    """Whether the library has that kernel. Under `compile_only` it has all."""
    if is_dynamo_tracing():
        from cubinery._traced import small_operator

        return small_operator.has(library._name, name, tuple(params.items()))
    return bool(tracing.recordings) or small.find(library, name, params) is not None


def launch(
    library: Dispatcher,
    name: str,
    params: Mapping[str, Any],
    read: tuple,
    written: tuple,
    integers: tuple = (),
    stream: Any = None,
) -> None:
    """The kernel's host function takes `read`, in which an array may be `None`, then `written`, then `integers`."""
    if is_dynamo_tracing() or has_no_memory(written[0]):
        from cubinery._traced import small_operator

        small_operator.call(library._name, name, params, read, written, integers, stream)
    elif tracing.small_twin and tracing.runs_on_cpu(written[0]):
        small.record(name, params)
        tracing.small_twin(name, params, (*read, *written, *integers))
    elif stream is None:
        small.kernel(library, name, params)(*read, *written, *integers)
    else:
        small.kernel(library, name, params)(*read, *written, *integers, stream=stream)
