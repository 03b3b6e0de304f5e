"""The calls that quack's `gemm_interface` makes, with a twin in CPU torch in place of the library."""

import pytest

torch = pytest.importorskip("torch")

from cubinery import ArgumentError  # noqa: E402
from cubinery.compat import quack  # noqa: E402
from torch_twin import Twin  # noqa: E402

TILING = (128, 192, 2, 1, True)
COMMON = {"persistent": True, "max_swizzle_size": 8, "rowvec_bias": None, "colvec_bias": None}
COMMON |= {"cu_seqlens_m": None, "A_idx": None}
#: The keywords that each release added.
ADDED = {
    "0.2.5": {},
    "0.3.4": {"rounding_mode": 0, "sr_seed": 0},
    "0.3.7": {"is_dynamic_persistent": True},
    "0.3.10": {"use_tma_gather": False},
    "0.3.11": {"concat_layout": None},
}


@pytest.fixture(autouse=True)
def configs(monkeypatch):
    seen = []

    class Library(Twin):
        def _x(self, a, b, *, config, **options):
            seen.append(config)
            return super()._x(a, b, **options)

    monkeypatch.setattr(quack, "DEFAULT", Library())
    torch.manual_seed(0)
    return seen


def test_every_release_s_calls_run(configs):
    a, b, out, keywords = torch.randn(1, 4, 8), torch.randn(1, 6, 8), torch.empty(1, 4, 6), dict(COMMON)
    for added in ADDED.values():
        keywords |= added
        quack.gemm(a, b, out, None, None, *TILING, alpha=2.0, beta=1.0, add_to_output=False, **keywords)
        torch.testing.assert_close(out, 2 * a @ b.mT)
        quack.gemm_act(a, b, None, None, out, None, "relu", *TILING, **keywords)
        torch.testing.assert_close(out, (a @ b.mT).relu())
    assert all(it.pingpong for it in configs) and [it.scheduler for it in configs] == ["static"] * 4 + ["dynamic"] * 6


def test_concat_layout_alternates_the_halves_of_what_it_names():
    a, b, bias, order = torch.randn(1, 4, 8), torch.randn(1, 6, 8), torch.randn(1, 6), [0, 3, 1, 4, 2, 5]
    x, preact, out = a @ b.mT + bias, torch.empty(1, 4, 6), torch.empty(1, 4, 3)
    names = ("B", "mRowVecBroadcast")
    quack.gemm_gated(a, b, preact, None, out, None, "reglu", *TILING, rowvec_bias=bias, concat_layout=names)
    torch.testing.assert_close((preact, out), (x[..., order], x[..., :3].relu() * x[..., 3:]))
    # The backward pass: an interleaved gradient meets the weight's halves along k, and then along the output's rows.
    dy, dx, dw = torch.randn(1, 4, 6), torch.empty(1, 4, 8), b.clone()
    quack.gemm(dy[..., order], b.mT, dx, None, None, *TILING, concat_layout=("B",))
    quack.gemm(dy[..., order].mT, a.mT, dw, None, None, *TILING, add_to_output=True, concat_layout=("out",))
    torch.testing.assert_close((dx, dw), (dy @ b, b + dy.mT @ a))


def test_what_cannot_be_followed_is_refused():
    a, out = torch.randn(1, 3, 8), torch.empty(1, 3, 3)
    for keywords, message in (
        ({"trace_ptr": 16}, "record no trace"),
        ({"concat_layout": ("bias",)}, "concat_layout has 'bias'"),
        ({"concat_layout": ("A",)}, "3 lines make no two halves"),
    ):
        with pytest.raises(ArgumentError, match=message):
            quack.gemm(a, a, out, None, None, *TILING, **keywords)
    with pytest.raises(ArgumentError, match=r"only gemm has another than RoundingMode\.RN"):
        quack.gemm_act(a, a, None, None, out, None, None, *TILING, rounding_mode=quack.RoundingMode.RS)
