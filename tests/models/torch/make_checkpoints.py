"""Writes checkpoints/ with the packers of auto-gptq 0.7.1 and autoawq 0.2.9, and their own layers' logits.

Their model classes need transformers 4, so this takes only the modules that it uses. Give it a folder in which both
packages lie: python -m tests.models.torch.make_checkpoints FOLDER
"""

import importlib
import json
import sys
from pathlib import Path
from types import ModuleType

import safetensors.torch
import torch

from tests.models.torch.quantised import logits, tiny

CHECKPOINTS = Path(__file__).with_name("checkpoints")
GROUP_SIZE = 32


def tool(name):
    """Imports a module without running its packages' __init__."""
    parts = name.split(".")
    for count in range(1, len(parts)):
        package = sys.modules.setdefault(".".join(parts[:count]), ModuleType(parts[count - 1]))
        package.__path__ = [str(Path(sys.argv[1], *parts[:count]))]
    return importlib.import_module(name)


def by_gptq(linear):
    """Asymmetric, in the order of the activations' sizes."""
    solver = tool("auto_gptq.quantization.gptq").GPTQ(linear)
    solver.quantizer.configure(4, perchannel=True, sym=False, mse=False)
    solver.add_batch(torch.randn(1, 256, linear.in_features), torch.zeros(()))
    scale, zero, g_idx = solver.fasterquant(group_size=GROUP_SIZE, actorder=True)
    maker = tool("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    layer = maker(4, GROUP_SIZE, linear.in_features, linear.out_features, linear.bias is not None)
    layer.pack(linear, scale, zero, g_idx)
    return layer


def by_awq(linear):
    groups = linear.weight.unflatten(1, (-1, GROUP_SIZE))
    scale = (groups.amax(2) - groups.amin(2)) / 15
    zero = (-groups.amin(2) / scale).round()
    rounded = ((groups / scale[..., None]).round() + zero[..., None]).clamp(0, 15) - zero[..., None]
    linear.weight.copy_((rounded * scale[..., None]).flatten(1))
    return tool("awq.modules.linear.gemm").WQLinear_GEMM.from_linear(
        linear, 4, GROUP_SIZE, False, scale.T.contiguous(), zero.T.contiguous()
    )


@torch.no_grad()
def write(name, convert, config_file, config, weights_file):
    model, folder = tiny("llama", torch.float16, hidden_size=64, intermediate_size=96), CHECKPOINTS / name
    for path, layer in list(model.model.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            model.model.set_submodule(path, convert(layer))
    model.config.save_pretrained(folder)
    (folder / config_file).write_text(json.dumps(config, indent=2) + "\n")
    state = {key: each.contiguous() for key, each in model.state_dict().items() if key != "lm_head.weight"}
    safetensors.torch.save_file(state, folder / weights_file, {"format": "pt"})
    safetensors.torch.save_file({"logits": logits(model)}, CHECKPOINTS / f"{name}_logits.safetensors")


if __name__ == "__main__":
    torch.cuda.synchronize = lambda: None  # which GPTQ's solver calls on the CPU too
    base = "gptq_model-4bit-32g"
    gptq = {"bits": 4, "group_size": GROUP_SIZE, "damp_percent": 0.01, "desc_act": True, "sym": False}
    write("auto_gptq", by_gptq, "quantize_config.json", gptq | {"model_file_base_name": base}, f"{base}.safetensors")
    awq = {"zero_point": True, "q_group_size": GROUP_SIZE, "w_bit": 4, "version": "GEMM"}
    write("autoawq", by_awq, "quant_config.json", awq, "model.safetensors")
