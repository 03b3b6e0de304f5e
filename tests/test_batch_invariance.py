"""Which kernels `batch_invariant=True` leaves, and which calls stream-K may serve. tests/gpu has the bits."""

import pytest

from command_support import really_built
from cubinery import ArgumentError, Config, NoKernelError
from stand_in import Array, disguise_torch

MANIFEST = """
defaults: {op: gemm, dtype: bf16}
kernels:
  whole: {tile: 128x256}
  split: {tile: 16x64, swap_ab: true, split_k: 2, dtype: [bf16, fp16]}
  cut: {tile: 128x256, scheduler: stream_k, layout: [kkn, knn]}
  biased: {tile: 16x64, swap_ab: true, epilogue: rowvec_bias}
  squares: {op: gemm_sq_reduce, tile: [128x256, 64x64]}
"""
ROWS = (1, 8, 100, 1000, 8192)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return really_built(tmp_path_factory.mktemp("invariance"), MANIFEST)


def operands(m, dtype="bf16"):
    return (Array(m, 8192, dtype=dtype), Array(2048, 8192, dtype=dtype)), {"out": Array(m, 2048, dtype=dtype)}


def kernels(lib, gpu, op, **options):
    """Those that calls of every size launch."""
    gpu.launches.clear()
    for m in ROWS:
        arguments, given = operands(m)
        if op == "gemm_sq_reduce":
            given.update(sum_sq_out=Array(m, dtype="fp32"), workspace=Array(2**24, dtype="uint8"))
        getattr(lib, op)(*arguments, **given, **options)
    return {launch.kernel for launch in gpu.launches if launch.kernel.count("x")}


def test_no_kernel_splits_k_or_has_another_epilogue(lib, gpu):
    assert len(kernels(lib, gpu, "gemm")) > 1
    (only,) = kernels(lib, gpu, "gemm", batch_invariant=True)
    assert "128x256" in only
    arguments, given = operands(8)
    explained = lib.explain("gemm", *arguments, **given, batch_invariant=True)
    assert explained.chosen.startswith("gemm-bf16-kkn-128x256") and "the call is batch-invariant" in str(explained)


def test_stream_k_serves_a_long_k_unless_the_call_rules_it_out(lib, gpu, monkeypatch):
    torch = pytest.importorskip("torch")
    disguise_torch(monkeypatch)
    a, b = (torch.empty(rows, 2**17, dtype=torch.bfloat16) for rows in (256, 1024))

    def cuts(*operands, **options):
        lib.gemm(*operands, **options)
        return "stream_k" in lib.explain("gemm", *operands, **options).chosen

    assert cuts(a, b) and not cuts(a[:, :512], b[:, :512])
    assert not cuts(a, b, batch_invariant=True) and not cuts(a, b, config=Config(split_k=1))
    # These calls need no scratch memory from any other tiling.
    assert not cuts(a, b, workspace=torch.empty(128, dtype=torch.uint8))
    assert not cuts(Array(256, 2**17), Array(1024, 2**17), out=Array(256, 1024))
    only_cut = b.view(2**17, 1024).T
    assert cuts(a, only_cut, config=Config(split_k=1))
    with pytest.raises(NoKernelError, match="the call is batch-invariant"):
        lib.gemm(a, only_cut, batch_invariant=True)


def test_one_tiling_sums_the_squares_of_every_size(lib, gpu):
    assert len(kernels(lib, gpu, "gemm_sq_reduce")) > len(kernels(lib, gpu, "gemm_sq_reduce", batch_invariant=True))


def test_a_miss_asks_for_a_kernel_without_split_k(lib):
    arguments, given = operands(8, "fp16")
    with pytest.raises(NoKernelError, match=r"my_gemm: {op: gemm, dtype: fp16, split_k: 1}"):
        lib.gemm(*arguments, **given, batch_invariant=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_invariant": "yes"}, "must be False or True"),
        ({"rounding": "stochastic"}, "does not combine with stochastic rounding"),
        ({"config": Config(split_k=2)}, "does not combine with the config's split_k=2"),
        ({"config": Config(scheduler="stream_k")}, "does not combine with the config's scheduler='stream_k'"),
        ({"cu_seqlens_k": Array(2, dtype="int32")}, "does not combine with cu_seqlens_k"),
    ],
)
def test_what_cannot_be_invariant_is_refused(options, message, lib):
    arguments, given = operands(8)
    with pytest.raises(ArgumentError, match=message):
        lib.gemm(*arguments, **given, **{"batch_invariant": True, **options})
