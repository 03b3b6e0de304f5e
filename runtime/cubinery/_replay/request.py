"""One call of `cute.compile`: what it asks to have compiled, and how the result is then called."""

from __future__ import annotations

import inspect
import os
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, get_origin

import cutlass
from cutlass import cute

from cubinery.errors import NoKernelError

#: It chooses how Python calls the host function, and changes no kernel.
_TVM_FFI = "--enable-tvm-ffi"
#: A library's own cache on disk would answer before `cute.compile` is reached. Each has a switch, and the variable
#: that holds it once the library is imported.
_DISK_CACHES = {
    "QUACK_CACHE_ENABLED": ("quack.cache", "CACHE_ENABLED"),
    "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": ("flash_attn.cute.cache_utils", "CUTE_DSL_CACHE_ENABLED"),
}


class Request:
    def __init__(self, compiler: Any, function: Any, arguments: tuple, keywords: Mapping[str, Any]) -> None:
        """`compiler` is `cute.compile`, or `cute.compile[...]`."""
        self.function = function
        self.name: str = getattr(function, "__qualname__", type(function).__qualname__)
        given = {name: value for name, value in keywords.items() if name not in ("options", "no_cache")}
        try:
            self.signature = _signature(function)
            bound = self.signature.bind(*arguments, **given)
            flags = shlex.split(keywords.get("options") or "") or list(_bracketed(compiler))
        except (TypeError, ValueError) as error:
            raise self.refusal(str(error)) from None
        bound.apply_defaults()
        self.arguments: dict[str, Any] = bound.arguments
        self.options = shlex.join(flag for flag in flags if flag != _TVM_FFI)

        parameters = self.signature.parameters.values()
        if starred := [it.name for it in parameters if it.kind in (it.VAR_POSITIONAL, it.VAR_KEYWORD)]:
            raise self.refusal(f"*{starred[0]} takes any number of arguments")
        #: The parameters that are not compiled in.
        self.dynamic = [
            it.name for it in parameters if cutlass.Constexpr not in (it.annotation, get_origin(it.annotation))
        ]
        #: Those that a call passes: all but a stream that TVM-FFI takes from torch.
        self.passed = [it for it in self.dynamic if not getattr(self.arguments[it], "use_tvm_ffi_env_stream", False)]
        if _TVM_FFI not in flags and os.environ.get("CUTE_DSL_ENABLE_TVM_FFI", "0").lower() in ("", "0", "false"):
            self.passed = self.dynamic

    def refusal(self, why: str) -> NoKernelError:
        return NoKernelError(f"cute.compile of {self.name} cannot be captured: {why}.")


def _signature(function: Any) -> inspect.Signature:
    try:
        return inspect.signature(function, eval_str=True)
    except (NameError, AttributeError) as error:
        raise ValueError(f"an annotation cannot be evaluated ({error})") from None


def _bracketed(compiler: Any) -> Iterator[str]:
    """The flags for the options in `cute.compile[...]`. The DSL ignores these where `options=` is given."""
    for kind, option in compiler._compile_options.options.items():
        if option.value != kind(kind._default).value:
            if not kind._cli_flag:
                raise ValueError(f"the option {kind.__name__} has no flag")
            yield f"--{kind._cli_flag}" if option.value is True else f"--{kind._cli_flag}={option.value}"


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def _switched_off(switch: str) -> Iterator[None]:
    before, os.environ[switch] = os.environ.get(switch), "0"
    try:
        yield
    finally:
        os.environ.pop(switch, None)
        if before is not None:
            os.environ[switch] = before


@contextmanager
def intercepted(answer: Callable[[Callable[[], Request], Callable[[], Any]], Any]) -> Iterator[None]:
    """`cute.compile` gives what `answer` does, which is passed a way to read the request and a way to compile it."""
    # Libraries keep references to the object, so it is the class that changes.
    compiler_class: Any = type(cute.compile)
    original = compiler_class.__call__

    def call(compiler: Any, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return answer(
            lambda: Request(compiler, function, arguments, keywords),
            lambda: original(compiler, function, *arguments, **keywords),
        )

    with ExitStack() as stack:
        stack.enter_context(replaced(compiler_class, "__call__", call))
        for switch, (module, variable) in _DISK_CACHES.items():
            stack.enter_context(_switched_off(switch))
            if hasattr(sys.modules.get(module), variable):
                stack.enter_context(replaced(sys.modules[module], variable, False))
        yield
