"""Every tiling that does not split K gives the same bits. `batch_invariant=True` rests on this."""

from collections import defaultdict

import pytest

pytest.importorskip("torch")

import torch

from cubinery._spec.formats import FP8
from cubinery._spec.variant import Variant
from cubinery_aot.hopper.geometry import PROMOTION_K
from cubinery_aot.verify.call import Call
from cubinery_aot.verify.cases import Case
from cubinery_aot.verify.data import draw

from .support import DEVICE

pytestmark = pytest.mark.gpu


def adds_in_the_common_order(v):
    promotes_early = v.dtype in FP8 and v.accumulate == "exact" and not v.block_scaled and v.tile[2] < PROMOTION_K
    return v.provider == "native" and v.split_k == 1 and v.scheduler != "stream_k" and not promotes_early


def result_bytes(lib, kernel, case, data):
    """The order of a row reduction follows tile N and `swap_ab`, so its key has those."""
    v, call = kernel.variant, Call(kernel.variant, case, data)
    call.run(lib.only(kernel.name))
    reduced = {term.keyword for term in v.terms if term.reduced}
    return {(name, (v.tile[1], v.swap_ab) if name in reduced else 0): it.raw for name, it in call.outputs.items()}


@pytest.mark.parametrize(("m", "k"), [(333, 1064), (5, 72)])
def test_unsplit_tilings_agree_in_every_bit(lib, m, k):
    forms = defaultdict(list)
    for kernel in (kernel for index in lib.indexes for kernel in index.kernels):
        if isinstance(kernel.variant, Variant) and adds_in_the_common_order(kernel.variant):
            forms[kernel.variant.untiled()].append(kernel)
    forms = {form: kernels for form, kernels in forms.items() if len(kernels) > 1}
    assert {form.dtype for form in forms} >= {"bf16", "fp16", "e4m3"}

    differences = []
    for form, kernels in forms.items():
        groups = {"m": (m, 7), "k": (k, 7)}.get(form.ragged_axis, ())
        case = Case(name="invariance", m=m, n=592, k=k, groups=groups)
        data, first = draw(form, case, DEVICE), {}
        for kernel in kernels:
            for key, got in result_bytes(lib, kernel, case, data).items():
                name, want = first.setdefault(key, (kernel.name, got))
                if not torch.equal(got, want):
                    differences.append(f"{key[0]}: {kernel.name} and {name}")
    assert not differences, "\n".join(differences)
