"""`quantize` on transformers' models, beside `optimize` and PEFT, and the checkpoints that they then save."""

import copy
import json
import pickle
import sys

import accelerate
import peft
import pytest
import torch
import transformers

import lightop.torch as ops
from tests.models.torch.quantised import FAMILIES, SIZES, distance, logits, quantised_layers, tiny, with_weights_of

COUNTS = {"llama": 7, "falcon": 4, "gpt2": 4, "qwen2_moe": 8, "mixtral": 5, "gpt_oss": 5}
# transformers rounds activations in its own way, and not at all for experts.
TOLERANCES = {"w4a16": 1e-5, "w4a8": 0.05, "w8a8": 0.05, "fp8": 0.15}


def opened(folder, **options):
    pytest.importorskip("compressed_tensors")
    model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(info.values())
    return model


@pytest.mark.parametrize(
    ("family", "changes"), [*((each, {}) for each in FAMILIES), ("mixtral", {"hidden_act": "gelu"})]
)
def test_a_model_computes_with_its_rounded_weights(device, family, changes):
    stock = tiny(family, **changes)
    model = ops.quantize(copy.deepcopy(stock).to(device), "w4a16", group_size=32)
    assert len(quantised_layers(model)) == COUNTS[family]
    assert 1e-3 < distance(logits(model), logits(stock)) < 0.5
    assert distance(logits(model), logits(with_weights_of(model, stock))) < 1e-5
    prompt, options = torch.tensor([[1, 2, 3]]), {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(prompt.to(device), **options).cpu(), stock.generate(prompt, **options))
    assert torch.equal(logits(pickle.loads(pickle.dumps(model))), logits(model))


@pytest.mark.cuda
@pytest.mark.parametrize("scheme", ["w4a16", "w8a8", "fp8"])
def test_a_gpu_rounds_as_the_cpu_does_with_room_for_one_layer(device, scheme):
    stock = torch.nn.Sequential(*(torch.nn.Linear(2048, 4096, dtype=torch.bfloat16) for _ in range(2)))
    model = copy.deepcopy(stock).to(device)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ops.quantize(model, scheme)
    assert torch.cuda.max_memory_allocated() - before <= stock[0].weight.nbytes * 1.01
    torch.testing.assert_close(model.cpu().state_dict(), ops.quantize(stock, scheme).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_optimize_may_come_before_or_after(family):
    want = logits(ops.quantize(tiny(family), "w4a16"))
    optimised = ops.optimize(tiny(family))
    logits(optimised)
    for model in (ops.quantize(optimised, "w4a16"), ops.optimize(ops.quantize(tiny(family), "w4a16"))):
        assert len(quantised_layers(model)) == COUNTS[family]
        assert distance(logits(model), want) < 1e-5
        assert distance(logits(ops.restore(model)), want) < 1e-5


def test_accelerates_hooks_move_to_the_new_layers():
    model = accelerate.dispatch_model(tiny("mixtral"), {"model": "cpu", "lm_head": "cpu"}, force_hooks=True)
    layers = quantised_layers(ops.quantize(model, "w4a16"))
    assert [hasattr(layer, "_hf_hook") for layer in layers.values()] == [True] * COUNTS["mixtral"]
    assert torch.equal(logits(model), logits(ops.quantize(tiny("mixtral"), "w4a16")))


def test_what_pytorchs_own_layers_and_t5_keep(capsys):
    layer = ops.quantize(torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval(), "w8a8")
    assert "never called, by MultiheadAttention: self_attn.out_proj" in capsys.readouterr().err
    with torch.no_grad():
        assert layer(torch.ones(1, 2, 32)).isfinite().all()
    t5 = transformers.T5EncoderModel(
        transformers.T5Config(vocab_size=16, d_model=32, d_ff=32, num_layers=1, num_heads=2)
    ).half()
    t5.encoder.block[0].layer[1].DenseReluDense.wo.float()  # as from_pretrained leaves it, since its results overflow
    ops.quantize(t5, "w8a8")
    assert "kept in float32 by a 16-bit model: encoder.block.0.layer.1.DenseReluDense.wo" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_peft_trains_lora_as_over_the_float_weights(device, family):
    model = ops.quantize(tiny(family).to(device), "w4a16")
    gradients, tokens = [], torch.arange(12, device=device).view(2, 6)
    for base in (with_weights_of(model, tiny(family).to(device)), model):
        torch.manual_seed(1)
        tuned = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)).eval()
        tuned(tokens, labels=tokens).loss.backward()
        gradients.append(torch.cat([each.grad.flatten() for each in tuned.parameters() if each.requires_grad]))
    assert distance(*gradients) < 1e-4
    want = logits(tuned)
    assert distance(logits(ops.optimize(tuned)), want) < 1e-5
    with pytest.raises(RuntimeError, match="weight is read-only"):
        tuned.merge_and_unload()


def test_transforms_and_compilers_take_a_layer(device):
    layer = ops.nn.QuantizedLinear.from_float(torch.nn.Linear(96, 20, device=device), group_size=32)
    x, weight = torch.randn(96, device=device), layer.weight.dequantize()
    torch.testing.assert_close(torch.func.jacfwd(layer)(x), weight)
    torch.testing.assert_close(
        torch.autograd.functional.hessian(lambda x: layer(x).square().sum() / 2, x), weight.T @ weight
    )
    for form in (torch.jit.trace(layer, x), torch.export.export(layer, (x,)).module()):
        torch.testing.assert_close(form(2 * x), layer(2 * x))


@pytest.mark.parametrize("scheme", TOLERANCES)
@pytest.mark.parametrize("family", ["llama", "qwen2_moe", "mixtral"])
@pytest.mark.sampled(2)
def test_transformers_and_load_quantized_open_what_it_saves(device, family, scheme, tmp_path):
    """Llama's 192 inputs end in half a group."""
    model = ops.quantize(tiny(family).to(device), scheme)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    again = ops.load_quantized(tmp_path, device_map=device)
    assert quantised_layers(again).keys() == quantised_layers(model).keys()
    assert distance(logits(again), logits(model)) < (1e-5 if scheme == "w4a16" else 1e-2)
    if device == "cpu":
        assert distance(logits(opened(tmp_path)), logits(model)) < TOLERANCES[scheme]
        floats = opened(tmp_path, quantization_config=transformers.CompressedTensorsConfig(dequantize=True))
        want = with_weights_of(model, tiny(family)).state_dict()
        torch.testing.assert_close({name: floats.state_dict()[name] for name in want}, want, rtol=0, atol=0)


def test_a_16_bit_model_with_two_schemes_and_exclusions(tmp_path):
    model = tiny("qwen2_moe", torch.bfloat16)
    ops.quantize(ops.quantize(model, "w4a16", exclude="*.self_attn"), "w8a8", exclude="*.o_proj")
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["format"] == "mixed-precision"
    again = ops.load_quantized(tmp_path)
    assert again.dtype == torch.bfloat16
    assert max(distance(logits(each), logits(model)) for each in (again, opened(tmp_path))) < 0.05


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gpt2", {}, "a Conv1D cannot be quantised"),
        ("gpt_oss", {}, "experts must be stored one by one"),
        (
            "llama",
            {"intermediate_size": 136},
            "down_proj dequantised, since in compressed-tensors its groups must divide",
        ),
    ],
)
def test_what_the_format_lacks_is_saved_as_floats(family, changes, message, tmp_path):
    model = ops.quantize(tiny(family, **changes), "w4a16", group_size=64)
    with pytest.warns(UserWarning, match=message):
        model.save_pretrained(tmp_path)
    assert distance(logits(opened(tmp_path)), logits(model)) < 1e-5


@pytest.mark.parametrize("scheme", ["w4a16", "w8a8"])
@pytest.mark.parametrize("is_tied", [True, False])
def test_a_head_that_is_quantised_by_hand_is_saved(scheme, is_tied, tmp_path, recwarn):
    model = ops.quantize(tiny("llama"), "w4a16")
    model.config.tie_word_embeddings = is_tied
    model.lm_head = ops.nn.QuantizedLinear.from_float(model.lm_head, scheme)
    model.save_pretrained(tmp_path)
    assert any("writes lm_head dequantised" in str(each.message) for each in recwarn) == is_tied
    again = ops.load_quantized(tmp_path)
    assert isinstance(again.lm_head, ops.nn.QuantizedLinear) != is_tied
    for each in (again, opened(tmp_path)):
        assert torch.equal(each.model.embed_tokens.weight, model.model.embed_tokens.weight)
        assert distance(logits(each), logits(model)) < TOLERANCES[scheme]


@pytest.mark.parametrize("release", ["4.57.6", "5.0.0"])
def test_an_old_transformers_quantises_and_says_that_it_has_no_checkpoints(release, monkeypatch, tmp_path):
    want = logits(ops.quantize(tiny("llama"), "w8a8"))
    monkeypatch.setattr("lightop.torch.quantized.releases.transformers.__version__", release)
    monkeypatch.setitem(sys.modules, "lightop.torch.quantized.quantizer", None)  # which 4.57 cannot import
    model = pickle.loads(pickle.dumps(ops.quantize(tiny("llama"), "w8a8")))
    assert torch.equal(logits(model), want)
    for call in (model.save_pretrained, ops.load_quantized):
        with pytest.raises(RuntimeError, match=f"need transformers 5.10 or newer, but this is {release}"):
            call(tmp_path)
    assert not list(tmp_path.iterdir())


def test_experts_that_transformers_may_transpose_are_saved(tmp_path):
    text = SIZES | FAMILIES["qwen2_moe"] | {"rope_parameters": {"rope_type": "default", "mrope_section": [8, 12, 12]}}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision | {"deepstack_visual_indexes": []})
    model = ops.quantize(transformers.Qwen3VLMoeForConditionalGeneration(config).eval(), "w4a16")
    with pytest.warns(UserWarning, match="experts must be stored one by one"):
        model.save_pretrained(tmp_path)
    assert distance(logits(ops.load_quantized(tmp_path)), logits(model)) < 1e-5


def test_a_float_model_that_shared_the_config_still_saves_as_one(tmp_path):
    stock = tiny("llama")
    ops.quantize(type(stock)(stock.config), "w8a8").save_pretrained(tmp_path)
    assert not hasattr(stock.config, "quantization_config")


def test_a_float_model_refuses_the_state_of_a_part_that_was_quantised_alone(tmp_path):
    model = tiny("mixtral")
    ops.quantize(model.model.layers[0].mlp, "w4a16")
    model.load_state_dict(model.state_dict())
    model.save_pretrained(tmp_path, save_original_format=False)
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
