"""Runs convolutions channels last. Their weights are stored so, or PyTorch would copy each one on every call."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightop._fuse.pickling import pickle_as_stock

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


class FirstConv2d(torch.nn.Conv2d):
    """Gives a channels-last result."""

    def forward(self, input: Tensor) -> Tensor:
        # Unlike `contiguous`, `to` also sets the strides of an image that has one channel.
        return super().forward(input.to(memory_format=torch.channels_last))


class LastConv2d(torch.nn.Conv2d):
    """Gives a contiguous result, which the model's callers may view."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).contiguous()


# By the name that pickles know each by.
CONV_FORMS = {"channels_last_result": FirstConv2d, "contiguous_result": LastConv2d}
for _form, _fused in CONV_FORMS.items():
    pickle_as_stock(_fused, torch.nn.Conv2d, _form)


def store_weights_channels_last(model: Module) -> None:
    _watch_optimisers()
    for layer in model.modules():
        weight = layer._parameters.get("weight") if isinstance(layer, torch.nn.Conv2d | torch.nn.Conv3d) else None
        # A subclass, such as a sharded or quantised weight, has its own storage.
        if type(weight) is torch.nn.Parameter:
            for tensor in (weight,) if weight.grad is None else (weight, weight.grad):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = tensor.data.contiguous(memory_format=_FORMATS[tensor.dim()])


@functools.cache
def _watch_optimisers() -> None:
    """A model does not know its optimisers, whose state may be older than its layout or come from a checkpoint."""
    register_optimizer_step_pre_hook(_lay_out_state)


def _lay_out_state(optimiser: torch.optim.Optimizer, *_: Any) -> None:
    """Fused optimisers pair a weight with its state by place in memory. Foreach ones slow down if they cannot."""
    for weight, state in optimiser.state.items():
        if type(weight) is torch.nn.Parameter and weight.dim() in _FORMATS and not weight.is_contiguous():
            for name, value in state.items():
                if type(value) is Tensor and value.shape == weight.shape and value.stride() != weight.stride():
                    state[name] = torch.empty_like(weight, dtype=value.dtype, device=value.device).copy_(value)
