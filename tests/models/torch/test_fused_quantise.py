"""`optimize` on a quantised model: a norm or a gated activation quantises for its readers, and nothing else changes."""

import collections
import contextlib
import copy
from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import lightop.torch as ops
from lightop._ops.quant_gemm.layers import QuantizedLinear
from tests.models.torch.quantised import distance, logits, tiny


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "lightop" and "quantize" in func.__name__:
            self.counts[func.__name__.partition(".")[0].removesuffix("_fp8")] += 1
        return func(*args, **kwargs or {})


def with_launches(function, *arguments):
    """The result and the quantised ops, of a call after the first."""
    function(*arguments)
    with Launches() as launches:
        return function(*arguments), dict(launches.counts)


def optimised_apart(model):
    """A copy in which each layer quantises for itself."""
    with mock.patch.object(QuantizedLinear, "_row_dtype", None):
        return ops.optimize(copy.deepcopy(model))


def assert_same(got, want, device="cpu"):
    """A GPU's two kinds of norm add up in different orders, so a few codes may differ."""
    assert got.dtype == want.dtype
    assert distance(got, want) <= (0.02 if device == "cuda" else 0)


@pytest.mark.parametrize(
    ("scheme", "dtype"), [("w8a8", torch.float32), ("w4a8", torch.bfloat16), ("fp8", torch.bfloat16)], ids=str
)
def test_only_attentions_result_is_quantised_by_its_layer(device, scheme, dtype):
    model = ops.quantize(tiny("llama", dtype, num_hidden_layers=2).to(device), scheme, verbose=False)
    want, apart = with_launches(logits, optimised_apart(model))
    got, fused = with_launches(logits, ops.optimize(model))
    assert apart == {"quantized_linear": 14}
    assert fused == {"rmsnorm_quantize": 4, "glu_quantize": 2, "quantized_gemm": 12, "quantized_linear": 2}
    assert_same(got, want, device)
    assert "residual + the next layer's norm" in str(ops.explain(model))


def test_quantize_may_come_last_and_a_checkpoint_fuses_alike(tmp_path):
    model = ops.optimize(tiny("llama"))
    logits(model)
    ops.quantize(model, "w8a8", verbose=False).save_pretrained(tmp_path)
    for each in (model, ops.optimize(ops.load_quantized(tmp_path))):
        counts = {"rmsnorm_quantize": 2, "glu_quantize": 1, "quantized_gemm": 6, "quantized_linear": 1}
        assert with_launches(logits, each)[1] == counts


def test_lora_gets_float_rows():
    model = ops.quantize(tiny("llama"), "w8a8", verbose=False)
    config = peft.LoraConfig(target_modules=["v_proj", "down_proj"], init_lora_weights=False)
    apart, tuned = (peft.get_peft_model(each, config).eval() for each in (optimised_apart(model), ops.optimize(model)))
    tuned.load_state_dict(apart.state_dict())
    with mock.patch.object(QuantizedLinear, "_row_dtype", None):
        want = logits(apart)
    got, counts = with_launches(logits, tuned)
    assert counts == {"rmsnorm_quantize": 1, "quantized_gemm": 2, "quantized_linear": 5}
    assert_same(got, want)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x, **options):
        return (self.first(x) - self.second(x)).view(x.size(0), *x.shape[1:])


class Block(nn.Module):
    def __init__(self, heads=Heads):
        super().__init__()
        self.norm, self.heads, self.up, self.down = nn.LayerNorm(32), heads(), nn.Linear(32, 80), nn.Linear(40, 32)

    def forward(self, x, residual):
        total = x + residual
        value, gate = self.up(self.heads(self.norm(total))).chunk(2, -1)
        return self.down(value * F.gelu(gate)) * total


FUSED = {"layernorm_quantize": 1, "bias_glu_quantize": 1, "quantized_gemm": 3, "quantized_linear": 1}
FLOAT_HEADS = {"bias_glu_quantize": 1, "quantized_gemm": 1, "quantized_linear": 3}


def block(heads=Heads, scheme="w8a8", **options):
    torch.manual_seed(0)
    return ops.quantize(Block(heads).eval().requires_grad_(False), scheme, verbose=False, **options)


def inputs(device="cpu"):
    return torch.randn(2, 2, 3, 32, generator=torch.Generator().manual_seed(1)).to(device).unbind()


def assert_as_apart(model, counts, change=lambda model: None, context=contextlib.nullcontext, device="cpu"):
    apart, fused = optimised_apart(model), ops.optimize(model)
    change(apart), change(fused)
    with context():
        with mock.patch.object(QuantizedLinear, "_row_dtype", None):
            want = apart(*inputs(device))
        got, launches = with_launches(fused, *inputs(device))
    assert launches == counts
    assert_same(got, want, device)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_layer_norm_and_gated_halves(device, autocast):
    narrowed = lambda: torch.autocast(device, torch.bfloat16, autocast)  # noqa: E731
    assert_as_apart(block().to(device), FUSED, context=narrowed, device=device)


def test_torch_compile_fuses_alike(device):
    model = ops.optimize(block(scheme="fp8").to(device))
    targets = []

    def backend(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    assert_same(torch.compile(model, fullgraph=True, backend=backend)(*inputs(device)), model(*inputs(device)), device)
    assert sum("quantized_gemm" in each for each in targets) == 3


class ReadsValues(Heads):
    def forward(self, x):
        return self.first(x) + self.second(x) + x


class ReadsAView(Heads):
    def forward(self, x):
        return self.first(x) + self.second(x.flatten(0, 1)).view(x.shape)


class ReadsTheDtype(Heads):
    def forward(self, x):
        return (self.first(x) + self.second(x)).to(x.dtype)


class KeepsIt(Heads):
    def forward(self, x):
        self.last = x
        return self.first(x) + self.second(x)


@pytest.mark.parametrize("heads", [ReadsValues, ReadsAView, ReadsTheDtype, KeepsIt])
def test_any_other_reader_gets_floats(heads):
    assert_as_apart(block(heads), FLOAT_HEADS)


class ReadsUnderAnotherName(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.same, self.linear = nn.LayerNorm(32), nn.Identity(), nn.Linear(32, 32)

    def forward(self, x, residual):
        y = self.norm(x + residual)
        return self.linear(self.same(y)) + y


def test_a_reader_of_the_same_tensor_under_another_name_gets_floats():
    model = ops.quantize(ReadsUnderAnotherName().eval().requires_grad_(False), "w8a8", verbose=False)
    assert_as_apart(model, {"quantized_linear": 1})


@pytest.mark.parametrize("scheme", [None, "w4a16", "fp8"])
def test_readers_that_quantise_differently_get_floats(scheme):
    model = block(exclude="heads.second")
    if scheme:
        ops.quantize(model, scheme, verbose=False)
    assert_as_apart(model, FLOAT_HEADS | {"quantized_linear": 3 if scheme else 2})


def with_floats(model):
    model.heads.second.activation_bits = 16


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.norm.register_forward_hook(lambda layer, given, y: 2 * y),
        lambda model: model.heads.register_forward_pre_hook(lambda layer, given: 2 * given[0]),
        lambda model: model.heads.second.register_forward_hook(lambda layer, given, y: y + given[0]),
        lambda model: setattr(model.heads.first, "forward", lambda x, old=model.heads.first.forward: old(2 * x)),
        with_floats,
    ],
    ids=["after_the_norm", "before_a_part", "after_a_reader", "patched", "activation_bits"],
)
def test_a_later_hook_or_patch_gets_floats(change):
    assert_as_apart(block(scheme="w4a8"), FLOAT_HEADS, change)


class Activated(Heads):
    def __init__(self):
        super().__init__()
        self.between = nn.Sequential(nn.Tanh())

    def forward(self, x):
        return self.between(self.first(x)) - self.second(x)


def doubling(layer):
    """Hooks the layer for its next call."""
    hook = layer.register_forward_pre_hook(lambda _, given: (hook.remove(), 2 * given[0])[1])


def test_a_reader_that_a_hook_may_change_gets_floats():
    def change(model):
        model.heads.between[0].register_forward_hook(lambda *_: doubling(model.heads.second))

    assert_as_apart(block(Activated), FUSED)
    assert_as_apart(block(Activated), FLOAT_HEADS, change)


class HooksByAFunction(Heads):
    def forward(self, x):
        doubling(self.second)
        return self.first(x) - self.second(x)


class HooksByAMethod(Heads):
    def start(self, x):
        y = self.first(x)
        doubling(self.second)
        return y

    def forward(self, x):
        return self.start(x) - self.second(x)


class CallsBack(Heads):
    def forward(self, x, callback=doubling):
        if x.ndim > 1:
            callback(self.second)
        return self.first(x) - self.second(x)


class Replaces(Heads):
    def forward(self, x):
        y, second = self.first(x), self.second
        self.second = nn.Tanh()
        y = y - self.second(x)
        self.second = second
        return y - self.second(y)


class Meddler(nn.Module):
    def __init__(self, sibling):
        super().__init__()
        self.siblings = [sibling]

    def forward(self, x):
        self.siblings[0]._modules["second"].register_forward_pre_hook(lambda _, given: given[0].tanh())
        return x


class HooksByAPart(Activated):
    def __init__(self):
        super().__init__()
        self.between = Meddler(self)


def test_a_reader_that_another_part_changes_gets_floats():
    model = block(HooksByAPart)
    assert_same(ops.optimize(copy.deepcopy(model))(*inputs()), optimised_apart(model)(*inputs()))


@pytest.mark.parametrize("heads", [HooksByAFunction, HooksByAMethod, CallsBack, Replaces])
def test_a_reader_that_the_code_changes_gets_floats(heads):
    assert_as_apart(block(heads), FLOAT_HEADS)


def test_derivatives_pass_through_float_rows():
    def derivatives(model):
        x, residual = inputs()
        model(x, residual)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(x, residual), residual)).tangent
        return torch.stack([tangent, *torch.autograd.grad(model(x.requires_grad_(), residual).sum(), x)])

    want = derivatives(block())
    assert distance(derivatives(ops.optimize(block())), want) < 1e-4
