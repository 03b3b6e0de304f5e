"""Order between launches: chains, streams and graphs."""

import pytest

pytest.importorskip("torch")

import torch

import cubinery

from .support import (
    DEVICE,
    TILE,
    assert_exact,
    capture,
    full,
    int32,
    ints,
    mxfp8,
    nans,
    offsets,
    product,
    ragged_k_product,
    ragged_m_product,
)

pytestmark = pytest.mark.gpu

FP32 = torch.float32


def dense():
    vectors = {"rowvec_bias": ints(128), "colvec_bias": ints(128), "rowvec_scale": ints(128)}
    scalars = {"alpha": full((1,), 2, FP32), "beta": full((1,), 3, FP32), "colvec_scale": ints(128, dtype=FP32)}
    return "gemm", {"a": ints(128, 64), "b": ints(128, 64), "c": ints(128, 128), **vectors, **scalars}


def adding():
    return "gemm", {"a": ints(128, 64), "b": ints(128, 64), "out": ints(128, 128, dtype=FP32), "add_to_output": True}


def stochastic():
    options = {"c": torch.randn(128, 128, device=DEVICE), "rounding": "stochastic", "sr_seed": int32([77])}
    return "gemm", {"a": ints(128, 64), "b": ints(128, 64), **options}


def gather_m():
    indices = {"a_idx": int32(range(127, -1, -1)), "batch_idx_permute": int32([2, 0, 1])}
    return "gemm", {"a": ints(128, 64), "b": ints(3, 128, 64), "cu_seqlens_m": offsets([50, 8, 70]), **indices}


def gather_k():
    options = {"cu_seqlens_k": offsets([50, 78]), "a_idx": int32(range(127, -1, -1)), "out": nans(2, 128, 128)}
    return "gemm", {"a": ints(128, 128).T, "b": ints(128, 128).T, **options}


def gated():
    return "gemm_gated", {"a": ints(128, 64), "b": ints(256, 64), "gate_layout": "concat"}


def square_sum():
    return "gemm_sq_reduce", {"a": ints(128, 64), "b": ints(128, 64), "c": ints(128, 128), "rowvec_scale": ints(128)}


def block_scaled():
    (a, sfa, _), (b, sfb, _) = mxfp8(1, 128, 128), mxfp8(1, 128, 128)
    return "gemm_amax", {"a": a, "b": b, "sfa": sfa, "sfb": sfb, "out": nans(1, 128, 128, dtype=FP32)}


LINKS = {
    dense: ["a", "b", "c", "rowvec_bias", "colvec_bias", "rowvec_scale", "colvec_scale", "alpha", "beta"],
    adding: ["out"],
    stochastic: ["sr_seed"],
    gather_m: ["a", "cu_seqlens_m", "a_idx", "batch_idx_permute"],
    gather_k: ["a", "b", "cu_seqlens_k", "a_idx"],
    gated: ["b"],
    square_sum: ["c", "rowvec_scale"],
    block_scaled: ["a", "b", "sfa", "sfb"],
}


@pytest.mark.parametrize(("make", "name"), [(make, name) for make, names in LINKS.items() for name in names])
def test_a_call_waits_for_the_one_that_writes_its_argument(lib, make, name):
    """A kernel may start while the one before still runs, so a slow GEMM writes the argument just ahead of its use.

    That GEMM copies bytes: its product is zero, and its C and output are the bytes seen as fp16.
    """
    op, arguments = make()
    arguments.setdefault("out", nans(128, 128))
    value = arguments[name]
    source, target = (torch.zeros(64, 1024, dtype=torch.float16, device=DEVICE) for _ in range(2))

    def view(memory):
        return memory.view(value.dtype).as_strided(value.shape, value.stride())

    view(source).copy_(value)
    arguments[name] = view(target)
    zeros = torch.zeros(1024, 65536, dtype=torch.float16, device=DEVICE)
    write = lib.bind("gemm", zeros[:64], zeros, c=source, out=target, config=cubinery.Config(**TILE))
    operands = [arguments.pop(key) for key in ("a", "b", "sfa", "sfb") if key in arguments]
    read, out = lib.bind(op, *operands, **arguments), arguments["out"]

    target.copy_(source)
    read()
    want = out.clone()
    assert want.isfinite().all() and want.any()
    for _ in range(3):
        out.zero_()
        target.zero_()
        write()
        read()
        assert_exact(out, want)


@pytest.mark.parametrize("graphed", [False, True])
def test_a_chain_that_overwrites_what_the_last_call_read(lib, graphed):
    start, shift = ints(2048, 1024), torch.eye(1024, device=DEVICE).roll(129, 0).bfloat16()
    x, y = nans(2048, 1024), nans(2048, 1024)

    def chain():
        x.copy_(start)
        for _ in range(10):
            lib.gemm(x, shift, out=y)
            lib.gemm(y, shift, out=x)

    (capture(chain)[0].replay if graphed else chain)()
    assert_exact(x, start.roll(20 * 129, 1))


def test_a_square_sum_feeds_the_next_call(lib):
    a, b, w = ints(200, 64), ints(256, 64), ints(72, 256)
    y, sum_sq = lib.gemm_sq_reduce(a, b)
    out = lib.gemm(y, w, colvec_scale=sum_sq)
    x = product(a, b)
    assert_exact(out, product(x, w) * x.square().sum(1, keepdim=True))


@pytest.mark.parametrize("graphed", [False, True])
def test_the_dynamic_scheduler_on_two_streams_at_once(lib, graphed):
    """Both graphs are captured on one stream, so a counter kept for each stream would be shared."""
    config = cubinery.Config(**TILE, scheduler="dynamic")
    jobs, operands = [], []
    for m in (1100, 4100):
        a, b, outs = ints(m, 2048), ints(1400, 2048), nans(8, m, 1400)
        operands += a, b  # A graph does not keep them alive.

        def launch(a=a, b=b, outs=outs):
            for out in outs:
                lib.gemm(a, b, out=out, config=config)

        jobs.append((torch.cuda.Stream(), capture(launch)[0].replay if graphed else launch, outs, product(a, b)))
    for _ in range(3):
        for _, _, outs, _ in jobs:
            outs.zero_()
        torch.cuda.synchronize()
        for stream, launch, _, _ in jobs:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(4_000_000)  # Until the host has filled both queues.
                launch()
        torch.cuda.synchronize()
        for _, _, outs, want in jobs:
            assert_exact(outs, want.expand_as(outs))


@pytest.mark.parametrize("scheduler", ["static", "dynamic"])
@pytest.mark.parametrize("axis", ["m", "k"])
def test_graph_replay_reads_changed_offsets(lib, scheduler, axis):
    if axis == "m":
        a, b, expected = ints(3000, 72), ints(4, 1500, 72), ragged_m_product
    else:
        a, b, expected = ints(3000, 900).T, ints(3000, 1000).T, ragged_k_product
    cu_seqlens = offsets([750] * 4)
    options = {f"cu_seqlens_{axis}": cu_seqlens, "config": cubinery.Config(**TILE, scheduler=scheduler)}
    graph, out = capture(lambda: lib.gemm(a, b, **options))
    for sizes in ([1, 0, 2870, 129], [0, 0, 0, 3000], [641, 769, 1025, 565]):
        cu_seqlens.copy_(offsets(sizes))
        out.fill_(torch.nan)
        graph.replay()
        assert_exact(out, expected(a, b, sizes))


def test_graph_replay_reads_device_scalars(lib):
    a, b, c = ints(130, 64), ints(70, 64), ints(130, 70)
    alpha, beta = full((1,), 1, FP32), full((1,), 1, FP32)
    graph, out = capture(lambda: lib.gemm(a, b, c=c, alpha=alpha, beta=beta))
    alpha.fill_(-2)
    beta.fill_(5)
    graph.replay()
    assert_exact(out, -2 * product(a, b) + 5 * c)


@pytest.mark.parametrize("how", ["current", "object", "handle", "bound"])
def test_work_goes_to_a_side_stream(lib, how):
    """On any other stream, the call would run before its input is written."""
    values, b = ints(130, 64), ints(70, 64)
    a, out, side = torch.zeros_like(values), nans(130, 70), torch.cuda.Stream()
    bound = lib.bind("gemm", a, b, out=out)
    bound()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)
        a.copy_(values)
        if how == "current":
            lib.gemm(a, b, out=out)
        elif how == "bound":
            bound()
    if how in ("object", "handle"):
        lib.gemm(a, b, out=out, stream=side if how == "object" else side.cuda_stream)
    torch.cuda.synchronize()
    assert_exact(out, product(values, b))
