"""optimize finds a computation in its rarer spellings and places, and leaves their near misses."""

import copy
import functools
import importlib.util
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.activations import ACT2FN

import lightop.torch as ops
from tests.models.torch.family import called_ops

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.usefixtures("pytorch"),
    pytest.mark.filterwarnings("ignore:lightop.optimize found nothing"),
]
WIDTH, GELU = 8, nn.GELU()


class Spelled(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(WIDTH))

    def forward(self, x):
        return self.function(x, self.weight)


def group_norm(x, w):
    groups = x.view(x.shape[0], 2, -1, *x.shape[2:])
    mean, variance = groups.mean([2, 3, 4], keepdim=True), groups.var((2, 3, 4), unbiased=False, keepdim=True)
    return ((groups - mean) / (variance + 0.1).sqrt()).view(x.shape) * w


def over_other_axes(x, w):
    return (x - x.mean((2, 3), keepdim=True)) / (x.var((1, 3), unbiased=False, keepdim=True) + 0.1).sqrt()


def unsqueezed(x, w):
    return x * (x.square().mean(1, keepdim=True) + 0.1).rsqrt() * w.unsqueeze(-1).unsqueeze(-1)


def unsqueezed_in_front(x, w):
    return x * (x.square().mean(1, keepdim=True) + 0.1).rsqrt() * w.unsqueeze(0).unsqueeze(-1)


def across_memory(x, w):
    x = x.transpose(1, 3)
    return (x * (x.square().mean(-1, keepdim=True) + 0.1).rsqrt() * (1 + w)).transpose(1, 3).view(-1)


def importing(x, w):
    if x.is_meta:
        import a_vendors_kernels

        return a_vendors_kernels.rms_norm(x, w)
    from math import e as scale

    return x * (x.square().mean(-1, keepdim=True) + 0.1).rsqrt() * w + scale


SPELLINGS = {
    "sum / size": (lambda x, w: x * (x.pow(2).sum(-1, keepdim=True) / x.size(-1) + 0.1).rsqrt() * w, "rmsnorm"),
    "sum / another count": (lambda x, w: x * (x.pow(2).sum(-1, keepdim=True) / 3 + 0.1).rsqrt() * w, "rmsnorm"),
    "unit vectors": (lambda x, w: x / torch.sqrt((x * x).sum(dim=-1, keepdim=True) + 0.1), "l2_normalize"),
    "norm()": (lambda x, w: x / x.norm(dim=-1, keepdim=True), "l2_normalize"),
    "normalize, which clamps": (lambda x, w: F.normalize(x, dim=-1, eps=30.0), "l2_normalize"),
    "normalize the channels": (lambda x, w: F.normalize(x), "l2_normalize_columns"),
    "normalize in memory's order": (
        lambda x, w: F.normalize(x.transpose(1, 3)).transpose(1, 3).view(-1),
        "l2_normalize",
    ),
    "RMS across memory": (across_memory, "l2_normalize_columns"),
    "GELU in memory's order": (lambda x, w: F.gelu(x.transpose(1, 3)).transpose(1, 3).view(-1), "bias_act"),
    "soft cap": (lambda x, w: torch.tanh(x / 1.5) * 1.5, "bias_act"),
    "a base's forward": (lambda x, w: nn.GELU.forward(GELU, x), "bias_act"),
    "an activation by its name": (lambda x, w: ACT2FN["silu"](x * 2) * x, "swiglu"),
    "tanh with two scales": (lambda x, w: torch.tanh(x / 1.5) * 2.5, None),
    "a steeper softplus": (lambda x, w: F.softplus(x + w, beta=2), None),
    "normalize by another norm": (lambda x, w: F.normalize(x, p=1), None),
    "last axis from the front": (lambda x, w: x * (x.square().mean(3, keepdim=True) + 0.1).rsqrt() * w, "rmsnorm"),
    "group norm": (group_norm, "layernorm"),
    "unsqueezed weight": (unsqueezed, "rmsnorm"),
    "weight along the height": (unsqueezed_in_front, "rmsnorm"),
    "import": (importing, "rmsnorm"),
    "sum / tensor": (lambda x, w: x * (x.pow(2).sum(-1, keepdim=True) / w.exp() + 0.1).rsqrt(), None),
    "sum over another axis": (lambda x, w: x / torch.sqrt((x * x).sum(dim=2, keepdim=True) + 0.1), None),
    "norm(1)": (lambda x, w: x / x.norm(1, dim=-1, keepdim=True), None),
    "middle axis": (lambda x, w: x * (x.square().mean(2, keepdim=True) + 0.1).rsqrt() * w, None),
    "mean and variance disagree": (over_other_axes, None),
}


def assert_alike(model, stock, x, tolerance=1e-4):
    outcomes = []
    for each in (model, stock):
        y = each(leaf := x.clone().requires_grad_())
        incoming = torch.linspace(-1, 2, y.numel()).view_as(y).to(y.dtype)
        outcomes.append([y, *torch.autograd.grad(y, [leaf, *each.parameters()], incoming, materialize_grads=True)])
    for ours, theirs in zip(*outcomes, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * float(theirs.detach().abs().max()))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_or_its_near_miss(name, dtype, tolerance):
    torch.manual_seed(0)
    function, op = SPELLINGS[name]
    stock, x = Spelled(function).to(dtype), torch.randn(2, WIDTH, WIDTH, WIDTH, dtype=dtype)
    model = ops.optimize(copy.deepcopy(stock))
    assert called_ops(lambda: model(x)) == ({op} if op else set())
    assert_alike(model, stock, x, tolerance)


def test_a_loop_that_counts_its_layers():
    class Perceptron(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

        def forward(self, x):
            for index, layer in enumerate(self.layers):
                x = F.silu(layer(x)) if index < len(self.layers) - 1 else layer(x)
            return x * index

    stock, x = Perceptron(), torch.randn(4, WIDTH)
    model = ops.optimize(copy.deepcopy(stock))
    assert called_ops(lambda: model(x))
    assert_alike(model, stock, x)
    for each in (stock, model):
        del each.layers[0]
    assert_alike(model, stock, x)


def in_chunks(function, x):
    return torch.cat([function(chunk) for chunk in x.chunk(2)])


class Chunked(nn.Module):
    def __init__(self):
        super().__init__()
        self.act = nn.SiLU()

    def gated(self, x):
        gate, up = x.chunk(2, dim=-1)
        return self.act(gate) * up

    def forward(self, x):
        return in_chunks(self.gated, x)


class Caller(nn.Module):
    def __init__(self):
        super().__init__()
        self.part = Chunked()

    def forward(self, x):
        return self.part.gated(x)


@pytest.mark.parametrize("make", [Chunked, Caller])
def test_a_method_that_forward_does_not_call_itself(make, monkeypatch):
    stock, x = make(), torch.randn(4, WIDTH)
    model = ops.optimize(copy.deepcopy(stock))
    assert "gated halves in gated" in str(ops.explain(model))
    for each in (model, pickle.loads(pickle.dumps(model)), ops.optimize(model)):
        assert called_ops(functools.partial(each, x)) == {"bias_swiglu"}
        assert_alike(each, stock, x)
    assert_alike(torch.compile(model, backend="aot_eager", fullgraph=True), stock, x)

    monkeypatch.setattr(Chunked, "gated", lambda self, x: x * 3)
    assert torch.equal(model(x), x * 3)


def test_a_file_that_python_warns_of_is_read_quietly(tmp_path):
    lines = ["import torch", r"PATTERN = '\d'", "class Gated(torch.nn.Module):", "    def forward(self, x):"]
    (tmp_path / "model.py").write_text("\n".join([*lines, "        return x * torch.sigmoid(1.702 * x)\n"]))
    spec = importlib.util.spec_from_file_location("model", tmp_path / "model.py")
    with pytest.warns((DeprecationWarning, SyntaxWarning), match="escape sequence"):
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert [entry.fused for entry in ops.explain(ops.optimize(module.Gated()))] == [True]


class WithPartial(nn.Module):
    def __init__(self, function, **settings):
        super().__init__()
        self.linear, self.last = nn.Linear(WIDTH, WIDTH), functools.partial(function, **settings)

    def forward(self, x):
        return self.last(self.linear(x))


def test_layers_with_equal_partials_share_their_code_until_one_changes():
    stock = nn.Sequential(*(WithPartial(F.leaky_relu, negative_slope=0.2) for _ in range(3)))
    model, x = ops.optimize(copy.deepcopy(stock)), torch.randn(4, WIDTH)
    assert type(model[0]) is type(model[2]) is not WithPartial
    assert called_ops(lambda: model(x)) == {"bias_act"}
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), stock(x))
    for each in (stock, model):
        each[0].last.keywords["negative_slope"] = 0.7
        each[1].last = functools.partial(F.elu, alpha=0.2)
        del each[2].last.keywords["negative_slope"]
    torch.testing.assert_close(model(x), stock(x))


def test_layers_keep_the_tensors_of_their_own_partials():
    stock = nn.Sequential(
        *(WithPartial(F.layer_norm, normalized_shape=(WIDTH,), weight=torch.randn(WIDTH)) for _ in "ab")
    )
    x = torch.randn(4, WIDTH)
    torch.testing.assert_close(ops.optimize(copy.deepcopy(stock))(x), stock(x))
