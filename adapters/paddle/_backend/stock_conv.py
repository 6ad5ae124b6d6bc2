"""Paddle's own convolution and activations, and what decides whether a call uses them."""

from collections.abc import Sequence
from typing import Any

import paddle
import paddle.nn.functional as F

from lightop._ops.conv.options import ConvAttributes
from lightop._ops.stock_activations import stock_activations

from . import tracing
from .calls import Tensor

ACTIVATIONS = stock_activations(F) | {
    "gelu_tanh": lambda x, _: F.gelu(x, approximate=True),
    "hardsigmoid": lambda x, slope: F.hardsigmoid(x, slope, 0.5),
}


def describe(tensors: Sequence[Tensor | None], attrs: ConvAttributes) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Each tensor's (shape, dtype, device), and the attributes."""
    return tracing.describe(tensors), attrs


def may_need_gradient(tensors: Sequence[Tensor | None]) -> bool:
    # A program that is built under no_grad may still be saved, and trained later.
    recording = paddle.is_grad_enabled() or not paddle.in_dynamic_mode()
    return recording and any(t is not None and not t.stop_gradient for t in tensors)


def computes_in_16_bits(x: Tensor) -> bool:
    return "cpu" not in tracing.device(x)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, attrs: ConvAttributes) -> Tensor:
    """Paddle's own "SAME" would ignore the dilation."""
    data_format, row_axis = ("NCHW", 2) if attrs.channel_axis == 1 else ("NHWC", 1)
    sizes = [x.shape[axis] if x.shape[axis] >= 0 else paddle.shape(x)[axis] for axis in (row_axis, row_axis + 1)]
    pads = [pad for axis in (0, 1) for pad in attrs.pads(axis, sizes[axis], weight.shape[2 + axis])]
    if not all(isinstance(pad, int) for pad in pads):
        pads = [paddle.full([], pad, "int64") if isinstance(pad, int) else pad for pad in (*pads[2:], *pads[:2])]
        x, pads = F.pad(x, paddle.stack(pads).astype("int32"), data_format=data_format), [0] * 4
    return F.conv2d(x, weight, bias, attrs.strides, pads, attrs.dilations, attrs.groups, data_format)


def shaped_like(residual: Tensor, y: Tensor) -> Tensor:
    """The core could not check unknown extents. The reshape fails at run time, where the sum would broadcast."""
    return residual.reshape(paddle.shape(y)) if -1 in (*residual.shape, *y.shape) else residual


def zeros(shape: Sequence[int], beside: Tensor) -> Tensor:
    return paddle.zeros(shape, "float32", device=beside.place if paddle.in_dynamic_mode() else None)


def laid_out(y: Tensor, attrs: ConvAttributes) -> Tensor:
    return y
