"""PyTorch's own norms. They become lightop's layers of the same names, but take any call that the stock ones do."""

from typing import Any

import torch
from torch import Tensor

from lightop._fuse.swap import qualified_name, stand_in
from lightop.torch import nn

from .common.rule import SWAPS, replaces
from .common.support import has_kernels


def _lacks_kernels(layer: torch.nn.Module, x: Tensor) -> bool:
    return not has_kernels(x)


SWAPS[qualified_name(torch.nn.LayerNorm)] = stand_in(nn.LayerNorm, _lacks_kernels)
SWAPS[qualified_name(torch.nn.RMSNorm)] = stand_in(nn.RMSNorm, _lacks_kernels)


@replaces
class GroupNorm(nn.GroupNorm, torch.nn.GroupNorm):
    def forward(self, input: Any) -> Any:  # type: ignore[override]
        return (nn.GroupNorm if has_kernels(input) else torch.nn.GroupNorm).forward(self, input)
