"""The guides' commands and code, for real. Their kernels come from CUBINERY_PATH, so no compiler is needed."""

import pytest

from build_support import invoke, project_fixture  # noqa: F401
from guide_support import CUBINERY, Reader, save_moe_model, save_quantized_models, shell

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["first-wheel.md", "epilogue.md", "release.md", "c.md"])
def test_every_step(name, lib, project, monkeypatch):
    built = {kernel.variant: (index, kernel) for index in lib.indexes for kernel in index.kernels}

    def look_up(variant):
        assert variant in built, "add it to tests/gpu/kernels.yaml"
        index, kernel = built[variant]
        return index.artifact(kernel), index.cubin(kernel)

    project.compiler = look_up
    monkeypatch.delenv("CUBINERY_PATH")
    reader = Reader(monkeypatch)
    # `cubinery wheel` asks for the installed version, and these tests may run from the source tree.
    (info := reader.site / "cubinery-0.1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: cubinery\nVersion: 0.1.0\n")
    # Only this process has that compiler.
    reader.cubinery = lambda *words: invoke(*words).output if words[0] == "build" else shell(*CUBINERY, *words)
    reader.follow(name)


@pytest.mark.parametrize(
    ("name", "save"),
    [("deep-gemm.md", None), ("hugging-face.md", save_moe_model), ("quantized.md", save_quantized_models)],
)
def test_the_scripts_on_the_default_build(name, save, lib, tmp_path, monkeypatch):
    if "cubinery-kernels" not in [index.package for index in lib.indexes]:
        pytest.skip("needs the default build on CUBINERY_PATH")
    monkeypatch.setenv("CUBINERY_PATH", ":".join(str(index.folder) for index in lib.indexes))
    monkeypatch.chdir(tmp_path)
    reader = Reader(monkeypatch)
    reader.cubinery = lambda *arguments: None
    if save:
        for module in ("transformers", "accelerate", "peft"):
            pytest.importorskip(module)
        save()
        reader.is_exact = False
    reader.follow(name)
