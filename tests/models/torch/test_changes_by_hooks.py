"""In real models, recognised or restructured, one layer's hook may change any other in the middle of a call."""

import copy

import pytest
import torch
from diffusers.models import attention
from torch import nn
from torch.testing import assert_close

import lightop.torch as ops
from tests.models.torch.family import Family
from tests.models.torch.test_diffusers import UNET, VIDEO_UNET
from tests.models.torch.test_peft import adapted, base_model
from tests.models.torch.test_rules import BERT, T5
from tests.models.torch.test_timm import SWIN

pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("pytorch")]
IDS = torch.arange(2, 36).view(2, 17)
DECODER = Family("decoder", lambda: base_model("cpu"), lambda model, device: model(IDS).logits, frozenset())
LORA = Family("lora", lambda: adapted(base_model("cpu")), DECODER.run, frozenset())


def distort(layer, inputs, y):
    return y + y.tanh() / 4 if isinstance(y, torch.Tensor) and y.is_floating_point() else None


def hook_each_leaf(model):
    return [layer.register_forward_hook(distort) for layer in model.modules() if not list(layer.children())]


def hook_globally(model):
    return [nn.modules.module.register_module_forward_hook(lambda m, x, y: None if m._modules else distort(m, x, y))]


def with_change(model, name, change, run):
    """The first call of the layer of that name makes the change, which returns the hooks that it adds."""
    added = []

    def once(*_):
        first.remove()
        added.extend(change(model) or ())

    first = model.get_submodule(name).register_forward_hook(once)
    try:
        with torch.no_grad():
            return run(model)
    finally:
        for each in (first, *added):
            each.remove()


def one_of_each_kind(model):
    """Names of layers, by their own name and their parent's class."""
    kinds = {}
    for name, parent in model.named_modules():
        for own, _ in parent.named_children():
            kinds.setdefault((type(parent), own), f"{name}.{own}".lstrip("."))
    return kinds.values()


@pytest.mark.parametrize("change", [hook_each_leaf, hook_globally])
@pytest.mark.parametrize("family", [BERT, T5, DECODER, LORA, SWIN, UNET, VIDEO_UNET], ids=str)
def test_hooks_that_a_hook_adds(monkeypatch, family, change):
    monkeypatch.setattr("lightop._fuse.classes._classes", {})
    monkeypatch.setattr("lightop._fuse.classes._MOST_VARIANTS", 1000)
    pair = family.pair("cpu")
    for name in one_of_each_kind(pair[0]):
        want, got = (with_change(model, name, change, lambda model: family.run(model, "cpu")) for model in pair)
        assert_close(got, want, rtol=1e-4, atol=1e-4, msg=lambda text, name=name: f"{name}: {text}")


def add_norms(block):
    block.attn2.norm_q, block.attn2.norm_k, block.attn2.norm_cross = nn.Tanh(), nn.Sigmoid(), nn.LayerNorm(6)


def restructure(block):
    block.pos_embed, block.norm3, block.only_cross_attention = nn.Tanh(), nn.RMSNorm(8), False
    block.set_chunk_feed_forward(1)


@pytest.mark.parametrize("change", [add_norms, restructure])
@pytest.mark.parametrize("name", ["norm1", "attn1", "attn2.to_q", "attn2.to_v"])
def test_a_diffusion_block_that_is_rebuilt(name, change):
    stock, x, context = (
        attention.BasicTransformerBlock(8, 2, 4, cross_attention_dim=6),
        *map(torch.randn, [(2, 5, 8), (2, 3, 6)]),
    )
    pair = stock, ops.optimize(copy.deepcopy(stock))
    assert_close(*(with_change(each, name, change, lambda block: block(x, None, context)) for each in pair))


def test_an_adapter_that_its_base_rescales():
    def rescale(model):
        for layer in model.modules():
            if hasattr(layer, "scale_layer"):
                layer.scale_layer(3.0)

    pair = LORA.pair("cpu")
    name = next(name for name, _ in pair[0].named_modules() if name.endswith("v_proj.base_layer"))
    want, got = (with_change(model, name, rescale, lambda model: model(IDS).logits) for model in pair)
    assert_close(got, want, rtol=1e-4, atol=1e-4)
