"""The record of a user's own kernel: a function, and one combination of its params."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from cubinery._spec import architectures
from cubinery._spec.record import Record
from cubinery._spec.variant import Variant

#: `module:function`, in ASCII.
FUNCTION = r"[A-Za-z_][A-Za-z0-9_]*(\.[A-Za-z_][A-Za-z0-9_]*)*:[A-Za-z_][A-Za-z0-9_]*"
#: The module that an entry names for one of our kernels that is no GEMM.
SMALL_KERNELS = "cubinery"
_LONGEST_NAME = 120


class UserVariant(Record):
    function: str
    arch: str
    #: As text, in which 1, 1.0 and true differ.
    params_json: str
    #: For the DSL's compiler, as `cute.compile` takes them.
    options: str = ""
    #: The arguments that it changes. If there are none, it may change any.
    writes: tuple[str, ...] = ()
    op: ClassVar[str] = "user"
    provider: ClassVar[str] = "user"

    @classmethod
    def create(
        cls,
        *,
        entry: str,
        params: Mapping[str, Any],
        arch: str = architectures.DEFAULT,
        options: str = "",
        writes: Sequence[str] = (),
    ) -> UserVariant:
        params_json = json.dumps(params, sort_keys=True, allow_nan=False)
        return cls(function=entry, arch=arch, params_json=params_json, options=options, writes=tuple(writes))

    @property
    def params(self) -> dict[str, Any]:
        """A list in the manifest is a tuple here."""
        return {name: as_param(value) for name, value in json.loads(self.params_json).items()}

    @property
    def small_kernel(self) -> str | None:
        """Its name, if it is one of ours."""
        module, _, name = self.function.partition(":")
        return name if module == SMALL_KERNELS else None

    def keys(self) -> dict[str, Any]:
        return {"entry": self.function, "params": json.loads(self.params_json), "arch": self.arch, **self._optional}

    @property
    def _optional(self) -> dict[str, Any]:
        """The keys that are stored only if they are set, so that older releases can read the other kernels."""
        return {key: value for key, value in (("options", self.options), ("writes", list(self.writes))) if value}

    def lists_as_written(self, argument: str) -> bool:
        """A tuple's name stands for its members."""
        return any(f"{argument}.".startswith(f"{name}.") for name in self.writes)

    def entry(self) -> dict[str, str]:
        """The manifest entry for this variant alone."""
        params = {name: [value] if isinstance(value, tuple) else value for name, value in self.params.items()}
        optional = {key: json.dumps(value) for key, value in self._optional.items()}
        return {"entry": json.dumps(self.function), "params": json.dumps(params), "arch": self.arch, **optional}

    @property
    def name(self) -> str:
        """A readable name that is safe in a path."""
        parts = (self.function, *(f"{name}_{value}" for name, value in self.params.items()))
        words = ("_".join(re.findall("[A-Za-z0-9]+", part)) for part in parts)
        return "-".join(filter(None, words))[:_LONGEST_NAME] or "kernel"


class CapturedVariant(UserVariant):
    """A kernel that a workload compiles. Without a `kernel`, it is the workload itself, as a manifest lists it."""

    #: What the workload is told of the GPU.
    multiprocessors: int
    #: The name of the host function, or of its class.
    kernel: str = ""
    #: The facts that `replay` looks it up by.
    key_json: str = "{}"

    @classmethod
    def of(
        cls, *, capture: str, params: Mapping[str, Any], key: Mapping[str, str] | None = None, **rest: Any
    ) -> CapturedVariant:
        return cls(function=capture, params_json=cls.spell(params), key_json=cls.spell(key or {}), **rest)

    @staticmethod
    def spell(values: Mapping[str, Any]) -> str:
        return json.dumps(values, sort_keys=True, allow_nan=False)

    @property
    def key(self) -> dict[str, str]:
        return json.loads(self.key_json)

    def keys(self) -> dict[str, Any]:
        listed = self._as_capture(super().keys(), self.multiprocessors)
        return {**listed, "kernel": self.kernel, "key": self.key} if self.kernel else listed

    def entry(self) -> dict[str, str]:
        return self._as_capture(super().entry(), str(self.multiprocessors))

    @staticmethod
    def _as_capture(keys: dict[str, Any], multiprocessors: Any) -> dict[str, Any]:
        return {"capture": keys.pop("entry"), **keys, "multiprocessors": multiprocessors}

    @property
    def name(self) -> str:
        kernel = "_".join(re.findall("[A-Za-z0-9]+", self.kernel))
        return "-".join(filter(None, (kernel, super().name)))[:_LONGEST_NAME]


#: Whatever a manifest can ask for.
AnyVariant = Variant | UserVariant


def as_param(value: Any) -> Any:
    return tuple(map(as_param, value)) if isinstance(value, (list, tuple)) else value
