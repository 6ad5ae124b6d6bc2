"""Rotary embeddings and the sums between layers, in transformers' decoders."""

import copy

import pytest
import torch
import transformers

import lightop.torch as ops

pytestmark = pytest.mark.usefixtures("pytorch")
LAYERS = 3


def pair(model_type, device):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=40, num_hidden_layers=LAYERS, head_dim=8, use_cache=False, pad_token_id=0, **sizes
    )
    stock = transformers.AutoModel.from_config(config).to(device).train()
    return stock, ops.optimize(copy.deepcopy(stock))


def step(model, length=17, **options):
    """The result, the gradients of the parameters, and those of any hidden states."""
    output = model(torch.arange(2, 2 + 2 * length, device=model.device).view(2, -1), **options)
    y = output.last_hidden_state
    loss = (y * torch.linspace(-1, 1, y.numel(), device=y.device).view_as(y).sin()).sum()
    return [y.detach(), *torch.autograd.grad(loss, [*model.parameters(), *(output.hidden_states or ())])]


def counts_of(fused, stock, **options):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        got = step(fused, **options)
    for own, wanted in zip(got, step(stock, **options), strict=True):
        torch.testing.assert_close(own, wanted, rtol=0, atol=2e-4 * wanted.abs().max().item())
    return {event.key.removeprefix("lightop::"): event.count for event in profile.key_averages()}


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma3_text"])
def test_each_sum_but_the_last_runs_in_a_norm(device, model_type):
    stock, fused = pair(model_type, device)
    for _ in range(2):
        assert counts_of(fused, stock)["rn_add_dropout"] == 2 * LAYERS - 1
    assert "the next layer's norm" in str(ops.explain(fused))


def test_hidden_states_get_their_whole_gradients(device, monkeypatch):
    # The hooks that record them make a layer take another variant, and a shared class may hold a less fused one.
    monkeypatch.setattr("lightop._fuse.classes._classes", {})
    stock, fused = pair("llama", device)
    step(fused)
    assert counts_of(fused, stock, output_hidden_states=True)["rn_add_dropout"] == LAYERS


def test_layers_are_still_checkpointed(device):
    stock, fused = pair("llama", device)
    step(fused)
    fused.gradient_checkpointing_enable({"use_reentrant": False})
    assert counts_of(fused, stock)["rope_bshd"] == 2 * LAYERS


@pytest.mark.parametrize(
    ("model_type", "op"), [pytest.param("llama", "rope_bshd", marks=pytest.mark.full), ("qwen3", "rmsnorm_rope_bshd")]
)
def test_it_compiles_whole_for_any_length(device, model_type, op):
    stock, fused = pair(model_type, device)
    torch.compiler.reset()
    fused.layers[0].compile(fullgraph=True, dynamic=True, backend="aot_eager")
    step(fused)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert counts_of(fused, stock, length=11)[op] == LAYERS
