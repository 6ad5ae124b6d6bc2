"""The two ends of a model that runs channels last. A convolution follows its image's layout, whatever its weight's."""

import torch
from torch import Tensor

from lightop._fuse.pickling import pickle_as_stock
from lightop.torch._kit import KIT


class FirstConv2d(torch.nn.Conv2d):
    """Gives a channels-last result."""

    def forward(self, input: Tensor) -> Tensor:
        if KIT.is_watched() or input.dim() != 4:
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
