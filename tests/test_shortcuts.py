"""A repeated call takes a shortcut, which must launch what the long way would and refuse what that would."""

import gc
import weakref

import pytest

import cubinery
from cubinery import ArgumentError, Config, Library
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
def test_a_repeated_call_on_new_tensors_makes_no_key_and_launches_the_same(make, lib, gpu, folder, cuda, monkeypatch):
    repeat(lib, gpu, make)
    cuda.stream = 16
    op, arguments, keywords = make()
    keywords.update({key: value for key, value in {"alpha": -3.0, "stream": 64}.items() if key in keywords})
    expected = outcome(cubinery.load(folder), gpu, op, arguments, keywords)
    monkeypatch.delattr(Library, "_run")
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
    "config": lambda: {"config": Config(tile=(128, 256), max_swizzle_size=2)},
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


def test_a_shortcut_keeps_no_tensor(lib, gpu):
    _, arguments, keywords = with_terms()
    for _ in range(3):
        lib.gemm(*arguments, **keywords)
    watched = [weakref.ref(it) for it in (*arguments, keywords["c"], keywords["out"])]
    del arguments, keywords
    gc.collect()
    assert lib._shortcuts and not any(it() is not None for it in watched)


def test_calls_work_with_a_torch_that_has_no_guards(lib, gpu, monkeypatch):
    monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    call = plain()
    first, *later = (outcome(lib, gpu, *call) for _ in range(3))
    assert first[1] and later == [first, first] and not lib._shortcuts
