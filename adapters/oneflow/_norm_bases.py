"""OneFlow's side of the shared norm layers.

The bases keep no state beyond the stock layers', so that `optimize` can turn a stock layer into one.
"""

from collections.abc import Sequence

import oneflow as flow

from ._backend import Tensor


class LayerNormBase(flow.nn.LayerNorm):
    def eps_for(self, x: Tensor) -> float:
        return float(self.eps)


class RMSNormBase(flow.nn.RMSNorm):
    def eps_for(self, x: Tensor) -> float:
        return float(self.eps)


def merge_last_axes(tensor: Tensor, count: int) -> Tensor:
    return tensor.flatten(tensor.ndim - count)


def split_last_axis(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor.reshape(*tensor.shape[:-1], *shape)
