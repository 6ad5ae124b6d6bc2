"""W8A8Linear in code that was written for a float layer."""

import copy

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

from lightop import W8A8Linear
from lightop.torch import ExpertWeights
from lightop.torch.nn import FusedExperts


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def quantised(model, *names):
    model = copy.deepcopy(model)
    for name in names:
        model.set_submodule(name, W8A8Linear.from_float(model.get_submodule(name)))
    return model


def assert_near(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0.03 * want.abs().max().item())


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_from_pretrained_refuses_a_quantised_model_and_its_state_loads(tmp_path, family):
    sizes = {"vocab_size": 16, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(family, **sizes, intermediate_size=32, d_ff=32, num_decoder_layers=1)
    maker = transformers.AutoModelForCausalLM if family == "llama" else transformers.AutoModelForSeq2SeqLM
    model, empty = (maker.from_config(config, dtype=torch.bfloat16).eval() for _ in range(2))
    names = [name for name, layer in model.named_modules() if type(layer) is nn.Linear and name != "lm_head"]
    model, empty = quantised(model, *names), quantised(empty, *names)
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        maker.from_pretrained(tmp_path)

    safetensors.torch.load_model(empty, tmp_path / "model.safetensors")
    inputs = dict.fromkeys(["input_ids"] + ["decoder_input_ids"] * (family == "t5"), torch.randint(16, (1, 5)))
    assert torch.equal(empty(**inputs).logits, model(**inputs).logits)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("layer", "names"), [(0, "linear1 linear2"), (1, "linear2"), (0, "self_attn.out_proj")])
def test_a_transformer_encoder_in_evaluation(device, dtype, layer, names):
    stock = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2).to(device, dtype).eval()
    model = quantised(stock, *(f"layers.{layer}.{name}" for name in names.split()))
    x = torch.randn(2, 5, 32, device=device, dtype=dtype)
    padding = torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device)
    assert_near(model(x), stock(x))
    assert_near(*(each(x, src_key_padding_mask=padding)[~padding] for each in (model, stock)))


def test_a_compiled_encoder_layer_runs_the_quantised_layers():
    stock = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True).eval()
    model, x = quantised(stock, "linear1", "linear2"), torch.randn(2, 5, 32)
    want = copy.deepcopy(model).train()(x)
    for form in (model, torch.compile(model, fullgraph=True, backend="eager")):
        torch.testing.assert_close(form(x), want)


def test_the_weight_reads_as_the_float_matrix(device):
    stock = nn.Linear(8, 6, device=device)
    layer, x = W8A8Linear.from_float(stock), torch.randn(3, 8, device=device)
    for read in [
        lambda linear: nn.functional.linear(x, linear.weight, linear.bias),
        lambda linear: x.to(linear.weight.dtype).to(linear.weight.device) @ linear.weight.T,
        lambda linear: linear.weight @ x.t(),
        lambda linear: 2 * linear.weight.data.float()[1:],
        lambda linear: torch.cat([linear.weight, -linear.weight]),
    ]:
        assert_near(read(layer), read(stock))
    assert (layer.weight.shape, layer.weight.T.shape, layer.half().weight.dtype) == ((6, 8), (8, 6), torch.float16)
    assert (layer.codes.dtype, layer.bias.dtype) == (torch.int8, torch.float32)


def test_a_write_to_the_weight_is_refused():
    layer = W8A8Linear(8, 6)
    for write in (lambda weight: weight.data.zero_(), nn.init.normal_, nn.init.zeros_, nn.init.kaiming_uniform_):
        with pytest.raises(RuntimeError, match="weight is read-only"):
            write(layer.weight)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_from_pretrained_refuses_a_model_with_fused_experts_and_its_state_loads(tmp_path, family):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 32, "num_local_experts": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 1}
    config = transformers.AutoConfig.for_model(family, vocab_size=16, num_hidden_layers=1, **sizes, **heads)
    model = transformers.AutoModelForCausalLM.from_config(config)
    weights = (ExpertWeights.empty(2, outs, 32, bits=8, scale_dtype=torch.float32) for outs in (64, 32))
    model.model.layers[0].mlp.experts = FusedExperts(*weights)
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    model.load_state_dict(model.state_dict())
