"""The checks pass a correct library, and catch each planted fault."""

import pytest

pytest.importorskip("torch")

import torch

import torch_twin
from cubinery._spec import rules
from cubinery._spec.operations import ACTIVATIONS, GATES
from cubinery._spec.variant import CHOICES, VECTORS, Variant
from cubinery_aot.epilogue import builtin
from cubinery_aot.verify import formats, reference
from cubinery_aot.verify.call import Call
from cubinery_aot.verify.cases import Case, cases
from cubinery_aot.verify.check import check
from cubinery_aot.verify.data import draw
from torch_twin import CPU, Twin

ALL = ("c", *VECTORS)
NVFP4 = {"op": "gemm_amax", "dtype": "e2m1", "sf_dtype": "e4m3"}
MXFP8 = {"op": "gemm_amax", "dtype": "e4m3"}


@pytest.fixture(autouse=True)
def _small_baseline(monkeypatch):
    monkeypatch.setattr(reference, "FULL_SIZE", 96)


def variant(op="gemm", dtype="bf16", **keys):
    made = Variant.create(op=op, dtype=dtype, **{"tile": (64, 32, 32), "cluster": (2, 1), "stages": 2, **keys})
    assert rules.violation(made) is None
    return made


def failures(library, built):
    return [problem for case in cases(built, 1) for problem in check(library, built, case, CPU)]


CORRECT = [
    *(variant(layout=layout, epilogue=ALL, c_major="m", out_dtype="fp32") for layout in CHOICES["layout"]),
    variant(),
    variant(out_dtype="fp32"),
    variant(dtype="fp16", epilogue=("c", "add_to_output")),
    variant(epilogue=("rowvec_bias", "stochastic")),
    variant(epilogue=("stochastic", "add_to_output")),
    variant(dtype="e4m3", b_dtype="e5m2", out_dtype="e4m3", epilogue=VECTORS, layout="kkm"),
    variant(dtype="e5m2", out_dtype="e5m2", accumulate="fast", ragged="m"),
    *(variant(ragged=ragged, epilogue=ALL, layout="knn") for ragged in ("m", "m+gather")),
    *(variant(ragged=ragged, epilogue=(*ALL, "add_to_output"), layout="mnm") for ragged in ("k", "k+gather")),
    *(variant("gemm_act", activation=name, epilogue=("preact",), out_dtype="fp32") for name in ACTIVATIONS),
    variant("gemm_act", activation="relu", ragged="m+gather", epilogue=(*ALL, "preact")),
    *(variant("gemm_gated", activation=name) for name in GATES),
    variant("gemm_gated", gate_layout="concat", epilogue=(*ALL, "preact"), layout="mnn"),
    variant("gemm_gated", gate_layout="concat", epilogue=(*ALL, "preact"), ragged="m", dtype="e4m3"),
    *(variant("gemm_sq_reduce", epilogue=("c", "rowvec_scale"), ragged=ragged) for ragged in ("none", "m+gather")),
    *(variant(**NVFP4, out_dtype=dtype) for dtype in CHOICES["out_dtype"]),
    variant("gemm_amax", "e2m1", sf_vec_size=16),
    variant(**MXFP8, layout="mnm", b_dtype="e5m2"),
]


@pytest.mark.parametrize("built", CORRECT, ids=lambda built: built.name)
def test_a_correct_library_passes(built):
    assert failures(Twin(), built) == []


@pytest.mark.parametrize("name", ACTIVATIONS[1:])
def test_the_kernels_own_formulas_pass_in_fp32(name, monkeypatch):
    monkeypatch.setitem(torch_twin.ACTIVATIONS, name, lambda x: builtin.ACTIVATIONS[name](x)[0])
    assert failures(Twin(), variant("gemm_act", activation=name, out_dtype="fp32")) == []


@pytest.mark.parametrize(
    ("fault", "keys", "symptom"),
    [
        ("one bad element", {}, "out: 1 of"),
        ("one bad element", {"dtype": "e4m3", "out_dtype": "e4m3"}, "out: 1 of"),
        ("one bad element", {**NVFP4, "out_dtype": "e2m1"}, "out: 1 of"),
        ("skips the last row", {}, "33 unwritten"),
        ("drops the last of k", {}, "elements wrong"),
        ("reads padding", {}, "elements wrong"),
        ("stores 16 bytes", {}, "guard bytes overwritten, at (batch, line, byte) [0, 0..64, 66..79]"),
        ("truncates", {}, "not rounded to nearest"),
        ("accumulates in fp16", {"out_dtype": "fp32"}, "elements wrong"),
        *((f"ignores {name}", {"epilogue": ALL}, "elements wrong") for name in VECTORS),
        ("overwrites", {"epilogue": ("add_to_output",)}, "elements wrong"),
        ("nearest", {"epilogue": ("stochastic",)}, "not stochastic"),
        ("too much noise", {"epilogue": ("stochastic",)}, "elements wrong"),
        ("writes the tail", {"ragged": "m"}, "where the last group ends"),
        ("masks by multiplying", {"ragged": "k", "layout": "mnn"}, "other NaN"),
        ("rounds first", {"op": "gemm_act", "activation": "silu", "out_dtype": "fp32"}, "elements wrong"),
        ("sums scaled", {"op": "gemm_sq_reduce", "epilogue": ("rowvec_scale",)}, "sum_sq_out:"),
        ("sums rounded", {"op": "gemm_sq_reduce"}, "sum_sq_out:"),
        ("signed amax", MXFP8, "amax_out:"),
        ("amax not reset", MXFP8, "amax_out:"),
        ("amax after rounding", {**NVFP4, "out_dtype": "bf16"}, "amax_out:"),
        ("reads scale padding", NVFP4, "elements wrong"),
    ],
)
def test_a_fault_is_caught(fault, keys, symptom):
    assert symptom in "\n".join(failures(Twin(fault), variant(**keys)))


def test_a_failure_says_where_and_what():
    case = Case(name="x", l=2, m=5, n=9, k=8, scalars="absent")
    where, call = check(Twin("one bad element"), variant(), case, CPU)
    assert where.startswith("out: 1 of 90 elements wrong in [1, 4, 8] of shape (2, 5, 9): 0 unwritten")
    assert "at (1, 4, 8): got " in where
    assert call == "the call: a=(2,5,8):(112,16,1), b=(2,9,8):(176,16,1), out=(2,5,9):(168,24,1)"


@pytest.mark.parametrize("built", CORRECT[::3], ids=lambda built: built.name)
def test_matrices_keep_the_alignment_rule_and_no_more(built):
    for case in cases(built, 1):
        call = Call(built, case, draw(built, case, CPU))
        for matrix in (call.args[0], call.outputs["out"].tensor):
            assert matrix.storage_offset() * matrix.element_size() % 32 == 16
            assert all(stride == 1 or stride * matrix.element_size() % 16 == 0 for stride in matrix.stride())


@pytest.mark.parametrize("keys", [{}, {"ragged": "m"}, {"ragged": "k", "layout": "mnn"}])
def test_each_persistent_block_gets_several_tiles(keys):
    case = cases(variant(**keys), 132)[-1]
    rows = sum(case.groups) if keys.get("ragged") == "m" else case.m * (case.l or len(case.groups))
    assert rows / 64 * case.n / 32 > 4 * 132


@pytest.mark.parametrize("keys", [NVFP4, MXFP8])
def test_the_peak_is_negative_and_last(keys):
    built = variant(**keys)
    (case,) = (case for case in cases(built, 1) if case.scales == "peak")
    call = Call(built, case, draw(built, case, CPU))
    out, amax = Twin().gemm_amax(*call.args, **call.options)
    assert out[-1, -1] == -amax and case.m % 64 and case.n % 32


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
def test_a_step_reaches_the_next_value(dtype):
    values = torch.tensor([0, 1e-7, 0.3, 1, 1.99, 1000]).to(formats.FORMATS[dtype].storage)
    above = torch.nextafter(values, torch.full_like(values, torch.inf))
    assert torch.equal(formats.step(-values.double(), dtype), above.double() - values.double())
