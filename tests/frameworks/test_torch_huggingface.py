"""optimize(model) on Hugging Face's Llama and T5."""

import copy
import pickle

import pytest
import torch
import transformers

import lightop.torch as ops
from lightop.torch import huggingface


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, rms_norm_eps=1e-3, **sizes))


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=50, decoder_start_token_id=0, **sizes)
    )


@pytest.mark.parametrize(("make", "fused_class", "count"), [(llama, "LlamaRMSNorm", 5), (t5, "T5LayerNorm", 12)])
def test_losses_and_gradients_stay(device, make, fused_class, count):
    torch.manual_seed(0)
    stock = make().to(device).eval()
    for name, parameter in stock.named_parameters():
        if "norm" in name:
            torch.nn.init.normal_(parameter, 1, 0.3)
    fused = pickle.loads(pickle.dumps(ops.optimize(copy.deepcopy(stock))))
    assert sum(type(layer) is getattr(huggingface, fused_class) for layer in fused.modules()) == count
    assert list(fused.state_dict()) == list(stock.state_dict())

    ids = torch.randint(50, (2, 9), device=device)

    def results(model):
        loss = model(ids, labels=ids).loss
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    torch.testing.assert_close(results(fused), results(stock), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("fused_class", [huggingface.LlamaRMSNorm, huggingface.T5LayerNorm])
@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("x_dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_result_dtypes_stay(device, fused_class, weight_dtype, x_dtype, autocast):
    stock = fused_class.__base__(16).to(device, weight_dtype)
    x = torch.randn(3, 16, device=device, dtype=x_dtype)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        torch.testing.assert_close(ops.optimize(copy.deepcopy(stock))(x), stock(x), rtol=1e-2, atol=1e-2)
