"""Puts lightop's kernels into a PyTorch model."""

import importlib
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .. import teller
from .._layer_swap import Swap, become, qualified_name, swap_layers
from . import nn

Model = TypeVar("Model", bound=torch.nn.Module)


def _become_huggingface(name: str) -> Callable[[Any], None]:
    return lambda layer: become(getattr(importlib.import_module("lightop.torch.huggingface"), name))(layer)


_SWAPS = {
    qualified_name(torch.nn.LayerNorm): Swap(teller.layernorm, become(nn.LayerNorm)),
    qualified_name(torch.nn.RMSNorm): Swap(teller.rmsnorm, become(nn.RMSNorm)),
    "transformers.models.llama.modeling_llama.LlamaRMSNorm": Swap(teller.rmsnorm, _become_huggingface("LlamaRMSNorm")),
    "transformers.models.t5.modeling_t5.T5LayerNorm": Swap(teller.rmsnorm, _become_huggingface("T5LayerNorm")),
}


def optimize(model: Model, *, verbose: bool = False) -> Model:
    """Swaps the model's layer norms and RMS norms for lightop's, in place, and returns it.

    Parameters stay the same objects and `state_dict` keys do not change. `verbose` prints what was
    swapped, what was left and why.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"lightop.optimize: model must be a torch.nn.Module, got {type(model).__name__}")

    def dtype_and_device(layer: torch.nn.Module) -> tuple[object, object]:
        floats = (p for p in itertools.chain(layer.parameters(), model.parameters()) if p.is_floating_point())
        parameter = next(floats, torch.empty(0))
        # A model on the meta device has yet to choose one.
        return parameter.dtype, "cpu" if parameter.is_meta else parameter.device

    swap_layers(model.named_modules(), _SWAPS, dtype_and_device, verbose)
    return model
