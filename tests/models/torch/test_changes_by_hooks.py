"""In real models, recognised or restructured, one layer's hook may change any other in the middle of a call."""

import copy

import pytest
import torch
import transformers
from diffusers.models import attention, resnet
from torch import nn
from torch.testing import assert_close
from transformers.models.bert.modeling_bert import BertSelfAttention
from transformers.models.t5.modeling_t5 import T5Attention

import lightop.torch as ops
from tests.models.torch.family import Family
from tests.models.torch.test_diffusers import UNET, VIDEO_UNET
from tests.models.torch.test_peft import adapted, base_model
from tests.models.torch.test_rules import BERT, T5
from tests.models.torch.test_timm import SWIN

pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("pytorch")]
IDS = torch.arange(2, 36).view(2, 17)
DECODER = Family("decoder", lambda: base_model("cpu", layers=3), lambda model, device: model(IDS).logits, frozenset())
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


class DropsItsQueries(BertSelfAttention):
    def forward(self, hidden_states):
        q = self.dropout(self.query(hidden_states))
        return q * self.key(hidden_states) + self.value(hidden_states), None


def test_projections_are_not_joined_across_another_part():
    stock, x = DropsItsQueries(transformers.BertConfig(hidden_size=8, num_attention_heads=2)).eval(), torch.randn(64, 8)
    pair = stock, ops.optimize(copy.deepcopy(stock))
    for layer in pair:
        layer.dropout.register_forward_hook(lambda *_, layer=layer: setattr(layer, "key", layer.value))
    assert_close(*(layer(x) for layer in pair))


def bend_the_position_biases(model):
    def bend(block, inputs):
        biases = {2, 5} if block.is_decoder else {2}
        return tuple(
            x * x.mean(-1, keepdim=True) + torch.arange(x.shape[3]) if i in biases else x for i, x in enumerate(inputs)
        )

    return [stack.block[1].register_forward_pre_hook(bend) for stack in (model.encoder, model.decoder)]


def make_an_attention_stock(model):
    for stack in (model.encoder, model.decoder):
        stack.block[1].layer[0].SelfAttention.__class__ = T5Attention


@pytest.mark.parametrize("change", [bend_the_position_biases, make_an_attention_stock])
@pytest.mark.parametrize(
    "name", ["encoder.block.0.layer.1", "encoder.block.0.layer.0.SelfAttention.o", "encoder.dropout"]
)
def test_t5s_position_bias_is_dense_for_code_that_a_hook_brings_in(name, change):
    assert_close(
        *(with_change(each, name, change, lambda model: T5.run(model, "cpu")) for each in T5.pair("cpu")),
        rtol=1e-4,
        atol=1e-4,
    )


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


class Adaptive(nn.Module):
    def forward(self, x, condition=0.0):
        return x.tanh() + condition


@pytest.mark.parametrize("kind", ["ada_norm", "ada_norm_continuous"])
def test_norms_that_become_adaptive(kind):
    def change(block):
        block.norm_type, block.norm2, block.norm3 = kind, Adaptive(), Adaptive()

    stock, x = attention.BasicTransformerBlock(8, 2, 4, cross_attention_dim=8), torch.randn(2, 5, 8)
    options = {"timestep": 2.0, "added_cond_kwargs": {"pooled_text_emb": 3.0}}
    pair = stock, ops.optimize(copy.deepcopy(stock))
    assert_close(*(with_change(each, "attn1", change, lambda block: block(x, **options)) for each in pair))


@pytest.mark.parametrize("name", ["conv1", "time_emb_proj", "conv2", "conv_shortcut"])
def test_a_residual_block_whose_biases_and_settings_change(name):
    def change(block):
        block.conv1.bias.add_(torch.arange(8))
        block.conv2.bias.add_(1)
        block.skip_time_act = True

    stock = resnet.ResnetBlock2D(in_channels=4, out_channels=8, temb_channels=3, groups=2)
    inputs = torch.randn(2, 3, 2, 4).movedim(-1, 1), torch.randn(2, 3)
    pair = stock, ops.optimize(copy.deepcopy(stock))
    assert_close(*(with_change(each, name, change, lambda block: block(*inputs)) for each in pair))


@pytest.mark.parametrize(
    ("use", "projection", "time"),
    [("default", None, (2, 8, 1, 1)), ("scale_shift", nn.Linear(3, 16), (2, 3)), ("none", nn.Linear(3, 8), (2, 3))],
)
def test_a_residual_block_whose_use_of_the_time_changes(use, projection, time):
    def change(block):
        block.time_embedding_norm, block.time_emb_proj = use, projection

    stock = resnet.ResnetBlock2D(in_channels=4, out_channels=8, temb_channels=3, groups=2)
    inputs = torch.randn(2, 3, 2, 4).movedim(-1, 1), torch.randn(time)
    pair = stock, ops.optimize(copy.deepcopy(stock))
    assert_close(*(with_change(each, "conv1", change, lambda block: block(*inputs)) for each in pair))
    assert_close(*(each(*inputs) for each in pair))


def test_an_adapter_that_its_base_rescales():
    def rescale(model):
        for layer in model.modules():
            if hasattr(layer, "scale_layer"):
                layer.scale_layer(3.0)

    pair = LORA.pair("cpu")
    name = next(name for name, _ in pair[0].named_modules() if name.endswith("v_proj.base_layer"))
    want, got = (with_change(model, name, rescale, lambda model: model(IDS).logits) for model in pair)
    assert_close(got, want, rtol=1e-4, atol=1e-4)


def test_a_norm_waits_for_an_adapted_projection_only_while_it_has_no_hook():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Qwen3Config(vocab_size=40, num_hidden_layers=1, use_cache=False, head_dim=16, **sizes)
    stock = adapted(transformers.Qwen3ForCausalLM(config))
    model, graphs = ops.optimize(copy.deepcopy(stock)), []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    assert_close(compiled(IDS).logits, stock(IDS).logits, rtol=1e-4, atol=1e-4)
    assert "rmsnorm_rope" in graphs[0].code

    def rescale(model):
        model.base_model.model.model.layers[0].self_attn.q_norm.weight.mul_(3)

    name = "base_model.model.model.layers.0.self_attn.v_proj.lora_B.default"
    want, got = (with_change(each, name, rescale, lambda model: model(IDS).logits) for each in (stock, model))
    assert_close(got, want, rtol=1e-4, atol=1e-4)
