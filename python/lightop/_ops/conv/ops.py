"""Convolution with a bias, a residual and an activation, on plain or packed weights, and the packing itself."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lightop._core import abi
from lightop._core.arguments import type_error
from lightop._core.backend import Dtype, Tensor, backend_of, constant_in_graphs
from lightop._core.declaration import Attr, Axes, Check, Input, Op, Output
from lightop._core.expr import Expr, Select
from lightop._ops.activation import ACT, ACT_CHECKS, ACT_PARAM
from lightop._ops.channel_norm.ops import CHANNEL_AXIS, CHANNELS_LAST, LAYOUT_CHECKS
from lightop._ops.common import OUT_DTYPE

from .options import OP, ConvAttributes, conv_attributes

__all__ = ["conv2d_bias_act"]


PACK_VERSION = 1
# Bounds strides, pads, dilations and kernel sizes, so that no sum or product of them overflows.
LARGEST_STEP = 1 << 24
_MOST_CHANNELS = 1 << 56

STRIDES = (Attr("stride_h", "int", 1), Attr("stride_w", "int", 1))
PADS = tuple(Attr(f"pad_{side}", "int", 0) for side in ("top", "bottom", "left", "right"))
# Pad so that the result has ceil(size / stride) pixels, with the odd one at the end. The pads are then ignored.
SAME = Attr("same", "bool", False)
DILATIONS = (Attr("dilation_h", "int", 1), Attr("dilation_w", "int", 1))
GROUPS = Attr("groups", "int", 1)
OUT_CHANNELS = Attr("out_channels", "int", 0)
VERSION = Attr("pack_version", "int", PACK_VERSION)
LANES = Attr("lanes", "int")

SAMPLES, FILTERS, DEPTH = Axes("samples"), Axes("filters"), Axes("group_channels")
KERNEL = (Axes("kernel_h"), Axes("kernel_w"))
PANELS, PANEL_LANES = Axes("panels"), Axes("panel_lanes")
# What these three mean depends on `channel_axis`.
FEATURES = (Axes("axis_1"), Axes("axis_2"), Axes("axis_3"))

X = Input("x", (SAMPLES, *FEATURES))
WEIGHT = Input("weight", (FILTERS, DEPTH, *KERNEL))
PACKED = Input("packed", (PANELS, *KERNEL, DEPTH, PANEL_LANES))


def _by_layout(channels_first: Expr, channels_innermost: Expr) -> Expr:
    return Select(CHANNEL_AXIS.equals(1), channels_first, channels_innermost)


def _in_range(value: Expr, name: str, least: int, most: int = LARGEST_STEP) -> Check:
    return Check((value >= least) & (value <= most), name, f"be between {least} and {most}", value)


def _ceil_div(value: Expr, divisor: Expr) -> Expr:
    return (value + divisor - 1) // divisor


def _spatial_axis(index: int, name: str) -> tuple[Expr, Check]:
    """The result's extent along it, and the check that there is one."""
    size = _by_layout(FEATURES[index + 1].extent, FEATURES[index].extent)
    padded = size + PADS[2 * index] + PADS[2 * index + 1]
    span = (KERNEL[index].extent - 1) * DILATIONS[index] + 1
    fits = Check(SAME | (padded >= span), f"the padded {name} of x", ("be at least the kernel's ", span), padded)
    return Select(SAME, _ceil_div(size, STRIDES[index]), (padded - span) // STRIDES[index] + 1), fits


def _convolution(
    name: str, weight: Input, filters: Axes, attrs: tuple[Attr, ...] = (), checks: tuple[Check, ...] = ()
) -> Op:
    count = filters.derived or filters.extent
    channels = _by_layout(FEATURES[0].extent, FEATURES[2].extent)
    (height, height_fits), (width, width_fits) = _spatial_axis(0, "height"), _spatial_axis(1, "width")
    extents = (_by_layout(count, height), _by_layout(height, width), _by_layout(width, count))
    shape = (SAMPLES, *(Axes(f"out_axis_{axis}", derived=extent) for axis, extent in enumerate(extents, 1)))
    residual = Input("residual", shape, optional=True)
    activation = (replace(ACT, default=0), replace(ACT_PARAM, default=0.0))
    return Op(
        name=name,
        kernel="conv",
        inputs=(X, weight, Input("bias", (filters,), optional=True), residual),
        outputs=(Output("y", shape, (residual, X), channels_last=CHANNELS_LAST),),
        attrs=(*STRIDES, *PADS, SAME, *DILATIONS, GROUPS, *activation, CHANNEL_AXIS, CHANNELS_LAST, *attrs),
        checks=(
            *checks,
            *LAYOUT_CHECKS,
            *ACT_CHECKS,
            *(_in_range(step, step.name, 1) for step in (*STRIDES, *DILATIONS)),
            *(_in_range(pad, pad.name, 0) for pad in PADS),
            _in_range(KERNEL[0].extent, "the kernel's height", 1),
            _in_range(KERNEL[1].extent, "the kernel's width", 1),
            Check(GROUPS >= 1, "groups", "be at least 1", GROUPS),
            Check((channels % GROUPS).equals(0), "groups", ("divide the ", channels, " input channels"), GROUPS),
            Check((count % GROUPS).equals(0), "groups", ("divide the ", count, " output channels"), GROUPS),
            Check(
                (channels // GROUPS).equals(DEPTH.extent),
                weight.name,
                ("have ", channels // GROUPS, " input channels, those of x over groups"),
                DEPTH.extent,
            ),
            height_fits,
            width_fits,
        ),
        shardable=(SAMPLES,),
    )


_PANELS_NEEDED = _ceil_div(OUT_CHANNELS, PANEL_LANES.extent)
_PACKED_CHECKS = (
    Check(VERSION <= PACK_VERSION, "pack_version", f"be {PACK_VERSION} (a later one needs a newer lightop)", VERSION),
    Check(VERSION >= PACK_VERSION, "pack_version", f"be {PACK_VERSION}", VERSION),
    _in_range(OUT_CHANNELS, "out_channels", 0, _MOST_CHANNELS),
    Check(PANEL_LANES.extent >= 1, "packed", "have at least 1 lane", PANEL_LANES.extent),
    Check(
        PANELS.extent.equals(_PANELS_NEEDED),
        "packed",
        ("have ", _PANELS_NEEDED, " panels for ", OUT_CHANNELS, " out_channels"),
        PANELS.extent,
    ),
)


def _pack() -> Op:
    """Output channel `panel * lanes + lane` goes to [panel, :, :, :, lane], and the spare lanes are zero."""
    panels, lanes = Axes("panels", derived=_ceil_div(FILTERS.extent, LANES)), Axes("panel_lanes", derived=LANES)
    return Op(
        name="conv2d_pack",
        kernel="conv_pack",
        inputs=(WEIGHT,),
        outputs=(Output("packed", (panels, *KERNEL, DEPTH, lanes), (OUT_DTYPE, WEIGHT)),),
        attrs=(LANES, OUT_DTYPE),
        checks=(_in_range(LANES, "lanes", 1),),
    )


_ON_PLAIN_WEIGHTS = _convolution(OP, WEIGHT, FILTERS)
OPS = (
    _ON_PLAIN_WEIGHTS,
    _convolution(
        "conv2d_packed", PACKED, Axes("filters", derived=OUT_CHANNELS), (OUT_CHANNELS, VERSION), _PACKED_CHECKS
    ),
    _pack(),
)


_INPUTS = tuple(tensor.name for tensor in _ON_PLAIN_WEIGHTS.inputs)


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
    backend = backend_of(x)
    stock, cast = backend.stock_conv, backend.cast
    _require_tensors(x, weight, bias, residual)
    attrs = conv_attributes(stride, padding, dilation, groups, act, act_param, data_format, backend.is_channels_last(x))
    dtype = x.dtype if residual is None else residual.dtype
    if (narrow := backend.autocast_operand_dtype("conv2d", x)) is not None:
        x, weight, bias = _autocast(x, narrow), _autocast(weight, narrow), _autocast(bias, narrow)
        dtype = backend.autocast_dtype(act, x, residual) or dtype

    tensors = x, weight, bias, residual
    fuses, empty_result = _plan(*stock.describe(tensors, attrs))
    if (fuses or empty_result is not None) and not stock.may_need_gradient(tensors) and dtype == x.dtype:
        return backend.call(OP, *tensors, *attrs)[0]
    if empty_result is None:
        y = _stock_convolution(x, weight, bias, attrs)
    else:
        y = _convolution_of_nothing(x, weight, bias, attrs, empty_result)
    if y.dtype != dtype:
        y = cast(y, backend.FLOAT32)
    if residual is not None:
        y = y + cast(stock.shaped_like(residual, y), y.dtype)
    return stock.laid_out(cast(stock.ACTIVATIONS[act](y, attrs.act_param), dtype), attrs)


def _require_tensors(x: object, weight: object, bias: object, residual: object) -> None:
    backend = backend_of(x)
    valid = (
        backend.is_tensor(x),
        backend.is_tensor(weight),
        bias is None or backend.is_tensor(bias),
        residual is None or backend.is_tensor(residual),
    )
    if False in valid:
        wrong = valid.index(False)
        raise type_error(OP, _INPUTS[wrong], "a tensor", (x, weight, bias, residual)[wrong])


def _autocast(tensor: Any, dtype: Dtype) -> Any:
    backend = backend_of(tensor)
    return backend.cast(tensor, dtype) if tensor is not None and tensor.dtype in backend.FLOATS else tensor


@constant_in_graphs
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
    types = [tensor and abi.TensorType(tensor[0], abi.dtype_name(tensor[1])) for tensor in tensors]
    named = dict(zip(ConvAttributes._fields, attrs, strict=True))
    (result,) = abi.infer(_ON_PLAIN_WEIGHTS, types, named)
    shape = tuple(result.shape[: result.rank])
    is_empty = (0 in tensors[0][0] or 0 in tensors[1][0]) and abi.UNKNOWN not in shape
    return bool(
        abi.tell(_ON_PLAIN_WEIGHTS, types, named, abi.device_kind(device)).profitable
    ), shape if is_empty else None


def _stock_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, attrs: ConvAttributes) -> Tensor:
    backend = backend_of(x)
    stock, cast = backend.stock_conv, backend.cast
    agree = weight.dtype == x.dtype and (bias is None or bias.dtype == x.dtype)
    dtype = x.dtype if agree and stock.computes_in_16_bits(x) else backend.FLOAT32
    return stock.convolve(cast(x, dtype), cast(weight, dtype), None if bias is None else cast(bias, dtype), attrs)


def _convolution_of_nothing(
    x: Tensor, weight: Tensor, bias: Tensor | None, attrs: ConvAttributes, shape: tuple[int, ...]
) -> Tensor:
    """Frameworks refuse most empty operands. The products with zero give x and the weight their zero gradients."""
    backend = backend_of(x)
    cast = backend.cast
    per_channel = (cast(weight, backend.FLOAT32) * 0).sum([1, 2, 3]) + (cast(x, backend.FLOAT32) * 0).sum()
    if bias is not None:
        per_channel = per_channel + cast(bias, backend.FLOAT32)
    channels = shape[attrs.channel_axis]
    return backend.stock_conv.zeros(shape, x) + per_channel.reshape(
        [channels, 1, 1] if attrs.channel_axis == 1 else [channels]
    )
