"""PyTorch's own convolution and activations, and what decides whether a call uses them. torch.compile traces it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from lightop._ops.conv.options import OP, ConvAttributes
from lightop._ops.stock_activations import stock_activations

from .calls import any_distributed, wants_gradient

ACTIVATIONS = stock_activations(F)
_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None)})


def describe(tensors: Sequence[Tensor | None], attrs: ConvAttributes) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Each tensor's (shape, dtype, device), and the attributes, as constants. A symbolic extent is None."""
    if not is_dynamo_compiling() and _PLAIN_TYPES.issuperset(map(type, tensors)):
        return tuple([None if t is None else (t.shape, t.dtype, t.device) for t in tensors]), attrs
    from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

    def shape(tensor: Tensor, is_parameter: bool) -> tuple[Any, ...]:
        # The verdict needs the weight's extents, so the graph is pinned to those.
        return tuple([guard_scalar(n) if is_parameter or has_static_value(n) else None for n in tensor.shape])

    described = [None if t is None else (shape(t, i in (1, 2)), t.dtype, t.device) for i, t in enumerate(tensors)]
    return tuple(described), tuple([guard_scalar(value) for value in attrs])


def may_need_gradient(tensors: Sequence[Tensor | None]) -> bool:
    return any(wants_gradient(tensor) for tensor in tensors)


def computes_in_16_bits(x: Tensor) -> bool:
    return True


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, attrs: ConvAttributes) -> Tensor:
    if any_distributed((x, weight, bias)):  # DTensor's own convolution takes only some placements and paddings
        from . import dtensor

        def on_parts(x: Tensor, weight: Tensor, bias: Tensor | None, _: None) -> Tensor:
            return laid_out(convolve(x, weight, bias, attrs), attrs)

        whole: Tensor = dtensor.call(OP, (x, weight, bias, None, *attrs), on_parts)[0]
        return whole
    x = x if attrs.channel_axis == 1 else x.permute(0, 3, 1, 2)
    top, bottom = attrs.pads(0, x.shape[2], weight.shape[2])
    left, right = attrs.pads(1, x.shape[3], weight.shape[3])
    depends_on_size = attrs.same and attrs.strides != [1, 1]
    if depends_on_size or top != bottom or left != right or x.shape[2] == 0 or x.shape[3] == 0:
        x, top, left = F.pad(x, (left, right, top, bottom)), 0, 0
    y = F.conv2d(x, weight, bias, attrs.strides, [top, left], attrs.dilations, attrs.groups)
    return y if attrs.channel_axis == 1 else y.permute(0, 2, 3, 1)


def shaped_like(residual: Tensor, y: Tensor) -> Tensor:
    """The core could not check symbolic extents, and a residual must not broadcast."""
    if residual.shape != y.shape:
        raise ValueError(f"lightop.{OP}: residual must have the result's shape")
    return residual


def zeros(shape: Sequence[int], beside: Tensor) -> Tensor:
    return beside.new_zeros(shape, dtype=torch.float32)


def laid_out(y: Tensor, attrs: ConvAttributes) -> Tensor:
    """With the strides that the fused op would give it."""
    return y.contiguous(memory_format=torch.channels_last if attrs.channels_last else torch.contiguous_format)
