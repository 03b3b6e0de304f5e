"""The operators and the modules, with a twin in CPU torch in place of each launch."""

import copy
import pickle
import re
from random import Random

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

import cubinery  # noqa: E402
from cubinery import ArgumentError, Config, tracing  # noqa: E402
from cubinery._device.allocators import torch_dtype  # noqa: E402
from cubinery._gemm.dispatcher import Dispatcher  # noqa: E402
from cubinery._gemm.problem import Problem, describe  # noqa: E402
from cubinery._launch.guards import _expect_no_tangent  # noqa: E402
from cubinery._traced import operators  # noqa: E402
from cubinery.compat import cudnn  # noqa: E402
from cubinery.errors import gradient_refusal  # noqa: E402
from cubinery.torch import GatedMLP, Linear, _operands, convert  # noqa: E402
from torch_twin import Twin  # noqa: E402

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """The problems that were launched."""
    problems = []

    def first_call(library, operation, arguments, keywords, tried=None):
        named = operation.name_arguments(arguments, keywords)
        if tracing.has_no_memory(named):
            return library._trace(operation, arguments, keywords)
        problem = Problem(operation, describe(operation, {**named, "stream": 0}, describe=operators.describe))
        _expect_no_tangent(*((name, named[name]) for name in problem.arrays.keys() & named.keys()))
        if torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in named.values()):
            raise gradient_refusal("it")
        problems.append(problem)
        for name, array in problem.allocations.items():
            named[name] = torch.empty_strided(array.shape, array.strides, dtype=torch_dtype(array.dtype))
        if "b_up" in named:
            named.update(b=(named["b"], named.pop("b_up")), gate_layout="concat")
        with torch.autocast("cpu", enabled=False):
            return getattr(Twin(), operation.name)(**{key: value for key, value in named.items() if value is not None})

    monkeypatch.setattr(Dispatcher, "_first_call", first_call)
    monkeypatch.setattr(cubinery.library.DEFAULT, "_prepared", {})
    monkeypatch.setattr(_operands, "on_device", lambda x: True)
    torch._dynamo.reset()
    torch.manual_seed(0)
    return problems


def random(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def scales(rows):
    return torch.full((1, -(-rows // 128), 1, 32, 4, 4), 127, dtype=torch.uint8)


def into_out(x, w):
    out = torch.ones(len(x), 24, dtype=torch.float32)
    cubinery.gemm(x, w[:24], out=out, add_to_output=True, alpha=torch.full((1,), 2.0))
    return out + 1


def with_preact(x, w):
    preact = x.new_empty(len(x), 16)
    return cubinery.gemm_gated(x, (w[:8], w[8:16]), activation="geglu", preact_out=preact), preact


CALLS = {
    "plain": lambda x, w: cubinery.gemm(x, w, rowvec_bias=w[:, 0], alpha=0.5, config=Config(tile=(128, 128))),
    "leading": lambda x, w: cubinery.gemm(x[None, None], w, out_dtype=torch.float32),
    "batched": lambda x, w: cubinery.gemm(x, w[:24].view(3, 8, 32), out_dtype="fp16"),
    "activation": lambda x, w: cubinery.gemm_act(x, w, activation="relu"),
    "gated": lambda x, w: cubinery.gemm_gated(x, w[:26]),
    "squares": lambda x, w: cubinery.gemm_sq_reduce(x, w),
    "ragged m": lambda x, w: cubinery.gemm(x, w[:24].view(2, 12, 32), cu_seqlens_m=ints(0, 1, 3), a_idx=ints(4, 0, 0)),
    "ragged k": lambda x, w: cubinery.gemm(x.T, x.T, cu_seqlens_k=ints(0, 2, 5)),
    "amax": lambda x, w: cubinery.gemm_amax(x.view(torch.uint8), w.view(torch.uint8), scales(5), scales(27)),
    "into out": into_out,
    "with preact": with_preact,
}


def results(found):
    return found if isinstance(found, tuple) else (found,)


@pytest.mark.parametrize("name", CALLS)
def test_one_dynamic_graph_serves_every_size(name, launches):
    compiled, w = torch.compile(CALLS[name], fullgraph=True, dynamic=True, backend="aot_eager"), random(27, 32)
    for rows in (5, 9, 70):
        x = random(rows, 32)
        with torch.compiler.set_stance("default" if rows == 5 else "fail_on_recompile"):
            torch.testing.assert_close(compiled(x, w), CALLS[name](x, w), rtol=0, atol=0)
    assert len(launches) == 6


@pytest.mark.parametrize("name", CALLS)
def test_compile_only_gives_the_results_of_a_real_call_and_launches_nothing(name, launches):
    x, w = random(5, 32), random(27, 32)
    with cubinery.compile_only() as recorded:
        with torch.device("meta"):
            meta = results(CALLS[name](x.to("meta"), w.to("meta")))
        with FakeTensorMode(allow_non_fake_inputs=True) as mode:
            fake = results(CALLS[name](mode.from_tensor(x), mode.from_tensor(w)))
    assert not launches and len(recorded) == 2 and recorded[0] == recorded[1]
    real = results(CALLS[name](x, w))
    for found in (meta, fake):
        assert [(it.shape, it.stride(), it.dtype) for it in found] == [(it.shape, it.stride(), it.dtype) for it in real]
    assert (recorded[0].m, recorded[0].entry["op"]) == (launches[0].m, launches[0].operation.name)


MORE_CALLS = {
    "terms": lambda x, w: cubinery.gemm(
        x, w, c=x[:, :27], beta=torch.tensor([0.5]), colvec_scale=x[:, 0], rowvec_scale=w[:, 1], colvec_bias=x[:, 2]
    ),
    "adding": lambda x, w: cubinery.gemm(x, w[:16], out=x[:, :16].float(), add_to_output=True),
    "concat": lambda x, w: cubinery.gemm_gated(x, w[:16], gate_layout="concat", rowvec_bias=w[:16, 0]),
    "gather k": lambda x, w: cubinery.gemm(x.T, w[:3].T, cu_seqlens_k=ints(0, 0, 3), a_idx=ints(4, 0, 0)),
    "fp8": lambda x, w: cubinery.gemm(*(it.to(torch.float8_e4m3fn) for it in (x, w)), out_dtype="fp32"),
}


@pytest.mark.parametrize("name", [*CALLS, *MORE_CALLS])
def test_trace_computes_a_call_on_cpu_tensors(name, monkeypatch, request):
    call, x, w = {**CALLS, **MORE_CALLS}[name], random(5, 32), random(27, 32)
    expected = call(x, w)
    monkeypatch.undo()
    recorded = request.getfixturevalue("traced_calls")
    torch.testing.assert_close(call(x, w), expected)
    assert len(recorded) == 1


def operator_call(name):
    """The operator that a call becomes, and its arguments."""
    found = []

    class Recorder(torch.fx.Interpreter):
        def call_function(self, target, arguments, keywords):
            if getattr(target, "namespace", None) == "cubinery":
                found.append((target, arguments))
            return super().call_function(target, arguments, keywords)

    inputs = random(5, 32), random(27, 32)
    Recorder(make_fx(CALLS[name], tracing_mode="fake")(*inputs)).run(*inputs)
    (call,) = found
    return call


@pytest.mark.parametrize("name", CALLS)
def test_an_operator_keeps_torchs_contract(name):
    torch.library.opcheck(*operator_call(name))


def test_compile_only_needs_no_artifacts_to_load_preload_or_bind(tmp_path):
    with cubinery.compile_only() as recorded, FakeTensorMode():
        lib, x = cubinery.load(tmp_path / "not built yet"), torch.empty(8, 64, dtype=BF16)
        lib.preload()
        assert lib.bind("gemm", x, x)().shape == (8, 8) and len(recorded) == 1


@pytest.mark.parametrize("mode", [lambda: torch.device("meta"), FakeTensorMode], ids=["meta", "fake"])
def test_compile_only_ignores_a_stream_and_keeps_cudnn_s_layout(mode):
    with cubinery.compile_only() as recorded, mode():
        a = torch.empty(1, 16, 32, dtype=torch.uint8).permute(1, 2, 0)
        sf = scales(16).permute(3, 4, 1, 5, 2, 0)
        cudnn.gemm_amax_wrapper_sm100(a, a, sf, sf, c_major="m", stream=16)
    assert recorded[0].entry["layout"] == "kkm"
    with FakeTensorMode(), pytest.raises(ArgumentError, match="takes no stream="):
        cubinery.gemm(random(8, 32), random(8, 32), stream=16)


def test_compile_only_checks_as_a_call_does():
    x = torch.empty(8, 72, dtype=BF16, device="meta")
    with cubinery.compile_only(), pytest.raises(ArgumentError, match="a is misaligned"):
        cubinery.gemm(x[:, 1:65], x[:, :64])


@pytest.mark.parametrize("rows", [1, 2])
def test_a_single_row_of_each_batch_is_taken_as_two_are(rows):
    a, b = random(3, 24, 8).mT[:, :rows], random(24, 16).T
    torch.testing.assert_close(cubinery.gemm(a, b), a @ b.T)


def test_inductor_keeps_the_padded_strides_and_the_write():
    def both(x, w):
        return cubinery.gemm(x * 2, w).relu(), into_out(x, w)

    x, w = random(5, 32), random(27, 32)
    torch.testing.assert_close(torch.compile(both, fullgraph=True, dynamic=True)(x, w), both(x, w))


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_operator(strict, tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.mlp = GatedMLP(*(nn.Linear(32, 32, dtype=BF16) for _ in range(3)))

        def forward(self, x):
            return cubinery.gemm_sq_reduce(self.mlp(x), x[:1])[0]

    model, x = Model(), random(70, 32)
    with torch.no_grad():
        shapes = ({0: torch.export.Dim("rows", min=2)},)
        torch.export.save(
            torch.export.export(model, (random(5, 32),), dynamic_shapes=shapes, strict=strict), tmp_path / "m.pt2"
        )
        program = torch.export.load(tmp_path / "m.pt2")
        assert all(
            f"torch.ops.cubinery.{op}.default" in program.graph_module.code for op in ("gemm_gated", "gemm_sq_reduce")
        )
        torch.testing.assert_close(program.module()(x), model(x), rtol=0, atol=0)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("decomposes", [False, True])
def test_a_program_that_is_exported_with_gradients_trains(strict, decomposes, tmp_path):
    model = nn.Sequential(GatedMLP(*(nn.Linear(32, 32, dtype=BF16) for _ in range(3))), nn.LayerNorm(32, dtype=BF16))
    shapes = ({0: torch.export.Dim("rows", min=2)},)
    program = torch.export.export(model, (random(5, 32),), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program.run_decompositions() if decomposes else program, tmp_path / "m.pt2")
    x, found = random(9, 32).requires_grad_(), []
    for each in (model, torch.export.load(tmp_path / "m.pt2").module()):
        inputs = {"x": x, **dict(each.named_parameters())}
        found.append(dict(zip(inputs, torch.autograd.grad(each(x)[:, 0].sum(), list(inputs.values())), strict=True)))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("strict", [False, True])
def test_a_program_that_is_exported_without_gradients_refuses_to_train(strict):
    with torch.no_grad():
        program = torch.export.export(Linear(32, 32, dtype=BF16), (random(5, 32),), strict=strict)
    with pytest.raises(ArgumentError, match="requires a gradient"):
        program.module()(random(5, 32))


@pytest.mark.parametrize("decomposes", [False, True])
def test_such_a_program_does_not_train_under_torch_compile_either(decomposes):
    model, x = nn.Sequential(Linear(32, 32, dtype=BF16), nn.LayerNorm(32, dtype=BF16)), random(5, 32)
    with torch.no_grad():
        program = torch.export.export(model, (x,))
    compiled = torch.compile((program.run_decompositions() if decomposes else program).module(), backend="aot_eager")
    with pytest.raises(Exception, match="requires a gradient"):
        compiled(x)
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), model(x))


def test_inductor_trains_the_modules_through_their_small_operator():
    model, x = GatedMLP.from_module(Mlp(32, 32, True, nn.SiLU()).to(BF16)), random(5, 32)
    torch.testing.assert_close(
        gradients(torch.compile(model, fullgraph=True), x), gradients(model, x), rtol=0.02, atol=0.02
    )
    for up, activation in ((None, None), (random(27, 32), "geglu")):
        torch.library.opcheck(torch.ops.cubinery.project.default, (x, random(27, 32), up, None, activation, "", False))


def test_make_fx_on_real_tensors_sees_a_module_s_calls():
    model, x = convert(nn.Sequential(Mlp(32, 32, True, nn.SiLU()).to(BF16)), gated=[Mlp]), random(5, 32)
    with torch.no_grad():
        graph = make_fx(model)(random(5, 32))
        assert graph.code.count("cubinery.project") == 2
        torch.testing.assert_close(graph(x), model(x), rtol=0, atol=0)


def test_only_an_exported_program_holds_the_operators_for_export():
    graphs, model = [], Linear(32, 32, dtype=BF16)
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    for grad in (False, True):
        with torch.set_grad_enabled(grad):
            compiled(random(5, 32))
        assert set(re.findall(r"= torch\.ops\.cubinery\.(\w+)", graphs[-1].print_readable(False))) == {"project"}


def test_recorded_calls_can_be_pickled():
    with cubinery.compile_only() as recorded:
        cubinery.gemm_gated(*[random(8, 32).to("meta")] * 2)
    assert pickle.loads(pickle.dumps(recorded))[0].entry == recorded[0].entry


@pytest.mark.parametrize("strided", ["a", "out"])
def test_rows_without_a_unit_stride_are_refused_and_not_made_batches(strided):
    given = {"a": random(16, 64), "out": random(16, 64), strided: random(16, 512)[:, ::8]}
    with pytest.raises(ArgumentError, match="Make it contiguous"):
        cubinery.gemm(b=random(64, 64).T, **given)


def test_an_operator_refuses_meta_tensors_beside_real_ones():
    operator, (x, w, *others) = operator_call("plain")
    with pytest.raises(ArgumentError, match=r"b is on the meta device and .* is not"):
        operator(x, w.to("meta"), *others)


def test_no_call_drops_a_gradient():
    x, w = random(5, 32), random(8, 32).requires_grad_()
    with pytest.raises(Exception, match="requires a gradient"):
        torch.compile(cubinery.gemm, backend="aot_eager")(x, w)
    with pytest.raises(ArgumentError, match="requires a gradient"):
        torch.ops.cubinery.gemm_amax(
            x.view(torch.uint8),
            x.view(torch.uint8),
            scales(5).view(torch.float8_e8m0fnu).requires_grad_(),
            scales(5),
            *[None] * 10,
            False,
            "",
        )
    with torch.autograd.forward_ad.dual_level(), pytest.raises(ArgumentError, match="a has a forward-mode tangent"):
        cubinery.gemm(torch.autograd.forward_ad.make_dual(x, x), x)
    with pytest.raises(ArgumentError, match="no second derivative"):
        torch.autograd.grad(Linear(32, 8, dtype=BF16)(w).sum(), w, create_graph=True)


class Mlp(nn.Module):
    def __init__(self, width, inner, bias, act_fn):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(width, inner, bias), nn.Linear(width, inner, bias)
        self.down_proj, self.act_fn = nn.Linear(inner, width, bias), act_fn

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def gradients(model, x):
    x = x.clone().requires_grad_()
    out = model(x)
    return [out, *torch.autograd.grad(out.float().square().sum() + out.sum(), [x, *model.parameters()])]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("width", "inner", "bias", "act_fn"),
    [
        (32, 64, False, nn.SiLU()),
        (30, 21, True, nn.GELU("tanh")),
        (32, 20, True, nn.Sigmoid()),
        (8, 8, False, nn.ReLU()),
    ],
)
def test_the_modules_match_torchs_with_any_sizes(width, inner, bias, act_fn, compiled, launches):
    plain = nn.Sequential(Mlp(width, inner, bias, act_fn), nn.Linear(width, 13, bias)).to(BF16)
    ours = convert(copy.deepcopy(plain), gated=[Mlp])
    assert [type(it) for it in ours] == [GatedMLP, Linear] and list(ours.state_dict()) == list(plain.state_dict())
    model = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager") if compiled else ours
    for x in (random(3, 70, width), random(width, 70).T, random(4, 6, 5, width)[:, ::2, 1:]):
        exact = gradients(copy.deepcopy(plain).double(), x.double())
        for got, baseline, want in zip(gradients(model, x), gradients(plain, x), exact, strict=True):
            assert (got - want).norm() <= max(2 * (baseline - want).norm(), want.norm() * 2**-8)
    assert {it.requests[0].layout for it in launches} == {"kkn", "knn", "mnn"}


@pytest.mark.parametrize("seed", range(4))
def test_the_modules_need_only_their_three_layouts_whatever_the_sizes_and_strides(seed, launches):
    rng = Random(seed)
    for _ in range(25):
        width, inner, *lead = (rng.choice((1, 1, 1, 2, 8, 9)) for _ in range(rng.choice((2, 3, 3, 4))))
        theirs = rng.choice([nn.Linear(width, inner), Mlp(width, inner, rng.random() < 0.5, nn.SiLU())]).to(BF16)
        ours = (Linear if type(theirs) is nn.Linear else GatedMLP).from_module(copy.deepcopy(theirs))
        order = rng.sample(range(len(lead) + 1), len(lead) + 1)
        x = random(*lead, width).permute(order).contiguous().permute([order.index(it) for it in sorted(order)])
        launches.clear()
        torch.testing.assert_close(ours(x), theirs(x), rtol=0.03, atol=0.03)
        assert all("kkn" in {it.layout for it in problem.requests} for problem in launches)
        x.requires_grad_()
        found = [torch.autograd.grad(it(x).sum(), [x, *it.parameters()]) for it in (ours, theirs)]
        torch.testing.assert_close(*found, rtol=0.05, atol=0.1)
        assert all({"kkn", "knn", "mnn"} & {it.layout for it in problem.requests} for problem in launches)


@pytest.mark.parametrize("trains", [False, True])
def test_batch_invariance_reaches_every_forward_call(trains, launches):
    def mlp():
        return Mlp(32, 32, True, nn.SiLU()).to(BF16)

    models = [
        Linear(32, 32, dtype=BF16, batch_invariant=True),
        Linear.from_module(mlp().up_proj, batch_invariant=True),
        GatedMLP(*list(mlp().children())[:3], batch_invariant=True),
        GatedMLP.from_module(mlp(), batch_invariant=True),
        convert(nn.Sequential(mlp()), gated=[Mlp], batch_invariant=True),
    ]
    with torch.set_grad_enabled(trains):
        for model in (*models, torch.compile(models[-1], fullgraph=True, backend="aot_eager")):
            model(random(5, 32))
    assert [problem.batch_invariant for problem in launches] == [True] * 10


def test_the_modules_share_weights_and_follow_autocast(monkeypatch, launches):
    plain = nn.Linear(32, 8)
    ours = Linear.from_module(plain)
    assert ours.weight is plain.weight and ours.bias is plain.bias
    with pytest.raises(ArgumentError, match="a's dtype is 'fp32'"):
        ours(random(4, 32, dtype=torch.float32))
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device: device == "cuda")
    out = pickle.loads(pickle.dumps(ours))(random(4, 32, dtype=torch.float32)) + ours(random(4, 32))
    out.sum().backward()
    assert out.dtype == torch.float16 and plain.weight.grad.dtype == torch.float32
    for dtype, name in ((torch.float64, "fp64"), (torch.int32, "int32")):
        with pytest.raises(ArgumentError, match=f"a's dtype is '{name}'"):
            ours(random(4, 32, dtype=dtype))


def test_a_module_that_would_change_its_meaning_is_refused():
    with pytest.raises(ArgumentError, match="names no gate"):
        GatedMLP.from_module(Mlp(8, 8, False, nn.GELU()))
    with pytest.raises(ArgumentError, match=r"also holds act_fn\.weight"):
        GatedMLP.from_module(Mlp(8, 8, False, nn.PReLU()), activation="reglu")
    with pytest.raises(ArgumentError, match=r"only a plain torch\.nn\.Linear"):
        Linear.from_module(nn.LazyLinear(8))
