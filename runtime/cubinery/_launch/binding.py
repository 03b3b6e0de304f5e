"""Matching a call's views to a kernel's signature, which gives the inputs of its plan."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

from cubinery._device.views import View
from cubinery._spec.signature import Argument, Signature
from cubinery.errors import ArgumentError

#: Of each scratch argument within the workspace.
SCRATCH_ALIGNMENT = 256
WORKSPACE = "workspace"


class Binding:
    def __init__(
        self,
        kernel: str,
        signature: Signature,
        views: Mapping[str, View],
        scalars: Mapping[str, Any],
        varying: Collection[str] = (),
    ) -> None:
        """`scalars` are numbers and bare addresses, and 0 where absent. Those in `varying` come anew with each call."""
        self.varying = varying
        #: The other inputs. They may be symbolic sizes.
        self.fixed: dict[str, Any] = {}
        #: For each plan input that is an address: the call's argument, the offset in it, and the alignment it needs.
        self.addresses: dict[str, tuple[str, int, int]] = {}
        #: The plan input and the size of what must be zeroed first.
        self.zeroed: list[tuple[str, int]] = []
        self.workspace_bytes = 0
        #: The inputs that take the number of resident clusters.
        self.cluster_counts: list[str] = []
        self._kernel = kernel
        #: Each symbol's value, and the input that first gave it.
        self._extents: dict[str, tuple[int, str]] = {}
        self._symbols = {symbol.name: symbol for symbol in signature.symbols}
        # What is absent takes its extents from what is present.
        for argument in sorted(signature.arguments, key=lambda argument: argument.name not in views):
            if view := views.get(argument.name):
                self._present(argument, view)
            elif argument.kind == "scratch":
                self._scratch(argument)
            elif argument.kind == "scalar" or argument.name in scalars:
                self.fixed[argument.name] = scalars.get(argument.name, 0)
            elif argument.kind == "resident_clusters":
                self.cluster_counts.append(argument.name)
            elif argument.nullable:
                self._absent(argument)
            elif argument.kind not in ("stream", "constant"):
                raise ArgumentError(f"{kernel} needs the argument {argument.name}")

    def _present(self, argument: Argument, view: View) -> None:
        name = argument.name
        self.addresses[f"{name}.ptr" if argument.kind == "tensor" else name] = (
            view.source,
            view.offset,
            argument.align,
        )
        if argument.zeroed:
            self.zeroed.append((name, 4))
        if argument.kind == "tensor":
            for i, (extent, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
                self._assign(f"{name}.shape.{i}", argument.shape[i], extent)
                if extent <= 1 or view.empty:
                    # Such a stride means nothing.
                    self.fixed[f"{name}.stride.{i}"] = 0
                else:
                    self._assign(f"{name}.stride.{i}", argument.stride[i], stride)

    def _assign(self, key: str, wanted: int | str, value: int) -> None:
        shared = ""
        if isinstance(wanted, str):
            symbol = self._symbols[wanted]
            limit = 1 << symbol.bits - 1
            if value % symbol.divisibility or not -limit < value < limit:
                raise ArgumentError(
                    f"{key} is {value}; {self._kernel} needs an int{symbol.bits} multiple of {symbol.divisibility}"
                )
            wanted, first = self._extents.setdefault(wanted, (value, key))
            shared = f", as {first} is"
        if value != wanted:
            raise ArgumentError(f"{key} is {value}; {self._kernel} needs {wanted}{shared}")
        self.fixed[key] = value

    def _absent(self, argument: Argument) -> None:
        self.fixed[f"{argument.name}.ptr" if argument.kind == "tensor" else argument.name] = 0
        for i, extent in enumerate(argument.shape):
            extent = self._extents.get(extent, (1,))[0] if isinstance(extent, str) else extent
            self.fixed[f"{argument.name}.shape.{i}"] = extent
            self.fixed[f"{argument.name}.stride.{i}"] = 0

    def _scratch(self, argument: Argument) -> None:
        counts = ((self._extents[symbol][0] + divisor - 1) // divisor for symbol, divisor in argument.factors)
        size = argument.unit * math.prod(counts)
        offset = (self.workspace_bytes + SCRATCH_ALIGNMENT - 1) // SCRATCH_ALIGNMENT * SCRATCH_ALIGNMENT
        self.addresses[argument.name] = (WORKSPACE, offset, argument.align)
        self.workspace_bytes = offset + max(size, 1)
        if argument.zeroed:
            self.zeroed.append((argument.name, size))
