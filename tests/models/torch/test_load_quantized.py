"""`load_quantized` on files that the tools wrote, on each format's spellings, and on checkpoints that are wrong."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import lightop.torch as ops
from tests.models.torch.quantised import distance, logits, quantised_layers, tiny
from tests.ops.quant_gemm.checkpoints import Experts

CHECKPOINTS = Path(__file__).with_name("checkpoints")
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
QUERY, NORM = "model.layers.0.self_attn.q_proj", "model.norm.weight"


def compressed(inputs=None, **weights):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True} | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": groups,
        "ignore": ["lm_head"],
    }


def four_bits(format, **kind):
    """From a matrix, to its stored tensors by their suffixes and the floats that they stand for."""
    names = {"weight": "qweight", "scale": "scales", "zero_point": "qzeros", "g_idx": "g_idx"}
    if format == "compressed-tensors":
        names = {name: f"weight_{name}" for name in names} | {"weight": "weight_packed"}

    def convert(matrix):
        experts = Experts.random((1, *matrix.shape), 4, 32, **kind, seed=int(matrix.abs().sum() * 1000))
        if kind.get("shuffled"):  # as a gate and its up projection have the same inputs, they have the same order
            experts.g_idx[:] = np.random.default_rng(0).permutation(matrix.shape[1]) // 32
        stored = {names[name]: torch.from_numpy(each[0].copy()) for name, each in experts.stored(format).items()}
        return stored, torch.from_numpy(experts.dequantized()[0]).float()

    return convert


def fp8_blocks(matrix):
    scale = torch.rand([-(-extent // 128) for extent in matrix.shape]) / 1000 + 1e-3
    scales = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[: matrix.shape[0], : matrix.shape[1]]
    values = (matrix / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"weight": values, "weight_scale_inv": scale}, values.float() * scales


def int8_channels(matrix):
    scale = matrix.abs().amax(1, keepdim=True) / 127
    values = (matrix / scale).round().to(torch.int8)
    return {"weight": values, "weight_scale": scale}, values * scale


def write(folder, family, convert, config, edit=lambda state: None, shards=1, layers=r"proj\.weight|w\d\.weight"):
    """Returns the logits of the float model that the checkpoint stands for."""
    tiny(family).save_pretrained(folder)
    floats, state = safetensors.torch.load_file(folder / "model.safetensors"), {}
    floats = {key: each.clone() for key, each in floats.items()}
    for key, tensor in floats.items():
        if re.search(layers, key):
            stored, floats[key] = convert(tensor)
            state |= {key.removesuffix("weight") + suffix: each for suffix, each in stored.items()}
        else:
            state[key] = tensor
    safetensors.torch.save_file(floats, folder / "model.safetensors")
    want = logits(transformers.AutoModelForCausalLM.from_pretrained(folder))
    (folder / "model.safetensors").unlink()
    edit(state)
    files = {
        key: f"model-{index % shards}.safetensors" if shards > 1 else "model.safetensors"
        for index, key in enumerate(state)
    }
    for file in set(files.values()):
        safetensors.torch.save_file({key: state[key] for key in state if files[key] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    configure(folder, config)
    return want


def configure(folder, config):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))


@pytest.mark.parametrize("tool", ["auto_gptq", "autoawq"])
def test_the_files_of_autogptq_and_autoawq(device, tool):
    model = ops.load_quantized(CHECKPOINTS / tool, device_map=device)
    assert (len(quantised_layers(model)), model.dtype, model.device.type) == (7, torch.float16, device)
    assert (
        distance(logits(model), safetensors.torch.load_file(CHECKPOINTS / f"{tool}_logits.safetensors")["logits"])
        < 5e-3
    )


@pytest.mark.parametrize(
    ("preset", "tolerance"),
    [("W4A16", 1e-5), ("W4A16_ASYM", 1e-5), ("W4A8", 0.05), ("W8A8", 0.05), ("FP8_DYNAMIC", 0.1), ("FP8_BLOCK", 0.15)],
)
def test_the_files_of_compressed_tensors(preset, tolerance, tmp_path):
    """That package rounds activations a little differently."""
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    model = tiny("llama", intermediate_size=256)
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            rows, groups = layer.weight_scale.shape
            blocks = layer.weight.detach().unflatten(0, (rows, -1)).unflatten(2, (groups, -1))
            scale, zero_point = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
            layer.weight_scale.data.copy_(scale), layer.weight_zero_point.data.copy_(zero_point)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    loaded, stock = ops.load_quantized(tmp_path), transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert distance(logits(loaded), logits(stock)) < tolerance
    assert len(quantised_layers(loaded)) == 7
    for name, layer in quantised_layers(loaded).items():
        assert torch.equal(layer.weight.dequantize(), stock.get_submodule(name).weight)
    loaded.save_pretrained(tmp_path / "again")
    assert (
        distance(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "again")), logits(stock))
        < tolerance
    )


@pytest.mark.parametrize(
    ("family", "convert", "config", "tolerance"),
    [
        ("qwen2_moe", four_bits("gptq"), GPTQ, 1e-5),
        ("mixtral", four_bits("gptq", asymmetric=True, shuffled=True), GPTQ | {"sym": False, "desc_act": True}, 1e-5),
        ("llama", four_bits("gptq_v2", asymmetric=True), GPTQ | {"checkpoint_format": "gptq_v2"}, 1e-5),
        ("mixtral", four_bits("awq", asymmetric=True), AWQ, 1e-5),
        ("qwen2_moe", four_bits("compressed-tensors", shuffled=True), compressed(actorder="group"), 1e-5),
        ("qwen2_moe", fp8_blocks, FP8, 0.15),
        ("llama", fp8_blocks, FP8, 0.15),
    ],
)
def test_sharded_dense_and_moe_checkpoints(device, family, convert, config, tolerance, tmp_path):
    want = write(tmp_path, family, convert, config, shards=3)
    model, info = ops.load_quantized(tmp_path, device_map=device, output_loading_info=True)
    assert not any(info.values())
    assert distance(logits(model), want) < tolerance
    assert not any(name.endswith("proj") or name.endswith("proj.weight") for name, _ in model.named_parameters())


def test_no_float_copy_of_a_quantised_layer_is_made(tmp_path):
    write(tmp_path, "mixtral", four_bits("gptq"), GPTQ)
    shapes = set()

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            if isinstance(result, torch.Tensor) and result.is_floating_point() and not result.is_meta:
                shapes.add(result.numel())
            return result

    with Watch():
        ops.load_quantized(tmp_path)
    assert 0 < max(shapes) < 64 * 128


def test_quantised_routers_heads_and_conv1ds_and_idle_biases(tmp_path):
    def add_biases(state):
        state |= {
            f"{QUERY}.bias": torch.zeros(128),
            "model.layers.0.block_sparse_moe.experts.1.w1.bias": torch.zeros(128),
        }

    config = compressed() | {"ignore": []}
    want = write(
        tmp_path / "a",
        "mixtral",
        four_bits("compressed-tensors"),
        config,
        add_biases,
        layers=r"(proj|w\d|gate|head)\.weight",
    )
    model = ops.load_quantized(tmp_path / "a")
    assert isinstance(model.lm_head, ops.nn.QuantizedLinear)
    assert distance(logits(model), want) < 1e-5

    def transposed(matrix):
        stored, floats = four_bits("gptq")(matrix.T)
        return stored, floats.T.contiguous()

    want = write(tmp_path / "b", "gpt2", transposed, GPTQ, layers=r"\.c_\w+\.weight")
    assert distance(logits(ops.load_quantized(tmp_path / "b")), want) < 1e-5


PER_TOKEN = {"num_bits": 8, "type": "int", "strategy": "token", "symmetric": True, "dynamic": True}
INT8 = compressed(PER_TOKEN, num_bits=8, strategy="channel", group_size=None) | {"format": "int-quantized"}
EVERY_LAYER = [
    pytest.param(four_bits("gptq"), GPTQ | {"lm_head": True}, 1e-5, id="gptq"),
    pytest.param(four_bits("compressed-tensors"), compressed() | {"ignore": []}, 1e-5, id="packed"),
    pytest.param(int8_channels, INT8 | {"ignore": []}, 0.05, id="int8"),
    pytest.param(fp8_blocks, FP8, 0.15, id="fp8"),
]


@pytest.mark.parametrize(("convert", "config", "tolerance"), EVERY_LAYER)
def test_a_quantised_head_leaves_the_embedding_that_it_was_tied_to(convert, config, tolerance, tmp_path):
    write(tmp_path, "llama", convert, config)
    state = safetensors.torch.load_file(tmp_path / "model.safetensors")
    embedding = state["model.embed_tokens.weight"].clone()
    stored, head = convert(embedding)
    stock = ops.load_quantized(tmp_path)
    stock.lm_head.weight = torch.nn.Parameter(head)
    state |= {f"lm_head.{suffix}": each for suffix, each in stored.items()}
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")

    model = ops.load_quantized(tmp_path)
    assert torch.equal(model.model.embed_tokens.weight, embedding)
    assert isinstance(model.lm_head, ops.nn.QuantizedLinear)
    assert distance(logits(model), logits(stock)) < tolerance


def test_a_quantised_embedding_leaves_a_head_that_is_stored_too(tmp_path):
    head = tiny("llama").lm_head.weight.detach()
    convert, config = four_bits("compressed-tensors"), compressed()
    write(tmp_path, "llama", convert, config, lambda state: state.update({"lm_head.weight": head}), layers="embed")
    model = ops.load_quantized(tmp_path)
    assert torch.equal(model.lm_head.weight, head)
    assert torch.equal(model.model.embed_tokens.weight, convert(head)[1])


@pytest.mark.parametrize(("convert", "config", "tolerance"), EVERY_LAYER[1:])
@pytest.mark.parametrize(("family", "name"), [("llama", "embed_tokens"), ("qwen2_moe", "mlp.gate")])
def test_a_tied_embedding_and_a_router_are_dequantised(convert, config, tolerance, family, name, tmp_path):
    want = write(tmp_path, family, convert, config, layers=rf"(q_proj|{name})\.weight")
    model = ops.load_quantized(tmp_path)
    assert all(each.dtype == torch.float32 and each.requires_grad for each in model.parameters())
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == model.config.tie_word_embeddings
    assert distance(logits(model), want) < tolerance


def test_spellings_and_options(tmp_path):
    want = write(tmp_path, "llama", four_bits("gptq"), GPTQ)
    for config in [
        {"method": "GPTQ", "wbits": "4", "groupsize": 32.0, "format": "gptq", "pack_dtype": "int32", "dynamic": None},
        GPTQ
        | {"bits": 4, "group_size": 128, "dynamic": {r"+:model\.layers\.0\..*": {"group_size": 32}, "-:.*head": {}}},
    ]:
        configure(tmp_path, config)
        assert distance(logits(ops.load_quantized(str(tmp_path))), want) < 1e-5
    model = ops.load_quantized(tmp_path, dtype=torch.bfloat16, attn_implementation="eager", use_cache=False)
    assert (model.dtype, model.config._attn_implementation, model.config.use_cache) == (torch.bfloat16, "eager", False)
    assert model.get_submodule(QUERY).weight.dtype == torch.bfloat16


def test_configs_that_are_unsupported_or_contradict_the_tensors(tmp_path):
    write(tmp_path, "llama", four_bits("gptq"), GPTQ)
    for config, message in [
        (None, "has no quantization_config"),
        (
            {"quant_method": "bitsandbytes"},
            "quant_method must be gptq, awq, compressed-tensors or fp8, got 'bitsandbytes'",
        ),
        (GPTQ | {"bits": 3}, "bits=3 is not supported"),
        (GPTQ | {"bits": None}, "bits must be an integer, got None"),
        (GPTQ | {"group_size": 16}, "group_size=16 is not supported"),
        (GPTQ | {"checkpoint_format": "marlin"}, "format='marlin' is not supported"),
        (AWQ | {"version": "GEMV"}, "format='gemv' is not supported"),
        (FP8 | {"weight_block_size": [1, 32]}, "weight_block_size=[1, 32] is not supported"),
        (compressed(num_bits=8), "int8 weights with float16 activations are not supported"),
        (compressed(type="float"), "float4 weights with float16 activations are not supported"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "a transform_config"),
        (GPTQ | {"group_size": 64}, "scales has shape [6, 128], which contradicts the config"),
        (AWQ, "qweight has shape [24, 128], which contradicts the config"),
        (compressed(), "has no weight_packed or weight, which its config"),
        (GPTQ | {"checkpoint_format": "gptq_v2"}, "Set checkpoint_format to 'gptq'"),
        (GPTQ | {"dynamic": {"-:.*q_proj": {}}}, "q_proj is quantised, which contradicts the config"),
        (GPTQ | {"dynamic": {"-:*.q_proj": {}}}, "'*.q_proj' is not a regular expression"),
        (GPTQ | {"dynamic": ["lm_head"]}, "dynamic must map patterns to settings"),
        (compressed() | {"ignore": "lm_head"}, "ignore must be a list of names"),
        (compressed() | {"ignore": [r"re:(.|.|..)*\1{40}"]}, "takes over 1 s to match model.layers.0"),
        (GPTQ | {"meta": " " * (16 << 20)}, "config.json is over 16 MB"),
    ]:
        configure(tmp_path, config)
        with pytest.raises(ValueError, match=rf"lightop\.load_quantized: .*{re.escape(message)}"):
            ops.load_quantized(tmp_path)


def without(pattern):
    return lambda state: [state.pop(key) for key in list(state) if re.search(pattern, key)]


@pytest.mark.parametrize(
    ("convert", "config", "edit", "message"),
    [
        (four_bits("gptq_v2"), GPTQ, len, "are those of a symmetric 'gptq_v2' checkpoint"),
        (four_bits("gptq"), GPTQ, without("q_proj.scales"), "q_proj has no scales"),
        (four_bits("gptq"), GPTQ, without("q_proj"), f"lacks 1 of the model's tensors, such as {QUERY}.weight"),
        (four_bits("gptq"), GPTQ, without(r"experts\.1\.w3"), "w3 of expert 1 is missing or in float"),
        (four_bits("gptq"), GPTQ, lambda state: state[f"{QUERY}.scales"].fill_(np.nan), "q_proj, scale must be finite"),
        (four_bits("compressed-tensors", asymmetric=True), compressed(), len, "has zero points, which contradicts"),
        (four_bits("gptq"), GPTQ, lambda state: state.update({NORM: state[NORM].char()}), "model.norm"),
        (fp8_blocks, FP8, without("q_proj.weight_scale_inv"), "q_proj has no weight_scale or weight_scale_inv"),
    ],
)
def test_tensors_that_are_wrong(convert, config, edit, message, tmp_path):
    write(tmp_path, "mixtral", convert, config, edit)
    with pytest.raises(ValueError, match=rf"lightop\.load_quantized: .*{re.escape(message)}"):
        ops.load_quantized(tmp_path)


def test_offloading_and_a_cut_or_missing_shard(tmp_path):
    write(tmp_path, "llama", four_bits("gptq"), GPTQ, shards=2)
    with pytest.raises(ValueError, match="the device map offloads it"):
        ops.load_quantized(tmp_path, device_map={"model": "cpu", "lm_head": "disk"})
    shard = tmp_path / "model-1.safetensors"
    shard.write_bytes(shard.read_bytes()[:-8])
    with pytest.raises(OSError, match=r"model-1\.safetensors is damaged or incomplete"):
        ops.load_quantized(tmp_path)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=r"model-1\.safetensors, which is missing"):
        ops.load_quantized(tmp_path)
