"""PyTorch's own norms. They become lightop's layers of the same names, but take any call that the stock ones do."""

import torch
from torch import Tensor

from .. import nn
from .rule import replaces
from .support import has_kernels


@replaces
class LayerNorm(nn.LayerNorm, torch.nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return (nn.LayerNorm if has_kernels(input) else torch.nn.LayerNorm).forward(self, input)


@replaces
class RMSNorm(nn.RMSNorm, torch.nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return (nn.RMSNorm if has_kernels(x) else torch.nn.RMSNorm).forward(self, x)


@replaces
class GroupNorm(nn.GroupNorm, torch.nn.GroupNorm):
    def forward(self, input: Tensor) -> Tensor:
        return (nn.GroupNorm if has_kernels(input) else torch.nn.GroupNorm).forward(self, input)
