"""The default manifest as if it were built and installed, with torch in place of each launch."""

from functools import cache
from pathlib import Path
from types import SimpleNamespace
from weakref import WeakKeyDictionary

from cubinery import NoKernelError, tracing
from cubinery._traced import operators
from cubinery._user import small
from cubinery.torch import _operands, _served
from cubinery_aot import manifest
from cubinery_aot.epilogue import loading
from cubinery_aot.trace import cpu_twin
from cubinery_aot.verify.small import run_twin

ROOT = Path(__file__).parents[1]


@cache
def default_index():
    return SimpleNamespace(
        kernels=[SimpleNamespace(variant=it) for it in manifest.read(ROOT / "kernels.yaml").variants]
    )


def install(monkeypatch):
    """Unlike under `compile_only`, layers do without the kernels that it lacks. Gives the list of GEMMs' entries."""
    monkeypatch.setattr(_served.Kernels, "_indexes", [default_index()])
    kernels, entries = _served.Kernels(None, None), []

    def gemm(operation, named):
        problem = operators.check(operation, named)
        if not problem.empty:
            entries.append(problem.requests[0].entry())
            if not kernels.has(problem.requests, problem.config):
                raise NoKernelError(f"the default manifest lacks {entries[-1]}")
        return cpu_twin.call(operation, named)

    def find(library, name, params):
        return small._built([default_index()], small._variant(name, params)) or None

    def other(name, params, arguments):
        if not find(None, name, params):
            raise NoKernelError(f"the default manifest lacks {name} with {params}")
        run_twin(name, params, arguments)

    monkeypatch.setattr(tracing, "cpu_twin", gemm)
    monkeypatch.setattr(tracing, "small_twin", other)
    monkeypatch.setattr(tracing, "function_named", lambda name: loading.load(name, ROOT))
    monkeypatch.setattr(small, "find", find)
    monkeypatch.setattr(_served, "_has_kernel", WeakKeyDictionary())
    monkeypatch.setattr(_operands, "on_device", lambda x: True)
    return entries
