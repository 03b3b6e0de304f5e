import os

import pytest

import cubinery

PACKAGE = "cubinery-gpu-tests"


@pytest.fixture(scope="session")
def lib():
    """The folders of CUBINERY_PATH, which must include the build of kernels.yaml beside this file."""
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    if not os.environ.get("CUBINERY_PATH"):
        pytest.skip("needs CUBINERY_PATH to name the build of tests/gpu/kernels.yaml")
    library = cubinery.load()
    assert PACKAGE in [index.package for index in library.indexes], "CUBINERY_PATH lacks tests/gpu/kernels.yaml's build"
    return library


@pytest.fixture(autouse=True)
def _seeded_and_finished(lib, request):
    import torch

    torch.manual_seed(0)
    yield
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:
        # A fault spoils the context, and would fail every later test. pytest-xdist replaces a worker that ends.
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)
        pytest.exit(f"the GPU faulted in {request.node.nodeid}: {error}", returncode=1)
