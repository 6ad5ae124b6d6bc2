"""The handwritten rules: how they are proved, and that they change nothing but speed."""

import copy
import functools
import importlib
import types

import pytest
import torch
import torch.nn.functional as F
from diffusers.models import attention_processor, resnet
from timm.models import swin_transformer as swin
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close
from transformers.models.bert.modeling_bert import BertSelfAttention
from transformers.models.t5 import modeling_t5 as t5

import lightop.torch as ops
from lightop._fuse import proof
from lightop._fuse.kit import stock_class
from lightop.torch import _rules
from tests.models.torch.family import Family, assert_same_results, called_ops
from tests.models.torch.test_diffusers import UNET, VIDEO_UNET
from tests.models.torch.test_huggingface import FAMILIES, bert, logits, tokens
from tests.models.torch.test_timm import SWIN

pytestmark = pytest.mark.cpu
T5 = FAMILIES["t5"]
BERT = Family("bert", bert, lambda model, device: model(**tokens(device, 64)).logits, frozenset())


def distorted(function):
    @functools.wraps(function)
    def patch(*arguments, **options):
        y = function(*arguments, **options)
        return y.tanh() if isinstance(y, torch.Tensor) else (y[0].tanh(), *y[1:])

    return patch


def swap_of(name):
    importlib.import_module(f"{_rules.__name__}.{_rules._FAMILIES[name]}")
    module, _, cls = name.rpartition(".")
    stock = getattr(importlib.import_module(module), cls)
    return stock, _rules.SWAPS[stock]


@pytest.fixture
def patches_are_releases(monkeypatch):
    monkeypatch.setattr(proof, "is_from", lambda packages, function: True)


@pytest.mark.parametrize("name", _rules._FAMILIES, ids=lambda name: name.rpartition(".")[2])
def test_each_rule_is_proved(device, name):
    assert swap_of(name)[1].objection_to_code() is None


@pytest.mark.usefixtures("patches_are_releases")
@pytest.mark.parametrize(
    ("rule", "method"),
    [
        *((name, "forward") for name in ("Attention", "BasicTransformerBlock", "AlphaBlender", "Upsample2D")),
        *((name, "forward") for name in ("ResnetBlock2D", "TemporalResnetBlock", "PatchMerging", "T5Attention")),
        ("Transformer2DModel", "_operate_on_continuous_inputs"),
        ("Transformer2DModel", "_get_output_for_continuous_inputs"),
        ("TransformerSpatioTemporalModel", "forward"),
        ("SwinTransformerBlock", "_attn"),
        ("T5Stack", "compute_bias"),
    ],
)
def test_a_release_that_computes_something_else_is_found_out(device, monkeypatch, rule, method):
    stock, swap = swap_of(next(name for name in _rules._FAMILIES if name.endswith(f".{rule}")))
    owner = t5.T5Attention if rule == "T5Stack" else stock
    function = getattr(owner, method)
    with monkeypatch.context() as patch:
        patch.setattr(owner, method, distorted(function))
        assert swap.objection_to_code() == proof.DIFFERS
    assert swap.objection_to_code() is None


def with_an_argument(self, x, keep_size=False): ...


def raising(self, x):
    raise KeyError("gone")


def detaching(self, x, forward=swin.PatchMerging.forward):
    return forward(self, x.detach())


@pytest.mark.usefixtures("patches_are_releases")
@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (with_an_argument, "takes other arguments"),
        (raising, "raised KeyError on this release: 'gone'"),
        (lambda self, x: detaching(self, x), "another result"),
    ],
)
def test_a_layer_whose_rule_is_not_proved_is_left_with_the_reason(device, monkeypatch, forward, reason):
    monkeypatch.setattr(swin.PatchMerging, "forward", forward)
    layer = ops.optimize(swin.PatchMerging(4))
    assert stock_class(type(layer)) is swin.PatchMerging  # the release's own code may still be recognised
    assert reason in str(ops.explain(layer))
    if reason == "another result":
        x = torch.randn(2, 4, 4, 4, requires_grad=True)
        y = layer(x)
        assert_close(y, forward(layer, x))
        y.sum().backward()
        assert x.grad is None


def test_a_setting_that_no_probe_had_is_left(device):
    block = resnet.ResnetBlock2D(in_channels=4, groups=2)
    block.time_embedding_norm = "later"
    assert "not proved for its time_embedding_norm" in str(ops.explain(ops.optimize(block)))


@pytest.mark.usefixtures("patches_are_releases")
def test_a_probe_is_apart_from_its_caller(device, monkeypatch):
    layer, seen, forward = swin.PatchMerging(4), [], swin.PatchMerging.forward
    monkeypatch.setattr(swin.PatchMerging, "forward", lambda self, x: seen.append(self is layer) or forward(self, x))
    state, hook = torch.get_rng_state(), nn.modules.module.register_module_forward_hook(lambda *_: seen.append("hook"))
    with hook, torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        ops.optimize(layer)
        assert hook.id in nn.modules.module._global_forward_hooks
    assert seen == [False]
    assert type(layer) is not swin.PatchMerging
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("family", "owner", "name"),
    [
        (BERT, BertSelfAttention, "forward"),
        (BERT, nn.Linear, "forward"),
        (T5, t5.T5Attention, "forward"),
        (T5, t5.T5Attention, "compute_bias"),
        (T5, F, "scaled_dot_product_attention"),
        (SWIN, swin.WindowAttention, "_get_rel_pos_bias"),
        (SWIN, swin, "window_reverse"),
        (SWIN, nn.Linear, "forward"),
        (SWIN, F, "layer_norm"),
        (UNET, resnet.ResnetBlock2D, "forward"),
        (UNET, attention_processor.AttnProcessor2_0, "__call__"),
        (UNET, nn.Conv2d, "_conv_forward"),
        (UNET, F, "group_norm"),
        (UNET, F, "layer_norm"),
        (VIDEO_UNET, nn.Conv3d, "_conv_forward"),
        (VIDEO_UNET, F, "layer_norm"),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_a_patch_takes_effect_before_or_after(device, monkeypatch, family, owner, name):
    stock, fused_first = family.pair(device)
    unpatched = family.run(stock, device)
    monkeypatch.setattr(owner, name, distorted(getattr(owner, name)))
    want = family.run(stock, device)
    assert not torch.allclose(want, unpatched, rtol=1e-4, atol=1e-4)
    for model in (fused_first, ops.optimize(stock)):
        assert_close(family.run(model, device), want, rtol=1e-4, atol=1e-4)
    monkeypatch.undo()
    assert_close(family.run(fused_first, device), unpatched, rtol=1e-4, atol=1e-4)


def test_a_patch_of_one_convolution_takes_effect(device):
    pair = UNET.pair(device)
    for model in pair:
        conv = model.mid_block.resnets[0].conv1
        conv._conv_forward = distorted(conv._conv_forward)
    assert_close(*(UNET.run(model, device) for model in pair), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", [BERT, T5, SWIN, UNET], ids=str)
def test_a_hook_on_every_layer_sees_the_stock_calls(device, family):
    def calls(model):
        seen = []
        family.run(model, device)
        with nn.modules.module.register_module_forward_hook(lambda layer, *_: seen.append(type(layer).__name__)):
            y = family.run(model, device)
        return [name.removeprefix("First").removeprefix("Last") for name in seen], y

    (want, stock_y), (got, y) = map(calls, family.pair(device))
    assert got == want
    assert torch.equal(y, stock_y)


def penalty(model, x):
    (grad,) = torch.autograd.grad(model(x.requires_grad_()).square().sum(), x, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "transform",
    [
        lambda model, x: torch.func.jvp(model, (x,), (x,)),
        lambda model, x: torch.vmap(torch.func.grad(lambda image: model(image[None]).square().sum()))(x),
        lambda model, x: torch.jit.trace(model, x)(x + 1),
        lambda model, x: torch.jit.script(model)(x),
        lambda model, x: torch.fx.symbolic_trace(model)(x),
        penalty,
    ],
    ids=["jvp", "per-sample gradients", "trace", "script", "fx", "gradient penalty"],
)
def test_transforms(device, transform):
    (stock, fused), x = (model.eval() for model in SWIN.pair(device)), torch.randn(2, 3, 16, 24)
    parts = list(fused.modules())
    assert_close(transform(fused, x), transform(stock, x), rtol=1e-3, atol=1e-4)
    assert list(fused.modules()) == parts
    assert "permute" in called_ops(lambda: fused(x))


def position_bias_axes(model):
    seen = []

    def hook(layer, arguments, results):
        seen.append(results[1].dim())

    as_pytorchs = types.FunctionType(hook.__code__, vars(torch), closure=hook.__closure__)  # others get the dense form
    with model.encoder.block[0].register_forward_hook(as_pytorchs):
        logits(model, "cpu")
    return seen[0]


def append_a_block(stack):
    torch.manual_seed(1)
    stack.block.append(t5.T5Block(stack.config, layer_idx=2))


def hook_a_block(stack):
    stack.block[1].register_forward_pre_hook(lambda _, inputs: (*inputs[:2], inputs[2].flip(1), *inputs[3:]))


def hook_a_leaf(stack):
    stack.block[0].layer[1].dropout.register_forward_hook(lambda *_: None)


def add_a_layer_of_ones_own(stack):
    stack.block[0].layer[1].dropout = type("Own", (torch.nn.Module,), {"forward": lambda self, x: x})()


def wrap_a_block(stack):
    stack.block[1] = checkpoint_wrapper(stack.block[1])


def record_outputs(stack):
    stack(**tokens("cpu"), output_hidden_states=True)


@pytest.mark.parametrize(
    ("change", "axes"),
    [
        *((change, 4) for change in (append_a_block, hook_a_block, hook_a_leaf, add_a_layer_of_ones_own)),
        *((change, 2) for change in (wrap_a_block, record_outputs)),
    ],
)
def test_t5s_bias_is_relative_only_while_every_reader_takes_that(device, change, axes):
    stock, fused = T5.pair(device)
    assert position_bias_axes(fused) == 2
    change(stock.encoder), change(fused.encoder)
    assert position_bias_axes(fused) == axes
    assert_same_results(T5.results(fused, device), T5.results(stock, device))
    assert (
        len(
            fused(**tokens(device), labels=tokens(device)["input_ids"], output_hidden_states=True).decoder_hidden_states
        )
        == 3
    )


@pytest.mark.parametrize("change", [hook_a_block, hook_a_leaf, record_outputs])
def test_t5_with_hooks_compiles_whole(device, change):
    stock, fused = T5.pair(device)
    change(stock.encoder), change(fused.encoder)
    torch.compiler.reset()
    fused.compile(backend="aot_eager", fullgraph=True)
    assert_close(logits(fused, device), logits(stock, device), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "name"),
    [(T5, "encoder.block.1"), (T5, "encoder"), (UNET, "conv_out"), (UNET, "*.norm2"), (SWIN, "*.qkv")],
    ids=str,
)
def test_excluding_later_is_as_excluding_at_first(device, family, name):
    stock, fused = family.pair(device)
    family.run(fused, device)
    at_first, later = (ops.optimize(model, exclude=name) for model in (copy.deepcopy(stock), fused))
    got, _, want = (family.run(model, device) for model in (later, at_first, stock))
    assert ops.explain(later) == ops.explain(at_first)
    assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert got.stride() == want.stride()
    ops.restore(later)
    assert [(type(a), *vars(a)) for a in later.modules()] == [(type(a), *vars(a)) for a in stock.modules()]


def test_the_report_names_what_a_rule_absorbs(device):
    details = {entry.name: entry.detail for entry in ops.explain(UNET.pair(device)[1])}
    block = "mid_block.resnets.0"
    assert details[f"{block}.norm1"] == details[f"{block}.nonlinearity"] == "in its ResnetBlock2D"
