"""The channel norms as layers. Each is a subclass of the framework's own norm, and takes its options too."""

from __future__ import annotations

from typing import Any

from lightop._core.backend import Tensor
from lightop._core.layers import BatchNorm1dBase, BatchNorm2dBase, BatchNorm3dBase, GroupNormBase
from lightop._ops.activation import activation_arguments

from . import ops

__all__ = [
    "CeluGN",
    "FuseBatchNormAct2d",
    "FuseBatchNormRelu1d",
    "FuseBatchNormRelu2d",
    "FuseBatchNormRelu3d",
    "GNSilu",
    "GroupNorm",
]


class GroupNorm(GroupNormBase):
    """The framework's group norm, on lightop's kernels."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.groupnorm(x, weight=self.weight, bias=self.bias, **self.norm_arguments())


class GNSilu(GroupNormBase):
    """`silu(groupnorm(x))`."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.gn_silu(x, weight=self.weight, bias=self.bias, **self.norm_arguments())


class CeluGN(GroupNormBase):
    """`groupnorm(celu(x))`."""

    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, alpha: float = 1.0, **options: Any
    ) -> None:
        super().__init__(num_groups, num_channels, eps, **options)
        self.alpha = alpha

    def forward(self, x: Tensor) -> Tensor:
        return ops.celu_gn(x, weight=self.weight, bias=self.bias, alpha=self.alpha, **self.norm_arguments())

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, alpha={self.alpha}"


class _WithRelu:
    def forward(self: Any, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return ops.bn_relu(x, weight=self.weight, bias=self.bias, residual=residual, **self.begin_step(x))


class FuseBatchNormRelu1d(_WithRelu, BatchNorm1dBase):
    """`relu(batchnorm(x) + residual)`, for 2-D and 3-D input."""


class FuseBatchNormRelu2d(_WithRelu, BatchNorm2dBase):
    """`relu(batchnorm(x) + residual)`, for 4-D input."""


class FuseBatchNormRelu3d(_WithRelu, BatchNorm3dBase):
    """`relu(batchnorm(x) + residual)`, for 5-D input."""


class FuseBatchNormAct2d(BatchNorm2dBase):
    """`act(batchnorm(x) + residual)`, for 4-D input."""

    def __init__(self, *arguments: Any, act: str = "relu", act_param: float | None = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        activation_arguments(type(self).__name__, act, act_param)
        self.act, self.act_param = act, act_param

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        activation: dict[str, Any] = {"act": self.act, "act_param": self.act_param, "residual": residual}
        return ops.bn_act(x, weight=self.weight, bias=self.bias, **activation, **self.begin_step(x))

    def extra_repr(self) -> str:
        parameter = "" if self.act_param is None else f", act_param={self.act_param}"
        return f"{super().extra_repr()}, act={self.act!r}{parameter}"
