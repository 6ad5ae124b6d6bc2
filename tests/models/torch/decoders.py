"""Tiny decoders, and the comparison of `generate` with transformers' own."""

import torch
import transformers

import lightop.torch as ops
from lightop.torch.generation.cache import CACHE

# What `generate` logs.
GRAPH, EAGER, STOCK_CALL = "a CUDA graph takes", "the steps run eagerly, on a static cache", "model.generate runs"
SIZES = {"vocab_size": 64, "hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "pad_token_id": 0}
GROUPED = {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 16}
WINDOWED = GROUPED | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
MIXTURE = {"num_experts_per_tok": 2, "num_local_experts": 4}
FAMILIES = {
    "llama": GROUPED,
    "gpt2": {},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 64},
    "mistral": GROUPED | {"sliding_window": 5},
    "phi3": {"intermediate_size": 64, "original_max_position_embeddings": 14},
    "qwen3": WINDOWED | {"use_sliding_window": True},
    "gemma2": WINDOWED | {"attn_logit_softcapping": 0.5, "attn_implementation": "eager"},
    "gemma3_text": WINDOWED,
    "mixtral": GROUPED | MIXTURE,
    "qwen3_moe": GROUPED | {"num_experts_per_tok": 2, "num_experts": 4, "moe_intermediate_size": 32},
    "gpt_oss": WINDOWED | MIXTURE | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
    "bloom": {},
    "mpt": {"d_model": 64, "n_heads": 4, "n_layers": 2, "use_cache": True},
    "gpt_neo": {"attention_types": [[["local", "global"], 1]], "window_size": 5},
    "mamba": {},
}
STEPS = 14


def tiny(family="llama", device="cpu", **changes):
    """Its weights are large enough that each token depends on those before."""
    torch.manual_seed(0)
    settings = SIZES | {"bos_token_id": 1, "eos_token_id": None, "tie_word_embeddings": False} | FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, **settings | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 or name.endswith(("bias", "sinks")):
            parameter.data.normal_(std=0.15)
    return model.to(device)


def prompt(model, padding=(0,)):
    """Each sample has that many tokens of padding on its left."""
    ids = torch.randint(2, 64, (len(padding), 7), generator=torch.Generator().manual_seed(1))
    mask = (torch.arange(7) >= torch.tensor(padding)[:, None]).long()
    return {"input_ids": (ids * mask).to(model.device), "attention_mask": mask.to(model.device)}


def cache_of(result):
    return result.get(CACHE)


def assert_as_stock(model, padding=(0,), tolerance=1e-4, **options):
    """In tokens, logits, scores, the cache and the generator's state. Returns lightop's result."""
    kept = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}
    options = prompt(model, padding) | {"max_new_tokens": STEPS} | kept | options
    results = []
    for generate in (model.generate, lambda **given: ops.generate(model, **given)):
        torch.manual_seed(2)
        results.append((generate(**options), torch.rand(1, device=model.device)))
    (want, wanted_draw), (got, draw) = results
    assert (type(got), got.keys(), got.sequences.tolist()) == (type(want), want.keys(), want.sequences.tolist())
    assert draw == wanted_draw
    close = {"rtol": tolerance, "atol": tolerance}
    torch.testing.assert_close((got.logits, got.scores), (want.logits, want.scores), **close)
    if cache_of(want) is not None:
        assert type(cache_of(got)) is type(cache_of(want))
        for layer, wanted in zip(cache_of(got).layers, cache_of(want).layers, strict=True):
            assert type(layer) is type(wanted)
            if hasattr(wanted, "keys"):
                assert layer.get_seq_length() == wanted.get_seq_length()
                torch.testing.assert_close((layer.keys, layer.values), (wanted.keys, wanted.values), **close)
    return got
