"""The provider of users' own kernels: a function, found beside the manifest, gives the kernel and fake arguments."""

from __future__ import annotations

import importlib
import inspect
import pkgutil
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

from cubinery._spec import code_layouts, user_variant
from cubinery._spec.user_variant import CapturedVariant, UserVariant
from cubinery._user import arguments as user_arguments
from cubinery._user.arguments import members
from cubinery_aot import small
from cubinery_aot.blame import explained
from cubinery_aot.errors import BuildError, did_you_mean
from cubinery_aot.interface.base import GEMM_FILES, KernelSource

#: An integer argument with one of these names gets the number of clusters that the GPU can hold at once.
RESIDENT_CLUSTERS = ("resident_clusters", "max_active_clusters")


def resolve(variant: UserVariant) -> list[UserVariant | str]:
    return [variant]


def files() -> list[Path]:
    """The user's own are known only once they have been imported: see `building.imports`."""
    runtime, build_side = Path(user_variant.__file__).parents[1], Path(__file__).parents[1]
    captures = [runtime / "_replay/request.py", *sorted(build_side.glob("capture/*.py"))]
    ours = [
        path for folder in ("small", "hopper", "interface") for path in sorted(build_side.glob(f"{folder}/**/*.py"))
    ]
    ours += [*GEMM_FILES, Path(code_layouts.__file__)]
    return [Path(user_variant.__file__), Path(user_arguments.__file__), *captures, *ours]


def source(variant: UserVariant) -> KernelSource:
    import cutlass

    function, given = _kernel(variant)
    signature = inspect.signature(function)
    try:
        bound = signature.bind(**given) if isinstance(given, Mapping) else signature.bind(*given)
    except TypeError as error:
        raise BuildError(f"the fake arguments of {variant.function} do not suit {signature}: {error}") from None
    bound.apply_defaults()
    _check_writes(variant, bound.arguments)
    notes: dict[str, dict[str, Any]] = {}
    for parameter, value in bound.arguments.items():
        for name, leaf in _leaves(parameter, value):
            if name.rpartition(".")[2] in RESIDENT_CLUSTERS and leaf is not None:
                if not isinstance(leaf, cutlass.Int32) or "Constexpr" in str(
                    signature.parameters[parameter].annotation
                ):
                    raise BuildError(
                        f"{name} would be compiled in, but it differs between GPUs. Make it a cutlass.Int32, "
                        "if need be in a @cute.jit function around the kernel."
                    )
                notes[name] = {"kind": "resident_clusters"}
    defaults = {name: it.default for name, it in signature.parameters.items() if type(it.default) in (bool, int, float)}
    passed = [name for name, value in bound.arguments.items() if _is_plain(value)]
    return KernelSource(function, bound.arguments, notes, passed, defaults, variant.options)


def _check_writes(variant: UserVariant, arguments: Mapping[str, Any]) -> None:
    """A wrong name would let torch take a result for unchanged. A variant may have `None` for one."""
    from cutlass import cute

    leaves = dict(leaf for name, value in arguments.items() for leaf in _leaves(name, value))
    kinds = (cute.Tensor, cute.Pointer, type(None))
    known = [name for name, leaf in leaves.items() if isinstance(leaf, kinds) or hasattr(leaf, "__dlpack__")]
    for written in variant.writes:
        if not any(
            f"{name}.".startswith(f"{written}.") or (written.startswith(f"{name}.") and leaves[name] is None)
            for name in known
        ):
            raise BuildError(
                f"writes names {written}, which is no tensor or pointer of the kernel.{did_you_mean(written, known)}"
            )


def call(variant: UserVariant, *arguments: Any) -> Any:
    """The user's function, with the variant's params."""
    module_name, _, name = variant.function.partition(":")
    if variant.small_kernel:
        known = [it.name for it in pkgutil.iter_modules(small.__path__)]
        if name not in known:
            raise BuildError(f"cubinery has no kernel {name}.{did_you_mean(name, known)} It has {', '.join(known)}.")
        module_name, name = f"{small.__name__}.{name}", "build"
    try:
        module = importlib.import_module(module_name)
        if not hasattr(module, name):
            raise BuildError(f"the module {module_name} has no {name}.{did_you_mean(name, dir(module))}")
        return getattr(module, name)(*arguments, **variant.params)
    except BuildError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            raise BuildError(f"there is no module {module_name}, beside the manifest or installed.") from None
        cause = explained(error, in_capture=isinstance(variant, CapturedVariant))
        raise BuildError(f"{variant.function} raised {cause}") from None


def _kernel(variant: UserVariant) -> tuple[Any, Any]:
    returned = call(variant)
    is_pair = isinstance(returned, tuple) and len(returned) == 2
    if not (is_pair and callable(returned[0]) and isinstance(returned[1], (tuple, list, Mapping))):
        raise BuildError(
            f"{variant.function} returned {returned!r:.80}. It must return a @cute.jit callable and its fake "
            "arguments, as in `return kernel, (x, out, stream)`."
        )
    return returned


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    inner = members(value) if isinstance(value, (tuple, list)) or is_dataclass(value) else None
    if inner is None:
        yield name, value
    for key, member in (inner or {}).items():
        yield from _leaves(f"{name}.{key}", member)


def _is_plain(value: Any) -> bool:
    """Whether a caller could pass such a value without the DSL. Any other constant is not the caller's concern."""
    return value is None or isinstance(value, (int, float, tuple, list)) or is_dataclass(value)
