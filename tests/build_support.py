"""Running the commands, with a substitute for the compiler."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from cubinery._plan.plan import Plan
from cubinery._spec.signature import Argument, Signature
from cubinery._store.artifact import Artifact, Resources, sha256
from cubinery_aot import building
from cubinery_aot.cli import main

ROOT = Path(__file__).parents[1]
TOOLCHAIN = {"dsl": "4.9.0", "cuda": "12.9"}

MANIFEST = """\
package: {name: acme-kernels, version: 1.10}
cuda: 12
defaults: {op: gemm, dtype: bf16, tile: 128x128}
kernels:
  linear: {dtype: [bf16, fp16]}
  wgrad: {layout: mnn}
"""


def substitute(variant, spill_bytes=0):
    cubin = b"\x7fELF\n" + repr(variant).encode()
    a = Argument(name="a", kind="tensor", dtype=variant.dtype, shape=(8, 16), stride=(16, 1), align=16)
    artifact = Artifact(
        variant=variant,
        signature=Signature(arguments=(a, Argument(name="stream", kind="stream")), symbols=()),
        plan=Plan(nodes=(), guards=(), steps=(), stream="stream"),
        resources=Resources(registers=168, spill_bytes=spill_bytes, shared_bytes=4096),
        cubin_sha256=sha256(cubin),
        toolchain=TOOLCHAIN,
    )
    return artifact, cubin


def invoke(*arguments, status=0):
    """The command, in this process."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


class Project:
    """The current folder, with a manifest. Set `compiler` or `toolchain` to change what a build meets."""

    def __init__(self, folder):
        self.manifest, self.artifacts, self.cache = folder / "kernels.yaml", folder / "artifacts", folder / "cache"
        self.manifest.write_text(MANIFEST)
        self.compiler = substitute
        self.toolchain = dict(TOOLCHAIN)

    run = staticmethod(invoke)

    def data(self, *arguments, status=0):
        return json.loads(self.run(*arguments, "--json", status=status).stdout)

    def counts(self, *arguments):
        report = self.data("build", *arguments)
        return report["compiled"], report["cached"]

    def edit(self, old, new):
        self.manifest.write_text(self.manifest.read_text().replace(old, new))


@pytest.fixture(name="project")
def project_fixture(tmp_path, monkeypatch):
    project = Project(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.cache))
    monkeypatch.setattr(building, "toolchain", lambda: project.toolchain)
    monkeypatch.setattr(building, "_import_compiler", lambda: project.compiler)
    return project


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def run_without(modules, *arguments, **options):
    """Run the command in a process of its own, in which importing any of `modules` fails."""
    script = f"import sys; sys.modules.update(dict.fromkeys({modules!r})); from cubinery_aot.cli import main; main()"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(str(ROOT / name) for name in ("runtime", "aot"))}
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, **options)
