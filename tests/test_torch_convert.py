"""A converted model computes what the model did, whatever is done to it before or after."""

import copy
import importlib
import pickle
import random
import re
import warnings
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

import accelerate  # noqa: E402
import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper  # noqa: E402
from torch.nn.utils import parametrizations, parametrize, prune  # noqa: E402
from transformers.models.falcon_h1.modeling_falcon_h1 import FalconH1MLP  # noqa: E402
from transformers.models.gemma.modeling_gemma import GemmaMLP  # noqa: E402
from transformers.models.llama.modeling_llama import LlamaMLP  # noqa: E402
from transformers.models.phi3.modeling_phi3 import Phi3MLP  # noqa: E402

import cubinery  # noqa: E402
from cubinery import ArgumentError  # noqa: E402
from cubinery._spec.operations import OPERATIONS  # noqa: E402
from cubinery.torch import GatedMLP, Linear, _gradients, _operands, convert  # noqa: E402
from cubinery_aot.trace import cpu_twin  # noqa: E402
from torch_twin import Twin  # noqa: E402

BF16 = torch.bfloat16
WIDTH = 32
SMALL = {"hidden_size": WIDTH, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}
SMALL |= {"num_hidden_layers": 2, "vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SCALE = 1.0
ON_DEVICE, MULTIPLY = _operands.on_device, _gradients.multiply


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """The operations that were launched. The CPU stands for the GPU."""
    operations = []

    def multiply(name, invariant, op, a, b, **options):
        weights = b if isinstance(b, tuple) else (b,)
        if a.dtype != BF16 or any(it.dtype != BF16 or it.is_meta for it in weights):
            raise AssertionError("the kernels do not take these")
        operations.append(op)
        with torch.no_grad():
            if "preact" in options:
                return cpu_twin.call(OPERATIONS[op], {"a": a, "b": b, **options})
            return getattr(Twin(), op)(a, b, **options)

    monkeypatch.setattr(_gradients, "multiply", multiply)
    monkeypatch.setattr(_operands, "on_device", lambda x: True)
    torch.manual_seed(0)
    return operations


def filled(model):
    """With weights that make every activation bend."""
    for name, parameter in model.named_parameters():
        nn.init.normal_(parameter, mean=float("norm" in name), std=parameter.shape[-1] ** -0.5)
    return model.to(BF16)


def outcome(model, x):
    """The output and every gradient. An MLP's random numbers are the same each time."""
    torch.manual_seed(1)
    model.zero_grad()
    x = x.clone().requires_grad_(x.is_floating_point())
    out = model(x)
    out = getattr(out, "logits", out)
    if out.requires_grad:
        (out.float() * torch.linspace(-1, 2, out.shape[-1])).sum().backward()
    return {"output": out.detach(), "input": x.grad, **{name: it.grad for name, it in model.named_parameters()}}


def expect_same(ours, plain, x=None, tolerance=0.03):
    """The tolerance is for bf16's roundings, which fusion makes fewer."""
    x = torch.randn(24, WIDTH, dtype=BF16) if x is None else x
    found, expected = outcome(ours, x), outcome(plain, x)
    assert list(found) == list(expected) and list(ours.state_dict()) == list(plain.state_dict())
    for name, want in expected.items():
        assert (found[name] is None) == (want is None), name
        if want is not None:
            assert (found[name].float() - want.float()).norm() <= tolerance * want.float().norm(), name


def pair(plain, *gated):
    plain = filled(plain)
    return convert(copy.deepcopy(plain), gated=gated), plain


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL))


def llama_mlp(**options):
    return LlamaMLP(transformers.LlamaConfig(**SMALL, **options))


def tokens():
    return torch.randint(64, (2, 12))


def adapted(model, *targets):
    torch.manual_seed(2)
    return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=list(targets), init_lora_weights=False))


@pytest.mark.parametrize("target", ["gate_proj", "up_proj", "down_proj"])
@pytest.mark.parametrize("adapts_first", [False, True])
def test_lora_moves_the_logits_and_trains_and_a_merge_fuses_again(target, adapts_first, launches):
    plain, x = filled(llama()), tokens()
    if adapts_first:
        ours = convert(adapted(copy.deepcopy(plain), target), gated=[LlamaMLP])
    else:
        ours = adapted(convert(copy.deepcopy(plain), gated=[LlamaMLP]), target)
    plain = adapted(plain, target)
    expect_same(ours, plain, x, tolerance=0.06)
    assert all(it.grad.any() for name, it in ours.named_parameters() if "lora" in name)
    assert ("gemm_gated" in launches) == (target == "down_proj")
    launches.clear()
    expect_same(ours.merge_and_unload(), plain.merge_and_unload(), x)
    assert launches.count("gemm_gated") == 2


def test_falcon_s_multipliers_are_kept_and_ones_are_fused(launches):
    def falcon(*multipliers):
        return nn.Sequential(FalconH1MLP(transformers.FalconH1Config(**SMALL, mlp_multipliers=list(multipliers))))

    with pytest.warns(UserWarning, match="0 is not fused: FalconH1MLP's forward does not return the output of down"):
        expect_same(*pair(falcon(0.5, 0.25), FalconH1MLP))
    plain = filled(falcon(0.5, 1.0))[0]
    for activation in (None, "swiglu"):
        with pytest.warns(UserWarning, match="runs its own forward"):
            expect_same(GatedMLP.from_module(copy.deepcopy(plain), activation=activation), plain)
    assert "gemm_gated" not in launches
    ours, plain = pair(falcon(1.0, 1.0), FalconH1MLP)
    expect_same(ours, plain)
    assert "gemm_gated" in launches
    ours[0].gate_multiplier = plain[0].gate_multiplier = 0.5
    expect_same(ours, plain)


def test_an_offloaded_layer_keeps_its_hook(tmp_path, launches):
    plain, x = filled(llama()), tokens()
    places = dict.fromkeys(("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"), "cpu")
    ours = accelerate.dispatch_model(copy.deepcopy(plain), {**places, "model.layers.1": "disk"}, offload_dir=tmp_path)
    convert(ours, gated=[LlamaMLP])
    assert ours.model.layers[1].mlp.up_proj.weight.is_meta
    with torch.no_grad():
        found, expected = ours(x).logits.float(), plain(x).logits.float()
    assert (found - expected).norm() < 0.02 * expected.norm() and launches == ["gemm"] * 15


@pytest.mark.parametrize("missing", ["weight", "bias"])
def test_parameters_on_the_meta_device_are_refused(missing):
    linear, converted = Linear(WIDTH, 8, dtype=BF16), convert(nn.Linear(WIDTH, 8, dtype=BF16))
    mlp = GatedMLP.from_module(llama_mlp(mlp_bias=True).to(BF16))
    for model, layer in ((linear, linear), (converted, converted), (mlp, mlp.up_proj)):
        setattr(layer, missing, nn.Parameter(getattr(layer, missing).to("meta")))
        with pytest.raises(ArgumentError, match="a parameter is on the meta device and the input on cpu"):
            model(torch.ones(4, WIDTH, dtype=BF16))


def test_buffers_attributes_hooks_and_identities_stay():
    model, seen = nn.Sequential(llama_mlp()).to(BF16), []
    modules = list(model.modules())
    for module in (model[0], model[0].down_proj):
        module.register_buffer("scale", torch.ones(1))
        module.note = "mine"
    handle = model[0].down_proj.register_forward_hook(lambda module, *_: seen.append(module))
    keys = list(model.state_dict())
    for made in (GatedMLP.from_module(model[0]), convert(model, gated=[LlamaMLP])[0]):
        assert type(made) is GatedMLP and made.note == made.down_proj.note == "mine" and made.config.hidden_size == 32
        assert [f"0.{key}" for key in made.state_dict()] == keys and made.activation == "swiglu"
        made(torch.ones(4, WIDTH, dtype=BF16))
        assert seen.pop() is made.down_proj
    handle.remove()
    model(torch.ones(4, WIDTH, dtype=BF16))
    assert list(model.modules()) == modules and not seen


def test_the_fp32_layers_of_an_fp16_t5_are_left_to_torch(monkeypatch, tmp_path):
    config = transformers.T5Config(d_model=WIDTH, d_ff=48, d_kv=16, num_heads=2, num_layers=1, vocab_size=64)
    transformers.T5EncoderModel(config).save_pretrained(tmp_path)
    model, x, types = transformers.T5EncoderModel.from_pretrained(tmp_path, dtype=torch.float16), tokens(), []
    monkeypatch.setattr(
        _gradients,
        "multiply",
        lambda name, _, op, a, b, **given: types.append(a.dtype) or Twin().gemm(a, b, **given),
    )
    assert model.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32
    with torch.no_grad():
        expected = model(x).last_hidden_state
        torch.testing.assert_close(convert(model)(x).last_hidden_state, expected, rtol=0.01, atol=0.01)
    assert types == [torch.float16] * 5


class Doubling(torch.Tensor):
    """As a quantised or a sharded tensor, it has its own meaning for `F.linear`."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return 2 * result.as_subclass(torch.Tensor) if function is F.linear else result


def test_what_the_kernels_do_not_take_is_left_to_torch(monkeypatch, launches):
    ours, plain = pair(nn.Sequential(llama_mlp(), nn.Linear(WIDTH, 8)), LlamaMLP)
    x = torch.randn(3, 4, WIDTH, dtype=BF16)
    uses = [
        lambda model: torch.vmap(model)(x),
        lambda model: torch.func.jvp(model, (x,), (x,))[1],
        lambda model: torch.jit.trace(model, x, check_trace=False)(x + 1),
        lambda model: model(torch.nested.nested_tensor([x[0], x[1, :2]], layout=torch.jagged)).values(),
        lambda model: model[1](x.as_subclass(Doubling)),
        lambda model: copy.deepcopy(model).double()(x.double()),
    ]
    for use in uses:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert torch.equal(use(ours), use(plain))
    monkeypatch.setattr(_operands, "on_device", ON_DEVICE)
    assert torch.equal(ours(x), plain(x)) and not launches


def test_a_converted_linear_s_output_is_contiguous(monkeypatch):
    monkeypatch.setattr(_gradients, "multiply", MULTIPLY)
    monkeypatch.setattr(_operands, "on_device", ON_DEVICE)
    with cubinery.compile_only() as recorded, torch.device("meta"):
        out = convert(nn.Linear(WIDTH, 13, dtype=BF16))(torch.empty(2, 5, WIDTH, dtype=BF16))
    assert out.view(2, -1).shape == (2, 65) and len(recorded) == 1


def test_a_model_is_converted_whole_or_not_at_all(launches):
    ours, plain = pair(transformers.Phi3ForCausalLM(transformers.Phi3Config(**SMALL)), Phi3MLP)
    expect_same(ours, plain, tokens(), tolerance=0.06)
    assert launches.count("gemm_gated") == 2
    before = [type(it) for it in plain.modules()]
    with pytest.raises(ArgumentError, match="it must be a list of classes"):
        convert(plain, gated=Phi3MLP)
    with warnings.catch_warnings(), pytest.raises(UserWarning, match=r"model\.layers\.0 is not fused"):
        warnings.simplefilter("error")
        convert(plain, gated=[Phi3MLP, type(plain.model.layers[0])])
    assert [type(it) for it in plain.modules()] == before


class Mine(nn.Module):
    """Other names, another spelling, a helper, and conditions of every kind."""

    gain = 1.0

    def __init__(self):
        super().__init__()
        self.w1, self.w3, self.w2 = nn.Linear(WIDTH, 48), nn.Linear(WIDTH, 48), nn.Linear(48, WIDTH)
        self.dropout, self.options = nn.Dropout(0.5), {"residual": False}

    def activation(self, g):
        return g * torch.sigmoid(g * SCALE) * self.gain

    def forward(self, hidden, extra=None):
        out = self.w2(self.dropout(self.w3(hidden) * self.activation(self.w1(hidden))))
        out = out + hidden if self.options["residual"] else out
        return out if extra is None else out + extra


CHANGES = {
    "mode": lambda mlp, patch: mlp.train(),
    "a child's mode": lambda mlp, patch: mlp.dropout.train(),
    "global": lambda mlp, patch: patch.setitem(globals(), "SCALE", 3.0),
    "class constant": lambda mlp, patch: patch.setattr(Mine, "gain", 2.0),
    "attribute": lambda mlp, patch: setattr(mlp, "gain", 2.0),
    "number to tensor": lambda mlp, patch: setattr(mlp, "gain", torch.ones((), dtype=BF16)),
    "item": lambda mlp, patch: mlp.options.update(residual=True),
    "method": lambda mlp, patch: patch.setattr(Mine, "activation", lambda self, g: g.tanh()),
    "forward": lambda mlp, patch: patch.setattr(Mine, "forward", lambda self, x: self.w2(self.w1(x))),
    "child": lambda mlp, patch: setattr(mlp, "dropout", nn.Tanh()),
    "no bias": lambda mlp, patch: setattr(mlp.w1, "bias", None),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_to_anything_that_the_forward_reads_is_followed(change, monkeypatch, launches):
    ours, plain = pair(Mine().eval(), Mine)
    expect_same(ours, plain)
    assert launches.count("gemm_gated") == 1
    for model in (ours, plain):
        CHANGES[change](model, monkeypatch)
    expect_same(ours, plain)
    assert launches.count("gemm_gated") == 1


def test_other_arguments_and_global_hooks_reach_the_own_forward():
    (ours, plain), x, called = pair(Mine().eval(), Mine), torch.randn(4, WIDTH, dtype=BF16), []
    torch.testing.assert_close(ours(x, x), plain(x, x), rtol=0.02, atol=0.02)
    torch.testing.assert_close(ours(hidden=x, extra=x), plain(x, x), rtol=0.02, atol=0.02)
    with nn.modules.module.register_module_forward_hook(lambda module, *_: called.append(module)):
        ours(x)
    assert called == [ours.w3, ours.w1, ours.dropout, ours.w2, ours]


def noting(self, x):
    self.last = x
    return LlamaMLP.forward(self, x)


LOG = []
UNPROVABLE = {
    "sets last": noting,
    "calls append": lambda self, x: LOG.append(1) or LlamaMLP.forward(self, x),
    "uses a tensor's shape": lambda self, x: LlamaMLP.forward(self, x) * (1 + (x.shape[0] > 9)),
    "calls is_grad_enabled": lambda self, x: LlamaMLP.forward(self, x) * (1 + torch.is_grad_enabled()),
    "uses a tensor's detach": lambda self, x: self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x).detach()),
    "uses a tensor's clamp": lambda self, x: self.down_proj(F.silu(self.gate_proj(x).clamp(max=99)) * self.up_proj(x)),
    "passes down_proj something": lambda self, x: self.down_proj(F.gelu(self.gate_proj(x)) * self.up_proj(x)),
    "does not pass its input": lambda self, x: self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(2 * x)),
}


@pytest.mark.parametrize("why", UNPROVABLE)
def test_a_forward_that_is_not_understood_keeps_its_class(why, launches):
    cls = type("Other", (LlamaMLP,), {"forward": UNPROVABLE[why]})
    with pytest.warns(UserWarning, match=f"The model is not fused: Other's forward {why}"):
        ours, plain = pair(cls(transformers.LlamaConfig(**SMALL)), cls)
    assert type(ours) is cls and not LOG and not hasattr(ours, "last")
    expect_same(ours, plain)
    assert set(launches) == {"gemm"}
    LOG.clear()


@pytest.mark.parametrize("name", ["train", "__call__", "_load_from_state_dict"])
def test_a_class_that_overrides_torch_s_methods_is_kept(name):
    cls = type("Other", (LlamaMLP,), {name: lambda *arguments: None})
    with pytest.warns(UserWarning, match=f"Other defines {name}"):
        assert type(convert(cls(transformers.LlamaConfig(**SMALL)), gated=[cls])) is cls


def test_pickles_stay_fused_and_those_of_the_first_release_open(launches):
    ours, plain = pair(llama_mlp(), LlamaMLP)
    first = GatedMLP(plain.gate_proj, plain.up_proj, plain.down_proj)
    del first._library_name
    for model in (ours, first):
        expect_same(pickle.loads(pickle.dumps(model)), copy.deepcopy(plain))
    assert launches.count("gemm_gated") == 2


def test_a_saved_gated_module_needs_only_the_public_classes_to_load(tmp_path):
    mlp = llama_mlp()
    torch.save(GatedMLP(mlp.gate_proj, mlp.up_proj, mlp.down_proj), tmp_path / "mlp.pt")
    with torch.serialization.safe_globals([GatedMLP, Linear]):
        assert torch.equal(torch.load(tmp_path / "mlp.pt", weights_only=True).up_proj.weight, mlp.up_proj.weight)


def test_a_gated_module_keeps_every_kind_of_member_of_its_class():
    class Members(Mine):
        static, of_class = staticmethod(lambda it: it), classmethod(lambda cls: cls.__name__)
        width = property(lambda self: self.w1.in_features)

    mlp = convert(Members().eval(), gated=[Members])
    assert type(mlp) is GatedMLP and mlp.activation.__self__ is mlp
    assert (mlp.static(3), mlp.of_class(), mlp.width, mlp.gain) == (3, "Members", WIDTH, 1)


def gemma_mlp():
    return GemmaMLP(transformers.GemmaConfig(**SMALL))


def phi3_mlp():
    return Phi3MLP(transformers.Phi3Config(**SMALL))


@pytest.mark.parametrize("make", [llama_mlp, gemma_mlp, phi3_mlp, Mine])
def test_one_compiled_graph_serves_every_layer_until_one_changes(make, monkeypatch):
    monkeypatch.setattr(_gradients, "multiply", MULTIPLY)
    graphs, x = [], torch.empty(4, WIDTH, dtype=BF16, device="meta")
    layers = [convert(it.eval().to("meta", BF16), gated=[type(it)]) for it in (make(), make())]
    torch._dynamo.reset()
    call = torch.compile(lambda it: it(x), fullgraph=True, backend=lambda it, _: graphs.append(it.code) or it)
    with cubinery.compile_only(), torch.no_grad():
        for layer in layers:
            call(layer)
        first = next(name for name, _ in layers[0].named_children())
        setattr(layers[0], first, nn.Sequential(getattr(layers[0], first)))
        call(layers[0])
    assert ["glu'" in it for it in graphs] == [True, False] and "cubinery.project(" in graphs[1]


class Scaled(nn.Module):
    def forward(self, weight):
        return 1.5 * weight


def halved(gradients):
    return tuple(None if it is None else it / 2 for it in gradients)


def own_forward(module):
    forward = module.forward
    module.forward = lambda *arguments, **keywords: 0.5 * forward(*arguments, **keywords)


def with_peft(model, path, config, **options):
    peft.inject_adapter_in_model(
        config(target_modules=re.escape(path), **options), model, f"on_{path.replace('.', '_')}"
    )


class Shifting(accelerate.hooks.ModelHook):
    def post_forward(self, module, output):
        return output + 0.25


#: Each takes a model, one of its modules and that one's path.
FOR_ANY = [
    lambda model, it, path: it.register_forward_hook(lambda module, given, out: out * 1.5),
    lambda model, it, path: it.register_forward_pre_hook(lambda module, given: given[0] * 0.5),
    lambda model, it, path: it.register_full_backward_hook(lambda module, gradients, _: halved(gradients)),
    lambda model, it, path: it.register_full_backward_pre_hook(lambda module, gradients: halved(gradients)),
    lambda model, it, path: it.register_buffer("extra", torch.ones(1)),
    lambda model, it, path: own_forward(it),
    lambda model, it, path: accelerate.hooks.add_hook_to_module(it, Shifting(), append=True),
    lambda model, it, path: model.set_submodule(path, nn.Sequential(it, nn.Tanh())),
    lambda model, it, path: model.set_submodule(path, checkpoint_wrapper(it)),
]
FOR_LINEARS = [
    lambda model, it, path: prune.random_unstructured(it, "weight", 0.5),
    lambda model, it, path: parametrize.register_parametrization(it, "weight", Scaled()),
    lambda model, it, path: parametrizations.weight_norm(it),
    lambda model, it, path: setattr(it, "bias", nn.Parameter(torch.randn(it.out_features).to(BF16))),
    lambda model, it, path: setattr(it, "weight", nn.Parameter(it.weight.detach().as_subclass(Doubling))),
    lambda model, it, path: it.requires_grad_(False),
    lambda model, it, path: with_peft(model, path, peft.LoraConfig, init_lora_weights=False),
    lambda model, it, path: with_peft(model, path, peft.LoraConfig, init_lora_weights=False, use_dora=True),
    lambda model, it, path: with_peft(model, path, peft.IA3Config, init_ia3_weights=False, feedforward_modules=[]),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(4))
def test_any_stack_of_wrappers_before_and_after(seed):
    def stacked(trial, converts):
        draw = random.Random(f"{seed} {trial}")
        torch.manual_seed(trial)
        make = draw.choice([llama_mlp, gemma_mlp, phi3_mlp, lambda: llama_mlp(mlp_bias=True), lambda: Mine().eval()])
        model, steps = filled(nn.Sequential(make(), nn.Linear(WIDTH, WIDTH))), draw.randint(1, 4)
        cls, targets, moment = type(model[0]), list(model.modules())[1:], draw.randint(0, steps)
        for step in range(steps + 1):
            if converts and step == moment:
                convert(model, gated=[cls])
            if step < steps:
                # peft expects a Linear below its own layers.
                paths = {module: name for name, module in model.named_modules()}
                it = draw.choice([it for it in targets if "base_layer" not in paths[it]] or [model[0]])
                is_whole = isinstance(it, nn.Linear) and "weight" in it._parameters
                draw.choice(FOR_ANY + 2 * FOR_LINEARS * is_whole)(model, it, paths[it])
        return model

    for trial in range(60):
        expect_same(stacked(trial, True), stacked(trial, False), tolerance=0.05)


def mlp_classes():
    """Of each distinct MLP in the installed transformers, the first model and class that have it."""
    found = {}
    for path in sorted((Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")):
        pattern = r"^class (\w*(?:MLP|Mlp|FFN|FeedForward|GatedActDense)\w*)\(nn\.Module\):\n(.*?)(?=^\S|\Z)"
        for name, body in re.findall(pattern, path.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL):
            found.setdefault(re.sub(r": \w+Config", "", body), (path.parent.name, path.stem, name))
    return found.values()


class Config:
    """Small sizes, and for each other number something that shows if it is dropped."""

    def __init__(self, activation):
        self._activation = activation

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        for pattern, value in (
            ("multipliers", (0.5, 0.25)),
            ("drop", 0.25),
            ("(^|_)act(_fn|ivation(_function|_fn)?)?$", self._activation),
            ("bias", True),
            ("size|dim|^d_|^n_|width|channels", WIDTH),
            ("limit|alpha|scale|ratio|multiplier|factor", 2),
        ):
            if re.search(pattern, name):
                return value
        raise AttributeError(name)


@pytest.mark.filterwarnings("ignore")
def test_every_mlp_of_transformers_is_fused_and_right_or_left_alone(launches):
    fused, left, whole, x = set(), set(), set(), torch.randn(2, 12, WIDTH, dtype=BF16)
    for folder, file, name in mlp_classes():
        for activation, training in (("silu", True), ("gelu_new", False), ("gelu", False)):
            try:
                cls = getattr(importlib.import_module(f"transformers.models.{folder}.{file}"), name)
                plain = filled(cls(Config(activation)).train(training))
                outcome(plain, x)
            except Exception:
                break  # It needs other arguments.
            launches.clear()
            ours = convert(copy.deepcopy(plain), gated=[cls])
            expect_same(ours, plain, x, tolerance=0.05)
            (fused if "gemm_gated" in launches else left).add(name)
            if training:
                with cubinery.compile_only():
                    expect_same(convert(copy.deepcopy(plain)), plain, x, tolerance=0.05)
            whole.update({"gemm_dgated", "gemm_dact"}.intersection(launches))
    assert len(fused) >= 30 and len(left - fused) >= 50 and "FalconH1MLP" in left - fused, (len(fused), len(left))
    assert len(whole) == 2
