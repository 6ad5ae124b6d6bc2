"""What `quantize` knows of PyTorch's libraries: GPT-2's Conv1D, transformers' experts and accelerate's hooks."""

import sys
from typing import Any

import torch

from lightop._fuse.layers import original_class
from lightop._ops.quant_gemm.expert_weights import ExpertWeights, rounded_experts
from lightop._ops.quant_gemm.schemes import Scheme
from lightop._quantize.converter import Converter, Place
from lightop._quantize.roles import matrices
from lightop.torch import nn
from lightop.torch._kit import KIT

from .experts import QuantizedExperts, are_plain, are_stacked_experts, stacked_weight, weight_names

_FALCON = "transformers.models.falcon.modeling_falcon", "FalconLinear"  # which only adds its bias apart


def is_conv1d(layer: Any) -> bool:
    """A linear layer whose weight is [in, out]."""
    cls = original_class(layer)
    return (cls.__module__, cls.__name__) == ("transformers.pytorch_utils", "Conv1D")


class TorchConverter(Converter):
    def is_convertible(self, layer: Any) -> bool:
        return super().is_convertible(layer) or is_conv1d(layer) or are_stacked_experts(layer)

    def objection_to(self, layer: Any, parents: list[Any]) -> str | None:
        if any(isinstance(parent, torch.nn.MultiheadAttention) for parent in parents):
            return "read, and never called, by MultiheadAttention"
        if any(
            type(each) is not torch.nn.Parameter or each.device.type not in ("cpu", "cuda") for each in matrices(layer)
        ):
            return "sharded, offloaded or not yet made"
        return super().objection_to(layer, parents)

    def has_own_code(self, layer: Any) -> bool:
        if "forward" in vars(layer) and "_hf_hook" not in vars(layer):
            return True
        if are_stacked_experts(layer):
            return not are_plain(layer)
        cls: Any = original_class(layer)
        is_stock = (
            cls.forward is torch.nn.Linear.forward or is_conv1d(layer) or (cls.__module__, cls.__name__) == _FALCON
        )
        return not (is_stock and self.has_only_weight_and_bias(layer))

    def converted(self, layer: Any, scheme: Scheme, group_size: int | None) -> Any:
        if not are_stacked_experts(layer):
            return super().converted(layer, scheme, group_size)
        stacks = (stacked_weight(layer, name) for name in weight_names(layer))
        packed = [rounded_experts("quantize", stack, scheme.bits, group_size, scheme.fp8) for stack in stacks]
        return QuantizedExperts(layer, packed, scheme.activation_bits)

    def linear_weight(self, layer: Any) -> Any:
        return layer.weight.detach().T if is_conv1d(layer) else layer.weight.detach()

    def linear(self, stock: Any, weight: ExpertWeights, bias: Any, activation_bits: int) -> Any:
        layer = super().linear(stock, weight, bias, activation_bits)
        layer._was_conv1d = is_conv1d(stock)
        return layer

    def replace(self, places: list[Place], new: Any) -> None:
        if hook := vars(self.layer_at(places[0])).get("_hf_hook"):  # it moves inputs between a model's devices
            sys.modules["accelerate.hooks"].add_hook_to_module(new, hook)
        super().replace(places, new)

    def mark_for_saving(self, model: Any) -> None:
        """Has `save_pretrained` write a standard checkpoint, for the outermost of transformers' models."""
        library = sys.modules.get("transformers.modeling_utils")
        if library and isinstance(model, library.PreTrainedModel):
            _mark(model)
        elif library:
            for child in model.children():
                self.mark_for_saving(child)


def _mark(model: Any) -> None:
    from . import releases

    if not any(isinstance(layer, nn.QuantizedLinear | nn.MoEGemm) for layer in model.modules()):
        return
    if releases.has_checkpoints():
        from .quantizer import attach

        attach(model)
    else:
        model.save_pretrained = releases.refuse


CONVERTER = TorchConverter(KIT)
