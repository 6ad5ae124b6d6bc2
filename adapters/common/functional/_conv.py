"""Convolution with its bias, residual and activation: fused where the teller says so, else by the framework."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ... import _core
from ..._argument_types import type_error
from ..._conv_options import OP, ConvAttributes, conv_attributes
from ..._ops import OPS
from .. import _stock_conv as stock
from .. import _tracing as tracing
from .._backend import (
    FLOAT32,
    FLOATS,
    Dtype,
    Tensor,
    autocast_dtype,
    autocast_operand_dtype,
    call,
    cast,
    is_channels_last,
    is_tensor,
)

_INPUTS = tuple(tensor.name for tensor in OPS[OP].inputs)


def conv2d_bias_act(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    act: str = "identity",
    act_param: float | None = None,
    residual: Tensor | None = None,
    data_format: str = "NCHW",
) -> Tensor:
    """`act(conv(x) + bias + residual)`, in the residual's dtype if there is one.

    `weight` is [out, in / groups, kh, kw] in either `data_format`. `padding` is an integer, a pair,
    (top, bottom, left, right), "same" or "valid". A PyTorch `channels_last` tensor is "NCHW", and its result stays
    `channels_last`. A call that the teller declines, or that needs a gradient, runs on the framework's own operators.
    """
    _require_tensors(x, weight, bias, residual)
    attrs = conv_attributes(stride, padding, dilation, groups, act, act_param, data_format, is_channels_last(x))
    dtype = x.dtype if residual is None else residual.dtype
    if (narrow := autocast_operand_dtype("conv2d", x)) is not None:
        x, weight, bias = _autocast(x, narrow), _autocast(weight, narrow), _autocast(bias, narrow)
        dtype = autocast_dtype(act, x, residual) or dtype

    tensors = x, weight, bias, residual
    fuses, empty_result = _plan(*stock.describe(tensors, attrs))
    if (fuses or empty_result is not None) and not stock.may_need_gradient(tensors) and dtype == x.dtype:
        return call(OP, *tensors, *attrs)[0]
    if empty_result is None:
        y = _stock_convolution(x, weight, bias, attrs)
    else:
        y = _convolution_of_nothing(x, weight, bias, attrs, empty_result)
    if y.dtype != dtype:
        y = cast(y, FLOAT32)
    if residual is not None:
        y = y + cast(stock.shaped_like(residual, y), y.dtype)
    return stock.laid_out(cast(stock.ACTIVATIONS[act](y, attrs.act_param), dtype), attrs)


def _require_tensors(x: object, weight: object, bias: object, residual: object) -> None:
    valid = is_tensor(x), is_tensor(weight), bias is None or is_tensor(bias), residual is None or is_tensor(residual)
    if False in valid:
        wrong = valid.index(False)
        raise type_error(OP, _INPUTS[wrong], "a tensor", (x, weight, bias, residual)[wrong])


def _autocast(tensor: Any, dtype: Dtype) -> Any:
    return cast(tensor, dtype) if tensor is not None and tensor.dtype in FLOATS else tensor


@tracing.constant_in_graphs
def _plan(tensors: tuple[Any, ...], attrs: tuple[Any, ...]) -> tuple[bool, tuple[int, ...] | None]:
    """Checks a call, given each tensor's (shape, dtype, device).

    Returns whether to fuse it and, if x or the weight is empty, the result's shape.
    """
    return _cached_plan(tensors, attrs)


@functools.lru_cache(maxsize=4096)
def _cached_plan(tensors: tuple[Any, ...], attrs: tuple[Any, ...]) -> tuple[bool, tuple[int, ...] | None]:
    device = str(tensors[0][2])
    for name, tensor in zip(_INPUTS, tensors, strict=True):
        if tensor and str(tensor[2]) != device:
            raise ValueError(f"lightop.{OP}: {name} must be on {device} like the other tensors, got {tensor[2]}")
    types = [tensor and _core.TensorType(tensor[0], _core.dtype_name(tensor[1])) for tensor in tensors]
    named = dict(zip(ConvAttributes._fields, attrs, strict=True))
    (result,) = _core.infer(OPS[OP], types, named)
    shape = tuple(result.shape[: result.rank])
    is_empty = (0 in tensors[0][0] or 0 in tensors[1][0]) and _core.UNKNOWN not in shape
    return bool(_core.tell(OPS[OP], types, named, _core.device_kind(device)).profitable), shape if is_empty else None


def _stock_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, attrs: ConvAttributes) -> Tensor:
    agree = weight.dtype == x.dtype and (bias is None or bias.dtype == x.dtype)
    dtype = x.dtype if agree and stock.computes_in_16_bits(x) else FLOAT32
    return stock.convolve(cast(x, dtype), cast(weight, dtype), None if bias is None else cast(bias, dtype), attrs)


def _convolution_of_nothing(
    x: Tensor, weight: Tensor, bias: Tensor | None, attrs: ConvAttributes, shape: tuple[int, ...]
) -> Tensor:
    """Frameworks refuse most empty operands. The products with zero give x and the weight their zero gradients."""
    per_channel = (cast(weight, FLOAT32) * 0).sum([1, 2, 3]) + (cast(x, FLOAT32) * 0).sum()
    if bias is not None:
        per_channel = per_channel + cast(bias, FLOAT32)
    channels = shape[attrs.channel_axis]
    return stock.zeros(shape, x) + per_channel.reshape([channels, 1, 1] if attrs.channel_axis == 1 else [channels])
