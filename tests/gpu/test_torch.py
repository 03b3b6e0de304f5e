"""The public calls under torch's compilers, and the modules."""

import copy
import math

import pytest

pytest.importorskip("torch")

import torch
from torch import nn

import cubinery
from cubinery.torch import GatedMLP, Linear, convert

from .support import DEVICE, assert_exact, capture, ints, nans, product

pytestmark = pytest.mark.gpu


def layer(x, w, kept):
    cubinery.gemm(x, w, out=kept, rowvec_bias=w[:, 0])
    out, sums = cubinery.gemm_sq_reduce(x + 1, w[:61])
    return out * 2, sums


def assert_is_layer(found, x, w, kept):
    want = product(x + 1, w[:61])
    assert_exact(kept, product(x, w) + w[:, 0])
    assert_exact(found[0], want * 2)
    assert_exact(found[1], want.square().sum(1))


def test_one_dynamic_graph_serves_every_size():
    torch._dynamo.reset()
    compiled, w = torch.compile(layer, fullgraph=True, dynamic=True), ints(80, 48)
    for rows in (5, 300, 77):
        x, kept = ints(rows, 48), nans(rows, 80)
        with torch.compiler.set_stance("default" if rows == 5 else "fail_on_recompile"):
            assert_is_layer(compiled(x, w, kept), x, w, kept)


def test_reduce_overhead_replays_a_graph(lib):
    def chain(x, w):
        return lib.gemm_sq_reduce(lib.gemm(x, w).clamp(-2, 2), w)

    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    compiled, w = torch.compile(chain, fullgraph=True, mode="reduce-overhead"), ints(64, 64)
    for _ in range(4):
        x = ints(100, 64)
        want = product(product(x, w).clamp(-2, 2), w)
        out, sums = compiled(x, w)
        assert_exact(out, want)
        assert_exact(sums, want.square().sum(1))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    class Model(nn.Module):
        def forward(self, x, w, kept):
            return layer(x, w, kept)

    rows, w = {0: torch.export.Dim("rows", min=2, max=9999)}, ints(80, 48)
    program = torch.export.export(
        Model(), (ints(9, 48), w, nans(9, 80)), dynamic_shapes=(rows, None, rows), strict=strict
    )
    x, kept = ints(200, 48), nans(200, 80)
    assert_is_layer(program.module()(x, w, kept), x, w, kept)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("width", "inner"), [(1, 64), (64, 1), (48, 72)])
def test_an_exported_linear_trains(width, inner, strict):
    linear, x = Linear(width, inner, device=DEVICE, dtype=torch.bfloat16), ints(5, width).contiguous().requires_grad_()
    linear.load_state_dict({"weight": ints(inner, width), "bias": ints(inner)})
    for module in (linear, torch.export.export(linear, (x,), strict=strict).module()):
        out, grad = module(x), ints(5, inner).contiguous()
        of_x, of_weight = torch.autograd.grad(out, (x, module.weight), grad)
        assert_exact(out, product(x, linear.weight) + linear.bias)
        assert_exact(of_x, product(grad, linear.weight.T))
        assert_exact(of_weight, product(grad.T, x.T))


@pytest.mark.parametrize("tokens", [(1,), (5,), (3, 197), (2, 1, 4099), (0,)])
@pytest.mark.parametrize("width", [8, 77, 768])
def test_a_bias_gradient_is_the_sum_over_the_tokens(width, tokens, monkeypatch):
    linear = Linear(64, width, device=DEVICE, dtype=torch.bfloat16)
    x, grad = ints(*tokens, 64), ints(*tokens, width).contiguous()
    want = grad.double().flatten(0, -2).sum(0)
    if width % 8 == 0 and len(x):
        monkeypatch.setattr(torch.Tensor, "sum", None)
    assert_exact(*torch.autograd.grad(linear(x), linear.bias, grad), want)


def test_a_bias_gradient_is_right_in_a_graph_and_before_its_first_replay():
    linear, graph = Linear(64, 256, device=DEVICE, dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    x, grad, stream = ints(301, 64), ints(301, 256), torch.cuda.Stream()
    torch.cuda.synchronize()

    def step(tokens):
        return torch.autograd.grad(linear(x[:tokens]), linear.bias, grad[:tokens])[0]

    with torch.cuda.stream(stream):
        step(300)
        with torch.cuda.graph(graph, stream=stream):
            captured = step(301)
        assert_exact(step(301), grad.double().sum(0))
        for tokens in range(2, 40):
            assert_exact(step(tokens), grad[:tokens].double().sum(0))
        graph.replay()
        assert_exact(captured, grad.double().sum(0))


@pytest.mark.parametrize("frozen", [(), ("weight",), ("bias",), ("x",)], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_backward_pass_that_repeats_is_bound_and_stays_right(transposed, frozen, monkeypatch):
    linear = Linear(64, 192, device=DEVICE, dtype=torch.bfloat16)
    monkeypatch.setattr("cubinery.torch._bound_backward._seen", {})

    def step(*tokens, start=0):
        x, grad = ints(math.prod(tokens) * 64 + start)[start:].view(*tokens, 64), ints(*tokens, 192)
        linear.weight = nn.Parameter(ints(64, 192).T if transposed else ints(192, 64))
        linear.bias = nn.Parameter(ints(192))
        leaves = {"x": x, "weight": linear.weight, "bias": linear.bias}
        leaves = {name: it for name, it in leaves.items() if it.requires_grad_(name not in frozen).requires_grad}
        found = torch.autograd.grad(linear(x), list(leaves.values()), grad)
        rows = grad.flatten(0, -2).double()
        want = {"x": product(grad, linear.weight.T), "weight": rows.T @ x.flatten(0, -2).double(), "bias": rows.sum(0)}
        return [(it, want[name].detach()) for it, name in zip(found, leaves, strict=True)]

    pairs = [it for _ in range(5) for it in step(6, 50)]
    with monkeypatch.context() as patched:
        patched.setattr("cubinery.torch._gradients._without_views", None)
        pairs += step(6, 50)
    pairs += step(50, 6) + step(300) + step(6, 50, start=1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        pairs += step(6, 50)
    torch.cuda.synchronize()
    graph, captured = capture(lambda: step(6, 50))
    graph.replay()
    for found, want in pairs + captured:
        assert_exact(found, want)


@pytest.mark.parametrize("compiled", [False, True])
def test_autograd_notices_a_write_through_out(compiled):
    x, saved, factor = ints(64, 64), ints(64, 64).clone(), ints(64, 64).clone().requires_grad_()
    loss = (factor * saved).sum()
    (torch.compile(cubinery.gemm, fullgraph=True) if compiled else cubinery.gemm)(x, x, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("width", "inner"), [(256, 512), (101, 77)])
def test_the_modules_train_under_autocast(width, inner, compiled):
    sizes = ((width, inner), (width, inner), (inner, width), (width, 50))
    linears = nn.ModuleList(nn.Linear(*size, bias=number > 1, device=DEVICE) for number, size in enumerate(sizes))
    ours = nn.Sequential(GatedMLP(*linears[:3]), Linear.from_module(linears[3]))
    torch._dynamo.reset()
    model = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    x = torch.randn(3, 111, width, device=DEVICE, requires_grad=True)

    def plain(x, it=linears):
        return it[3](it[2](nn.functional.silu(it[0](x)) * it[1](x)))

    def gradients(function, parameters, autocast):
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            out = function(x)
        return [out, *torch.autograd.grad(out.float().square().sum(), [x, *parameters])]

    wide = copy.deepcopy(linears).double()
    exact = gradients(lambda x: plain(x.double(), wide), wide.parameters(), False)
    found, baseline = gradients(model, ours.parameters(), True), gradients(plain, linears.parameters(), True)
    for got, theirs, want in zip(found, baseline, exact, strict=True):
        assert got.dtype == theirs.dtype and (got - want).norm() <= 2 * (theirs - want).norm()


class Halves(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up, self.down = nn.Linear(256, 1024, bias=False), nn.Linear(512, 250, bias=False)

    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        return self.down(up * nn.functional.silu(gate))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("hooked", [False, True])
def test_a_converted_model_computes_what_it_did(hooked, compiled):
    plain = nn.Sequential(Halves().bfloat16(), nn.Linear(250, 8)).to(DEVICE)
    plain[1].register_forward_pre_hook(lambda module, given: given[0].view(-1).view(-1, 250).float())
    ours = convert(copy.deepcopy(plain), gated=[Halves])
    for model in (ours, plain) if hooked else ():
        model[0].gate_up.register_forward_hook(lambda module, given, out: out * 2)
    torch._dynamo.reset()
    x = torch.randn(111, 256, device=DEVICE, dtype=torch.bfloat16)

    def gradients(model):
        out = model(x)
        return [out, *torch.autograd.grad(out.square().sum(), list(model.parameters()))]

    found = gradients(torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours)
    for got, want in zip(found, gradients(plain), strict=True):
        assert (got - want).float().norm() <= 0.02 * want.float().norm()


def test_a_weight_on_the_meta_device_is_refused():
    with pytest.raises(cubinery.ArgumentError, match="meta device"):
        Linear(64, 64, device="meta", dtype=torch.bfloat16)(ints(8, 64))
