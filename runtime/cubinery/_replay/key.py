"""The key of a `cute.compile`: all that decides which kernel it makes, as facts that a person can compare.

The facts are the arguments' types, the state of the kernel's object, the options, the DSL's version, and the source of
every package whose code can be reached. From each function, the key follows the globals and the attributes that it
names, so a setting that was read from the environment, or patched, counts too.
"""

from __future__ import annotations

import enum
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import cached_property, partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import cutlass
from cutlass import cute

from cubinery._device.frameworks import is_torch
from cubinery._replay import sources
from cubinery._replay.request import Request

Facts = dict[str, str]

_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, type(...))
_LONGEST_FACT = 200
#: Code that names one of these may compile the GPU's size in.
_ASKS_FOR_SMS = {"multi_processor_count", "get_device_multiprocessor_count", "get_max_active_clusters"}
#: A build sets it, and the artifact has its architecture.
_ARCH_SWITCH = "CUTE_DSL_ARCH"
_OPTIONS_SWITCH = "CUTE_DSL_COMPILER_OPT"


class Key:
    """Raises `NoKernelError`, with its name, for a value that cannot be told from others."""

    def __init__(self, request: Request, multiprocessors: Callable[[], int]) -> None:
        self._request = request
        self.facts: Facts = {}
        #: The arguments of which it has only the type, since they are passed at run time.
        self.scalars: list[str] = []
        #: What stands for each object that was met. Holding the object keeps its identity unique.
        self._met: dict[int, tuple[str, Any]] = {}
        self._labels: set[str] = set()
        self._symbols: dict[int, int] = {}
        self._functions: list[tuple[str, FunctionType]] = []
        #: Classes, modules and functions, with the names of theirs that the facts already have.
        self._namespaces: list[tuple[str, Any, set[str]]] = []
        self._names: set[str] = set()
        self._globals: set[str] = set()
        self._packages: set[str] = set()
        #: Which function or class each name stands for. There are too many for a fact each.
        self._code: list[str] = []

        try:
            self._state("self", request.function)
            for name, value in request.arguments.items():
                self._state(name, value, passed=name in request.dynamic)
            self._follow_code()
        except RecursionError:
            raise request.refusal("its state is nested too deeply, or has a list that holds itself") from None
        self.facts["the options"] = f"{request.options} {os.environ.get(_OPTIONS_SWITCH, '')}".strip() or "none"
        self.facts["the DSL's version"] = cutlass.__version__
        self.facts["the functions called"] = sources.checksum("\n".join(sorted(self._code)))
        for package in self._packages:
            name = sources.imported_name(package)
            self.facts[f"the source of {name}"] = sources.package_checksum(package)
        if self._names & _ASKS_FOR_SMS:
            self.facts["the GPU's multiprocessors"] = str(multiprocessors())

    def _state(self, path: str, value: Any, passed: bool = False) -> None:
        self._add(path, self._text(path, value, passed))

    def _add(self, path: str, text: str) -> None:
        while path in self.facts:
            path += "'"
        self.facts[path] = text if len(text) <= _LONGEST_FACT else f"{text[:80]}... {sources.checksum(text)}"

    # Values

    def _text(self, path: str, value: Any, passed: bool = False) -> str:
        """What a value is. Its members may get facts of their own. A `passed` one is a run-time argument."""
        kind = type(value)
        if passed and (isinstance(value, cutlass.Numeric) or (kind in (bool, int, float) and "." not in path)):
            self.scalars.append(path)
            return f"any {kind.__name__}"
        if kind in _ATOMS:
            return repr(value)
        if isinstance(value, enum.Enum):
            return f"{self._text(path, kind)}({self._text(path, value.value)})"
        if isinstance(value, (tuple, list)):
            return self._sequence(path, value, passed)
        if (text := self._of_the_dsl(path, value, passed)) is not None:
            return text
        if isinstance(value, MethodType):
            return f"{self._text(path, value.__func__)} of {self._text(path, value.__self__)}"
        if isinstance(value, (staticmethod, classmethod)):
            return self._text(path, value.__func__)
        if isinstance(value, (property, cached_property)):
            return self._text(path, value.func if isinstance(value, cached_property) else (value.fget, value.fset))
        if id(value) in self._met:
            return self._met[id(value)][0]
        if isinstance(value, (type, ModuleType)):
            return self._namespace(value)
        if isinstance(value, FunctionType):
            return self._function(value)
        # The facts of a run-time argument would not do for the same object as a constant.
        if not passed:
            self._met[id(value)] = f"the same as {path}", value
        return self._object(path, value, passed)

    def _sequence(self, path: str, value: Any, passed: bool) -> str:
        kind = type(value)
        if hasattr(value, "_fields"):
            for name, member in zip(value._fields, value, strict=True):
                self._state(f"{path}.{name}", member, passed)
            return self._text(path, kind)
        items = ", ".join(self._text(f"{path}.{at}", item, passed) for at, item in enumerate(value))
        return f"[{items}]" if kind is list else f"{'' if kind is tuple else self._text(path, kind)}({items})"

    def _of_the_dsl(self, path: str, value: Any, passed: bool) -> str | None:
        kind = type(value).__name__
        if isinstance(value, cute.SymInt):
            number = self._symbols.setdefault(id(value), len(self._symbols))
            multiple = f"/{value.divisibility}" * (value.divisibility > 1)
            return f"{value.symbol or ''}?{number}:int{value.width}{multiple}"
        if passed and is_torch(value):
            value = cute.runtime.from_dlpack(value.detach()).mark_layout_dynamic()
        if passed and hasattr(value, "_dlpack_data"):
            # Its memory space is left out, since a capture has no tensor on a GPU.
            dtype, align, layout = value.__cache_key__
            return f"{dtype.__name__} {layout.partition(' o ')[2]}, aligned to {align}"
        if kind == "_FakeTensor":
            layout = ":".join(self._text(path, part) for part in (value.shape, value.stride))
            return f"{value.element_type.__name__} {layout} in {value.memspace}, aligned to {value._assumed_align}"
        if passed and kind == "_Pointer":
            return f"pointer to {value.dtype.__name__} in {value.memspace}, aligned to {value._assumed_align}"
        if kind in ("FakeStream", "CUstream"):
            return "a stream"
        if is_torch(value) or kind in ("_Tensor", "_Pointer"):
            raise self._request.refusal(f"{path} is a tensor or a pointer that is not one of its run-time arguments")
        return None

    def _object(self, path: str, value: Any, passed: bool) -> str:
        kind = type(value)
        if kind.__module__ == "typing" or kind.__name__ in ("GenericAlias", "UnionType"):
            return repr(value).replace("typing.", "")
        if kind.__module__ == "torch" and kind.__name__ == "device":
            return "a device"
        if isinstance(value, partial):
            return f"partial{self._text(path, (value.func, value.args, value.keywords))}"
        if hasattr(value, "__wrapped__") and sources.is_trusted(kind.__module__):
            return self._text(path, value.__wrapped__)
        if isinstance(value, BuiltinFunctionType) and isinstance(value.__self__, (ModuleType, type(None))):
            return f"{value.__module__}.{value.__name__}"
        if kind in (set, frozenset):
            return f"{{{', '.join(self._text(path, item) for item in sorted(value, key=repr))}}}"
        if kind is dict:
            keys = [self._text(path, key) for key in value]
            items = (f"{key}: {self._text(f'{path}[{key}]', it)}" for key, it in zip(keys, value.values(), strict=True))
            return f"{{{', '.join(items)}}}"
        if is_dataclass(value) or (kind.__new__ is object.__new__ and not sources.is_trusted(kind.__module__)):
            members = {it.name for it in fields(value)} if is_dataclass(value) else ()
            for name, member in _attributes(value):
                self._state(f"{path}.{name}", member, passed and name in members)
            return self._text(path, kind)
        try:
            # What pickle can state of another library's object is all of its state.
            parts = value.__reduce_ex__(4)
        except Exception:
            raise self._request.refusal(f"{path} is a {kind.__name__}, whose state cannot be read") from None
        if isinstance(parts, str):
            return f"{kind.__module__}.{parts}"
        return self._text(path, tuple(list(it) if isinstance(it, Iterator) else it for it in parts))

    # Code

    def _label(self, value: Any, module: str, name: str) -> str:
        """Functions and classes that one factory made share a name."""
        label = ".".join(filter(None, (sources.imported_name(module), name)))
        while label in self._labels:
            label += "'"
        self._labels.add(label)
        self._met[id(value)] = label, value
        if module and not sources.is_trusted(module):
            self._packages.add(module.partition(".")[0])
        return label

    def _namespace(self, value: Any) -> str:
        module, name = (sources.home(value), value.__qualname__) if isinstance(value, type) else (value.__name__, "")
        label = self._label(value, module, name)
        if not sources.is_trusted(module):
            members = [it.name for it in fields(value)] if is_dataclass(value) else getattr(value, "_fields", ())
            self._code.append(f"{label} is a {self._text(label, (getattr(value, '__bases__', ()), members))}")
            if not isinstance(value, enum.EnumMeta):
                self._namespaces.append((label, value, set()))
        return label

    def _function(self, function: Any) -> str:
        home = function.__globals__.get("__name__") or function.__module__ or "builtins"
        if sources.is_trusted(home) and hasattr(function, "__wrapped__"):
            # Such as `cute.jit`.
            label = self._text("", function.__wrapped__)
            self._met[id(function)] = label, function
            self._namespaces.append((label, function, set()))
            return label
        label = self._label(function, home, function.__qualname__)
        if not sources.is_trusted(home):
            self._functions.append((label, function))
            self._namespaces.append((label, function, set()))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            try:
                self._binding(f"{label}.{name}", cell.cell_contents)
            except ValueError:
                self._code.append(f"{label}.{name} is unset")
        return label

    def _binding(self, path: str, value: Any) -> None:
        text = self._text(path, value)
        if isinstance(value, (type, ModuleType, FunctionType, staticmethod, classmethod, property)):
            self._code.append(f"{path} = {text}")
        else:
            self._add(path, text)

    def _follow_code(self) -> None:
        """An attribute counts if any function that is reached has its name, whichever object that function reads."""
        while True:
            while self._functions:
                self._follow(*self._functions.pop(0))
            for label, namespace, done in self._namespaces:
                members = vars(namespace)
                for name in sorted(members.keys() - done):
                    if name in self._names or (isinstance(namespace, type) and _is_special_method(name, members[name])):
                        done.add(name)
                        if not _is_generated(members[name]):
                            self._binding(f"{label}.{name}", members[name])
            if not self._functions:
                return

    def _follow(self, label: str, function: FunctionType) -> None:
        # The DSL swaps a function's code when it first compiles it.
        code, scope = getattr(function, "_original_code", function.__code__), function.__globals__
        names = sources.names(code)
        self._names |= names
        self._packages.update(it for it in sources.packages_imported(code) if not sources.is_trusted(it))
        defaults = self._text(f"{label}()", (function.__defaults__, function.__kwdefaults__))
        self._code.append(f"{label} at {sources.place(code)} with {defaults}")
        self._read(scope, sorted(names))
        if names & {"environ", "getenv"}:
            for name in sorted(sources.strings(code) & os.environ.keys() - {_ARCH_SWITCH}):
                # Its value may be a secret.
                self.facts[f"${name}"] = sources.checksum(os.environ[name])

    def _read(self, scope: Mapping[str, Any], names: list[str]) -> None:
        """The globals with these names, and their like in the modules among them."""
        scopes = [scope]
        for scope in scopes:
            module = sources.imported_name(scope.get("__name__", ""))
            for name in filter(scope.__contains__, names):
                path, value = f"{module}.{name}", scope[name]
                is_module = isinstance(value, ModuleType)
                if is_module and not sources.is_trusted(value.__name__) and all(vars(value) is not it for it in scopes):
                    scopes.append(vars(value))
                # Which submodules a package has depends on what else was imported.
                if path in self._globals or value is os.environ or (is_module and value.__name__ == path):
                    continue
                self._globals.add(path)
                if is_module:
                    self._code.append(f"{path} = {value.__name__}")
                else:
                    self._binding(path, value)
                if scope is not scopes[0]:
                    self._packages.add(module.partition(".")[0])


def _attributes(value: Any) -> list[tuple[str, Any]]:
    found = dict(getattr(value, "__dict__", {}))
    for kind in type(value).__mro__:
        slots = (name for name, it in vars(kind).items() if type(it).__name__ == "member_descriptor")
        found.update({name: getattr(value, name) for name in slots if hasattr(value, name)})
    return sorted(found.items())


def _is_special_method(name: str, value: Any) -> bool:
    return name.startswith("__") and isinstance(value, FunctionType) and name != "__annotate_func__"


def _is_generated(value: Any) -> bool:
    """What Python itself gives a dataclass or a named tuple, which differs between its versions."""
    if isinstance(value, (staticmethod, classmethod)):
        value = value.__func__
    while isinstance(value, FunctionType) and hasattr(value, "__wrapped__"):
        value = value.__wrapped__
    if isinstance(value, FunctionType):
        home = value.__globals__.get("__name__", "")
        return home in sys.stdlib_module_names or (
            value.__code__.co_filename == "<string>" and value.__name__.startswith("__")
        )
    return type(value).__name__ in ("member_descriptor", "getset_descriptor", "_tuplegetter")
