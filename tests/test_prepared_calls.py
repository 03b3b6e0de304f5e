"""A signature is checked once. Later calls must launch what their own check would, and refuse what that would."""

import gc
import random
import weakref

import pytest

import cubinery
from cubinery import ArgumentError, Config
from cubinery._gemm import dispatcher
from cubinery._launch import kernel_call
from stand_in import disguise_torch

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def cuda(monkeypatch):
    return disguise_torch(monkeypatch)


def empty(*shape, dtype=torch.bfloat16, offset=0):
    """Aligned as CUDA's allocator would, and so large that it is mapped at a high address."""
    room = torch.empty(2**26, dtype=torch.uint8)
    start = -room.data_ptr() % 512 + offset
    return room[start : start + torch.Size(shape).numel() * dtype.itemsize].view(dtype).view(shape)


def plain():
    return "gemm", (empty(64, 64), empty(64, 64)), {"out": empty(64, 64)}


def with_terms():
    options = {"c": empty(64, 64), "alpha": 0.5, "beta": 2.0, "rowvec_bias": None, "config": Config(tile=(128, 256))}
    return "gemm", plain()[1], {"out": empty(64, 64), "stream": 48, **options}


def pair():
    return "gemm_gated", (empty(8, 64), (empty(32, 64), empty(32, 64))), {"out": empty(8, 32)}


def two_results():
    given = {"out": empty(64, 64), "sum_sq_out": empty(64, dtype=torch.float32)}
    return "gemm_sq_reduce", plain()[1], {**given, "workspace": empty(4096, dtype=torch.uint8)}


def outcome(library, gpu, op, arguments, keywords):
    gpu.launches.clear()
    try:
        results = getattr(library, op)(*arguments, **keywords)
    except (cubinery.Error, TypeError) as error:
        return repr(error), list(gpu.launches)
    return [it.data_ptr() for it in (results if type(results) is tuple else [results])], list(gpu.launches)


def repeat(library, gpu, make):
    for _ in range(2):
        outcome(library, gpu, *make())


@pytest.mark.parametrize("make", [plain, with_terms, pair, two_results])
def test_a_repeated_call_on_new_tensors_is_not_checked_and_launches_the_same(make, lib, gpu, folder, cuda, monkeypatch):
    repeat(lib, gpu, make)
    cuda.stream = 16
    op, arguments, keywords = make()
    keywords.update({key: value for key, value in {"alpha": -3.0, "stream": 64}.items() if key in keywords})
    expected = outcome(cubinery.load(folder), gpu, op, arguments, keywords)
    monkeypatch.delattr(dispatcher, "Problem")
    assert expected[1] and outcome(lib, gpu, op, arguments, keywords) == expected


def freed():
    view = empty(64, 64, offset=512)
    view.untyped_storage().resize_(0)
    return view


CHANGES = {
    "shape": lambda: {"out": empty(32, 128)},
    "strides": lambda: {"c": empty(64, 128)[:, :64]},
    "layout": lambda: {"out": empty(64, 64).mT},
    "dtype": lambda: {"c": empty(64, 64, dtype=torch.float16)},
    "alignment": lambda: {"c": empty(64, 64, offset=2)},
    "lesser alignment": lambda: {"c": empty(64, 64, offset=16)},
    "gradient": lambda: {"c": empty(64, 64).requires_grad_()},
    "lazy negation": lambda: {"c": empty(64, 64)._neg_view()},
    "freed storage": lambda: {"c": freed()},
    "absent term": lambda: {"c": None},
    "present term": lambda: {"rowvec_bias": empty(64)},
    "zero beta": lambda: {"beta": 0.0},
    "alpha on the device": lambda: {"alpha": empty(1, dtype=torch.float32)},
    "alpha as text": lambda: {"alpha": "0.5"},
    "config": lambda: {"config": Config(tile=(16, 64))},
    "current stream": lambda: {"stream": None},
    "bad stream": lambda: {"stream": 1.5},
    "another keyword": lambda: {"add_to_output": True},
    "unknown keyword": lambda: {"gamma": 1.0},
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_call_that_differs_ends_as_it_would_have_as_the_first(change, lib, gpu, folder):
    repeat(lib, gpu, with_terms)
    op, arguments, keywords = with_terms()
    changed = op, arguments, {**keywords, **CHANGES[change]()}
    expected = outcome(cubinery.load(folder), gpu, *changed)
    assert outcome(lib, gpu, *changed) == expected != outcome(lib, gpu, op, arguments, keywords)


def test_a_tangent_or_a_gradient_is_still_refused(lib, gpu):
    x, w = empty(64, 64), empty(64, 64).requires_grad_()
    with torch.no_grad():
        for _ in range(3):
            lib.gemm(x, w)
        with torch.autograd.forward_ad.dual_level(), pytest.raises(ArgumentError, match="tangent"):
            lib.gemm(torch.autograd.forward_ad.make_dual(x, x.clone()), w)
    with pytest.raises(ArgumentError, match="b requires a gradient"):
        lib.gemm(x, w)


def test_a_prepared_call_keeps_no_tensor(lib, gpu):
    _, arguments, keywords = with_terms()
    for _ in range(3):
        lib.gemm(*arguments, **keywords)
    watched = [weakref.ref(it) for it in (*arguments, keywords["c"], keywords["out"])]
    del arguments, keywords
    gc.collect()
    assert lib._prepared and not any(it() is not None for it in watched)


@pytest.fixture(params=["private", "public"])
def torch_names(request, monkeypatch):
    """With and without the private names of torch that the runtime uses."""
    if request.param == "public":
        monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
        monkeypatch.delattr(torch._C, "_cuda_getCurrentRawStream")


@pytest.fixture
def checks(monkeypatch):
    """Every run of the checks."""
    runs, check = [], dispatcher.Problem
    monkeypatch.setattr(dispatcher, "Problem", lambda *arguments: runs.append(None) or check(*arguments))
    return runs


class Tensors:
    """Views that never overlap, with the same addresses for the same names."""

    def __init__(self):
        self.rooms = {}

    def __call__(self, name, *shape, dtype=torch.bfloat16, strides=None, offset=0):
        room = self.rooms.setdefault(name, empty(2**25, dtype=torch.uint8)).view(dtype)
        strides = strides or torch.empty(shape, device="meta").stride()
        return room.as_strided(shape, strides, room.storage_offset() + offset)


def integers(t, name, count):
    return t(name, count, dtype=torch.int32)


def scales(t, name, rows):
    return t(name, 1, -(-rows // 128), 1, 32, 4, 4, dtype=torch.float8_e4m3fn)


#: From the tensors and a number of tokens, a call.
FORMS = {
    "2-D": lambda t, m: ("gemm", (t("a", m, 64), t("b", 256, 64)), {"out": t("out", m, 256)}),
    "(1, m, k)": lambda t, m: ("gemm", (t("a", 1, m, 64), t("b", 256, 64)), {}),
    "(3, m, k)": lambda t, m: ("gemm", (t("a", 3, m, 64), t("b", 256, 64)), {"out": t("out", 3, m, 256)}),
    "(m, 1, k)": lambda t, m: ("gemm", (t("a", m, 1, 64), t("b", 256, 64)), {}),
    "4-D": lambda t, m: ("gemm", (t("a", 2, 3, m, 64), t("b", 72, 64)), {}),
    "batched": lambda t, m: ("gemm", (t("a", 2, m, 64), t("b", 2, 256, 64)), {}),
    "sliced": lambda t, m: ("gemm", (t("a", 2, m, 64, strides=(2**19, 128, 1)), t("b", 256, 64)), {}),
    "in place": lambda t, m: ("gemm", (t("a", m, 64), t("b", 256, 64)), dict.fromkeys(("c", "out"), t("c", m, 256))),
    "gated": lambda t, m: ("gemm_gated", (t("a", 1, m, 64), (t("b", 64, 64), t("up", 64, 64))), {}),
    "squares": lambda t, m: ("gemm_sq_reduce", (t("a", 1, m, 64), t("b", 264, 64)), {}),
    "gather": lambda t, m: (
        "gemm",
        (t("a", m, 64), t("b", 3, 64, 64)),
        {"cu_seqlens_m": integers(t, "offsets", 4), "a_idx": integers(t, "picks", 2 * m)},
    ),
    "amax": lambda t, m: (
        "gemm_amax",
        (t("a", m, 32, dtype=torch.uint8), t("b", 64, 32, dtype=torch.uint8), scales(t, "sa", m), scales(t, "sb", 64)),
        {},
    ),
    "weight gradient": lambda t, m: ("gemm", (t("a", m, 64).T, t("b", m, 128).T), {}),
}


@pytest.fixture
def compare(lib, gpu, monkeypatch):
    """A call against the same one bound, which is checked on its own and with no symbols. Gives the outcome."""
    t, allocated = Tensors(), []

    def allocate(shape, strides, *, dtype, device):
        allocated.append((tuple(shape), tuple(strides), dtype))
        return t(len(allocated), *shape, strides=strides, dtype=dtype)

    def run(call):
        for log in (allocated, gpu.launches, gpu.memsets):
            log.clear()
        try:
            call()
        except cubinery.Error as error:
            return repr(error)
        return list(allocated), list(gpu.launches), list(gpu.memsets)

    def compare(op, arguments, keywords):
        found = run(lambda: getattr(lib, op)(*arguments, **keywords))
        assert found == run(lambda: lib.bind(op, *arguments, **keywords)())
        return found

    monkeypatch.setattr(torch, "empty_strided", allocate)
    return compare


@pytest.mark.parametrize("form", FORMS)
def test_a_new_number_of_tokens_needs_no_check_and_launches_what_one_would(form, compare, checks, torch_names):
    t, counts = Tensors(), [300, 7, 1, 3000, 2, 0, *random.Random(0).sample(range(1, 3000), 40), 300, 7, 300]
    for m in counts:
        assert m == 0 or compare(*FORMS[form](t, m))[1]
    checks.clear()
    for m in range(130, 3000, 101):
        compare(*FORMS[form](t, m))
    bound = len(checks) // len(range(130, 3000, 101))
    assert bound <= 2 and len(checks) == bound * len(range(130, 3000, 101))
    assert bound == 1 + ("out" not in FORMS[form](t, 2)[2])


@pytest.mark.parametrize("seed", range(3))
def test_any_views_end_as_they_would_with_a_check_of_their_own(seed, compare, torch_names):
    rng, t, served = random.Random(seed), Tensors(), 0

    def view(name, *shape):
        order, strides, step = list(range(len(shape))), [0] * len(shape), 1
        if rng.random() < 0.1:
            rng.shuffle(order)
        for axis in reversed(order):
            strides[axis] = rng.choice([step] * 30 + [0, 3]) if shape[axis] != 1 else rng.randrange(9)
            step *= max(1, shape[axis]) + rng.choice([0] * 12 + [8, 8, 1])
        if shape and rng.random() < 0.03:
            shape = (shape[0] + 1, *shape[1:])
        return t(name, *shape, strides=strides, offset=rng.choice([0] * 20 + [8, 64, 1]))

    for _ in range(400):
        lead = [rng.choice((0, 1, 1, 2, 2, 3, 8, 8, 24, 40)) for _ in range(rng.choice((1, 2, 2, 3)))]
        options = {"out": view("out", *lead, 64)} if rng.random() < 0.6 else {}
        if rng.random() < 0.3:
            options.update(c=view("c", *lead, 64), beta=rng.choice((0.0, 1.0, 0.5)), rowvec_bias=view("bias", 64))
        served += type(compare("gemm", (view("a", *lead, 64), view("b", 64, 64)), options)) is tuple
    assert 100 < served < 380


def test_frames_and_prepared_calls_stay_few(lib, gpu, monkeypatch):
    made, frame = [], kernel_call.Frame
    monkeypatch.setattr(kernel_call, "Frame", lambda *arguments: made.append(None) or frame(*arguments))
    monkeypatch.setattr(dispatcher, "_MOST_WEIGHTS", 8)
    x, w = empty(3000, 64), empty(256, 64)
    for m in range(2, 3000, 7):
        lib.gemm(x[:m], w)
    assert len(made) <= 8
    for n in range(1, 30):
        lib.gemm(x[:8], w[:n])
    assert len(lib._prepared) <= 8
