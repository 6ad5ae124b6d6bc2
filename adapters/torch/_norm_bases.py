"""PyTorch's side of the shared norm layers.

The bases keep no state beyond the stock layers', so that `optimize` can turn a stock layer into one.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class LayerNormBase(torch.nn.LayerNorm):
    def eps_for(self, x: Tensor) -> float:
        return self.eps


class RMSNormBase(torch.nn.RMSNorm):
    def __init__(self, normalized_shape: Any, eps: float | None = 1e-5, *args: Any, **options: Any) -> None:
        super().__init__(normalized_shape, eps, *args, **options)

    def eps_for(self, x: Tensor) -> float:
        # PyTorch reads None as the epsilon of the type that it computes in.
        return torch.finfo(torch.float32).eps if self.eps is None else self.eps


def merge_last_axes(tensor: Tensor, count: int) -> Tensor:
    return tensor.flatten(-count)


def split_last_axis(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor.unflatten(-1, shape)
