"""Puts lightop's kernels into a PyTorch model."""

import itertools
from typing import TypeVar

import torch

from .._layer_swap import swap_layers
from ._models import find_swap

Model = TypeVar("Model", bound=torch.nn.Module)


def optimize(model: Model, *, verbose: bool = False) -> Model:
    """Fuses the layers and blocks that lightop knows, in place, and returns the model.

    Parameters stay the same objects and `state_dict` keys do not change. `verbose` prints what was
    fused, what was left and why.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"lightop.optimize: model must be a torch.nn.Module, got {type(model).__name__}")

    def dtype_and_device(layer: torch.nn.Module) -> tuple[object, object]:
        floats = (p for p in itertools.chain(layer.parameters(), model.parameters()) if p.is_floating_point())
        parameter = next(floats, torch.empty(0))
        # A model on the meta device has yet to choose one.
        return parameter.dtype, "cpu" if parameter.is_meta else parameter.device

    swap_layers(model.named_modules(), find_swap, dtype_and_device, verbose)
    return model
