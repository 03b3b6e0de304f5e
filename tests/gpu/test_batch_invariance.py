"""On random data, a row has the same bits in a call of any size. The default build gives each call many tilings."""

import pytest

pytest.importorskip("torch")

import torch

from cubinery.torch import pack_scales, quantize

from .support import DEVICE, offsets

pytestmark = pytest.mark.gpu

ROWS = (1, 7, 16, 40, 64, 100, 200, 333, 700, 1500)
TOTAL = 4200


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def make_call(lib, form, n, k):
    """From a slice of the rows, their results."""
    dtype = {"fp16": torch.float16, "fp8": torch.float8_e4m3fn}.get(form, torch.bfloat16)
    x, w, up, c, bias = (
        normal(TOTAL, k, dtype=dtype),
        normal(n, k, dtype=dtype),
        normal(n, k),
        normal(TOTAL, n),
        normal(n),
    )
    scale, transposed, experts = normal(TOTAL, dtype=torch.float32), up.T.contiguous().T, torch.stack((up, up))
    (a, sfa), (b, sfb) = (quantize(it.float(), "mxfp8") for it in (x, w))
    calls = {
        "plain": lambda rows, **on: lib.gemm(x[rows], w, **on),
        "terms": lambda rows, **on: lib.gemm(
            x[rows], w, c=c[rows], rowvec_bias=bias, colvec_scale=scale[rows], alpha=0.3, beta=0.7, **on
        ),
        "transposed": lambda rows, **on: lib.gemm(x[rows], transposed, **on),
        "activation": lambda rows, **on: lib.gemm_act(
            x[rows], w, activation="gelu_tanh_approx", rowvec_bias=bias, alpha=0.03, **on
        ),
        "gated": lambda rows, **on: lib.gemm_gated(x[rows], (w, up), alpha=0.03, **on),
        "squares": lambda rows, **on: lib.gemm_sq_reduce(x[rows], w, c=c[rows], rowvec_scale=bias, **on),
        "ragged": lambda rows, **on: lib.gemm(x[rows], experts, cu_seqlens_m=offsets([1, len(x[rows]) - 1]), **on),
        "fp8": lambda rows, **on: lib.gemm(x[rows], w, colvec_scale=scale[rows], **on),
        "amax": lambda rows, **on: lib.gemm_amax(a[rows], b, pack_scales(sfa[rows]), pack_scales(sfb), **on)[0],
    }
    return calls.get(form, calls["plain"])


@pytest.mark.parametrize(("n", "k"), [(1024, 7168), (3072, 1056), (64, 2048)])
@pytest.mark.parametrize(
    "form", ["plain", "fp16", "terms", "transposed", "activation", "gated", "squares", "ragged", "fp8", "amax"]
)
def test_a_row_has_the_same_bits_whatever_the_other_rows_are(lib, form, n, k):
    call = make_call(lib, form, n, k)

    def results(rows):
        found = call(rows, batch_invariant=True)
        return found if isinstance(found, tuple) else (found,)

    whole = results(slice(None))
    for count in ROWS:
        rows = slice(count, 2 * count)
        torch.testing.assert_close(results(rows), tuple(it[rows] for it in whole), rtol=0, atol=0)
