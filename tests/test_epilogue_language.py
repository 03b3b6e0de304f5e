"""Epilogue functions on the build side: what is traced, what torch makes of them, and what a mistake is told."""

import sys
from pathlib import Path

import pytest

from cubinery_aot import manifest
from cubinery_aot.epilogue import loading
from cubinery_aot.epilogue.program import ROW, Program
from cubinery_aot.errors import ManifestError

FUSIONS = Path(__file__).parent / "gpu"
NAMES = ("soft_cap", "indexed", "curves", "reductions", "only_reductions", "twisted_gate", "tables", "gate_with_sums")
HEADER = "import math as python\nfrom cubinery_aot.epilogue import *\n"


def read(folder, source, entry='function: "mine:f"'):
    (folder / "mine.py").write_text(HEADER + source)
    (folder / "kernels.yaml").write_text(f"kernels:\n  f: {{op: gemm, dtype: bf16, tile: 128x128, {entry}}}\n")
    return list(manifest.read(folder / "kernels.yaml").variants)


@pytest.mark.parametrize("name", NAMES)
def test_the_stored_steps_compute_what_the_function_does_on_tensors(name):
    torch = pytest.importorskip("torch")
    from cubinery_aot.verify import functions
    from gpu import fusions

    torch.manual_seed(0)
    record, x = loading.load(f"fusions:{name}", FUSIONS), torch.randn(2, 50, 12, dtype=torch.float64)
    assert Program.of(record).text == record.program
    given = {}
    for slot in record.inputs:
        shape = [{"m": 50, "n": 6 if slot.per_pair else 12}[axis] for axis in slot.axes]
        drawn = torch.randint(1, 12, shape) if slot.dtype == "int32" else torch.rand(shape, dtype=x.dtype) + 0.5
        given[slot.name] = drawn if shape else drawn.item()
    direct = getattr(fusions, name)(x, **given)
    direct = direct.values() if isinstance(direct, dict) else direct if isinstance(direct, tuple) else [direct]

    given |= {it.name: given[it.name][:, None] for it in record.inputs if it.kind == "colvec"}
    stored = functions.run(Program.of(record), functions.Bounded(x), {**given, ROW: torch.arange(100).view(2, 50, 1)})
    for slot, want in zip(record.outputs, direct, strict=True):
        got = stored[slot.name] if slot.kind == "matrix" else functions.reduced(slot.kind, *stored[slot.name])
        torch.testing.assert_close(got.value, want.double())


def test_math_is_torchs():
    torch = pytest.importorskip("torch")
    from cubinery_aot.epilogue import math

    x, F = torch.linspace(-9, 9, 37, dtype=torch.float64), torch.nn.functional
    for name in ("relu", "silu", "gelu", "softplus"):
        torch.testing.assert_close(getattr(math, name)(x), getattr(F, name)(x))
        assert getattr(math, name)(0.5) == pytest.approx(float(getattr(F, name)(x[19])))
    torch.testing.assert_close(math.gelu(x, "tanh"), F.gelu(x, approximate="tanh"))
    assert torch.equal(math.clamp(x, -1, 2.5), x.clamp(-1, 2.5))
    assert torch.equal(math.join_pairs(*math.split_pairs(x[1:])), x[1:])


@pytest.mark.parametrize("op", ["gemm_act", "gemm_gated", "gemm_dact", "gemm_dgated"])
def test_the_built_in_functions_agree_with_the_reference_and_its_autograd(op):
    torch = pytest.importorskip("torch")
    from cubinery._spec.operations import OPERATIONS
    from cubinery._spec.variant import Variant
    from cubinery_aot.epilogue.builtin import program_of
    from cubinery_aot.verify import functions, reference

    torch.manual_seed(0)
    backward, gated = op.startswith("gemm_d"), op.endswith("gated")
    # Some values lie on relu's bend and on the limit.
    z, dy = (torch.randn(9, 64, dtype=torch.float64) * 8).round() / 4, torch.randn(9, 32 if gated else 64).double()
    dy[0] = torch.nan
    for activation in OPERATIONS[op].keys[0].values:
        for limit in (None, 1.25)[: 1 + gated]:
            terms = ("colvec_scale", "postact", "colvec_reduce") * backward + ("limit",) * bool(limit)
            variant = Variant.create(op=op, dtype="bf16", activation=activation, epilogue=terms)
            inputs = {"preact": z, "colvec_scale": z[:, :1], "limit": limit}
            want = (
                reference.derivative(variant, inputs, dy)
                if backward
                else {"out": reference.activated(variant, z, limit)}
            )
            got = functions.run(program_of(variant), functions.Bounded(dy if backward else z), inputs)
            torch.testing.assert_close(
                {name: it.value for name, it in got.items()}, want, equal_nan=True, msg=variant.name
            )


def test_the_exact_gelu_is_as_close_to_float64_as_torchs_at_every_16_bit_value():
    torch = pytest.importorskip("torch")
    from cubinery_aot.epilogue.builtin import ACTIVATIONS

    def with_slope(function, x):
        value = function(x := x.clone().requires_grad_())
        return torch.stack((value.detach(), *torch.autograd.grad(value.sum(), x)))

    codes = torch.arange(-(2**15), 2**15).short()
    x = torch.cat([codes.view(it).float() for it in (torch.bfloat16, torch.float16)])
    x = x[x.isfinite()]
    value, backward = ACTIVATIONS["gelu_erf"](x)
    exact = with_slope(lambda it: it * torch.special.erfc(-it / 2**0.5) / 2, x.double())
    ours, torchs = torch.stack((value, backward(1.0))), with_slope(torch.nn.functional.gelu, x)
    for bound in (0.01, 1, 4, 1e30):
        errors = [(it - exact)[:, x.abs() < bound].abs().amax(1) for it in (ours, torchs)]
        assert (errors[0] <= errors[1] + 2**-24 * min(bound, 1)).all()
    # In the tail, where `erf` cancels, and beyond it.
    assert ((value - exact[0]) / exact[0])[(x > -4) & (x < -2)].abs().max() < 1e-4
    assert not value[x < -15].any() and torch.equal(value[x > 10], x[x > 10])
    assert ACTIVATIONS["gelu_erf"](torch.tensor(torch.inf))[0] == torch.inf


def test_the_bound_admits_a_jump_only_where_x_could_cross_it(tmp_path):
    torch = pytest.importorskip("torch")
    from cubinery_aot.verify.functions import Bounded, run

    (variant,) = read(tmp_path, "@epilogue\ndef f(x): return math.where(x > 1, 10 * x, 0)")
    x = torch.tensor([0.5, 1 - 1e-7, 3], dtype=torch.float64)
    error = run(Program.of(variant.function), Bounded(x, torch.full_like(x, 1e-6)), {})["out"].error
    assert error[0] == 0 and error[1] == pytest.approx(10) and 1e-5 < error[2] < 2e-5


@pytest.mark.parametrize(
    ("source", "line", "told"),
    [
        ("@epilogue()\ndef f(x):\n    return x if x > 0 else 0", 5, "Use math.where"),
        ("@epilogue()\ndef f(x):\n    return python.tanh(x)", 5, "not Python's or torch's"),
        ("@epilogue()\ndef f(x):\n    return x.tanh()", 5, "has no tanh"),
        ("@epilogue()\ndef f(x):\n    return math.tahn(x)", 5, "tahn"),
        ("@epilogue()\ndef f(x):\n    a, b = x", 5, "split_pairs"),
        ("@epilogue()\ndef f(x):\n    return x / math.row_sum(x)", 5, "can only be returned"),
        ("@epilogue()\ndef f(x):\n    return math.row_sum(x) / 2", 5, "can only be returned"),
        ("@epilogue()\ndef f(x):\n    return x + math.split_pairs(x)[0]", 5, "another for each pair"),
        ("@epilogue()\ndef f(x):\n    return x << 1", 5, "not float"),
        ("@epilogue()\ndef f(x):\n    return x * [1]", 5, "of type list"),
        ("@epilogue()\ndef f(x):\n    return math.where(x, 1, 0)", 5, "must be a comparison"),
        ("@epilogue()\ndef f(x):\n    x + 1", 3, "returns None"),
        ("@epilogue()\ndef f(x, bias):\n    return x", 3, "bias, which is not declared"),
        ("@epilogue(bias=Scalar())\ndef f(x):\n    return x", 3, "not a parameter"),
        ("@epilogue(bias='bf16')\ndef f(x, bias):\n    return x", 3, "must be an input"),
        ("@epilogue(bias=RowVector('int8'))\ndef f(x, bias):\n    return x", 3, "cannot be 'int8'"),
        ("@epilogue(stream=Scalar())\ndef f(x, stream):\n    return x", 3, "already uses"),
        ("@epilogue(v=RowVector('bf16'))\ndef f(x, v):\n    return v", 3, "nothing that depends on x"),
        ("@epilogue()\ndef f(x):\n    return {'y': x}", 3, "must be 'out'"),
        ("@epilogue()\ndef f(x):\n    return {'out': x, 'a; b': x}", 3, "not a letter"),
        ("@epilogue()\ndef f(x):\n    return (x", 5, "SyntaxError"),
    ],
)
def test_a_mistake_is_told_with_its_file_and_line(tmp_path, source, line, told):
    with pytest.raises(ManifestError, match=r"kernels\.yaml:2: function 'mine:f'") as error:
        read(tmp_path, source)
    assert told in str(error.value) and "mine.py" in str(error.value) and f"line {line}" in str(error.value)


@pytest.mark.parametrize(
    ("entry", "told"),
    [
        ("function: other:f", "there is no module other"),
        ("function: mine:ff", "Did you mean f?"),
        ("function: mine", "module:function"),
        ("function: mine:plain", "Put @epilogue"),
        ("function: mine:f, provider: quack", "quack provider has no function"),
        ("function: mine:f, layout: mnn, ragged: k", "ragged k is for gemm, not mine:f"),
    ],
)
def test_an_entry_that_cannot_be_built_is_told_why(tmp_path, entry, told):
    with pytest.raises(ManifestError) as error:
        read(tmp_path, "def plain(x): return x\n@epilogue\ndef f(x): return x, math.row_max(x)", entry)
    assert told in str(error.value)


def test_only_an_edit_to_what_is_computed_makes_another_variant(tmp_path):
    first, commented, changed = (
        read(tmp_path, f"@epilogue\ndef f(x): return x * {it}") for it in ("2", "2  # Why", "3")
    )
    assert first == commented != changed and "mine" not in sys.modules
