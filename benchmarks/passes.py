"""Passes through whole models before and after `optimize`, in their published configurations and with random weights.

A step is forward, loss and backward without the optimiser's update, or inference for the UNet. On CUDA the models are
in bfloat16, and on the CPU in float32 with smaller batches. models.py has whole training jobs.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightop._tools.bench.contests import shape_text
from lightop._tools.bench.host import Host
from lightop._tools.bench.runner import Contest, Entrant

Batch = tuple[int, ...]


@dataclass(frozen=True)
class Workload:
    make: Callable[[], Any]
    inputs: Callable[[Batch, torch.dtype], Any]
    run: Callable[[Any, Any], Tensor]
    batches: dict[str, Batch]  # for each device
    trains: bool = True


def _energy(output: Tensor) -> Tensor:
    return output.float().square().mean()


def _language_model(name: str, **settings: Any) -> Workload:
    """A bare model's loss is the mean square of its last hidden state."""

    def make() -> Any:
        import transformers

        model_class = getattr(transformers, name)
        return model_class(model_class.config_class(use_cache=False, **settings))

    def loss(model: Any, ids: Tensor) -> Any:
        if "For" in name:
            return model(ids, labels=ids).loss
        decoded = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
        return _energy(model(ids, **decoded).last_hidden_state)

    return Workload(make, lambda batch, _: torch.randint(5, 30000, batch), loss, {"cuda": (16, 512), "cpu": (2, 128)})


def _classifier(name: str, layout: torch.memory_format = torch.channels_last) -> Workload:
    def make() -> Any:
        import timm

        return timm.create_model(name).to(memory_format=layout)

    return Workload(
        make,
        lambda batch, dtype: torch.randn(batch, dtype=dtype).contiguous(memory_format=layout),
        lambda model, images: _energy(model(images)),
        {"cuda": (64, 3, 224, 224), "cpu": (2, 3, 224, 224)},
    )


def _stable_diffusion() -> Any:
    import diffusers

    return diffusers.UNet2DConditionModel(cross_attention_dim=768)


def _latents(batch: Batch, dtype: torch.dtype) -> tuple[Tensor, ...]:
    return torch.randn(batch, dtype=dtype), torch.tensor([500]), torch.randn(batch[0], 77, 768, dtype=dtype)


_LLAMA = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_hidden_layers": 6}

WORKLOADS = {
    "BERT-base": _language_model("BertModel"),
    "GPT-2": _language_model("GPT2Model"),
    "T5-small": _language_model("T5Model"),
    "Llama": _language_model("LlamaModel", **_LLAMA),
    "Llama-with-head": _language_model("LlamaForCausalLM", **_LLAMA),
    "Swin-T": _classifier("swin_tiny_patch4_window7_224"),
    "ResNet-50": _classifier("resnet50"),
    "ResNet-50-NCHW": _classifier("resnet50", torch.contiguous_format),
    "UNet": Workload(
        _stable_diffusion,
        _latents,
        lambda model, inputs: model(*inputs).sample,
        {"cuda": (8, 4, 64, 64), "cpu": (1, 4, 32, 32)},
        trains=False,
    ),
}


def entrants(host: Host, workload: Workload) -> list[Entrant]:
    torch.compiler.reset()
    host.seed(0)
    dtype = getattr(torch, host.usual_dtype)
    with torch.device(host.device):
        stock = workload.make().to(dtype).train(workload.trains)
        inputs = workload.inputs(workload.batches[host.device], dtype)

    def entrant(name: str) -> Entrant:
        model = copy.deepcopy(stock)
        if "lightop" in name:
            host.api.optimize(model)
        if "compile" in name:
            model.compile(dynamic=False)

        def step() -> None:
            with torch.set_grad_enabled(workload.trains):
                result = workload.run(model, inputs)
            if workload.trains:
                result.backward()
                model.zero_grad()

        return Entrant(name, step, weight_bytes=sum(parameter.nbytes for parameter in model.parameters()))

    return [entrant(name) for name in ("eager", "lightop", *["compile", "lightop+compile"] * host.compiles)]


def passes(host: Host) -> Iterator[Contest]:
    for name, workload in WORKLOADS.items():
        batch = shape_text(workload.batches[host.device])
        yield Contest(name, batch, host.usual_dtype, functools.partial(entrants, host, workload))
