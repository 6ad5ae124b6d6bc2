"""PyTorch's own norms, which become lightop's layers of the same names."""

import torch

from ..._layer_swap import Swap, become, qualified_name
from .. import nn
from .rule import SWAPS

for _name in ("LayerNorm", "RMSNorm", "GroupNorm"):
    SWAPS[qualified_name(getattr(torch.nn, _name))] = Swap(become(getattr(nn, _name)))
