"""OneFlow's own convolution and activations, and what decides whether a call uses them."""

from collections.abc import Sequence
from typing import Any

import oneflow as flow
import oneflow.nn.functional as F

from lightop._ops.conv.options import ConvAttributes
from lightop._ops.stock_activations import stock_activations

from . import tracing
from .calls import Tensor, placed_like, wants_gradient
from .views import viewable, with_viewable_gradient

ACTIVATIONS = stock_activations(F) | {"relu6": lambda x, _: F.hardtanh(x, 0.0, 6.0)}


def describe(tensors: Sequence[Tensor | None], attrs: ConvAttributes) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Each tensor's (shape, dtype, device), and the attributes."""
    return tracing.describe(tensors), attrs


def may_need_gradient(tensors: Sequence[Tensor | None]) -> bool:
    return any(map(wants_gradient, tensors))


def computes_in_16_bits(x: Tensor) -> bool:
    return not tracing.device(x).startswith("cpu")


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, attrs: ConvAttributes) -> Tensor:
    x = x if attrs.channel_axis == 1 else viewable(x).permute(0, 3, 1, 2)
    top, bottom = attrs.pads(0, x.shape[2], weight.shape[2])
    left, right = attrs.pads(1, x.shape[3], weight.shape[3])
    if top != bottom or left != right:
        x, top, left = F.pad(x, (left, right, top, bottom)), 0, 0
    y = F.conv2d(x, weight, bias, attrs.strides, [top, left], attrs.dilations, attrs.groups)
    return y if attrs.channel_axis == 1 else y.permute(0, 2, 3, 1)


def shaped_like(residual: Tensor, y: Tensor) -> Tensor:
    return residual  # every extent was known when the core checked it


def zeros(shape: Sequence[int], beside: Tensor) -> Tensor:
    return flow.zeros(shape, **placed_like(beside))


def laid_out(y: Tensor, attrs: ConvAttributes) -> Tensor:
    return y.contiguous() if attrs.channel_axis == 1 else with_viewable_gradient(y.contiguous())
