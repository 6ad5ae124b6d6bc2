"""The channel norms as layers. Each is a subclass of the framework's own norm, and takes its options too.

`input` in `forward` is the name that the stock layers and the original Lightop give `x`.
"""

from __future__ import annotations

from enum import Enum
from typing import Any

from lightop._core.backend import Tensor
from lightop._core.layers import BatchNorm1dBase, BatchNorm2dBase, BatchNorm3dBase, GroupNormBase
from lightop._ops.activation import activation_arguments
from lightop._ops.positions import refuse_device_as_flag

from . import batch_norm, group_norm

__all__ = [
    "CeluGN",
    "FuseBatchNormAct2d",
    "FuseBatchNormRelu1d",
    "FuseBatchNormRelu2d",
    "FuseBatchNormRelu3d",
    "GNSilu",
    "GroupNorm",
    "fuseactmode",
]


class fuseactmode(Enum):
    """The original Lightop's names for a batch norm's `actmode`."""

    __module__ = "lightop"  # for pickles

    relu = 1
    silu = 2


class _GroupNorm(GroupNormBase):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        refuse_device_as_flag(self, arguments, 3, "affine")
        super().__init__(*arguments, **options)


class GroupNorm(_GroupNorm):
    """The framework's group norm, on lightop's kernels."""

    def forward(self, x: Any = None, *, input: Any = None) -> Any:
        x = input if x is None else x
        return group_norm.groupnorm(x, weight=self.weight, bias=self.bias, **self.norm_arguments())


class GNSilu(_GroupNorm):
    """`silu(groupnorm(x))`."""

    def forward(self, x: Tensor) -> Tensor:
        return group_norm.gn_silu(x, weight=self.weight, bias=self.bias, **self.norm_arguments())


class CeluGN(GroupNormBase):
    """`groupnorm(celu(x))`."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        alpha: float = 1.0,
        device: Any = None,
        dtype: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(num_groups, num_channels, eps, device=device, dtype=dtype, **options)
        self.alpha = alpha

    def forward(self, x: Tensor) -> Tensor:
        return group_norm.celu_gn(x, weight=self.weight, bias=self.bias, alpha=self.alpha, **self.norm_arguments())

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, alpha={self.alpha}"


def _take_actmode(layer: object, arguments: tuple[Any, ...], actmode: Any) -> tuple[tuple[Any, ...], str | None]:
    """The stock layer's arguments, and the activation that `actmode` names. The original Lightop has it eighth."""
    if len(arguments) == 8 and isinstance(arguments[-1], int | fuseactmode):
        arguments, actmode = arguments[:-1], arguments[-1]
    try:
        return arguments, None if actmode is None else fuseactmode(actmode).name
    except ValueError:
        name = type(layer).__name__
        raise ValueError(f"lightop.{name}: actmode must be a fuseactmode, 1 or 2, got {actmode!r}") from None


class _WithRelu:
    def __init__(self, *arguments: Any, actmode: fuseactmode | int | None = None, **options: Any) -> None:
        arguments, act = _take_actmode(self, arguments, actmode)
        if act not in (None, "relu"):
            raise ValueError(f"lightop.{type(self).__name__}: actmode must be relu, got {act}. Use FuseBatchNormAct2d")
        super().__init__(*arguments, **options)

    def forward(self: Any, x: Any = None, residual: Any = None, *, input: Any = None) -> Any:
        x = input if x is None else x
        return batch_norm.bn_relu(x, weight=self.weight, bias=self.bias, residual=residual, **self.begin_step(x))


class FuseBatchNormRelu1d(_WithRelu, BatchNorm1dBase):
    """`relu(batchnorm(x) + residual)`, for 2-D and 3-D input."""


class FuseBatchNormRelu2d(_WithRelu, BatchNorm2dBase):
    """`relu(batchnorm(x) + residual)`, for 4-D input."""


class FuseBatchNormRelu3d(_WithRelu, BatchNorm3dBase):
    """`relu(batchnorm(x) + residual)`, for 5-D input."""


class FuseBatchNormAct2d(BatchNorm2dBase):
    """`act(batchnorm(x) + residual)`, for 4-D input. `act` or `actmode` names the activation, by default ReLU."""

    def __init__(
        self,
        *arguments: Any,
        act: str | None = None,
        act_param: float | None = None,
        actmode: fuseactmode | int | None = None,
        **options: Any,
    ) -> None:
        arguments, by_mode = _take_actmode(self, arguments, actmode)
        if act is None:
            act = by_mode or "relu"
        elif by_mode not in (None, act):
            raise ValueError(f"lightop.{type(self).__name__}: act and actmode must agree, got {act} and {by_mode}")
        super().__init__(*arguments, **options)
        activation_arguments(type(self).__name__, act, act_param)
        self.act, self.act_param = act, act_param

    def forward(self, x: Any = None, residual: Any = None, *, input: Any = None) -> Any:
        x = input if x is None else x
        activation: dict[str, Any] = {"act": self.act, "act_param": self.act_param, "residual": residual}
        return batch_norm.bn_act(x, weight=self.weight, bias=self.bias, **activation, **self.begin_step(x))

    def extra_repr(self) -> str:
        parameter = "" if self.act_param is None else f", act_param={self.act_param}"
        return f"{super().extra_repr()}, act={self.act!r}{parameter}"
