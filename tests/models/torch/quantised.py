"""Tiny language models, for the tests of quantising, saving and loading them."""

import torch
import transformers

import lightop.torch as ops
from lightop._ops.quant_gemm.routed import float_weights
from lightop.torch.quantized.experts import QuantizedExperts

SIZES = {"vocab_size": 48, "hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1}
MIXTURE = {"num_experts_per_tok": 2, "num_key_value_heads": 1, "head_dim": 64, "intermediate_size": 128}
FAMILIES = {
    "llama": {"intermediate_size": 192, "num_key_value_heads": 1, "attention_bias": True, "tie_word_embeddings": True},
    "falcon": {"bias": True},
    "gpt2": {"bos_token_id": 0, "eos_token_id": 0, "n_positions": 16},
    "qwen2_moe": MIXTURE | {"num_experts": 3, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64},
    "mixtral": MIXTURE | {"num_local_experts": 3},
    "gpt_oss": MIXTURE | {"num_local_experts": 3, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
}


def tiny(family, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | changes, initializer_range=0.1)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    return model


@torch.no_grad()
def logits(model):
    return model(torch.arange(12, device=model.device).view(2, 6)).logits.float().cpu()


def distance(got, want):
    return ((got - want).norm() / want.norm()).item()


def quantised_layers(model):
    return {
        name: each
        for name, each in model.named_modules()
        if isinstance(each, ops.nn.QuantizedLinear | QuantizedExperts)
    }


def with_weights_of(quantised, stock):
    """The stock model, given the floats that the other's weights stand for."""
    for name, layer in quantised_layers(quantised).items():
        target = stock.get_submodule(name)
        if isinstance(layer, QuantizedExperts):
            for own, product in zip(layer.weight_names, (layer.w1, layer.w2), strict=True):
                weights = float_weights(ops._backend.stock, product.experts, torch.float32)
                getattr(target, own).data.copy_(weights.mT if target.is_transposed else weights)
        else:
            target.weight.data.copy_(
                (layer.weight if isinstance(target, torch.nn.Linear) else layer.weight.T).dequantize()
            )
    return stock
