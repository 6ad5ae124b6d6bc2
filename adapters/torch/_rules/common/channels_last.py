"""The two ends of a model that runs channels last. A convolution follows its image's layout, whatever its weight's."""

import weakref
from typing import Any

import torch
from torch import Tensor

from lightop._core.backend import constant_in_graphs
from lightop._fuse.pickling import pickle_as_stock
from lightop.torch._kit import KIT

from .users_code import has_users_hook, layers_beneath

_models: dict[int, weakref.ref[Any]] = {}  # by the ids of the convolutions at their ends


def note_model(model: Any, conv: Any) -> None:
    key = id(conv)
    _models[key] = weakref.ref(model, lambda _: _models.pop(key, None))


@constant_in_graphs
def _is_looked_into(key: int) -> bool:
    """Whether a hook or a patch of the user's may be given one of the model's images, and `view` it."""
    model = _models[key]() if key in _models else None
    layers = [] if model is None else layers_beneath(model)
    return any(has_users_hook(layer) for layer in layers if type(layer) is not torch.nn.Linear)


class FirstConv2d(torch.nn.Conv2d):
    """Gives a channels-last result."""

    def forward(self, input: Tensor) -> Tensor:
        if KIT.is_watched() or input.dim() != 4 or _is_looked_into(id(self)):
            return super().forward(input)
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
