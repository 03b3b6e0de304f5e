"""What the runtime's tests share: one small build, and a stand-in for the driver."""

import sys
from functools import partial
from pathlib import Path

import pytest

import cubinery
from command_support import really_built
from cubinery import tracing
from cubinery._device import driver
from cubinery._launch import kernel
from cubinery_aot.epilogue import loading
from stand_in import Driver

MANIFEST = """
package: {name: runtime-tests, version: 1.0}
defaults: {op: gemm, dtype: bf16, tile: 128x128}
kernels:
  plain: {tile: [128x256, 16x64]}
  gradient: {layout: mnn}
  biased: {tile: 128x256, epilogue: c+rowvec_bias}
  half: {dtype: fp16}
  groups: {ragged: m+gather, scheduler: dynamic}
  gated: {op: gemm_gated, gate_layout: concat}
  squares: {op: gemm_sq_reduce}
  scaled: {op: gemm_amax, dtype: e2m1, sf_dtype: e4m3, tile: 16x64}
"""


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return really_built(tmp_path_factory.mktemp("runtime"), MANIFEST)


@pytest.fixture
def gpu(monkeypatch):
    stand_in = Driver()
    stand_in.install(monkeypatch)
    monkeypatch.setattr(kernel, "_kernels", {})
    monkeypatch.setattr(driver, "device", driver.cache(driver.Device))
    monkeypatch.setattr(driver, "api", driver.cache(driver.api.__wrapped__))
    return stand_in


@pytest.fixture
def traced_calls(monkeypatch):
    """As under `cubinery trace`: calls on CPU tensors are checked, listed here, and computed by torch."""
    torch = pytest.importorskip("torch")
    from cubinery_aot.trace import cpu_twin
    from cubinery_aot.verify import small

    monkeypatch.setattr(tracing, "cpu_twin", cpu_twin.call)
    monkeypatch.setattr(tracing, "small_twin", small.run_twin)
    monkeypatch.setattr(tracing, "function_named", partial(loading.load, folder=Path(__file__).parent / "gpu"))
    torch.manual_seed(0)
    with cubinery.compile_only() as calls:
        yield calls


@pytest.fixture
def deployed_calls(monkeypatch):
    """Calls on CPU tensors need a kernel in the default manifest, and are listed here and computed by torch."""
    pytest.importorskip("torch").manual_seed(0)
    import default_support

    return default_support.install(monkeypatch)


@pytest.fixture
def lib(folder, gpu):
    return cubinery.load(folder)


@pytest.fixture(autouse=True)
def _dynamo_never_meets_the_table_of_modules(monkeypatch):
    """In torch 2.11 it then fails now and then, with "dictionary changed size during iteration"."""
    if "torch" in sys.modules:
        from torch._dynamo.variables import builder

        wrap = builder.VariableBuilder._wrap

        def checked(self, value):
            if value is sys.modules:
                code = self.tx.output.current_tx.f_code
                assert "/runtime/cubinery/" not in code.co_filename, f"{code} reads sys.modules"
            return wrap(self, value)

        monkeypatch.setattr(builder.VariableBuilder, "_wrap", checked)
