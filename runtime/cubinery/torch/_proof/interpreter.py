"""Runs Python code on stand-ins, and notes each condition on which its course depended.

The code sees nothing real but constants. So it can change nothing, and what it reads becomes a guard: an expression
that stays true for as long as the code would do the same again.
"""

from __future__ import annotations

import builtins
import dis
import sys
from collections.abc import Callable, Mapping
from functools import cache, partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

from torch import nn

from cubinery._device.torch_private import is_unhooked

CONSTANTS = (type(None), bool, int, float, str)
#: With these, code could act beyond its stand-ins, or catch their refusals.
_FORBIDDEN = {
    **dict.fromkeys(("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_DEREF"), "assigns to a variable that is not local"),
    **dict.fromkeys(("PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH"), "has a `try` or a `with`"),
    "IMPORT_NAME": "imports a module",
}

#: Takes the module and the constants.
Guard = Callable[[nn.Module, tuple], bool]


class Unproven(Exception):
    """The code does something that is not understood. The message continues "its forward ..."."""


class Interpreter:
    """`functions` has a stand-in for each function that the code may call without its being followed.

    `call_child` answers a call to a direct child of the module, by its name, or returns None to have it followed.
    Every module is taken to be in the mode `training`. `parameters` has stand-ins for the module's own, by name.
    """

    def __init__(
        self,
        functions: Mapping[Any, Callable],
        call_child: Callable[[str, tuple, dict], Any],
        training: bool,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        self._functions, self._call_child, self._training = functions, call_child, training
        self._parameters = parameters or {}
        self._conditions: dict[str, None] = {}
        self._constants: list[Any] = []
        self._seen: dict[int, _Object] = {}

    def run(self, cls: type | None, method: str, module: nn.Module, *arguments: Any) -> Any:
        """A class's method on the module, or without a class the module's own."""
        self._module = module
        try:
            if cls is None:
                return self.read(_Object(self, module, "m"), method)(*arguments)
            return self.read(_Object(self, cls, self._name(cls)), method)(_Object(self, module, "m"), *arguments)
        except Unproven:
            raise
        except Exception as error:
            raise Unproven(f"cannot be followed ({type(error).__name__}: {error})") from error

    def guard(self) -> tuple[Guard, tuple]:
        return _compiled(" and ".join(self._conditions)), tuple(self._constants)

    def _name(self, constant: Any) -> str:
        if not any(it is constant for it in self._constants):
            self._constants.append(constant)
        return f"c[{[it is constant for it in self._constants].index(True)}]"

    def _require(self, condition: str) -> None:
        self._conditions[condition] = None

    def watch(self, value: Any, source: str, label: str = "") -> Any:
        """A stand-in for what the expression `source` gives."""
        if type(value) in CONSTANTS:
            self._require(f"type({source}) is {self._name(type(value))} and {source} == {self._name(value)}")
            return value
        if value is self._module:
            self._require(f"{source} is m")
            return _Object(self, value, "m")
        if isinstance(value, (nn.Module, partial, MethodType)):
            # By type, so that one compiled graph serves all of a model's layers.
            self._require(f"type({source}) is {self._name(type(value))}")
            return _Object(self, value, source, label)
        if not isinstance(value, ModuleType):
            self._require(f"{source} is {self._name(value)}")
        return self._seen.setdefault(id(value), _Object(self, value, self._name(value), label))

    def read(self, owner: _Object, name: str) -> Any:
        _, value, source, _ = owner._stands_for
        if isinstance(value, nn.Module):
            if name == "training":
                return self.watch(self._training, f"{source}.training")
            if name in self._parameters and source == "m":
                return self._parameters[name]
            if name in value._modules and source == "m":
                return _Child(self, value._modules[name], f"m._modules[{name!r}]", name)
        found = getattr(value, name)
        if isinstance(value, ModuleType) and callable(found) and found in self._functions:
            return _Object(self, found, "", name)
        return self.watch(found, f"{source}.{name}", name)

    def call(self, callee: _Object, arguments: tuple, keywords: dict) -> Any:
        _, value, source, label = callee._stands_for
        if isinstance(callee, _Child) and (answer := self._call_child(label, arguments, keywords)) is not None:
            return answer
        if isinstance(value, nn.Module) and type(value).__call__ is nn.Module.__call__:
            cls = type(value)
            self._require(f"type({source}) is {self._name(cls)} and is_unhooked({source})")
            return self.read(_Object(self, cls, self._name(cls)), "forward")(callee, *arguments, **keywords)
        if isinstance(value, MethodType):
            return self.read(callee, "__func__")(self.read(callee, "__self__"), *arguments, **keywords)
        if type(value) is partial and not value.args:
            self._require(f"not {source}.args and len({source}.keywords) == {len(value.keywords)}")
            bound = {key: self.watch(it, f"{source}.keywords[{key!r}]") for key, it in value.keywords.items()}
            return self.read(callee, "func")(*arguments, **{**bound, **keywords})
        if value in self._functions:
            return self._functions[value](*arguments, **keywords)
        if isinstance(value, FunctionType):
            return self._confined(value)(*arguments, **keywords)
        raise Unproven(f"calls {label or value}")

    def _confined(self, function: FunctionType) -> FunctionType:
        """A copy whose globals, closure and defaults are stand-ins."""
        scope: dict[str, Any] = {"__builtins__": {}}
        for instruction in dis.get_instructions(function):
            if instruction.opname in _FORBIDDEN:
                raise Unproven(f"{_FORBIDDEN[instruction.opname]} in {function.__qualname__}")
            if instruction.opname == "LOAD_GLOBAL":
                scope[instruction.argval] = self._global(function.__globals__, instruction.argval)

        def fixed(value: Any) -> Any:
            return value if type(value) in CONSTANTS else _Object(self, value, self._name(value))

        cells = [self.watch(it.cell_contents, f"{self._name(it)}.cell_contents") for it in function.__closure__ or ()]
        defaults = tuple(map(fixed, function.__defaults__ or ()))
        copy = FunctionType(function.__code__, scope, None, defaults, tuple(map(CellType, cells)))
        copy.__kwdefaults__ = {key: fixed(value) for key, value in (function.__kwdefaults__ or {}).items()}
        return copy

    def _global(self, scope: dict[str, Any], name: str) -> Any:
        if name not in scope:
            return _Object(self, getattr(builtins, name, None), "", name)
        home = sys.modules.get(scope.get("__name__", ""))
        if isinstance(scope[name], ModuleType):
            return self.watch(scope[name], "", name)
        in_module = home is not None and vars(home) is scope
        return self.watch(scope[name], f"{self._name(home)}.{name}" if in_module else f"{self._name(scope)}[{name!r}]")


class _Object:
    """Stands for anything but a constant or a tensor."""

    def __init__(self, interpreter: Interpreter, value: Any, source: str, label: str = "") -> None:
        vars(self)["_stands_for"] = interpreter, value, source, label

    def __getattr__(self, name: str) -> Any:
        interpreter, value, source, _ = self._stands_for
        if isinstance(self, _Child):
            interpreter.watch(value, source)
        return interpreter.read(self, name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._stands_for[0].call(self, arguments, keywords)

    def __getitem__(self, key: Any) -> Any:
        interpreter, value, source, _ = self._stands_for
        if type(value) not in (list, tuple, dict) or type(key) not in (int, str):
            self._refuse()
        return interpreter.watch(value[key], f"{source}[{key!r}]")

    def __setattr__(self, name: str, value: Any) -> None:
        raise Unproven(f"sets {name}")

    def _refuse(self, *arguments: Any) -> NoReturn:
        _, value, _, label = self._stands_for
        raise Unproven(f"depends on {label or 'a value'}, which is a {type(value).__name__}")

    __bool__ = __eq__ = __ne__ = __iter__ = __hash__ = __str__ = __format__ = __delattr__ = _refuse


def real(stand_in: Any) -> Any:
    """What an argument of one of `functions` stands for."""
    return stand_in._stands_for[1] if isinstance(stand_in, _Object) else stand_in


class _Child(_Object):
    """A direct child. Its type is no condition until the code looks into it."""


@cache
def _compiled(condition: str) -> Guard:
    scope: dict[str, Any] = {"is_unhooked": is_unhooked}
    lines = (
        "def guard(m, c):",
        " try:",
        f"  return {condition}",
        " except (AttributeError, LookupError):",
        "  return False",
    )
    exec("\n".join(lines), scope)
    return scope["guard"]
