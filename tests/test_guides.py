"""Each guide's commands and code run with no GPU, and print what its page shows."""

import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest

from build_support import ROOT, invoke, project_fixture, substitute  # noqa: F401
from cubinery._spec.user_variant import UserVariant
from cubinery._store.artifact import Index
from cubinery.library import DEFAULT
from cubinery_aot.building import workers
from cubinery_aot.cli import main
from cubinery_aot.verify import record
from guide_support import (
    CUBINERY,
    Reader,
    forgetting_modules,
    run_here,
    save_moe_model,
    save_quantized_models,
    shell,
)
from stand_in import disguise_torch

pytest.importorskip("torch")
pytest.importorskip("cutlass")


class StandInReader(Reader):
    """Compiles the kernels, and a stand-in for the driver launches them on CPU tensors."""

    device = "cpu"

    def __init__(self, monkeypatch):
        super().__init__(monkeypatch)
        monkeypatch.delenv("CUBINERY_PATH", raising=False)
        monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
        monkeypatch.setattr(DEFAULT, "__dict__", {})
        DEFAULT.__init__(None)

    def cubinery(self, name, *arguments):
        if name not in ("verify", "tune"):
            return super().cubinery(name, *arguments)
        # These need a GPU, so only their options are checked.
        main.commands[name].make_context(name, list(arguments))
        if name == "verify":
            index = Index.read(Path("artifacts"))
            record.update(index.folder, "Stand-in GPU", dict.fromkeys(map(record.checksums_of, index.kernels), True))
        return None

    def python(self, script):
        return run_here(script)

    def cc(self, *arguments):
        shell("cc", "-shared", "-fPIC", "-o", self.site / "libcuda.so.1", ROOT / "tests/guide_driver.c")
        return shell("cc", "-Wall", "-Werror", *arguments, f"-L{self.site}", f"-Wl,-rpath,{self.site}")


class TracingReader(StandInReader):
    """For hundreds of kernels. Torch computes a script's calls, and the wheel that was built for it must serve each."""

    is_exact = False

    def python(self, script):
        wheels = [it.parent for it in self.site.rglob("index.json")]
        subject = Path(script).stem.rpartition("_")[2]
        [wheel] = [it for it in wheels if len(wheels) == 1 or subject in str(it.relative_to(self.site))]
        with forgetting_modules():
            return invoke("trace", script, "--check", str(wheel)).stderr


@pytest.fixture
def tracing_reader(project, monkeypatch):
    """Only the kernels that are no GEMMs are compiled, since a call is checked against their signatures."""
    from cubinery_aot.compiler import compile_kernel

    def run_all(task, variants, *options):
        yield from in_forks(task, [it for it in variants if isinstance(it, UserVariant)], *options)
        yield from ((it, task(it)) for it in variants if not isinstance(it, UserVariant))

    in_forks = workers.run_all
    monkeypatch.setattr(workers, "run_all", run_all)
    project.compiler = lambda variant: (compile_kernel if isinstance(variant, UserVariant) else substitute)(variant)
    project.manifest.unlink()
    return TracingReader(monkeypatch)


@pytest.fixture
def model_reader(tracing_reader, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("transformers").utils.logging, "_tqdm_active", False)
    return tracing_reader


@pytest.mark.parametrize("name", ["first-wheel.md", "epilogue.md", "c.md"])
def test_a_guide_with_few_kernels(name, gpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    disguise_torch(monkeypatch)
    StandInReader(monkeypatch).follow(name)


@pytest.mark.parametrize("name", ["deep-gemm.md", "release.md"])
def test_a_guide_with_many_kernels(name, tracing_reader):
    tracing_reader.follow(name)


def test_hugging_face(model_reader):
    save_moe_model()
    model_reader.follow("hugging-face.md")


def test_quantized(model_reader, monkeypatch):
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    # Without a GPU, it would widen the weights.
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    save_quantized_models()
    model_reader.follow("quantized.md")


@pytest.mark.skipif(not find_spec("quack"), reason="needs cubinery[upstream]")
def test_library(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reader = StandInReader(monkeypatch)
    reader.cubinery = partial(shell, *CUBINERY)
    reader.python = lambda script: shell(sys.executable, ROOT / "tests/replay_example.py", script)
    reader.follow("library.md")
