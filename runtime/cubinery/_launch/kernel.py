"""An artifact that is loaded on a device."""

from __future__ import annotations

import math
import threading
from typing import Any

from cubinery._device import driver
from cubinery._launch.frames import Layout, cluster_config
from cubinery._store.artifact import Index, IndexEntry
from cubinery.errors import DriverError


class Kernel:
    """It stays loaded for the life of the process, since a captured graph may still launch it."""

    def __init__(self, index: Index, entry: IndexEntry, device: driver.Device) -> None:
        self.name = entry.name
        self.artifact = index.artifact(entry)
        cubin, launches = index.cubin(entry), self.artifact.plan.launches
        with device.current():
            module = driver.load_module(cubin, entry.name, self.artifact.toolchain.get("cuda"))
            self.functions = {launch.kernel: _function(module, launch.kernel, device) for launch in launches}
            self.layout = Layout(self.artifact.plan, self.functions)
            #: Of the launch that takes the most shared memory, which is the persistent one; 0 if nothing asks.
            self.resident_clusters = 0
            if any(argument.kind == "resident_clusters" for argument in self.artifact.signature.arguments):
                self.resident_clusters = self._resident_clusters(self.artifact.plan.persistent_launch, device)

    def _resident_clusters(self, shape: Any, device: driver.Device) -> int:
        function = self.functions[shape.kernel]
        if shape.cluster == (1, 1, 1):
            query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
            count = driver.call(query, function, math.prod(shape.block), shape.shared_bytes) * device.multiprocessors
        else:
            with cluster_config(shape) as config:
                count = driver.call("cuOccupancyMaxActiveClusters", function, config)
        if count < 1:
            raise DriverError(f"device {device.ordinal} has no room for one cluster of {self.name}")
        return count


#: By device and content, so that libraries which share an artifact load it once.
_kernels: dict[tuple[int, str, str], Kernel] = {}
_lock = threading.Lock()


def loaded(index: Index, entry: IndexEntry, device: driver.Device) -> Kernel:
    key = (device.ordinal, entry.cubin_sha256, entry.json_sha256)
    with _lock:
        if key not in _kernels:
            _kernels[key] = Kernel(index, entry, device)
        return _kernels[key]


def _function(module: Any, name: str, device: driver.Device) -> Any:
    function = driver.call("cuModuleGetFunction", module, name.encode())
    attributes = driver.api().CUfunction_attribute
    static_bytes = driver.call("cuFuncGetAttribute", attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
    limit = device.shared_bytes - static_bytes
    driver.call("cuFuncSetAttribute", function, attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, limit)
    if device.capability >= (9, 0):
        driver.call("cuFuncSetAttribute", function, attributes.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
    return function
