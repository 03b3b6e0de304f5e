"""Our kernels that are no GEMMs. They are built and stored as users' kernels are, under the entry `cubinery:NAME`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from cubinery import tracing
from cubinery._device.driver import Device
from cubinery._gemm.dispatcher import Dispatcher
from cubinery._launch.kernel import Kernel
from cubinery._launch.kernel import loaded as load_kernel
from cubinery._spec import architectures
from cubinery._spec.user_variant import SMALL_KERNELS, UserVariant
from cubinery._store.artifact import Index
from cubinery._user.kernels import Built, RecordedKernelCall, UserKernel
from cubinery.config import Config
from cubinery.errors import NoKernelError

_found: WeakKeyDictionary[Dispatcher, dict[tuple, UserKernel | None]] = WeakKeyDictionary()


def _variant(name: str, params: Mapping[str, Any]) -> UserVariant:
    return UserVariant.create(entry=f"{SMALL_KERNELS}:{name}", params=params)


def _built(indexes: Sequence[Index], wanted: UserVariant) -> list[Built]:
    return [
        Built(index, entry, it)
        for index in indexes
        for entry in index.kernels
        if type(it := entry.variant) is UserVariant and (it.function, it.params) == (wanted.function, wanted.params)
    ]


def _miss(name: str, wanted: UserVariant) -> str:
    entry = ", ".join(f"{key}: {value}" for key, value in wanted.entry().items() if key != "arch")
    return (
        f"no kernel serves this call of {name}. "
        f"Add this under `kernels:` in the manifest, and build again:\n  {name}: {{{entry}}}"
    )


def find(library: Dispatcher, name: str, params: Mapping[str, Any]) -> UserKernel | None:
    found, key = _found.get(library) or _found.setdefault(library, {}), (name, *params.items())
    if key not in found:
        wanted = _variant(name, params)
        built = _built(library._indexes_with(lambda keys: keys.get("entry") == wanted.function), wanted)
        found[key] = UserKernel(name, built) if built else None
    return found[key]


def kernel(library: Dispatcher, name: str, params: Mapping[str, Any]) -> UserKernel:
    if found := find(library, name, params):
        return found
    raise NoKernelError(_miss(name, _variant(name, params)))


def loaded(library: Dispatcher, name: str, params: Mapping[str, Any], device: Device) -> Kernel:
    """The cubin that a call on this device has run."""
    built = kernel(library, name, params)._variants
    runnable = (it for it in built if architectures.runs_on(it.variant.arch, device.capability))
    best = min(runnable, key=lambda it: architectures.precedence(it.variant.arch))
    return load_kernel(best.folder, best.entry, device)


class RecordedSmallCall(RecordedKernelCall):
    """Its caller has checked it, so it needs no artifact to be listed."""

    def refusal(self, index: Index, gpu: tuple[int, int]) -> str | None:
        served = any(architectures.runs_on(it.variant.arch, gpu) for it in _built([index], self.variant))
        return None if served else _miss(self.kernel, self.variant)


def record(name: str, params: Mapping[str, Any]) -> None:
    sizes, variant = dict.fromkeys("lmnk", 0), _variant(name, params)
    tracing.append(RecordedSmallCall(op=name, **sizes, config=Config(), _problem=None, kernel=name, variant=variant))
