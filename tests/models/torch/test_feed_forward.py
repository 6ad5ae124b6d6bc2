"""optimize runs linear layers, feed-forward blocks and experts on lightop's GEMM, unless that would change them."""

import copy
import warnings
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
import transformers
from timm.layers import Mlp
from torch import nn

import lightop.torch as ops
from lightop._fuse import classes
from lightop._ops.mlp import verdicts
from lightop._ops.mlp.declarations import LINEARS

OPS = ("mlp", "mlp_in_out", "gated_mlp", "float_experts", "float_experts_in_out")
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}
DECODER = SIZES | {"num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
EXPERTS = DECODER | {"num_experts_per_tok": 2, "num_local_experts": 4}


@pytest.fixture(autouse=True)
def any_call_is_fast(monkeypatch):
    """As on a Hopper card at full size. Layers that were read without that must be read again, and then forgotten."""
    ask = verdicts._ask_teller
    monkeypatch.setattr(
        verdicts,
        "_ask_teller",
        lambda op, tensors, trains: tensors[0][2] == "cuda" or ask(op, tensors, trains) is not None,
    )
    monkeypatch.setattr(classes, "_classes", {})
    before = dict(ops._rules.SWAPS)
    torch.manual_seed(0)
    yield
    for stock in [stock for stock in ops._rules.SWAPS if stock not in before and hasattr(stock, "_apply_gate")]:
        del ops._rules.SWAPS[stock]


def step(model, *inputs, counted=OPS):
    """The first result, every parameter's gradient, and how often each of the blocks' ops ran."""
    torch.manual_seed(1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        y = model(*inputs)
    y = y if torch.is_tensor(y) else y[0]
    incoming = torch.randn(y.shape, generator=torch.Generator().manual_seed(2)).to(y)
    parameters = list(model.parameters())
    grads = torch.autograd.grad(y, parameters, incoming, materialize_grads=True) if y.requires_grad else ()
    names = [event.name.removeprefix("lightop::") for event in profile.events() if not event.name.startswith("aten")]
    return [y, *grads], Counter(name for name in names if name in counted)


def assert_alike(stock, inputs, ran, model=None, tolerance=1e-4):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*found nothing to fuse")
        model = ops.optimize(copy.deepcopy(stock)) if model is None else model
    wanted = step(stock, *inputs)[0]
    largest = max(each.abs().max() for each in wanted[1:] or wanted)
    for _ in range(3):  # later calls are replayed
        got, counts = step(model, *inputs)
        assert set(counts) == set(ran)
        for own, want in zip(got, wanted, strict=True):
            scale = float(want.detach().abs().max() + 1e-2 * largest)
            torch.testing.assert_close(own, want, rtol=0, atol=tolerance * scale)
    return model


def language_model(name, device, **settings):
    config = transformers.AutoConfig.for_model(name, initializer_range=0.2, **settings)
    return transformers.AutoModel.from_config(config).to(device).eval(), [torch.randint(1, 50, (2, 7), device=device)]


@pytest.mark.parametrize(
    ("name", "settings", "ran"),
    [
        ("llama", DECODER, ["gated_mlp"]),
        ("llama", DECODER | {"mlp_bias": True}, []),
        ("gemma3_text", DECODER, ["gated_mlp"]),
        ("phi3", DECODER, ["gated_mlp"]),
        ("modernbert", SIZES | {"pad_token_id": 0}, ["gated_mlp"]),
        ("bert", SIZES, ["mlp"]),
        ("gpt_neox", SIZES, ["mlp"]),
        ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 24}, ["float_experts"]),
        ("mixtral", EXPERTS | {"hidden_act": "gelu_pytorch_tanh"}, ["float_experts"]),
        ("mixtral", EXPERTS | {"hidden_act": "gelu_10"}, []),
        ("gpt_oss", EXPERTS | {"swiglu_limit": 0.5}, ["float_experts_in_out"]),
    ],
)
def test_language_models(device, name, settings, ran):
    stock, inputs = language_model(name, device, **settings)
    model = assert_alike(stock, inputs, ran)
    with torch.no_grad():
        assert_alike(stock, inputs, ran, model)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("bert", SIZES),
        ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 24}),
        ("mixtral", EXPERTS | {"hidden_act": "gelu"}),
        ("mixtral", EXPERTS | {"hidden_act": "gelu_python"}),
        ("mixtral", EXPERTS | {"hidden_act": "gelu_pytorch_tanh"}),
    ],
)
def test_compiled_whole(device, name, settings):
    stock, inputs = language_model(name, device, **settings)
    torch.compiler.reset()
    model = torch.compile(ops.optimize(copy.deepcopy(stock)), fullgraph=True, backend="aot_eager")
    model(*inputs)
    assert_alike(stock, inputs, ["mlp" if name == "bert" else "float_experts"], model)


def test_experts_follow_a_later_change(device):
    stock, inputs = language_model("gpt_oss", device, **EXPERTS, swiglu_limit=0.5)
    model = assert_alike(stock, inputs, ["float_experts_in_out"])
    for name, value, ran in (("limit", 0.25, ["float_experts_in_out"]), ("alpha", 1.5, [])):
        for layer in (*stock.layers, *model.layers):
            setattr(layer.mlp.experts, name, value)
        assert_alike(stock, inputs, ran, model)


class Swish(nn.Module):
    steepness = 1.0

    def __init__(self):
        super().__init__()
        self.act = torch.sigmoid

    def forward(self, x):
        return x * self.act(self.steepness * x) + getattr(self, "shift", 0.0)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    ("name", "value"), [("steepness", 3.0), ("steepness", torch.tensor(3.0)), ("act", torch.sin), ("shift", 1.0)]
)
def test_experts_follow_a_later_change_of_their_activation(device, name, value, compiles):
    stock, inputs = language_model("qwen3_moe", device, **EXPERTS, moe_intermediate_size=24)
    for layer in stock.layers:
        layer.mlp.experts.act_fn = Swish()
    model = assert_alike(stock, inputs, ["float_experts"])
    for layer in (*stock.layers, *model.layers):
        setattr(layer.mlp.experts.act_fn, name, value)
    if compiles:
        torch.compiler.reset()
        model = torch.compile(model, backend="aot_eager")
        model(*inputs)
    assert_alike(stock, inputs, [], model)


def test_transformers_id_for_no_expert(device):
    stock = language_model("mixtral", device, **EXPERTS, experts_implementation="eager")[0].layers[0].mlp.experts
    ids = torch.tensor([[0, 4], [4, 4], [3, 1]], device=device)
    inputs = torch.randn(3, 32, device=device), ids, torch.rand(3, 2, device=device)
    model = ops.optimize(copy.deepcopy(stock))
    torch.testing.assert_close(model(*inputs), stock(inputs[0], ids % 4, inputs[2] * (ids < 4)), rtol=1e-4, atol=1e-4)


def test_dropout_between_the_layers_is_left_while_it_drops(device):
    stock, x = Mlp(16, 24, drop=(0.5, 0.0)).to(device), torch.randn(5, 16, device=device)
    model = ops.optimize(copy.deepcopy(stock))
    assert not step(model, x)[1]
    assert_alike(stock.eval(), [x], ["mlp"], model.eval())


def test_autocast_casts_no_weight(device):
    stock, x = Mlp(16, 24).to(device), torch.randn(5, 16, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert_alike(stock, [x], ["mlp"], tolerance=2**-5)


class Block(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.first, self.second, self.form = nn.Linear(16, 16), nn.Linear(16, 16, bias=form != "sparse"), form

    def forward(self, x):
        pre = self.first(x)
        hidden = F.relu(pre)
        if self.form == "wide second layer":
            return self.second(hidden.to(self.second.weight.dtype))
        y = self.second(hidden)
        return y * hidden if self.form == "reads hidden" else y * pre if self.form == "reads pre" else y


@pytest.mark.parametrize("form", ["plain", "reads hidden", "reads pre", "wide second layer", "hooked", "sparse"])
def test_near_misses(device, form):
    stock, x = Block(form).to(device), torch.randn(5, 16, device=device)
    if form == "wide second layer":  # as T5 keeps its own, against overflow
        stock.first.half()
        x = x.half()
    elif form == "hooked":
        stock.second.register_forward_hook(lambda layer, inputs, y: y * 2)
    elif form == "sparse":
        model = ops.optimize(stock)
        model.second.weight = nn.Parameter(model.second.weight.detach().to_sparse(), requires_grad=False)
        with torch.no_grad():
            assert not step(model, x)[1]
        return
    assert_alike(stock, [x], ["mlp"] * (form == "plain"), tolerance=2**-8)


def linears_run_by(model, *inputs):
    counts = step(model, *inputs, counted=LINEARS)[1]
    return tuple(counts[name] for name in LINEARS)


@pytest.mark.parametrize(
    ("name", "settings", "ran", "linears"),
    [
        ("llama", DECODER, ["gated_mlp"], (2, 0, 2)),
        ("qwen3", DECODER | {"attention_bias": True}, ["gated_mlp"], (2, 0, 2)),
        ("llama", DECODER | {"mlp_bias": True}, [], (4, 2, 2)),
        ("bert", SIZES, ["mlp"], (3, 0, 2)),
    ],
)
def test_layers_on_one_input_are_one_op(device, name, settings, ran, linears):
    stock, inputs = language_model(name, device, **settings)
    inputs = [inputs[0].repeat(20, 1)]  # enough for BERT's rule on the CPU
    assert linears_run_by(assert_alike(stock, inputs, ran), *inputs) == linears


class Projections(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.q, self.k, self.v, self.g = (nn.Linear(16, 16, bias=at % 2 == 0) for at in range(4))
        self.form = form

    def forward(self, x):
        x = x + 1
        q = self.q(x).tanh()
        if self.form == "writes the input":
            x = x.clone()
            q = q + self.g(x * 1)
            x.mul_(2)
        elif self.form == "writes a result":
            q = self.g(x)
            q *= 3
        elif self.form == "calls other code":
            q = q + _doubled_bias(self.v)
        elif self.form == "has a fourth":
            q = q + self.g(x)
        elif self.form == "makes a weight":
            return q + F.linear(x, self.k.weight * q.mean())
        k, v = self.k(x), self.v(x)
        return (q * k, v) if self.form == "returns two" else q * k + v


def _doubled_bias(layer):
    with torch.no_grad():
        layer.bias.fill_(2)
    return 1


@pytest.mark.parametrize(
    ("form", "most_together"),
    [
        *(("plain", 3), ("writes the input", 2), ("writes a result", 2), ("calls other code", 2)),
        *(("has a fourth", 3), ("makes a weight", 1)),
    ],
)
def test_later_layers_run_early_only_where_nothing_between_matters(device, form, most_together):
    stock, x = Projections(form).to(device), torch.randn(5, 16, device=device)
    counts = linears_run_by(assert_alike(stock, [x], []), x)
    assert max(at for at, count in enumerate(counts, 1) if count) == most_together


def test_a_layer_whose_result_is_unused_gets_no_gradient(device):
    model, x = ops.optimize(Projections("returns two").to(device)), torch.randn(5, 16, device=device)
    assert linears_run_by(model, x) == (0, 0, 1)
    model(x)[0].sum().backward()
    assert [layer.weight.grad is not None for layer in (model.q, model.k, model.v)] == [True, True, False]
    assert model.v.bias.grad is None


def test_layers_that_the_teller_declines_keep_their_biases_in_their_products(device, monkeypatch):
    monkeypatch.setattr(verdicts, "_ask_teller", lambda op, tensors, trains: None in tensors[0][0])
    stock, x = Projections("plain").to(device), torch.randn(5, 16, device=device)
    model = ops.optimize(copy.deepcopy(stock))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        y = model(x)
    assert Counter(event.name for event in profile.events())["aten::addmm"] == 2
    torch.testing.assert_close(y, stock(x))
