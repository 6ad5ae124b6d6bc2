"""optimize runs feed-forward blocks and experts on lightop's GEMM, and leaves those that it would change."""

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


def step(model, *inputs):
    """The first result, every parameter's gradient, and how often each of the blocks' ops ran."""
    torch.manual_seed(1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        y = model(*inputs)
    y = y if torch.is_tensor(y) else y[0]
    incoming = torch.randn(y.shape, generator=torch.Generator().manual_seed(2)).to(y)
    parameters = list(model.parameters())
    grads = torch.autograd.grad(y, parameters, incoming, materialize_grads=True) if y.requires_grad else ()
    names = [event.name.removeprefix("lightop::") for event in profile.events() if not event.name.startswith("aten")]
    return [y, *grads], Counter(name for name in names if name in OPS)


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


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", ["bert", "qwen3_moe"])
def test_compiled_whole(device, name):
    stock, inputs = language_model(
        name, device, **(SIZES if name == "bert" else EXPERTS | {"moe_intermediate_size": 24})
    )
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
