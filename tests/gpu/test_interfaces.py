"""The ways in: the default library, bind, preload, threads, CuPy and the familiar signatures."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("torch")

import torch

import cubinery
from cubinery_aot.verify import reference

from .conftest import PACKAGE
from .support import DEVICE, assert_exact, full, int32, ints, mxfp8, nans, offsets, product, ragged_m_product

pytestmark = pytest.mark.gpu

FP32 = torch.float32
#: tile_M, tile_N, cluster_M, cluster_N
TILING = (128, 128, 1, 1)


def test_the_default_library(lib):
    x, w = ints(70, 64), ints(50, 64)
    assert_exact(cubinery.gemm(x, w), product(x, w))


def test_one_shape_with_new_tensors_and_scalars(lib):
    """A repeated call must not keep the last one's addresses or values."""
    calls = [(ints(70, 64), ints(50, 64), ints(70, 50), nans(70, 50), alpha) for alpha in (1, 2, 0, -3)]
    for a, b, c, out, alpha in calls:
        lib.gemm(a, b, c=c, out=out, alpha=alpha, beta=alpha + 1)
    for a, b, c, out, alpha in calls:
        assert_exact(out, alpha * product(a, b) + (alpha + 1) * c)


def test_a_bound_call_launches_each_time_and_not_before(lib):
    x, w, out = ints(70, 64), ints(50, 64), nans(70, 50)
    call = lib.bind("gemm", x, w, out=out)
    assert out.isnan().all()
    for _ in range(2):
        x.copy_(ints(70, 64))
        call()
        assert_exact(out, product(x, w))


def test_no_file_is_read_after_preload(lib, tmp_path):
    folder = shutil.copytree(next(index.folder for index in lib.indexes if index.package == PACKAGE), tmp_path / "copy")
    library = cubinery.load(folder)
    library.preload()
    shutil.rmtree(folder)
    x, w = ints(70, 64), ints(50, 64)
    assert_exact(library.gemm_act(x, w, activation="relu"), product(x, w).relu())


def test_a_miss_names_the_entry_to_add(lib):
    x, w = ints(70, 64), ints(50, 64)
    config = cubinery.Config(tile=(64, 48), stages=2)
    assert lib.explain("gemm", x, w, config=config).chosen is None
    with pytest.raises(cubinery.NoKernelError, match="64x48"):
        lib.gemm(x, w, config=config)


def test_a_host_tensor_is_refused(lib):
    with pytest.raises(cubinery.ArgumentError):
        lib.gemm(ints(64, 64), ints(64, 64).cpu())


def test_new_threads(lib):
    """These threads have made no CUDA call, so they have no current context."""
    calls = [(ints(70, 64), ints(50, 64), nans(70, 50)) for _ in range(200)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda call: lib.gemm(call[0], call[1], out=call[2]), calls))
    a, b, out = (torch.stack(tensors) for tensors in zip(*calls, strict=True))
    assert_exact(out, product(a, b))


@pytest.mark.parametrize("protocol", ["cupy", "__cuda_array_interface__"])
def test_cupy_arrays(lib, protocol):
    cupy = pytest.importorskip("cupy")
    tensors = ints(70, 64, dtype=torch.float16), ints(48, 64, dtype=torch.float16), nans(70, 48, dtype=torch.float16)
    # Views of torch's memory, so that CuPy compiles nothing.
    arrays = [cupy.from_dlpack(tensor) for tensor in tensors]
    if protocol != "cupy":
        arrays = [type("Array", (), {protocol: getattr(array, protocol), "owner": array})() for array in arrays]
    torch.cuda.synchronize()
    lib.gemm(arrays[0], arrays[1], out=arrays[2])
    torch.cuda.synchronize()
    assert_exact(tensors[2], product(*tensors[:2]))


def test_a_launch_waits_for_the_stream_of_the_cuda_array_interface(lib):
    x, values, side = ints(64, 64, dtype=torch.float16), ints(64, 64, dtype=torch.float16), torch.cuda.Stream()
    for _ in range(2):
        w = torch.zeros_like(values)
        interface = {**w.__cuda_array_interface__, "version": 3, "stream": side.cuda_stream}
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(200_000_000)
            w.copy_(values)
        assert_exact(lib.gemm(x, Interfaced(interface)), product(x, values))


class Interfaced:
    def __init__(self, interface):
        self.__cuda_array_interface__ = interface


def test_a_jax_array_is_read_but_never_written(lib, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jnp = pytest.importorskip("jax.numpy")
    x, ones = ints(64, 64), jnp.ones((64, 64), jnp.bfloat16)
    if ones.device.platform != "gpu":
        pytest.skip("needs JAX with CUDA")
    assert_exact(lib.gemm(x, ones), product(x, torch.ones_like(x)))
    with pytest.raises(cubinery.ArgumentError, match="out is read-only"):
        lib.gemm(x, x, out=ones)


@pytest.fixture
def quack(lib):
    from cubinery.compat import quack

    return quack


@pytest.fixture
def cudnn(lib):
    from cubinery.compat import cudnn

    return cudnn


@pytest.mark.parametrize("scheduling", [{}, {"persistent": False}, {"is_dynamic_persistent": True}], ids=str)
def test_quack_gemm(quack, scheduling):
    a, b, c, d = ints(2, 150, 64), ints(2, 200, 64), ints(2, 150, 200), nans(2, 150, 200)
    row, column = ints(2, 200), ints(2, 150)
    semaphore = int32([0]) if scheduling.get("is_dynamic_persistent") else None
    quack.gemm(a, b, d, c, semaphore, *TILING, rowvec_bias=row, colvec_bias=column, alpha=2.0, beta=-1.0, **scheduling)
    assert_exact(d, 2 * product(a, b) - c + row[:, None] + column[..., None])


def test_quack_gemm_with_gather(quack):
    a, b, d, picks = ints(40, 64), ints(3, 72, 64), nans(200, 72), int32([index % 40 for index in range(200)])
    quack.gemm(a, b, d, None, None, *TILING, cu_seqlens_m=offsets([131, 0, 69]), A_idx=picks)
    assert_exact(d, ragged_m_product(a[picks], b, [131, 0, 69]))


def test_quack_activations_and_gates(quack):
    a, b, d = ints(2, 150, 64), ints(2, 208, 64), nans(2, 150, 208)
    x, activated, gated = product(a, b), nans(2, 150, 208), nans(2, 150, 104)
    quack.gemm_act(a, b, d, None, activated, None, "relu_sq", *TILING)
    assert_exact(d, x)
    assert_exact(activated, x.relu().square())
    quack.gemm_gated(a, b, None, None, gated, None, "reglu", *TILING)
    assert_exact(gated, reference.GATES["reglu"](x[..., ::2], x[..., 1::2]))


def test_quack_square_sum_gives_each_tile_s_part(quack):
    a, b, c, d, gamma = ints(2, 150, 64), ints(2, 300, 64), ints(2, 150, 300), nans(2, 150, 300), ints(2, 300)
    parts = torch.full((2, 150, 3), torch.nan, device=DEVICE)
    quack.gemm_sq_reduce(a, b, d, c, parts, None, *TILING, rowvec=gamma)
    x = product(a, b) + c
    assert_exact(d, x * gamma[:, None])
    assert_exact(parts, torch.stack([tile.square().sum(2) for tile in x.split(128, 2)], 2))


def batch_last():
    """A, B, SFA and SFB as cuDNN takes them, and their product."""
    (a, sfa, left), (b, sfb, right) = mxfp8(2, 150, 160), mxfp8(2, 272, 160)
    scales = (packed.permute(3, 4, 1, 5, 2, 0) for packed in (sfa, sfb))
    return (a.permute(1, 2, 0), b.permute(1, 2, 0), *scales), product(left, right).permute(1, 2, 0)


def test_cudnn_wrapper(cudnn):
    inputs, want = batch_last()
    c, amax = cudnn.gemm_amax_wrapper_sm100(*inputs, mma_tiler_mn=(128, 256), cluster_shape_mn=(2, 2))
    assert_exact(c, want)
    assert_exact(amax, want.abs().max().view(1, 1, 1))


@pytest.mark.parametrize("before", [-torch.inf, 0, 1e9])
def test_cudnn_class_keeps_a_running_maximum(cudnn, before):
    inputs, want = batch_last()
    c, amax = nans(2, 150, 272, dtype=FP32).permute(1, 2, 0), full((1,), before, FP32).view(1, 1, 1)
    gemm = cudnn.GemmAmaxSm100(*inputs, c, amax)
    assert gemm.check_support()
    gemm.compile()
    gemm.execute(*inputs, c, amax)
    assert_exact(c, want)
    assert_exact(amax, want.abs().max().clamp(min=before).view(1, 1, 1))
