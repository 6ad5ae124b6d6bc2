"""Paddle's side of the shared layers.

LayerNormBase keeps no state beyond the stock layer's, so that `optimize` can turn a stock layer into one.
"""

import math
from collections.abc import Sequence
from typing import Any

import paddle

from .calls import Tensor
from .quantized_layers import PackedLinearBase as PackedLinearBase
from .quantized_layers import QuantizedBase as QuantizedBase
from .quantized_layers import QuantizedLinearBase as QuantizedLinearBase

Layer = paddle.nn.Layer
Linear = paddle.nn.Linear
functional = paddle.nn.functional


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


class GroupNormBase(paddle.nn.GroupNorm):
    def norm_arguments(self) -> dict[str, Any]:
        return {"num_groups": self._num_groups, "eps": self._epsilon, "data_format": self._data_format}


class _BatchNormBase(paddle.nn.Layer):
    def begin_step(self, x: Tensor) -> dict[str, Any]:
        """The arguments that give Paddle's habits: momentum weighs the old value, and the variance is biased."""
        self._check_data_format(self._data_format)
        self._check_input_dim(x)
        return {
            "running_mean": self._mean,
            "running_var": self._variance,
            "training": self.training if self._use_global_stats is None else not self._use_global_stats,
            "momentum": 1 - self._momentum,
            "eps": self._epsilon,
            "unbiased_running_var": False,
            "data_format": self._data_format,
        }


class BatchNorm1dBase(_BatchNormBase, paddle.nn.BatchNorm1D):
    pass


class BatchNorm2dBase(_BatchNormBase, paddle.nn.BatchNorm2D):
    pass


class BatchNorm3dBase(_BatchNormBase, paddle.nn.BatchNorm3D):
    pass


class Conv2dBase(paddle.nn.Conv2D):
    def pads_with(self) -> str:
        return str(self._padding_mode)

    def conv_arguments(self) -> dict[str, Any]:
        explicit = self._padding_algorithm == "EXPLICIT"
        return {
            "stride": self._stride,
            "padding": self._updated_padding if explicit else self._padding_algorithm.lower(),
            "dilation": self._dilation,
            "groups": self._groups,
            "data_format": self._data_format,
        }


def linear_weight(linear: Any) -> Tensor:
    """[out, in], and no part of any gradient."""
    return linear.weight.detach().T


def merge_last_axes(tensor: Tensor, count: int) -> Tensor:
    return tensor.flatten(-count) if tensor.ndim >= count else tensor


def split_last_axis(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor.reshape([0] * (tensor.ndim - 1) + list(shape))  # 0 keeps an extent, known or not
