"""The command in a process of its own, with the real compiler."""

import subprocess
import sys

import pytest

#: Options of `build` that compare each plan with the compiler's host code, briefly.
CHECK_PLANS = ("--check-plans", "--trials", "100")


def run(root, *arguments, status=0):
    done = subprocess.run([sys.executable, "-m", "cubinery_aot", *arguments], cwd=root, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


def really_built(root, manifest, *options):
    """The artifact folder of a manifest with this text."""
    pytest.importorskip("cutlass")
    (root / "kernels.yaml").write_text(manifest)
    run(root, "build", "--cache", "cache", *options)
    return root / "artifacts"
