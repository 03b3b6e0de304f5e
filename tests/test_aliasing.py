"""What a call does about memory that its arguments share, with one another or with autograd."""

import random
import warnings

import pytest

import cubinery
from cubinery import ArgumentError
from cubinery._spec.operations import OPERATIONS
from stand_in import disguise_torch

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def cuda(monkeypatch):
    disguise_torch(monkeypatch)


def empty(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def calls(lib):
    return {"call": lib.gemm, "bound": lambda *operands, **options: lib.bind("gemm", *operands, **options)()}


@pytest.mark.parametrize("how", ["call", "bound"])
@pytest.mark.parametrize("repeated", [False, True])
def test_a_result_that_overlaps_an_argument_is_refused(how, repeated, lib, gpu):
    gemm, room = calls(lib)[how], empty(128, 64)
    x, w = room[:64], empty(64, 64)
    if repeated:
        gemm(x, w, out=room[64:])
        gemm(x, w, out=room[64:], c=empty(64, 64))
        gemm(x, w, out=room[64:], rowvec_bias=empty(64))
        gpu.launches.clear()
    for other, options in [
        ("a", {"out": x}),
        ("a", {"out": room[63:127]}),
        ("b", {"out": w}),
        ("c", {"out": (both := empty(65, 64))[1:], "c": both[:64]}),
        ("rowvec_bias", {"out": room[64:], "rowvec_bias": room[127]}),
    ]:
        with pytest.raises(ArgumentError, match=f"out is written, and shares memory with {other};"):
            gemm(x, w, **options)
    assert not gpu.launches
    gemm(x, w, out=room[64:], c=room[64:])
    assert len(gpu.launches) == 1


def test_two_results_must_lie_apart(lib):
    out = empty(64, 64)
    with pytest.raises(ArgumentError, match="shares memory"):
        lib.gemm_sq_reduce(empty(64, 64), empty(64, 64), out=out, sum_sq_out=out.view(torch.float32)[:2].flatten())
    with pytest.raises(ArgumentError, match="workspace is written, and shares memory with a"):
        lib.gemm_sq_reduce(out, empty(64, 64), workspace=out.view(torch.uint8).flatten())


@pytest.mark.parametrize("seed", range(3))
def test_blocks_of_one_matrix_are_refused_exactly_when_they_meet(seed, lib):
    rng, room, w, refused = random.Random(seed), empty(24, 96), empty(32, 32), 0
    for _ in range(300):
        rows = rng.choice((1, 2, 5, 12))
        x, out = (room[(i := rng.randrange(12)) : i + rows, (j := 8 * rng.randrange(9)) : j + 32] for _ in range(2))
        room.zero_(), x.fill_(1)
        if out.any():
            refused += 1
            with pytest.raises(ArgumentError, match="shares memory with a"):
                lib.gemm(x, w, out=out)
        else:
            assert lib.gemm(x, w, out=out) is out
    assert 50 < refused < 250


WRITES = {
    "call": lambda lib, x, y: lib.gemm(x, x, out=y),
    "view": lambda lib, x, y: lib.gemm(x[:8], x, out=y[8:16]),
    "bound": lambda lib, x, y: lib.bind("gemm", x, x, out=y)(),
    "bound, with scratch": lambda lib, x, y: lib.bind("gemm_sq_reduce", x, x, out=y)(),
    "second result": lambda lib, x, y: lib.gemm_sq_reduce(x[:32], x, sum_sq_out=y.view(torch.float32)[0]),
    "operator": lambda lib, x, y: lib._trace(OPERATIONS["gemm"], (x, x), {"out": y}),
}


@pytest.mark.parametrize("write", WRITES)
def test_autograd_notices_a_write_into_a_tensor_that_it_saved(write, lib):
    for _ in range(2):
        x, saved, factor = empty(64, 64), empty(64, 64), empty(64, 64).requires_grad_()
        written, only_read = (factor * saved).sum(), (factor * x).sum()
        WRITES[write](lib, x, saved)
        only_read.backward()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            written.backward()


def test_an_inference_tensor_can_be_written(lib, gpu):
    with torch.inference_mode():
        lib.gemm(empty(64, 64), empty(64, 64), out=empty(64, 64))
    assert len(gpu.launches) == 1


def test_beta_without_c_is_warned_of_at_the_callers_line_and_changes_nothing(lib, gpu):
    x, out = empty(64, 64), empty(64, 64)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        lib.gemm(x, x, out=out, beta=1.0)
    for beta in (0.0, 0.0, 2.0):
        with pytest.warns(UserWarning, match="beta needs c") as caught:
            lib.gemm(x, x, out=out, beta=beta)
        assert caught[0].filename == __file__
    assert gpu.launches[1:] == gpu.launches[:1] * 3
    with pytest.warns(UserWarning, match="To start a sum, leave add_to_output out"), cubinery.compile_only():
        lib.gemm(x.to("meta"), x.to("meta"), out=out.to("meta"), add_to_output=True, beta=0)
