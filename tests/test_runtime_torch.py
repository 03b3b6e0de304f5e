"""The runtime's torch path and the familiar signatures, with CPU tensors that pass for the GPU's."""

import gc
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import cubinery
from cubinery import ArgumentError
from stand_in import disguise_torch

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def cuda(monkeypatch, lib):
    from cubinery.compat import cudnn, quack

    for module in (cudnn, quack):
        monkeypatch.setattr(module, "DEFAULT", lib)
    return disguise_torch(monkeypatch)


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def holds(launch, *tensors):
    return all(launch.holds("<Q", tensor.data_ptr()) for tensor in tensors)


def test_each_call_gets_a_new_output_with_padded_rows(lib, gpu):
    x, w = empty(2, 3, 64), empty(257, 64)
    outs = [lib.gemm(x, w) for _ in range(2)]
    assert (outs[0].shape, outs[0].stride(), outs[0].dtype) == ((2, 3, 257), (792, 264, 1), torch.bfloat16)
    assert [[holds(launch, x, w, out) for out in outs] for launch in gpu.launches] == [[True, False], [False, True]]
    assert lib.gemm(x[:0], w).shape == (0, 3, 257) and len(gpu.launches) == 2


def test_memory_is_allocated_for_the_stream_of_the_launch(lib, gpu, cuda):
    cuda.stream = 16
    for stream in (None, torch.cuda.ExternalStream(32), 48, 0):
        lib.gemm(empty(8, 64), empty(8, 64), stream=stream)
    assert [launch.stream for launch in gpu.launches] == [stream for _, stream in cuda.allocations] == [16, 32, 48, 0]
    lib.gemm(empty(8, 64), empty(8, 64), stream=1)
    assert (gpu.launches[-1].stream, cuda.allocations[-1][1], cuda.stream) == (1, 0, 16)
    with pytest.raises(ArgumentError, match="must be a stream"):
        lib.gemm(empty(8, 64), empty(8, 64), stream=torch.ones(1))


def test_a_stream_of_torch_s_generic_class_is_taken_if_it_is_cuda_s(lib, gpu, monkeypatch):
    def as_cuda(*, stream_id, device_index, device_type):
        return SimpleNamespace(cuda_stream=16 * stream_id)

    monkeypatch.setattr(torch.cuda, "Stream", as_cuda)
    x, kind = empty(8, 64), torch.autograd.DeviceType.CUDA.value
    lib.gemm(x, x, stream=torch.Stream(stream_id=3, device_index=0, device_type=kind))
    assert gpu.launches[0].stream == 48
    with pytest.raises(ArgumentError, match="must be a stream"):
        lib.gemm(x, x, stream=torch.Stream("cpu"))


@pytest.mark.parametrize("stream", [None, 48])
def test_a_bound_call_keeps_its_results_and_renews_its_scratch(lib, gpu, cuda, stream):
    call = lib.bind("gemm_sq_reduce", empty(8, 64), empty(8, 64), stream=stream)
    for cuda.stream in (16, 32):
        cuda.allocations.clear()
        out, sum_sq = call()
        ((scratch, allocated_for),) = cuda.allocations
        gemm, total = gpu.launches[-2:]
        assert holds(gemm, out, scratch) and holds(total, scratch, sum_sq)
        assert gemm.stream == total.stream == allocated_for == (stream or cuda.stream)
    assert call()[0] is out and (sum_sq.shape, sum_sq.dtype) == ((8,), torch.float32)


def test_only_a_bound_call_keeps_its_tensors_alive(lib):
    a, b = empty(8, 64), empty(8, 64)
    lib.gemm(a, b)
    call, reference = lib.bind("gemm", a, b), weakref.ref(a)
    del a
    assert reference() is not None
    del call
    gc.collect()
    assert reference() is None


def test_a_gradient_is_never_dropped_silently(lib):
    x, w = empty(8, 64), torch.nn.Parameter(empty(8, 64))
    lib.gemm(x, w.detach())
    with torch.no_grad():
        lib.gemm(x, w)
    for call in (lib.gemm, lambda *operands: lib.bind("gemm", *operands)):
        with pytest.raises(ArgumentError, match="b requires a gradient"):
            call(x, w)


def test_a_tensor_without_dense_gpu_memory_is_refused_even_after_a_good_call(lib, gpu):
    room, freed = empty(1024), empty(8, 64)
    # Its address has the low bits of a null one.
    x = room.as_strided((8, 64), (64, 1), -room.data_ptr() % 128 // 2)
    freed.untyped_storage().resize_(0)
    lib.gemm(x, x)
    for message, bad in {"has no memory": freed, "is a sparse": x.to_sparse(), "is on meta": x.to("meta")}.items():
        with pytest.raises(ArgumentError, match=f"b {message}"):
            lib.gemm(x, bad)
    assert len(gpu.launches) == 1


def test_a_tensor_whose_address_does_not_hold_its_values_is_refused(lib, gpu):
    x, whole = empty(8, 64), empty(16, 64)
    tail = whole[8:]
    whole.untyped_storage().resize_(0)
    with pytest.raises(ArgumentError, match="b has no memory"):
        lib.gemm(x, tail)
    with pytest.raises(ArgumentError, match="a has no memory"):
        torch.vmap(lambda a: lib.gemm(a, x))(x[None])
    with pytest.raises(ArgumentError, match="alpha is negated lazily"):
        lib.gemm(x, x, alpha=torch.ones(1, dtype=torch.complex64).conj().imag)
    assert not gpu.launches


def test_quack_selects_exactly_and_writes_where_it_is_told(gpu):
    from cubinery.compat import quack

    a, b, c, d, bias = empty(2, 8, 64), empty(2, 264, 64), empty(2, 8, 264), empty(2, 8, 264), empty(2, 264)
    quack.gemm(a, b, d, c, None, 128, 256, 2, 1, rowvec_bias=bias, beta=0.375)
    assert holds(gpu.launches[0], a, b, c, d, bias) and gpu.launches[0].holds("<f", 0.375)
    with pytest.raises(cubinery.NoKernelError, match="scheduler: grid"):
        quack.gemm(a, b, d, c, None, 128, 256, 2, 1, persistent=False)
    with pytest.raises(cubinery.NoKernelError, match=r"op: gemm_act.*activation: silu.*scheduler: dynamic"):
        quack.gemm_act(a, b, None, None, d, empty(1), "silu-tanh", 128, 128, 1, 1)


def test_quack_s_square_sum_is_one_launch_into_the_caller_s_parts(lib, gpu, cuda):
    from cubinery.compat import quack

    (variant,) = (entry.variant for entry in lib.indexes[0].kernels if entry.variant.op == "gemm_sq_reduce")
    a, b, d, parts = empty(2, 8, 64), empty(2, 264, 64), empty(2, 8, 264), empty(2, 8, 3, dtype=torch.float32)
    quack.gemm_sq_reduce(a, b, d, None, parts, None, 128, 128, *variant.cluster, variant.pingpong)
    (launch,) = gpu.launches
    assert holds(launch, d, parts) and not cuda.allocations


def test_cudnn_is_batch_last_and_only_its_class_keeps_the_maximum(gpu):
    from cubinery.compat import cudnn

    a, b = (empty(2, rows, 32, dtype=torch.uint8).permute(1, 2, 0) for rows in (5, 24))
    scales = empty(2, 1, 1, 32, 4, 4, dtype=torch.float8_e4m3fn).permute(3, 4, 1, 5, 2, 0)
    inputs = (a, b, scales, scales)
    c, amax = cudnn.gemm_amax_wrapper_sm100(*inputs, sf_vec_size=16)
    assert (c.shape, c.stride(), amax.shape) == ((5, 24, 2), (24, 1, 120), (1, 1, 1))

    gemm = cudnn.GemmAmaxSm100(*inputs, c, amax, sf_vec_size=16)
    gemm.compile()
    gemm.execute(*inputs, c, amax, current_stream=16)
    assert [memset[0] for memset in gpu.memsets] == [amax.data_ptr()]
    assert holds(gpu.launches[-1], c, amax) and gpu.launches[-1].stream == 16

    with pytest.raises(cubinery.NoKernelError, match="layout: kkm"):
        cudnn.gemm_amax_wrapper_sm100(*inputs, c_major="m", sf_vec_size=16, stream=16)
    with pytest.raises(ArgumentError, match="e2m1 output must be contiguous in n"):
        cudnn.gemm_amax_wrapper_sm100(*inputs, c_major="m", c_dtype=torch.uint8, sf_vec_size=16)


def test_calls_that_differ_in_their_rows_launch_what_a_first_call_would(folder, lib, gpu, cuda):
    x, w, out = empty(5000, 2048), empty(256, 2048), empty(5000, 256)
    for turn, rows in enumerate((4000, 300, 4000, 5, 4999, 2, 300, 1, 17, 5)):
        cuda.stream = 16 * (turn % 3)
        for library in (lib, cubinery.load(folder)):
            library.gemm(x[:rows], w, out=out[:rows])
        assert gpu.launches[-2] == gpu.launches[-1]
    assert len({launch.kernel for launch in gpu.launches}) == 2 and len({launch.grid for launch in gpu.launches}) > 2


def test_threads_with_different_rows_keep_their_own_launches(lib, gpu):
    x, w, out = empty(5000, 64), empty(256, 64), empty(5000, 256)

    def call(rows):
        lib.gemm(x[:rows], w, out=out[:rows], stream=rows)

    sizes = range(3000, 5000, 250)
    for rows in sizes:
        call(rows)
    expected = set(map(repr, gpu.launches))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(call, [*sizes] * 50))
    assert Counter(map(repr, gpu.launches)) == dict.fromkeys(expected, 51)


@pytest.mark.parametrize("lead", [(), (1,), (24,), (3, 40), (2, 1, 50)])
def test_a_weight_s_gradient_without_views_is_the_same_launch(lead, lib, gpu):
    from cubinery.torch import _gradients

    weight = empty(128, 64)
    for scale in (1, 2, 3):
        shape = (*lead[:-1], *(scale * it for it in lead[-1:]))
        grad, x = empty(*shape, 256)[..., 128:], empty(*shape, 64)
        out = _gradients._without_views(_gradients._weight_gradient, lib._name, grad, x)
        assert out.shape == weight.shape
        lib.gemm(_gradients.rows(grad).mT, _gradients.rows(x).mT, out=out)
        assert gpu.launches[-1] == gpu.launches[-2] or grad.numel() == 128
        out = _gradients._without_views(_gradients._input_gradient, lib._name, grad, weight.mT.contiguous().mT)
        assert out.shape == x.shape and holds(gpu.launches[-1], grad, out)


def test_a_bound_backward_pass_launches_what_the_checked_one_does(lib, gpu, monkeypatch):
    from cubinery.torch import Linear, _bound_backward, _gradients

    checked, weight_gradient = [], _gradients.weight_gradient
    monkeypatch.setattr(_gradients, "weight_gradient", lambda *it: checked.append(1) or weight_gradient(*it))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    linear = Linear(64, 256, bias=False, dtype=torch.bfloat16, library=lib)

    def step(x):
        checked.clear()
        (found,) = torch.autograd.grad(linear(x), linear.weight, grad := empty(*x.shape[:-1], 256))
        launch = gpu.launches[-1]
        assert holds(launch, grad, found) and found.shape == (256, 64)
        return launch.kernel, launch.grid, holds(launch, x), bool(checked)

    first, *_, last = (step(empty(6, 50, 64)) for _ in range(_bound_backward.CALLS_TO_BIND + 1))
    assert first[2:] == (True, True) and last == (*first[:3], False)
    for other in (empty(50, 6, 64), empty(6, 50, 128)[..., :64], empty(6 * 50 * 64 + 1)[1:].view(6, 50, 64)):
        assert step(other)[3]
