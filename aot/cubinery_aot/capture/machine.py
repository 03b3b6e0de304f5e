"""A machine with a GPU, as a library sees it. Meta tensors stand for those on the GPU."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch

# Torch's own modules must be imported before they are told of a GPU.
import torch._dynamo
from cutlass import cute
from cutlass.utils import HardwareInfo
from torch.utils._python_dispatch import TorchDispatchMode

from cubinery._spec import architectures

#: Those under which an operator has the body that would run on the GPU, the more specific last.
_DISPATCH_KEYS = ("CompositeExplicitAutograd", "CUDA")


def pretend(arch: str, multiprocessors: int) -> TorchDispatchMode:
    """Patches torch and the DSL for good. In the mode returned, custom operators run their real bodies."""
    _answer_questions(arch, multiprocessors)
    _export_meta_tensors()
    return _RealBodies()


def _answer_questions(arch: str, multiprocessors: int) -> None:
    """Any other question fails, and the build names the line that asked."""
    major, minor = capability = architectures.capability(arch)
    properties = SimpleNamespace(
        name=arch,
        major=major,
        minor=minor,
        multi_processor_count=multiprocessors,
        shared_memory_per_block_optin=architectures.ARCHITECTURES[arch].shared_bytes,
        warp_size=32,
    )
    answers = {
        **dict.fromkeys(("synchronize", "set_device")),
        "is_available": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "device": nullcontext(),
        "current_stream": SimpleNamespace(cuda_stream=0, synchronize=_always(None)),
        "get_device_name": arch,
        "get_device_capability": capability,
        "get_device_properties": properties,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, _always(answer))
    torch.Tensor.is_cuda = property(lambda tensor: tensor.is_meta)
    HardwareInfo.__init__ = _always(None)
    HardwareInfo.get_device_multiprocessor_count = _always(multiprocessors)
    HardwareInfo.get_max_active_clusters = lambda _, cluster_size, stream=None: multiprocessors // cluster_size


def _always(answer: Any) -> Callable[..., Any]:
    return lambda *arguments, **keywords: answer


def _export_meta_tensors() -> None:
    """`from_dlpack` refuses a meta tensor. It gets one like it on the CPU, whose memory is never touched."""
    wrap = cute.runtime._Tensor.__init__

    def wrap_meta(wrapper: Any, tensor: Any, *arguments: Any, **keywords: Any) -> None:
        if isinstance(tensor, torch.Tensor) and tensor.is_meta:
            tensor = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
        wrap(wrapper, tensor, *arguments, **keywords)

    cute.runtime._Tensor.__init__ = wrap_meta


class _RealBodies(TorchDispatchMode):
    """On meta tensors, torch would run an operator's fake, which compiles nothing."""

    def __init__(self) -> None:
        super().__init__()
        self._bodies: dict[tuple[str, str], tuple[Callable[..., Any], bool]] = {}
        register = torch.library.Library.impl

        def remember(library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **keywords: Any) -> None:
            register(library, op_name, fn, dispatch_key, **keywords)
            name = op_name if isinstance(op_name, str) else op_name.name()
            if library.ns not in ("aten", "prims", "cubinery"):
                place = f"{library.ns}::{name.rpartition('::')[2]}", dispatch_key or library.dispatch_key
                self._bodies[place] = fn, keywords.get("with_keyset", False)

        torch.library.Library.impl = remember

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: tuple = (), keywords: Any = None) -> Any:
        for key in reversed(_DISPATCH_KEYS):
            body, takes_keyset = self._bodies.get((operator.name(), key), (None, False))
            if body:
                keyset = [torch._C.DispatchKeySet(torch._C.DispatchKey.Meta)] * takes_keyset
                with self:
                    return body(*keyset, *arguments, **keywords or {})
        return operator(*arguments, **keywords or {})
