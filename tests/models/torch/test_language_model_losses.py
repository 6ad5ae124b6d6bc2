"""optimize on transformers' language models: their loss, with and without its logits, and their routers."""

import copy
import functools

import pytest
import torch
import transformers
from transformers.loss import loss_utils

import lightop.torch as ops
from tests.models.pickles import through_pickle
from tests.models.torch.family import assert_same_results, called_ops

VOCABULARY = 1100
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
GROUPED = {**SIZES, "num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 3}
DEEPSEEK = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 0, "num_key_value_heads": 4}
DEEPSEEK |= {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
SETTINGS = {
    "Llama": {**GROUPED, "tie_word_embeddings": True},
    "Gemma2": {**GROUPED, "final_logit_softcapping": 0.5},
    "Cohere": {**GROUPED, "logit_scale": 4.0},
    "Granite": {**GROUPED, "logits_scaling": 0.3},
    "Phi": {**SIZES},  # whose head has a bias
    "Qwen3Moe": {**GROUPED, **EXPERTS, "num_experts": 8, "norm_topk_prob": True, "output_router_logits": True},
    "Olmoe": {**SIZES, "num_experts": 8, "num_experts_per_tok": 3},
    "Mixtral": {**GROUPED, "output_router_logits": True},
    "GptOss": {**GROUPED, "num_local_experts": 8},
    "DeepseekV3": {**SIZES, **EXPERTS, **DEEPSEEK},
}
ROUTED = ("Qwen3Moe", "Olmoe", "Mixtral", "GptOss", "DeepseekV3")
either_way = pytest.mark.parametrize("keep_logits", [True, False])


@functools.cache
def _stock(name):
    torch.manual_seed(0)
    cls = getattr(transformers, f"{name}ForCausalLM")
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    model = cls(cls.config_class(vocab_size=VOCABULARY, use_cache=False, **tokens, **SETTINGS[name]))
    for own, tensor in model.state_dict().items():
        if own.endswith("bias"):
            tensor.normal_(std=0.1)
    return model


def pair(name, device, **options):
    stock = copy.deepcopy(_stock(name)).to(device).train()
    return stock, ops.optimize(copy.deepcopy(stock), **options)


def batch(device):
    ids = torch.randint(3, VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(0)).to(device)
    return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(12, device=device) < 4, -100)}


def results(model, device, **options):
    model.zero_grad()
    output = model(**batch(device) | options)
    output.loss.backward()
    return (output.loss.detach(), {n: p.grad for n, p in model.named_parameters() if p.grad is not None}), output.logits


@either_way
@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.sampled(2)
def test_the_loss_and_its_gradients_stay(device, name, keep_logits):
    stock, model = pair(name, device, keep_logits=keep_logits)
    (want, stock_logits), (got, logits) = results(stock, device), results(model, device)
    assert_same_results(got, want)
    torch.testing.assert_close(logits, stock_logits if keep_logits else None, rtol=1e-4, atol=1e-4)
    wanted = {"cross_entropy", *["moe_route"] * (name in ROUTED)}
    assert wanted <= called_ops(lambda: model(**batch(device)))


@either_way
def test_the_losss_own_arguments(device, keep_logits):
    stock, model = pair("Llama", device, keep_logits=keep_logits)
    shifted = batch(device)["labels"].flip(1)
    for options in [
        {"num_items_in_batch": 37},
        {"num_items_in_batch": torch.tensor(5), "shift_labels": shifted},
        {"ignore_index": int(shifted[0, 0]), "labels": batch(device)["input_ids"]},
        {"logits_to_keep": 5, "shift_labels": shifted[:, :5].contiguous()},
    ]:
        (got, logits), (want, _) = results(model, device, **options), results(stock, device, **options)
        assert_same_results(got, want)
        assert (logits is not None) == keep_logits


@either_way
@pytest.mark.parametrize("autocast", [True, False], ids=["autocast", "cast"])
def test_in_bfloat16(device, autocast, keep_logits):
    models = [each if autocast else each.bfloat16() for each in pair("Llama", device, keep_logits=keep_logits)]
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        want, got = (model(**batch(device)).loss for model in models)
    torch.testing.assert_close(got, want, rtol=1e-3, atol=0)


@either_way
@pytest.mark.parametrize("name", ["Gemma2", "DeepseekV3"])
@pytest.mark.sampled(2)
def test_it_compiles_whole(device, name, keep_logits):
    stock, model = pair(name, device, keep_logits=keep_logits)
    torch.compiler.reset()
    graphs = []
    # transformers' own experts wait for the host, so there the router and the rest are compiled apart.
    target = model if name == "Gemma2" else model.model.layers[0].mlp.gate
    target.compile(backend=lambda graph, _: graphs.append(graph.code) or graph.forward, fullgraph=True)
    assert_same_results(results(model, device)[0], results(stock, device)[0])
    assert ("lightop.cross_entropy" if name == "Gemma2" else "lightop.moe_route") in "".join(graphs)


@either_way
def test_another_loss_function_is_followed(device, keep_logits, monkeypatch):
    stock, model = pair("Llama", device, keep_logits=keep_logits)
    plain = results(stock, device)[0][0]
    with monkeypatch.context() as patch:
        original = loss_utils.fixed_cross_entropy
        patch.setattr(loss_utils, "fixed_cross_entropy", lambda *given, **options: 3 * original(*given, **options))
        torch.testing.assert_close(results(model, device)[0][0], 3 * plain)
    model.loss_function = lambda logits, **_: logits.square().mean()
    (loss, _), logits = results(model, device)
    torch.testing.assert_close(loss, logits.square().mean())


def test_copies_drop_their_logits_too_and_restore_ends_that(device):
    stock, model = pair("Llama", device, keep_logits=False)
    for each in (copy.deepcopy(model), through_pickle(model)):
        assert results(each, device)[1] is None
    assert model.generate(batch(device)["input_ids"], max_new_tokens=2, do_sample=False).shape == (2, 14)
    assert vars(ops.restore(model)).keys() - {"generation_config"} == vars(stock).keys() - {"generation_config"}
    assert results(model, device)[1] is not None
