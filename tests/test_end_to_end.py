"""From a manifest to installed wheels, with the real compiler."""

import json
import os
import shutil
import subprocess
import sys
import venv
from importlib.util import find_spec
from pathlib import Path

import click
import pytest

from build_support import ROOT, run_without

pytestmark = pytest.mark.skipif(find_spec("cutlass") is None, reason="needs the DSL")

MANIFEST = """\
package: {name: tiny-kernels, version: 1.10}
kernels:
  linear: {op: gemm, dtype: [bf16, fp16], tile: 64x64}
"""


def test_from_a_manifest_to_an_environment_with_no_compiler(tmp_path):
    environment = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "CUBINERY_PATH")}

    def run(*command, cwd=tmp_path):
        result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def cubinery(*arguments, without=()):
        result = run_without(["torch", *without], *arguments, "--json", cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    (tmp_path / "kernels.yaml").write_text(MANIFEST)
    assert cubinery("build", "--cache", "cache")["compiled"] == 2
    again = cubinery("build", "--cache", "cache", without=["cutlass"])
    assert (again["compiled"], again["cached"]) == (0, 2)

    (built,) = cubinery("list")["packages"]
    for kernel in cubinery("show", "linear")["kernels"]:
        assert (tmp_path / kernel["cubin"]).read_bytes().startswith(b"\x7fELF")
        assert kernel["resources"]["registers"] > 0
        assert {"a", "b", "out"} <= {argument["name"] for argument in kernel["signature"]["arguments"]}
    cubinery("wheel")

    # setuptools writes beside the sources, so it gets a copy of them.
    source = tmp_path / "source"
    for name in ("aot", "runtime"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    shipped = [path.relative_to(top) for top in source.iterdir() for path in top.rglob("*.*")]
    for path in (ROOT / "pyproject.toml", *ROOT.glob("*.md")):
        shutil.copy(path, source)
    offline = ["--no-index", "--no-deps"]
    run(sys.executable, "-m", "pip", "wheel", *offline, "--no-build-isolation", "-w", "dist", source)

    deployed = tmp_path / "deployed"
    venv.create(deployed, with_pip=True)
    run(deployed / "bin/pip", "install", *offline, "--no-compile", *(tmp_path / "dist").iterdir())
    (site,) = deployed.glob("lib/*/site-packages")
    (site / "click").symlink_to(Path(click.__file__).parent)
    assert [path for path in shipped if not (site / path).exists()] == []

    (found,) = json.loads(run(deployed / "bin/cubinery", "list", "--json", cwd=deployed))["packages"]
    assert Path(found["folder"]).parent.samefile(site)
    assert (found["package"], found["version"], found["kernels"]) == ("tiny-kernels", "1.10", built["kernels"])
    assert "registers" in run(deployed / "bin/python", "-m", "cubinery_aot", "show", "linear", cwd=deployed)
