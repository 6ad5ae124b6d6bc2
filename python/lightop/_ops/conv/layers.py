"""The fused convolution as a layer."""

from __future__ import annotations

from typing import Any

from lightop._core.backend import Tensor
from lightop._core.layers import Conv2dBase
from lightop._ops.activation import activation_arguments

from . import ops

__all__ = ["Conv2dBiasAct"]


class Conv2dBiasAct(Conv2dBase):
    """`act(conv(x) + bias + residual)`. It is the framework's 2-D convolution layer, and takes its options too."""

    def __init__(self, *arguments: Any, act: str = "identity", act_param: float | None = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        name = type(self).__name__
        activation_arguments(name, act, act_param)
        if self.pads_with() != "zeros":
            raise ValueError(f"lightop.{name}: padding_mode must be 'zeros', got '{self.pads_with()}'")
        self.act, self.act_param = act, act_param

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        activation: dict[str, Any] = {"act": self.act, "act_param": self.act_param, "residual": residual}
        return ops.conv2d_bias_act(x, self.weight, self.bias, **activation, **self.conv_arguments())

    def extra_repr(self) -> str:
        parameter = "" if self.act_param is None else f", act_param={self.act_param}"
        return f"{super().extra_repr()}, act={self.act!r}{parameter}"
