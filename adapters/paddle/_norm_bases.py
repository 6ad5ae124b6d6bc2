"""Paddle's side of the shared norm layers.

LayerNormBase keeps no state beyond the stock layer's, so that `optimize` can turn a stock layer into one.
"""

import math
from collections.abc import Sequence
from typing import Any

import paddle

from ._backend import Tensor


class LayerNormBase(paddle.nn.LayerNorm):
    @property
    def normalized_shape(self) -> Sequence[int]:
        shape: Sequence[int] = self._normalized_shape
        return shape

    def eps_for(self, x: Tensor) -> float:
        return float(self._epsilon)


class RMSNormBase(paddle.nn.Layer):
    """Paddle has no RMS norm layer. This one takes its layer norm's options, and stores its weight flat too."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        *,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        weight_attr: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name, dtype or paddle.get_default_dtype())
        self.normalized_shape = list(normalized_shape) if isinstance(normalized_shape, Sequence) else [normalized_shape]
        self.eps = eps
        self.weight = None
        if elementwise_affine and weight_attr is not False:
            ones = paddle.nn.initializer.Constant(1.0)
            shape = [math.prod(self.normalized_shape)]
            self.weight = self.create_parameter(
                shape, weight_attr, self._dtype, default_initializer=ones, device=device
            )

    def eps_for(self, x: Tensor) -> float:
        return self.eps

    def extra_repr(self) -> str:
        return f"normalized_shape={self.normalized_shape}, eps={self.eps}"


def merge_last_axes(tensor: Tensor, count: int) -> Tensor:
    return tensor.flatten(-count) if tensor.ndim >= count else tensor


def split_last_axis(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor.reshape([0] * (tensor.ndim - 1) + list(shape))  # 0 keeps an extent, known or not
