"""Finding the captured kernel for a `cute.compile`, or saying why there is none."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from cutlass.utils import HardwareInfo

from cubinery._device import driver, streams
from cubinery._launch import kernel
from cubinery._launch.frames import cluster_config
from cubinery._replay.key import Facts, Key
from cubinery._replay.launch import Replayed
from cubinery._replay.request import Request, intercepted, replaced
from cubinery._spec import architectures
from cubinery._spec.user_variant import CapturedVariant
from cubinery._store.artifact import Index
from cubinery._user.kernels import Built
from cubinery.errors import ArgumentError, NoKernelError

_MOST_LISTED = 8
#: The newest is first.
_open: list[Replay] = []
_patches = ExitStack()
_lock = threading.Lock()


class Replay:
    """It holds for all threads, until `close` or the end of its `with` block."""

    def __init__(self, indexes: Sequence[Index], on_miss: str) -> None:
        if on_miss not in ("error", "compile"):
            raise ArgumentError(f"on_miss is {on_miss!r}; it must be 'error' or 'compile'")
        self._indexes, self._compiles = indexes, on_miss == "compile"
        with _lock:
            if not _open:
                _patches.enter_context(intercepted(_answer))
                _patches.enter_context(replaced(HardwareInfo, "get_max_active_clusters", _max_active_clusters))
            _open.insert(0, self)

    def close(self) -> None:
        """A library keeps the kernels that it has been given."""
        with _lock:
            if self in _open:
                _open.remove(self)
            if not _open:
                _patches.close()

    def __enter__(self) -> Replay:
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()


def _captured() -> Iterator[tuple[Built, CapturedVariant]]:
    for index in (index for replay in list(_open) for index in replay._indexes):
        for entry in index.kernels:
            if isinstance(entry.variant, CapturedVariant):
                yield Built(index, entry, entry.variant), entry.variant


def _answer(read: Callable[[], Request], compile_it: Callable[[], Any]) -> Any:
    try:
        return _look_up(read())
    except NoKernelError as miss:
        if not any(replay._compiles for replay in _open[:1]):
            raise
        logging.getLogger("cubinery").warning("Compiling, because %s", miss)
    return compile_it()


def _look_up(request: Request) -> Replayed:
    device = driver.device(driver.current_ordinal())
    facts = Key(request, lambda: device.multiprocessors).facts
    text, found = CapturedVariant.spell(facts), dict[str, Built]()
    for built, variant in _captured():
        if variant.key_json == text:
            found.setdefault(variant.arch, built)
    runnable = [arch for arch in found if architectures.runs_on(arch, device.capability)]
    if not runnable:
        raise _miss(request, facts, device)
    return Replayed(request, found[min(runnable, key=architectures.precedence)])


def _differences(facts: Facts, variant: CapturedVariant, gpu: tuple[int, int]) -> list[str]:
    ours, theirs = dict(facts), variant.key
    if not architectures.runs_on(variant.arch, gpu):
        ours["the architecture"], theirs["the architecture"] = architectures.name(gpu), variant.arch
    # The general ones explain the rest, and what only one side has follows from another difference.
    names = sorted({**ours, **theirs}, key=lambda it: (it not in ours or it not in theirs, not it.startswith("the ")))
    pairs = ((name, ours.get(name, "absent"), theirs.get(name, "absent")) for name in names)
    return [f"  {name}: {now}, but captured with {then}" for name, now, then in pairs if now != then]


def _miss(request: Request, facts: Facts, device: driver.Device) -> NoKernelError:
    captured = list(_captured())
    lines = [f"no captured kernel matches this cute.compile of {request.name}."]
    if alike := [(built.entry.name, variant) for built, variant in captured if variant.kernel == request.name]:
        compared = ((_differences(facts, variant, device.capability), name) for name, variant in alike)
        listed, name = min(compared, key=lambda it: len(it[0]))
        lines += [f"The nearest is {name}:", *listed[:_MOST_LISTED]]
        lines += [f"  and {len(listed) - _MOST_LISTED} more"] * (len(listed) > _MOST_LISTED)
    else:
        names = ", ".join(sorted({variant.kernel for _, variant in captured})) or "none"
        lines.append(f"No kernel of that name was captured. Those that were: {names}.")
    lines.append(
        "Make this call in the function that `capture:` names, and build again with this version of the library."
    )
    return NoKernelError("\n".join(lines))


_dsl_max_active_clusters = HardwareInfo.get_max_active_clusters


def _max_active_clusters(info: Any, cluster_size: int, stream: Any = None) -> int:
    """The DSL compiles an empty kernel, to ask how many clusters fit if it fills an SM. Any kernel serves for that."""
    device = driver.device(info.device_id)
    for built, variant in _captured():
        if not architectures.runs_on(variant.arch, device.capability):
            continue
        for shape in built.folder.artifact(built.entry).plan.launches:
            if shape.block:
                function = kernel.loaded(built.folder, built.entry, device).functions[shape.kernel]
                most = driver.api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                with device.current():
                    shared_bytes = driver.call("cuFuncGetAttribute", most, function)
                    with cluster_config(
                        shape._replace(cluster=(cluster_size, 1, 1), shared_bytes=shared_bytes)
                    ) as config:
                        config.hStream = streams.handle(stream or 0)
                        return driver.call("cuOccupancyMaxActiveClusters", function, config)
    return _dsl_max_active_clusters(info, cluster_size, stream)
